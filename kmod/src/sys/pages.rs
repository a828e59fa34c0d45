// SPDX-License-Identifier: GPL-2.0

//! `vmalloc_user` allocations, which can be mapped into user space, and system memory statistics.

use core::sync::atomic::AtomicU64;

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

use super::Handle;

unsafe extern "C" {
    safe fn sysprof_vmalloc_user(size: usize) -> *mut c_void;
    fn sysprof_vfree(start: *mut c_void);
    safe fn sysprof_totalram_pages() -> usize;
    safe fn sysprof_available_pages() -> usize;
}

pub(crate) fn total_memory() -> u64 {
    sysprof_totalram_pages() as u64 * PAGE_SIZE as u64
}

/// Returns `MemAvailable` in bytes.
pub(crate) fn available_memory() -> u64 {
    sysprof_available_pages() as u64 * PAGE_SIZE as u64
}

/// Zero-initialised pages that are not shared with any other allocation.
///
/// # Invariants
///
/// `start` is an allocation of at least `bytes` from `vmalloc_user`, owned by this value.
pub(crate) struct Pages {
    start: Handle,
    bytes: usize,
}

/// One page of a [`Pages`], represented by its first word.
pub(crate) struct Page<'a>(pub(super) &'a AtomicU64);

impl Pages {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        // INVARIANT: `Handle::new` rejects null.
        Ok(Self {
            start: Handle::new(sysprof_vmalloc_user(bytes), ENOMEM)?,
            bytes,
        })
    }

    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: By the invariant the memory is page-aligned, initialised and lives as long as
        // `self`. The kernel accesses it only through these atomics, and user space only reads it.
        unsafe { core::slice::from_raw_parts(self.start.as_ptr().cast(), self.bytes / 8) }
    }

    pub(crate) fn page(&self, index: usize) -> Option<Page<'_>> {
        self.words()
            .get(index.checked_mul(PAGE_SIZE / 8)?)
            .map(Page)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `self` owns the allocation by the invariant. A page that is still mapped or
        // pinned holds its own reference.
        unsafe { sysprof_vfree(self.start.as_ptr()) };
    }
}
