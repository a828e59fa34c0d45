// SPDX-License-Identifier: GPL-2.0

//! All that differs in Rust between Linux 6.18 and 7.3. `compat.h` has the same for C.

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

/// The name of the module's files. The kernel's `CStr` is a type of its own in 6.18.
pub(crate) const FILE_NAME: &CStr = kernel::c_str!("sysprof-trace");

/// `EPROTO`, for which there is no constant before 7.3.
pub(crate) fn eproto() -> Error {
    Error::from_errno(-(bindings::EPROTO as i32))
}

/// `EDQUOT`, for which there is no constant before 7.3.
pub(crate) fn edquot() -> Error {
    Error::from_errno(-(bindings::EDQUOT as i32))
}

/// `EMSGSIZE`, for which 7.0 has no constant.
pub(crate) fn emsgsize() -> Error {
    Error::from_errno(-(bindings::EMSGSIZE as i32))
}

/// `EOPNOTSUPP`, for which not every version has a constant.
pub(crate) fn eopnotsupp() -> Error {
    Error::from_errno(-(bindings::EOPNOTSUPP as i32))
}

/// `ESTALE`, likewise.
#[cfg(sysprof_unwind)]
pub(crate) fn estale() -> Error {
    Error::from_errno(-(bindings::ESTALE as i32))
}

/// The module's parameter `rate`. It is declared in C, because `module!` has none in 6.18.
pub(crate) fn rate_parameter() -> u32 {
    sysprof_rate_parameter()
}

/// Waits for the handlers of software events whose counters have been released. May sleep.
///
/// Perf removes a counter by interrupting its CPU. Where a handler is entered with interrupts on
/// (see `compat.h`), that can overtake it, and only RCU tells when it is over.
pub(crate) fn wait_for_software_handlers() {
    if cfg!(sysprof_linux_6) {
        sysprof_synchronize_rcu();
    }
}

/// 6.18 has no `SetOnce`, and that of 6.19 cannot be shared between threads.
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

    // SAFETY: Sharing lets one thread move a `T` in and all threads borrow it, with no race by the
    // invariant.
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
            // SAFETY: The one write is over by the invariant.
            unsafe { &*self.value.get() }.as_ref()
        }

        /// Returns whether this was the first call. If not, `value` is dropped.
        pub(crate) fn populate(&self, value: T) -> bool {
            if self.is_claimed.swap(true, Relaxed) {
                return false;
            }
            // SAFETY: The claim is ours, and nobody reads before `is_ready` is set.
            unsafe { *self.value.get() = Some(value) };
            self.is_ready.store(true, Release);
            true
        }
    }
}
