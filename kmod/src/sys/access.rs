// SPDX-License-Identifier: GPL-2.0

//! Permission checks, and the trait impls that let ioctl arguments be copied from and to user
//! space.

use kernel::prelude::*;
use kernel::transmute::{AsBytes, FromBytes};

use super::context::Context;
use crate::abi::table::{Row, SysprofTableList, SysprofTablePage};
use crate::abi::{SysprofConfig, SysprofExtendedConfig};

unsafe extern "C" {
    safe fn sysprof_perfmon_capable() -> bool;
    safe fn sysprof_perf_allow_kernel() -> c_int;
    safe fn sysprof_locked_down() -> c_int;
    safe fn sysprof_ptrace_capable() -> bool;
    safe fn sysprof_current_uid() -> u32;
    safe fn sysprof_current_gid() -> u32;
    safe fn sysprof_current_capabilities() -> u64;
    safe fn sysprof_may_ptrace_current(uid: u32, gid: u32, capabilities: u64) -> bool;
}

/// Returns whether the caller has `CAP_PERFMON` or `CAP_SYS_ADMIN` in the initial user namespace.
pub(crate) fn may_profile() -> bool {
    sysprof_perfmon_capable()
}

/// Returns whether perf's policy and lockdown let the caller see kernel addresses.
pub(crate) fn may_see_kernel() -> bool {
    sysprof_perf_allow_kernel() == 0 && sysprof_locked_down() == 0
}

/// The credentials of the process that configured sampling, for a ptrace-style check before reading
/// a task's memory.
pub(crate) struct PtraceCreds {
    may_read_any: bool,
    uid: u32,
    gid: u32,
    capabilities: u64,
}

impl PtraceCreds {
    pub(crate) fn current() -> Self {
        Self {
            may_read_any: sysprof_ptrace_capable(),
            uid: sysprof_current_uid(),
            gid: sysprof_current_gid(),
            capabilities: sysprof_current_capabilities(),
        }
    }

    #[inline]
    pub(crate) fn may_read_current(&self, _: &Context) -> bool {
        self.may_read_any || sysprof_may_ptrace_current(self.uid, self.gid, self.capabilities)
    }
}

macro_rules! plain_data {
    ($($type:ty),*) => {$(
        // SAFETY: The struct contains only integers, so any bit pattern is valid.
        unsafe impl FromBytes for $type {}
        // SAFETY: It has no padding (the ABI tests use `-Wpadded`) and no kernel pointers.
        unsafe impl AsBytes for $type {}
    )*};
}

plain_data!(
    Row,
    SysprofConfig,
    SysprofExtendedConfig,
    SysprofTablePage,
    SysprofTableList
);
