// SPDX-License-Identifier: GPL-2.0

//! A wait queue for `poll` that can be woken from any context, through `irq_work`.

use kernel::bindings;
use kernel::prelude::*;

use super::Handle;

unsafe extern "C" {
    safe fn sysprof_waker_new() -> *mut c_void;
    fn sysprof_waker_wake(waker: *mut c_void);
    fn sysprof_waker_poll_wait(waker: *mut c_void, file: *mut c_void, table: *mut c_void);
    fn sysprof_waker_free(waker: *mut c_void);
}

/// # Invariants
///
/// The handle is from `sysprof_waker_new`, owned by this value.
pub(crate) struct Waker(Handle);

impl Waker {
    pub(crate) fn new() -> Result<Self> {
        // INVARIANT: `Handle::new` rejects null.
        Handle::new(sysprof_waker_new(), ENOMEM).map(Self)
    }

    /// Safe in NMIs and under the scheduler's locks.
    pub(crate) fn wake(&self) {
        // SAFETY: The waker is alive by the invariant.
        unsafe { sysprof_waker_wake(self.0.as_ptr()) };
    }

    /// # Safety
    ///
    /// `file` and `table` must be a running `poll`'s arguments, and `self` must outlive that file.
    pub(super) unsafe fn poll_wait(
        &self,
        file: *mut bindings::file,
        table: *mut bindings::poll_table,
    ) {
        // SAFETY: The waker is alive, and pollers leave its queue before the file is released.
        unsafe { sysprof_waker_poll_wait(self.0.as_ptr(), file.cast(), table.cast()) };
    }
}

impl Drop for Waker {
    fn drop(&mut self) {
        // SAFETY: `wake` can no longer be called, and the free waits for any wake-up in progress.
        unsafe { sysprof_waker_free(self.0.as_ptr()) };
    }
}
