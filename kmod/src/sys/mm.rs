// SPDX-License-Identifier: GPL-2.0

//! Lockless VMA lookup in the current task's `mm`, validated by a seqcount as in uprobes.

use kernel::prelude::*;

use super::context::Context;
use super::layout::assert_layout;

unsafe extern "C" {
    fn sysprof_current_mm_state(out: *mut MmState);
    fn sysprof_find_vma(address: u64, lock_seq: c_uint, out: *mut Vma) -> bool;
}

/// `struct sysprof_mm_state`: identifies an `mm_struct` and the version of its VMAs.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct MmState {
    /// Unique among all address spaces since boot.
    pub(crate) id: u64,
    /// `mm_lock_seq`, incremented on write-locking and unlocking `mmap_lock`. Odd while locked.
    pub(crate) lock_seq: u32,
}

assert_layout!(MmState = mm_state: id lock_seq);

/// `struct sysprof_vma`. All zero if the address is unmapped.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Vma {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// File offset of `start`.
    pub(crate) file_offset: u64,
    /// Address of the file's inode, or 0. Only a lookup key: the inode may have been freed.
    pub(crate) inode: u64,
    pub(crate) is_executable: bool,
    pub(crate) is_vdso: bool,
}

assert_layout!(Vma = vma: start end file_offset inode is_executable is_vdso);

impl MmState {
    #[inline]
    pub(crate) fn current(_: &Context) -> Self {
        let mut mm_state = Self::default();
        // SAFETY: The call only fills in the struct. An interrupted task's `mm` cannot change.
        unsafe { sysprof_current_mm_state(&mut mm_state) };
        mm_state
    }

    /// Returns the VMA at `address`, or `None` if the `mm` is write-locked or has changed.
    pub(crate) fn find(&self, _: &Context, address: u64) -> Option<Vma> {
        let mut vma = Vma::default();
        // SAFETY: As in `current`. The lookup takes no lock and does not wait.
        unsafe { sysprof_find_vma(address, self.lock_seq, &mut vma) }.then_some(vma)
    }
}
