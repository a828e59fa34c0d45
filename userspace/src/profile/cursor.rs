//! A cursor into a profile's stack tree. It interns a thread's next stack without looking up the
//! outer frames that it shares with the previous one.

use super::{Builder, EMPTY_STACK, LocationId, NO_LOCATION, StackId};

/// A segment of the cursor's path whose nodes have consecutive stack ids.
#[derive(Clone, Copy)]
struct Run {
    /// Depth of the run's first node, in frames below the root.
    depth: usize,
    stack: StackId,
}

/// The path from a root to the cursor.
#[derive(Default)]
pub struct StackCursor {
    /// Outermost first, starting at the root.
    runs: Vec<Run>,
    depth: usize,
}

impl StackCursor {
    /// Moves the cursor to `root`, from which depths are then counted.
    #[inline]
    pub fn restart(&mut self, root: StackId) {
        self.runs.clear();
        self.runs.push(Run {
            depth: 0,
            stack: root,
        });
        self.depth = 0;
    }

    /// Moves back up to `depth` frames below the root.
    #[inline]
    pub fn rewind(&mut self, depth: usize) {
        if depth < self.depth {
            while self.runs.pop_if(|run| run.depth > depth).is_some() {}
            self.depth = depth;
        }
    }

    /// Descends through `frames` from the outermost, which is last, interning new stacks. Stops at
    /// a frame that `locate` maps to [`NO_LOCATION`], and returns the frames not consumed.
    #[inline]
    pub fn descend<'a, T: Copy>(
        &mut self,
        builder: &mut Builder,
        mut frames: &'a [T],
        locate: impl Fn(T) -> LocationId,
    ) -> &'a [T] {
        let mut stack = self.stack();
        loop {
            let consumed = builder.extend_run(stack, frames, &locate);
            frames = &frames[..frames.len() - consumed];
            self.depth += consumed;
            let [inner @ .., outermost] = frames else {
                return frames;
            };
            let location = locate(*outermost);
            if location == NO_LOCATION {
                return frames;
            }
            stack = builder.stack(stack.after(consumed), location);
            frames = inner;
            self.depth += 1;
            self.runs.push(Run {
                depth: self.depth,
                stack,
            });
        }
    }

    #[inline]
    pub fn stack(&self) -> StackId {
        let last = self.runs.last();
        last.map_or(EMPTY_STACK, |run| run.stack.after(self.depth - run.depth))
    }
}
