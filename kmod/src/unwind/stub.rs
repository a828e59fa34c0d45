// SPDX-License-Identifier: GPL-2.0

//! Stub for builds without `CONFIG_SYSPROF_UNWIND`, in which no [`Unwinder`] can be created.

use core::sync::atomic::AtomicU64;

use kernel::prelude::*;

use crate::sys::context::{Context, Task};
use crate::user_stack::Unwound;

pub(crate) enum CpuState {}

impl CpuState {
    pub(crate) const BYTES: usize = 0;

    pub(crate) fn new() -> Result<Self> {
        Err(EINVAL)
    }
}

pub(crate) enum Unwinder {}

impl Unwinder {
    pub(crate) fn new(_table_bytes: u64, _stack_bytes: usize) -> Result<Self> {
        Err(EINVAL)
    }

    pub(crate) fn add_table(&self, _: UserPtr) -> Result {
        match *self {}
    }

    pub(crate) fn drop_tables(&self, _: UserPtr) -> Result {
        match *self {}
    }

    pub(crate) fn usage(&self) -> (u32, u64) {
        match *self {}
    }

    pub(crate) fn unwind(
        &self,
        _: &Context,
        _: &CpuState,
        _: &Task,
        _now: u64,
        _scratch: &[AtomicU64],
        _out: &[AtomicU64],
    ) -> Option<Unwound> {
        match *self {}
    }
}
