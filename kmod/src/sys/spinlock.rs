// SPDX-License-Identifier: GPL-2.0

//! A raw spinlock. Unlike the `kernel` crate's lock, it is usable in hard IRQs on PREEMPT_RT.

use kernel::prelude::*;

use super::Handle;

unsafe extern "C" {
    safe fn sysprof_lock_new() -> *mut c_void;
    fn sysprof_lock(lock: *mut c_void) -> usize;
    fn sysprof_unlock(lock: *mut c_void, flags: usize);
}

/// # Invariants
///
/// The handle is an initialised lock from `kzalloc`, owned by this value.
pub(crate) struct RawSpinLock(Handle);

impl RawSpinLock {
    pub(crate) fn new() -> Result<Self> {
        // INVARIANT: `Handle::new` rejects null.
        Handle::new(sysprof_lock_new(), ENOMEM).map(Self)
    }

    /// Runs `section` with the lock held and IRQs disabled. Must not be called from an NMI.
    pub(crate) fn with<R>(&self, section: impl FnOnce() -> R) -> R {
        // SAFETY: The lock is alive by the invariant.
        let flags = unsafe { sysprof_lock(self.0.as_ptr()) };
        let result = section();
        // SAFETY: This CPU took the lock above.
        unsafe { sysprof_unlock(self.0.as_ptr(), flags) };
        result
    }
}

impl Drop for RawSpinLock {
    fn drop(&mut self) {
        // SAFETY: `self` owns the allocation by the invariant, and the lock is not held.
        unsafe { kernel::bindings::kfree(self.0.as_ptr()) };
    }
}
