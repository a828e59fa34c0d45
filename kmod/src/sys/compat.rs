// SPDX-License-Identifier: GPL-2.0

//! Rust API differences between Linux 6.18 and 7.3. `compat.h` covers the C differences.

use kernel::bindings;
use kernel::prelude::*;

#[cfg(not(sysprof_linux_6))]
pub(crate) use kernel::sync::SetOnce;
#[cfg(sysprof_linux_6)]
pub(crate) use set_once::SetOnce;

unsafe extern "C" {
    safe fn sysprof_rate_parameter() -> c_uint;
    safe fn sysprof_synchronize_rcu();
}

/// Name of the device and the `/proc` file. In 6.18 the kernel's `CStr` is not `core`'s.
pub(crate) const FILE_NAME: &CStr = kernel::c_str!("sysprof-trace");

// Not every supported kernel defines constants for the next five error codes.
pub(crate) fn eproto() -> Error {
    Error::from_errno(-(bindings::EPROTO as i32))
}

pub(crate) fn edquot() -> Error {
    Error::from_errno(-(bindings::EDQUOT as i32))
}

pub(crate) fn emsgsize() -> Error {
    Error::from_errno(-(bindings::EMSGSIZE as i32))
}

pub(crate) fn eopnotsupp() -> Error {
    Error::from_errno(-(bindings::EOPNOTSUPP as i32))
}

#[cfg(sysprof_unwind)]
pub(crate) fn estale() -> Error {
    Error::from_errno(-(bindings::ESTALE as i32))
}

/// Returns the `rate` parameter, which is declared in C because 6.18's `module!` has no parameters.
pub(crate) fn rate_parameter() -> u32 {
    sysprof_rate_parameter()
}

/// Waits for running overflow handlers of released software counters. May sleep.
///
/// Perf removes a counter by IPI. On kernels that enter the handler with IRQs enabled (see
/// `compat.h`), the IPI can interrupt it, so only an RCU grace period proves that it has finished.
pub(crate) fn wait_for_software_handlers() {
    if cfg!(sysprof_linux_6) {
        sysprof_synchronize_rcu();
    }
}

/// 6.18 has no `SetOnce`, and 6.19's is not `Sync`.
#[cfg(sysprof_linux_6)]
mod set_once {
    use core::cell::UnsafeCell;
    use core::sync::atomic::{AtomicBool, Ordering::*};

    /// # Invariants
    ///
    /// Only the caller that sets `is_claimed` writes `value`, and only before it sets `is_ready`.
    pub(crate) struct SetOnce<T> {
        is_claimed: AtomicBool,
        is_ready: AtomicBool,
        value: UnsafeCell<Option<T>>,
    }

    // SAFETY: One thread moves a `T` in and all threads borrow it; the invariant rules out a race.
    unsafe impl<T: Send + Sync> Sync for SetOnce<T> {}

    impl<T> SetOnce<T> {
        pub(crate) const fn new() -> Self {
            Self {
                is_claimed: AtomicBool::new(false),
                is_ready: AtomicBool::new(false),
                value: UnsafeCell::new(None),
            }
        }

        pub(crate) fn as_ref(&self) -> Option<&T> {
            if !self.is_ready.load(Acquire) {
                return None;
            }
            // SAFETY: By the invariant, the only write has completed.
            unsafe { &*self.value.get() }.as_ref()
        }

        /// Returns whether this was the first call. If not, `value` is dropped.
        pub(crate) fn populate(&self, value: T) -> bool {
            if self.is_claimed.swap(true, Relaxed) {
                return false;
            }
            // SAFETY: This call won `is_claimed`, and reads start only once `is_ready` is set.
            unsafe { *self.value.get() = Some(value) };
            self.is_ready.store(true, Release);
            true
        }
    }
}
