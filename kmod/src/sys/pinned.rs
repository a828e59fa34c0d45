// SPDX-License-Identifier: GPL-2.0

//! Pins a file's inode so that its address is not reused, and detects changes to the file.

use kernel::error::to_result;
use kernel::prelude::*;

use super::layout::assert_layout;
use super::Handle;

unsafe extern "C" {
    safe fn sysprof_pin(fd: c_int) -> *mut c_void;
    fn sysprof_unpin(pin: *mut c_void);
    fn sysprof_pin_inode(pin: *mut c_void) -> u64;
    fn sysprof_pin_bytes(pin: *mut c_void) -> u64;
    fn sysprof_pin_has_writer(pin: *mut c_void) -> bool;
    fn sysprof_pin_ctime(pin: *mut c_void) -> Time;
    fn sysprof_pin_next_ctime(pin: *mut c_void) -> Time;
    fn sysprof_pin_stat_ctime(pin: *mut c_void, out: *mut Time) -> c_int;
}

/// `struct sysprof_time`.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Time {
    pub(crate) seconds: i64,
    pub(crate) nanoseconds: u32,
}

assert_layout!(Time = time: seconds nanoseconds);

/// A regular file. On overlayfs this pins the underlying inode, which is the one that VMAs map.
///
/// # Invariants
///
/// The handle is from `sysprof_pin`, owned by this value.
pub(crate) struct PinnedFile(Handle);

impl PinnedFile {
    /// Pins the file behind `fd`, which the calling process must have open for reading.
    pub(crate) fn new(fd: i32) -> Result<Self> {
        // INVARIANT: `Handle::new` rejects null and `ERR_PTR`.
        Handle::new(sysprof_pin(fd), ENOMEM).map(Self)
    }

    /// Returns the inode's address, to compare with [`Vma::inode`](super::mm::Vma::inode).
    pub(crate) fn inode(&self) -> u64 {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_inode(self.0.as_ptr()) }
    }

    pub(crate) fn bytes(&self) -> u64 {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_bytes(self.0.as_ptr()) }
    }

    /// Returns whether the file is open or mapped for writing. Safe in any context.
    pub(crate) fn has_writer(&self) -> bool {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_has_writer(self.0.as_ptr()) }
    }

    /// Returns the inode's ctime. Safe in any context.
    pub(crate) fn ctime(&self) -> Time {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_ctime(self.0.as_ptr()) }
    }

    /// Returns the ctime that a write would set now.
    pub(crate) fn next_ctime(&self) -> Time {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_next_ctime(self.0.as_ptr()) }
    }

    /// Returns `st_ctime` as `fstat` does. On filesystems with multigrain timestamps (most), the
    /// query also makes the file's next change get a fine-grained ctime. May sleep.
    pub(crate) fn stat_ctime(&self) -> Result<Time> {
        let mut time = Time::default();
        // SAFETY: The pin is alive by the invariant, and the call only fills in `time`.
        to_result(unsafe { sysprof_pin_stat_ctime(self.0.as_ptr(), &mut time) })?;
        Ok(time)
    }
}

impl Drop for PinnedFile {
    fn drop(&mut self) {
        // SAFETY: `self` owns the pin by the invariant. Samples only borrow it, so this may sleep.
        unsafe { sysprof_unpin(self.0.as_ptr()) };
    }
}
