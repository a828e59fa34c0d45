//! Typed indices into a profile's tables. Each type can index only its own table.

use std::ops::{Index, IndexMut};

use super::{File, Function, Location, Node, Process, Thread};

macro_rules! table_id {
    ($id:ident, $entry:ident) => {
        #[doc = concat!("The index of a [`", stringify!($entry), "`].")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $id(pub u32);

        impl $id {
            /// The cast is lossless: loaders reject 2^32 entries, and no recording has so many.
            #[inline]
            pub fn new(index: usize) -> Self {
                Self(index as u32)
            }

            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl Index<$id> for Vec<$entry> {
            type Output = $entry;

            #[inline]
            fn index(&self, id: $id) -> &$entry {
                &self[id.index()]
            }
        }

        impl IndexMut<$id> for Vec<$entry> {
            #[inline]
            fn index_mut(&mut self, id: $id) -> &mut $entry {
                &mut self[id.index()]
            }
        }
    };
}

table_id!(FileId, File);
table_id!(FunctionId, Function);
table_id!(LocationId, Location);
table_id!(ProcessId, Process);
table_id!(StackId, Node);
table_id!(ThreadId, Thread);

/// The stack with no frames, and the parent of every outermost frame. It has no [`Node`].
pub const EMPTY_STACK: StackId = StackId(u32::MAX);

/// Sentinel for an unresolved location, in hot paths where an `Option` costs too much.
pub const NO_LOCATION: LocationId = LocationId(u32::MAX);

impl StackId {
    /// Returns the 1-based id, with 0 for the empty stack.
    #[inline]
    pub fn one_based(self) -> u32 {
        self.0.wrapping_add(1)
    }

    #[inline]
    pub fn from_one_based(one_based: u32) -> Self {
        Self(one_based.wrapping_sub(1))
    }

    #[inline]
    pub fn after(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count as u32))
    }
}
