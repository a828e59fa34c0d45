//! A place in a profile's tree of stacks, from which the next stack of the same thread is found
//! without going through the outer frames that the two share.

use super::{Builder, EMPTY_STACK, LocationId, NO_LOCATION, StackId};

/// A stretch of the cursor's path in which each frame adds one to the stack's number.
#[derive(Clone, Copy)]
struct Run {
    /// How many frames below the root it starts, and the stack that is so deep.
    depth: usize,
    stack: StackId,
}

/// The path from a root to the cursor.
#[derive(Default)]
pub struct StackCursor {
    /// Outermost first, starting with the root.
    runs: Vec<Run>,
    depth: usize,
}

impl StackCursor {
    #[inline]
    pub fn restart(&mut self, root: StackId) {
        self.runs.clear();
        self.runs.push(Run {
            depth: 0,
            stack: root,
        });
        self.depth = 0;
    }

    /// Goes back to this many frames below the root.
    #[inline]
    pub fn rewind(&mut self, depth: usize) {
        if depth < self.depth {
            while self.runs.pop_if(|run| run.depth > depth).is_some() {}
            self.depth = depth;
        }
    }

    /// Goes on through `frames`, from their end, and adds the stacks that are new. It stops at a
    /// frame for which `locate` gives [`NO_LOCATION`], and returns the frames from there on.
    #[inline]
    pub fn descend<'a, T: Copy>(
        &mut self,
        builder: &mut Builder,
        mut frames: &'a [T],
        locate: impl Fn(T) -> LocationId,
    ) -> &'a [T] {
        let mut stack = self.stack();
        loop {
            let followed = builder.follow(stack, frames, &locate);
            frames = &frames[..frames.len() - followed];
            self.depth += followed;
            let [inner @ .., outermost] = frames else {
                return frames;
            };
            let location = locate(*outermost);
            if location == NO_LOCATION {
                return frames;
            }
            stack = builder.stack(stack.after(followed), location);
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
