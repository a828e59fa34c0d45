//! A place in a profile's tree of stacks, from which the next stack of the same thread is found
//! without going through the outer frames that the two share.

use super::{Builder, EMPTY_STACK, LocationId, StackId};

/// The stacks from a root to the cursor, each one frame deeper than the one before.
#[derive(Default)]
pub struct StackCursor(Vec<StackId>);

impl StackCursor {
    #[inline]
    pub fn restart(&mut self, root: StackId) {
        self.0.clear();
        self.0.push(root);
    }

    /// Goes back to this many frames below the root.
    #[inline]
    pub fn rewind(&mut self, depth: usize) {
        self.0.truncate(depth + 1);
    }

    /// Goes on through these locations, outermost first, adding the stacks that are new.
    #[inline]
    pub fn descend(&mut self, builder: &mut Builder, locations: &[LocationId]) {
        let mut stack = self.stack();
        self.0.extend(locations.iter().map(|&location| {
            stack = builder.stack(stack, location);
            stack
        }));
    }

    #[inline]
    pub fn stack(&self) -> StackId {
        self.0.last().copied().unwrap_or(EMPTY_STACK)
    }
}
