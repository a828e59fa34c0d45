// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for kernel APIs. All of the module's `unsafe` and all calls to `glue/` are here.

#![allow(unsafe_code)]

pub(crate) mod access;
pub(crate) mod compat;
pub(crate) mod context;
pub(crate) mod counter;
pub(crate) mod device;
pub(crate) mod hotplug;
mod layout;
#[cfg(sysprof_unwind)]
pub(crate) mod mm;
pub(crate) mod pages;
#[cfg(sysprof_unwind)]
pub(crate) mod pinned;
#[cfg(sysprof_unwind)]
pub(crate) mod rcu;
pub(crate) mod readahead;
pub(crate) mod spinlock;
pub(crate) mod target;
mod uprobes;
pub(crate) mod waker;

use core::ptr::NonNull;

use kernel::error::from_err_ptr;
use kernel::prelude::*;

/// Returns a cryptographically random number.
#[cfg(sysprof_unwind)]
pub(crate) fn random() -> u64 {
    unsafe extern "C" {
        safe fn sysprof_random() -> u64;
    }
    sysprof_random()
}

/// An opaque pointer to a kernel object. The kernel does the locking, so a wrapper may use and
/// release its handle from any thread.
struct Handle(NonNull<c_void>);

// SAFETY: See the type's documentation.
unsafe impl Send for Handle {}
// SAFETY: See the type's documentation.
unsafe impl Sync for Handle {}

impl Handle {
    /// Wraps a C constructor's result. An `ERR_PTR` becomes its error, and null becomes `if_null`.
    fn new(pointer: *mut c_void, if_null: Error) -> Result<Self> {
        NonNull::new(from_err_ptr(pointer)?)
            .map(Self)
            .ok_or(if_null)
    }

    fn as_ptr(&self) -> *mut c_void {
        self.0.as_ptr()
    }
}
