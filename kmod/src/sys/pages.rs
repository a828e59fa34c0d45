// SPDX-License-Identifier: GPL-2.0

//! Memory that userspace may map.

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

/// The machine's memory in bytes.
pub(crate) fn total_memory() -> u64 {
    sysprof_totalram_pages() as u64 * PAGE_SIZE as u64
}

/// The bytes that can be had without swapping, as the kernel estimates them.
pub(crate) fn available_memory() -> u64 {
    sysprof_available_pages() as u64 * PAGE_SIZE as u64
}

/// Whole pages that start out zero and hold nothing else.
///
/// # Invariants
///
/// `start` is an allocation of at least `bytes` from `vmalloc_user`, owned by this value.
pub(crate) struct Pages {
    start: Handle,
    bytes: usize,
}

/// One page of a [`Pages`].
pub(crate) struct Page<'a>(pub(super) &'a AtomicU64);

impl Pages {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        // INVARIANT: `Handle::new` refuses a failed allocation.
        Ok(Self {
            start: Handle::new(sysprof_vmalloc_user(bytes), ENOMEM)?,
            bytes,
        })
    }

    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: By the invariant the memory is page-aligned, initialised and alive as long as
        // `self`. The kernel reaches it only through these atomics, and userspace only reads it.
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
        // SAFETY: By the invariant this is ours to free. A page that is still mapped or pinned has
        // a reference of its own.
        unsafe { sysprof_vfree(self.start.as_ptr()) };
    }
}
