// SPDX-License-Identifier: GPL-2.0

//! Counted references to the threads, cgroup and PID namespace that are being profiled.

use kernel::pid_namespace::PidNamespace;
use kernel::prelude::*;
use kernel::sync::aref::ARef;

use super::Handle;

unsafe extern "C" {
    fn sysprof_pid_ns_is_initial(namespace: *mut c_void) -> bool;
    fn sysprof_task_get(tid: c_int, namespace: *mut c_void) -> *mut c_void;
    fn sysprof_task_put(task: *mut c_void);
    safe fn sysprof_cgroup_get(fd: c_int) -> *mut c_void;
    fn sysprof_cgroup_put(cgroup: *mut c_void);
    fn sysprof_current_under_cgroup(cgroup: *mut c_void) -> bool;
}

#[derive(Clone)]
pub(crate) struct Namespace(ARef<PidNamespace>);

impl Namespace {
    pub(crate) fn current() -> Result<Self> {
        Ok(Self(current!().active_pid_ns().ok_or(ESRCH)?.into()))
    }

    pub(super) fn as_ptr(&self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    pub(crate) fn is_initial(&self) -> bool {
        // SAFETY: `self` holds a reference to the namespace.
        unsafe { sysprof_pid_ns_is_initial(self.as_ptr()) }
    }

    pub(crate) fn thread(&self, tid: i32) -> Option<Thread> {
        // SAFETY: `self` holds a reference to the namespace.
        let task = unsafe { sysprof_task_get(tid, self.as_ptr()) };
        // INVARIANT: A successful lookup takes a reference.
        Handle::new(task, ESRCH).map(Thread).ok()
    }
}

/// # Invariants
///
/// The handle is a `task_struct`, and this value owns one reference to it.
pub(crate) struct Thread(pub(super) Handle);

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: `self` owns the reference by the invariant.
        unsafe { sysprof_task_put(self.0.as_ptr()) };
    }
}

/// # Invariants
///
/// The handle is a `cgroup`, and this value owns one reference to it.
pub(crate) struct Cgroup(Handle);

impl Cgroup {
    pub(crate) fn from_fd(fd: i32) -> Result<Self> {
        // INVARIANT: A successful lookup takes a reference.
        Handle::new(sysprof_cgroup_get(fd), EBADF).map(Self)
    }

    /// Returns whether the current task is in this cgroup or a descendant. Safe in any context.
    pub(crate) fn contains_current(&self) -> bool {
        // SAFETY: The cgroup is alive by the invariant.
        unsafe { sysprof_current_under_cgroup(self.0.as_ptr()) }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // SAFETY: `self` owns the reference by the invariant.
        unsafe { sysprof_cgroup_put(self.0.as_ptr()) };
    }
}
