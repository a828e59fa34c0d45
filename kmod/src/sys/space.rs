// SPDX-License-Identifier: GPL-2.0

//! Lockless VMA lookup in the current task's `mm`, by the same speculation that uprobes use.

use kernel::prelude::*;

use super::context::Context;
use super::layout::mirrors;

unsafe extern "C" {
    fn sysprof_current_space(out: *mut Space);
    fn sysprof_find_mapping(address: u64, sequence: c_uint, out: *mut Mapping) -> bool;
}

/// `struct sysprof_mm_state`: identifies an `mm_struct` and the version of its VMAs.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Space {
    /// Unique among all address spaces since boot.
    pub(crate) id: u64,
    /// `mm_lock_seq`, incremented on write-locking and unlocking `mmap_lock`. Odd while locked.
    pub(crate) sequence: u32,
}

mirrors!(Space = space: id sequence);

/// `struct sysprof_vma`. All zero if the address is unmapped.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Mapping {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// File offset of `start`.
    pub(crate) offset: u64,
    /// Address of the file's inode, or 0. Only a lookup key: the inode may have been freed.
    pub(crate) inode: u64,
    pub(crate) is_executable: bool,
    pub(crate) is_vdso: bool,
}

mirrors!(Mapping = mapping: start end offset inode is_executable is_vdso);

impl Space {
    #[inline]
    pub(crate) fn current(_: &Context) -> Self {
        let mut space = Self::default();
        // SAFETY: The call only fills in the struct. An interrupted task's `mm` cannot change.
        unsafe { sysprof_current_space(&mut space) };
        space
    }

    /// Returns the VMA at `address`, or `None` if the VMAs are changing or have changed since
    /// `self`.
    pub(crate) fn find(&self, _: &Context, address: u64) -> Option<Mapping> {
        let mut mapping = Mapping::default();
        // SAFETY: As in `current`. The lookup takes no lock and does not wait.
        unsafe { sysprof_find_mapping(address, self.sequence, &mut mapping) }.then_some(mapping)
    }
}
