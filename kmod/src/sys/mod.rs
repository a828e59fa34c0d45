// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers over the kernel: all of the module's `unsafe`, and its calls into the C in `glue/`.

#![allow(unsafe_code)]

pub(crate) mod access;
pub(crate) mod compat;
pub(crate) mod context;
pub(crate) mod counter;
pub(crate) mod device;
pub(crate) mod hotplug;
mod layout;
pub(crate) mod pages;
#[cfg(sysprof_unwind)]
pub(crate) mod pinned;
#[cfg(sysprof_unwind)]
pub(crate) mod rcu;
pub(crate) mod readahead;
#[cfg(sysprof_unwind)]
pub(crate) mod space;
pub(crate) mod spinlock;
pub(crate) mod target;
mod uprobes;
pub(crate) mod waker;

use core::ptr::NonNull;

use kernel::error::from_err_ptr;
use kernel::prelude::*;

/// A number that no process can predict.
#[cfg(sysprof_unwind)]
pub(crate) fn random() -> u64 {
    unsafe extern "C" {
        safe fn sysprof_random() -> u64;
    }
    sysprof_random()
}

/// A kernel object that only C looks into.
///
/// Each wrapper that holds one may use and release it from any thread; the kernel locks it itself.
struct Handle(NonNull<c_void>);

// SAFETY: See the type's description.
unsafe impl Send for Handle {}
// SAFETY: See the type's description.
unsafe impl Sync for Handle {}

impl Handle {
    /// Takes what a C constructor returned: an object, an `ERR_PTR`, or null for `if_null`.
    fn new(pointer: *mut c_void, if_null: Error) -> Result<Self> {
        NonNull::new(from_err_ptr(pointer)?)
            .map(Self)
            .ok_or(if_null)
    }

    fn as_ptr(&self) -> *mut c_void {
        self.0.as_ptr()
    }
}
