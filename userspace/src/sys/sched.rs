//! Scheduling policies of threads, and waiting for a signal.

use std::time::Duration;

use nix::sys::signal::SigSet;
use nix::sys::time::TimeSpec;

/// The shortest time slice that the kernel grants.
const SHORT_SLICE_NS: u64 = 100_000;

/// How surely a waking thread preempts one with a normal policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preemption {
    /// It has `SCHED_FIFO`.
    Certain,
    /// It has a shorter time slice, which needs Linux 6.12 but no privilege.
    Likely,
    Default,
}

fn attr_of(tid: u32) -> Option<libc::sched_attr> {
    // SAFETY: The struct has only integers.
    let mut attr: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attr);
    // SAFETY: The kernel writes at most `size` bytes to `attr`.
    let status = unsafe { libc::syscall(libc::SYS_sched_getattr, tid, &raw mut attr, size, 0) };
    (status == 0).then_some(attr)
}

fn set_attr(tid: u32, mut attr: libc::sched_attr) -> bool {
    attr.size = size_of_val(&attr) as u32;
    // SAFETY: The kernel accesses at most `attr.size` bytes of `attr`.
    unsafe { libc::syscall(libc::SYS_sched_setattr, tid, &raw mut attr, 0) == 0 }
}

/// Makes one of our threads preempt others as surely as this user may. Real-time threads are never
/// preempted, since it gets the lowest real-time priority at most.
pub fn prefer_on_wake_up(tid: u32) -> Preemption {
    let Some(current) = attr_of(tid) else {
        return Preemption::Default;
    };
    let with = |policy: i32, sched_priority, sched_runtime| libc::sched_attr {
        sched_policy: policy as u32,
        sched_priority,
        sched_runtime,
        ..current
    };
    if set_attr(tid, with(libc::SCHED_FIFO, 1, 0)) {
        return Preemption::Certain;
    }
    // An older kernel accepts the slice, and ignores it.
    set_attr(tid, with(libc::SCHED_OTHER, 0, SHORT_SLICE_NS));
    match attr_of(tid).map(|attr| attr.sched_runtime) {
        Some(SHORT_SLICE_NS) => Preemption::Likely,
        _ => Preemption::Default,
    }
}

/// Returns whether a thread has a real-time or deadline policy, or `None` if it has exited.
pub fn is_real_time(tid: u32) -> Option<bool> {
    let policies = [libc::SCHED_FIFO, libc::SCHED_RR, libc::SCHED_DEADLINE];
    Some(policies.contains(&(attr_of(tid)?.sched_policy as i32)))
}

/// Waits for one of `signals`, which must be blocked, and consumes it. May return early.
pub fn wait_for_signal(signals: &SigSet, timeout: Option<Duration>) {
    let timeout = timeout.map(TimeSpec::from);
    let timeout = (timeout.as_ref()).map_or(std::ptr::null(), |it| it.as_ref());
    // SAFETY: The set is initialised, and the other two pointers are valid or null.
    unsafe { libc::sigtimedwait(signals.as_ref(), std::ptr::null_mut(), timeout) };
}
