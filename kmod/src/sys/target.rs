// SPDX-License-Identifier: GPL-2.0

//! References to what a session samples: threads, a cgroup, and the namespace that numbers them.

use kernel::pid_namespace::PidNamespace;
use kernel::prelude::*;
use kernel::sync::aref::ARef;

use super::Handle;

unsafe extern "C" {
    fn sysprof_namespace_is_first(namespace: *mut c_void) -> bool;
    fn sysprof_task_get(tid: c_int, namespace: *mut c_void) -> *mut c_void;
    fn sysprof_task_put(task: *mut c_void);
    safe fn sysprof_cgroup_get(fd: c_int) -> *mut c_void;
    fn sysprof_cgroup_put(cgroup: *mut c_void);
    fn sysprof_current_under_cgroup(cgroup: *mut c_void) -> bool;
}

#[derive(Clone)]
pub(crate) struct Namespace(ARef<PidNamespace>);

impl Namespace {
    /// The pid namespace of the calling process.
    pub(crate) fn current() -> Result<Self> {
        Ok(Self(current!().active_pid_ns().ok_or(ESRCH)?.into()))
    }

    pub(super) fn as_ptr(&self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    /// Whether this is the machine's own namespace, not a container's.
    pub(crate) fn is_first(&self) -> bool {
        // SAFETY: `self` holds a reference to the namespace.
        unsafe { sysprof_namespace_is_first(self.as_ptr()) }
    }

    pub(crate) fn thread(&self, tid: i32) -> Option<Thread> {
        // SAFETY: `self` holds a reference to the namespace.
        let task = unsafe { sysprof_task_get(tid, self.as_ptr()) };
        // INVARIANT: A task that was found comes with a reference.
        Handle::new(task, ESRCH).map(Thread).ok()
    }
}

/// # Invariants
///
/// The handle is a `task_struct`, of which this value owns one reference.
pub(crate) struct Thread(pub(super) Handle);

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: The reference is ours by the invariant.
        unsafe { sysprof_task_put(self.0.as_ptr()) };
    }
}

/// # Invariants
///
/// The handle is a `cgroup`, of which this value owns one reference.
pub(crate) struct Cgroup(Handle);

impl Cgroup {
    pub(crate) fn from_fd(fd: i32) -> Result<Self> {
        // INVARIANT: A cgroup that was found comes with a reference.
        Handle::new(sysprof_cgroup_get(fd), EBADF).map(Self)
    }

    /// Whether the running task is in or below this cgroup. Safe in any context.
    pub(crate) fn holds_current(&self) -> bool {
        // SAFETY: The cgroup is alive by the invariant.
        unsafe { sysprof_current_under_cgroup(self.0.as_ptr()) }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // SAFETY: The reference is ours by the invariant.
        unsafe { sysprof_cgroup_put(self.0.as_ptr()) };
    }
}
