// SPDX-License-Identifier: GPL-2.0

//! A reference to a file that keeps its inode from being reused, and tells when it is rewritten.

use kernel::error::to_result;
use kernel::prelude::*;

use super::layout::mirrors;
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

mirrors!(Time = time: seconds nanoseconds);

/// A regular file. On overlayfs its inode is the one below, since that is what gets mapped.
///
/// # Invariants
///
/// The handle is from `sysprof_pin`, owned by this value.
pub(crate) struct PinnedFile(Handle);

impl PinnedFile {
    /// Takes a descriptor of the calling process that is open for reading.
    pub(crate) fn new(fd: i32) -> Result<Self> {
        // INVARIANT: `Handle::new` refuses an error.
        Handle::new(sysprof_pin(fd), ENOMEM).map(Self)
    }

    /// The key that a [`Mapping`](super::space::Mapping) of this file has.
    pub(crate) fn inode(&self) -> u64 {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_inode(self.0.as_ptr()) }
    }

    pub(crate) fn bytes(&self) -> u64 {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_bytes(self.0.as_ptr()) }
    }

    /// Whether anybody has the file open or mapped for writing. Safe in any context.
    pub(crate) fn has_writer(&self) -> bool {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_has_writer(self.0.as_ptr()) }
    }

    /// When the inode was last changed. Safe in any context.
    pub(crate) fn ctime(&self) -> Time {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_ctime(self.0.as_ptr()) }
    }

    /// The time that a write would give the inode now.
    pub(crate) fn next_ctime(&self) -> Time {
        // SAFETY: The pin is alive by the invariant.
        unsafe { sysprof_pin_next_ctime(self.0.as_ptr()) }
    }

    /// The `st_ctime` that `fstat` gives. Asking makes most filesystems stamp the next change with
    /// a finer clock. May sleep.
    pub(crate) fn stat_ctime(&self) -> Result<Time> {
        let mut time = Time::default();
        // SAFETY: The pin is alive by the invariant, and the call only fills in `time`.
        to_result(unsafe { sysprof_pin_stat_ctime(self.0.as_ptr(), &mut time) })?;
        Ok(time)
    }
}

impl Drop for PinnedFile {
    fn drop(&mut self) {
        // SAFETY: The pin is ours by the invariant. Samples only borrow files, so this may sleep.
        unsafe { sysprof_unpin(self.0.as_ptr()) };
    }
}
