// SPDX-License-Identifier: GPL-2.0

//! Implements [`Uretprobes`] for the current task, from its list of `return_instance`s.

use core::ptr;

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

use super::context::Context;
use super::layout::assert_layout;
use crate::uretprobe::{ReturnInstance, Uretprobes};

unsafe extern "C" {
    fn sysprof_next_return_instance(previous: *mut c_void, out: &mut ReturnInstance)
        -> *mut c_void;
    safe fn sysprof_is_uretprobe_trampoline(address: u64) -> bool;
}

assert_layout!(ReturnInstance = return_instance: entry_sp return_address);

impl Uretprobes for Context {
    const PAGE_BYTES: u64 = PAGE_SIZE as u64;

    fn pending(&self) -> impl Iterator<Item = ReturnInstance> {
        let mut previous = ptr::null_mut();
        core::iter::from_fn(move || {
            let mut instance = ReturnInstance::default();
            // SAFETY: `previous` is null or on the task's list. Only the task changes that list, it
            // unlinks an instance before freeing it, and it does not run while `self` is borrowed.
            previous = unsafe { sysprof_next_return_instance(previous, &mut instance) };
            (!previous.is_null()).then_some(instance)
        })
    }

    fn is_trampoline(&self, address: u64) -> bool {
        sysprof_is_uretprobe_trampoline(address)
    }
}
