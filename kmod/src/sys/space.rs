// SPDX-License-Identifier: GPL-2.0

//! Asks what the running task has mapped at an address, without a lock, as uprobes do.

use kernel::prelude::*;

use super::context::Context;
use super::layout::mirrors;

unsafe extern "C" {
    fn sysprof_current_space(out: *mut Space);
    fn sysprof_find_mapping(address: u64, sequence: c_uint, out: *mut Mapping) -> bool;
}

/// `struct sysprof_space`: an address space in one state.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Space {
    /// No two address spaces since boot have the same.
    pub(crate) id: u64,
    /// Counts up when `mmap_lock` is taken for writing and when it is released: odd in between.
    pub(crate) sequence: u32,
}

mirrors!(Space = space: id sequence);

/// `struct sysprof_mapping`. It is all zero where nothing is mapped.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Mapping {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// The file offset of `start`.
    pub(crate) offset: u64,
    /// The address of the file's inode, or 0. It is only a key: the inode may be gone by now.
    pub(crate) inode: u64,
    pub(crate) is_executable: bool,
    pub(crate) is_vdso: bool,
}

mirrors!(Mapping = mapping: start end offset inode is_executable is_vdso);

impl Space {
    /// That of the running task.
    #[inline]
    pub(crate) fn current(_: &Context) -> Self {
        let mut space = Self::default();
        // SAFETY: The call only fills in the structure. A task's `mm` stays while it is interrupted.
        unsafe { sysprof_current_space(&mut space) };
        space
    }

    /// What is mapped at an address, unless the space is being changed or has left this state.
    pub(crate) fn find(&self, _: &Context, address: u64) -> Option<Mapping> {
        let mut mapping = Mapping::default();
        // SAFETY: As in `current`. The lookup takes no lock and does not wait.
        unsafe { sysprof_find_mapping(address, self.sequence, &mut mapping) }.then_some(mapping)
    }
}
