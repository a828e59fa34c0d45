// SPDX-License-Identifier: GPL-2.0

//! Perf's in-kernel counters, with an overflow handler of our own.

use core::ops::Deref;
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use kernel::prelude::*;
use kernel::sync::Arc;

use super::context::Context;
use super::layout::mirrors;
use super::target::Thread;
use super::{compat, Handle};
use crate::abi::KIND_SOFTWARE;

/// `PERF_COUNT_SW_CPU_CLOCK`.
pub(crate) const CPU_CLOCK: u64 = 0;
/// `PERF_COUNT_SW_TASK_CLOCK`.
pub(crate) const TASK_CLOCK: u64 = 1;
/// `PERF_COUNT_SW_DUMMY`, which never fires.
pub(crate) const DUMMY: u64 = 9;

unsafe extern "C" {
    fn sysprof_counter_new(
        attr: &Attr,
        cpu: c_int,
        task: *mut c_void,
        callback: *const c_void,
    ) -> *mut c_void;
    fn sysprof_counter_times(event: *mut c_void, enabled: &mut u64, running: &mut u64);
    fn sysprof_counter_free(event: *mut c_void);
    fn sysprof_counter_set_period(event: *mut c_void, nanoseconds: u64);
    fn sysprof_counter_restart_rate_limit(event: *mut c_void);
    safe fn sysprof_current_has_counter(callback: *const c_void) -> bool;
    fn sysprof_kernel_stack(regs: *mut c_void, out: *mut u64, room: usize, most: usize) -> usize;
}

/// `struct sysprof_counter_attr`: the fields of `perf_event_attr` that vary.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Attr {
    pub(crate) config: u64,
    pub(crate) period: u64,
    pub(crate) kind: u32,
    pub(crate) is_frequency: bool,
    pub(crate) inherit: bool,
    pub(crate) on_exec: bool,
    /// A clock calls its handler in the idle task too.
    pub(crate) when_idle: bool,
}

mirrors!(Attr = counter_attr: config period kind is_frequency inherit on_exec when_idle);

/// `struct sysprof_overflow`.
///
/// # Invariants
///
/// `event` and `regs` are the arguments of the overflow handler that is running.
#[repr(C)]
pub(crate) struct Overflow {
    event: *mut c_void,
    regs: *mut c_void,
    pub(crate) period: u64,
    pub(crate) address: u64,
    pub(crate) in_kernel: bool,
    /// Perf has stopped the counter until the next tick.
    pub(crate) throttled: bool,
    /// The CPU has no task to run, though it may be serving an interrupt.
    pub(crate) is_idle: bool,
    /// An NMI has hit the kernel's entry or exit code, where the saved user registers may be stale.
    pub(crate) in_entry: bool,
    /// The interrupt made a KVM guest exit.
    pub(crate) in_guest: bool,
}

mirrors!(Overflow = overflow: event regs period address in_kernel throttled is_idle in_entry in_guest);

impl Overflow {
    /// Sets the time to a clock's next overflow.
    pub(crate) fn set_interval(&self, nanoseconds: u64) {
        // SAFETY: The event is alive by the invariant, and only its own CPU uses this field now.
        unsafe { sysprof_counter_set_period(self.event, nanoseconds) };
    }

    /// Makes perf count this counter's overflows from zero again, as a tick would.
    pub(crate) fn restart_rate_limit(&self) {
        // SAFETY: As in `set_interval`.
        unsafe { sysprof_counter_restart_rate_limit(self.event) };
    }

    /// Writes up to `most` frames of the interrupted kernel stack, innermost first, and returns how
    /// many. The rest of `out` may be overwritten.
    pub(crate) fn kernel_stack(&self, out: &[AtomicU64], most: usize) -> usize {
        if !self.in_kernel || !(1..=out.len()).contains(&most) {
            return 0;
        }
        let words = out.as_ptr().cast_mut().cast();
        // SAFETY: The registers are alive by the invariant and are the kernel's. `out` has room for
        // `most` words, which is at least the one that is always written, and may be written when
        // shared.
        unsafe { sysprof_kernel_stack(self.regs, words, out.len(), most) }
    }
}

pub(crate) trait Handler: Send + Sync + 'static {
    /// Runs with interrupts off: in an NMI for a hardware event, and under the scheduler's locks
    /// for a context switch.
    fn overflow(&self, context: &Context, overflow: &Overflow);

    /// Takes a hardware counter's nanoseconds enabled and running, just before it is released.
    fn add_times(&self, _enabled: u64, _running: u64) {}
}

/// `struct sysprof_callback`.
#[repr(C)]
struct CallbackHeader {
    overflow: unsafe extern "C" fn(*const c_void, *const c_void),
}

mirrors!(CallbackHeader = callback: overflow);

/// A handler behind the header that C expects.
#[repr(C)]
pub(crate) struct Callback<H> {
    header: CallbackHeader,
    handler: H,
    /// A counter of software events, other than a clock's ticks, has had this callback.
    has_software_events: AtomicBool,
}

impl<H> Drop for Callback<H> {
    fn drop(&mut self) {
        if *self.has_software_events.get_mut() {
            compat::wait_for_software_handlers();
        }
    }
}

impl<H: Handler> Callback<H> {
    pub(crate) fn new(handler: H) -> Result<Arc<Self>> {
        Ok(Arc::new(
            Self {
                header: CallbackHeader {
                    overflow: Self::overflow,
                },
                handler,
                has_software_events: AtomicBool::new(false),
            },
            GFP_KERNEL,
        )?)
    }

    /// Whether the running task has an enabled counter with this callback, its own or inherited.
    pub(crate) fn follows_current(&self) -> bool {
        sysprof_current_has_counter(ptr::from_ref(self).cast())
    }

    /// # Safety
    ///
    /// Only for perf's overflow handler to call, with a live `Self` and `Overflow`.
    unsafe extern "C" fn overflow(this: *const c_void, overflow: *const c_void) {
        // SAFETY: The caller vouches for both.
        let (this, overflow) = unsafe { (&*this.cast::<Self>(), &*overflow.cast::<Overflow>()) };
        // SAFETY: Perf runs overflow handlers with interrupts off, or else `compat.h` has.
        this.handler
            .overflow(&unsafe { Context::assume() }, overflow);
    }
}

impl<H> Deref for Callback<H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.handler
    }
}

/// A running counter.
///
/// # Invariants
///
/// `event` is a kernel counter that this value owns, and its context is `callback`. So no call of
/// the handler outlives the handler, or whatever it holds.
pub(crate) struct Counter<H: Handler> {
    event: Handle,
    is_hardware: bool,
    callback: Arc<Callback<H>>,
}

impl<H: Handler> Counter<H> {
    /// Counts on one CPU. Fails with `ENODEV` if that is offline.
    pub(crate) fn on_cpu(attr: &Attr, cpu: usize, callback: &Arc<Callback<H>>) -> Result<Self> {
        Self::new(attr, c_int::try_from(cpu)?, None, callback)
    }

    /// Counts for one thread. Fails with `ESRCH` if that has ended.
    pub(crate) fn on_thread(
        attr: &Attr,
        thread: &Thread,
        callback: &Arc<Callback<H>>,
    ) -> Result<Self> {
        Self::new(attr, -1, Some(thread), callback)
    }

    fn new(
        attr: &Attr,
        cpu: c_int,
        thread: Option<&Thread>,
        callback: &Arc<Callback<H>>,
    ) -> Result<Self> {
        let task = thread.map_or(ptr::null_mut(), |thread| thread.0.as_ptr());
        if attr.kind == KIND_SOFTWARE && !matches!(attr.config, CPU_CLOCK | TASK_CLOCK | DUMMY) {
            callback.has_software_events.store(true, Relaxed);
        }
        // SAFETY: The task is null or alive, perf checks the CPU's number, and the callback is kept
        // alive below.
        let event = unsafe { sysprof_counter_new(attr, cpu, task, Arc::as_ptr(callback).cast()) };
        // INVARIANT: `Handle::new` refuses an error.
        Ok(Self {
            event: Handle::new(event, EINVAL)?,
            is_hardware: attr.kind != KIND_SOFTWARE,
            callback: callback.clone(),
        })
    }
}

impl<H: Handler> Drop for Counter<H> {
    fn drop(&mut self) {
        if self.is_hardware {
            let (mut enabled, mut running) = (0, 0);
            // SAFETY: The event is alive by the invariant.
            unsafe { sysprof_counter_times(self.event.as_ptr(), &mut enabled, &mut running) };
            self.callback.add_times(enabled, running);
        }
        // SAFETY: The event is ours by the invariant. Perf removes it and its inherited copies on
        // the CPUs where they run, with interrupts off, so no handler is running afterwards.
        // On kernels where one may be, the callback waits for it when it is dropped.
        unsafe { sysprof_counter_free(self.event.as_ptr()) };
    }
}
