// SPDX-License-Identifier: GPL-2.0

//! Probes on the readahead tracepoints, which see all page cache reads except single-page faults.

use core::ptr;

use kernel::error::to_result;
use kernel::prelude::*;

use super::layout::assert_layout;

/// Length of `sysprof_tracepoints` in `glue/readahead.c`.
const N_TRACEPOINTS: c_uint = 2;

unsafe extern "C" {
    fn sysprof_probe_register(index: c_uint, probe: *const c_void) -> c_int;
    fn sysprof_probe_unregister(index: c_uint, probe: *const c_void);
    safe fn sysprof_probe_synchronize();
    fn sysprof_page_cached(inode: *mut c_void, index: u64) -> bool;
    fn sysprof_inode_path(inode: *mut c_void, buffer: *mut u8, size: c_int) -> c_long;
}

/// `struct sysprof_file_read`: a page range that the kernel is about to read, except where cached.
///
/// # Invariants
///
/// `inode` is the argument of the running probe.
#[repr(C)]
pub(crate) struct FileRead {
    inode: *mut c_void,
    pub(crate) first_page: u64,
    pub(crate) n_pages: u64,
    pub(crate) file_bytes: u64,
    pub(crate) device: u64,
    pub(crate) ino: u64,
    /// Another tracepoint hit will report the same pages.
    pub(crate) is_duplicate: bool,
    /// Another tracepoint hit will report the range from the first cached page onwards.
    pub(crate) stops_at_cached_page: bool,
    /// Whether `spinlock_t`s, including the allocator's, may be taken. They sleep on PREEMPT_RT.
    pub(crate) may_take_spinlocks: bool,
}

assert_layout!(FileRead = file_read: inode first_page n_pages file_bytes device ino is_duplicate stops_at_cached_page may_take_spinlocks);

impl FileRead {
    pub(crate) fn is_cached(&self, page: u64) -> bool {
        // SAFETY: The inode is alive by the invariant.
        unsafe { sysprof_page_cached(self.inode, page) }
    }

    /// Returns the file's path from the root of its filesystem, if it has one that fits in
    /// `buffer`. Takes locks that sleep on PREEMPT_RT.
    pub(crate) fn path<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let size = c_int::try_from(buffer.len())
            .ok()
            .filter(|_| self.may_take_spinlocks)?;
        // SAFETY: The inode is alive by the invariant, and the buffer has `size` bytes.
        let start = unsafe { sysprof_inode_path(self.inode, buffer.as_mut_ptr(), size) };
        // The last byte is the NUL.
        buffer.get(usize::try_from(start).ok()?..buffer.len().checked_sub(1)?)
    }
}

pub(crate) trait Listener: Send + Sync + 'static {
    /// Runs in the task that is reading, possibly with filesystem locks held.
    fn file_read(&self, read: &FileRead);
}

/// `struct sysprof_probe`.
#[repr(C)]
struct CallbackHeader {
    file_read: unsafe extern "C" fn(*const c_void, *const c_void),
}

assert_layout!(CallbackHeader = probe: file_read);

/// A listener, prefixed with the header that the C glue expects.
#[repr(C)]
struct Callback<L> {
    header: CallbackHeader,
    listener: L,
}

/// # Invariants
///
/// `callback` is the probe data on the first `registered` tracepoints.
pub(crate) struct Probe<L> {
    callback: KBox<Callback<L>>,
    registered: c_uint,
}

impl<L: Listener> Probe<L> {
    pub(crate) fn new(listener: L) -> Result<Self> {
        let callback = KBox::new(
            Callback {
                header: CallbackHeader {
                    file_read: Self::file_read,
                },
                listener,
            },
            GFP_KERNEL,
        )?;
        let mut probe = Self {
            callback,
            registered: 0,
        };
        while probe.registered < N_TRACEPOINTS {
            // SAFETY: The index is in range, and the box lives until `drop` has unregistered it.
            to_result(unsafe { sysprof_probe_register(probe.registered, probe.data()) })?;
            // INVARIANT: That registration succeeded.
            probe.registered += 1;
        }
        Ok(probe)
    }

    /// # Safety
    ///
    /// Must be called only from the probes, with a valid `Callback<L>` and `FileRead`.
    unsafe extern "C" fn file_read(callback: *const c_void, read: *const c_void) {
        // SAFETY: The caller guarantees that both are valid.
        let (callback, read) = unsafe { (&*callback.cast::<Callback<L>>(), &*read.cast()) };
        callback.listener.file_read(read);
    }
}

impl<L> Probe<L> {
    fn data(&self) -> *const c_void {
        ptr::from_ref(&*self.callback).cast()
    }
}

impl<L> Drop for Probe<L> {
    fn drop(&mut self) {
        for index in 0..self.registered {
            // SAFETY: The probe is registered by the invariant.
            unsafe { sysprof_probe_unregister(index, self.data()) };
        }
        // Wait for running probes, which still use the box.
        sysprof_probe_synchronize();
    }
}
