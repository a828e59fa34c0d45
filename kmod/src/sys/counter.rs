// SPDX-License-Identifier: GPL-2.0

//! Safe wrapper for in-kernel perf counters (`perf_event`s) with a Rust overflow handler.

use core::ops::Deref;
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use kernel::prelude::*;
use kernel::sync::Arc;

use super::context::Context;
use super::layout::assert_layout;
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
    fn sysprof_counter_reset_throttle(event: *mut c_void);
    safe fn sysprof_current_has_counter(callback: *const c_void) -> bool;
    fn sysprof_kernel_stack(regs: *mut c_void, out: *mut u64, capacity: usize, max: usize)
        -> usize;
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
    pub(crate) enable_on_exec: bool,
    /// Sample the idle task too (`cpu-clock` and `task-clock` only).
    pub(crate) samples_idle: bool,
}

assert_layout!(Attr = counter_attr: config period kind is_frequency inherit enable_on_exec samples_idle);

/// `struct sysprof_overflow`.
///
/// # Invariants
///
/// `event` and `regs` are the arguments of the running overflow handler.
#[repr(C)]
pub(crate) struct Overflow {
    event: *mut c_void,
    regs: *mut c_void,
    pub(crate) period: u64,
    pub(crate) data_address: u64,
    pub(crate) in_kernel: bool,
    /// Perf has throttled the counter until the next tick.
    pub(crate) throttled: bool,
    /// The idle task is current, though the CPU may be handling an IRQ.
    pub(crate) is_idle: bool,
    /// An NMI hit the kernel's entry or exit code, where the user `pt_regs` may be stale.
    pub(crate) in_entry_code: bool,
    /// The interrupt caused a KVM guest exit.
    pub(crate) in_guest: bool,
}

assert_layout!(Overflow = overflow: event regs period data_address in_kernel throttled is_idle in_entry_code in_guest);

impl Overflow {
    /// Sets the time until a `cpu-clock` or `task-clock` event's next overflow.
    pub(crate) fn set_interval(&self, nanoseconds: u64) {
        // SAFETY: The event is alive by the invariant, and only this CPU is using the field.
        unsafe { sysprof_counter_set_period(self.event, nanoseconds) };
    }

    /// Resets the overflow count that perf throttles by, as a tick would.
    pub(crate) fn reset_throttle(&self) {
        // SAFETY: As in `set_interval`.
        unsafe { sysprof_counter_reset_throttle(self.event) };
    }

    /// Writes up to `max` frames of the interrupted kernel stack, innermost first, and returns
    /// their count. May overwrite the rest of `out`.
    pub(crate) fn kernel_stack(&self, out: &[AtomicU64], max: usize) -> usize {
        if !self.in_kernel || !(1..=out.len()).contains(&max) {
            return 0;
        }
        let words = out.as_ptr().cast_mut().cast();
        // SAFETY: `regs` is valid by the invariant, and is from kernel mode. `out` holds at least
        // `max` atomics, which are writable through a shared reference. `max` is at least 1, which
        // covers the one word that is always written.
        unsafe { sysprof_kernel_stack(self.regs, words, out.len(), max) }
    }
}

pub(crate) trait Handler: Send + Sync + 'static {
    /// Runs with IRQs off, and possibly in an NMI (hardware events) or under scheduler locks
    /// (context switches).
    fn overflow(&self, context: &Context, overflow: &Overflow);

    /// Receives a hardware counter's enabled and running nanoseconds just before its release.
    fn add_times(&self, _enabled: u64, _running: u64) {}
}

/// `struct sysprof_callback`.
#[repr(C)]
struct CallbackHeader {
    overflow: unsafe extern "C" fn(*const c_void, *const c_void),
}

assert_layout!(CallbackHeader = callback: overflow);

/// A handler, prefixed with the header that the C glue expects.
#[repr(C)]
pub(crate) struct Callback<H> {
    header: CallbackHeader,
    handler: H,
    /// Set once a non-clock software counter has used this callback.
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

    /// Returns whether the current task has or inherited an enabled counter with this callback.
    pub(crate) fn is_on_current(&self) -> bool {
        sysprof_current_has_counter(ptr::from_ref(self).cast())
    }

    /// # Safety
    ///
    /// Must be called only from perf's overflow handler, with a valid `Self` and `Overflow`.
    unsafe extern "C" fn overflow(this: *const c_void, overflow: *const c_void) {
        // SAFETY: The caller guarantees that both are valid.
        let (this, overflow) = unsafe { (&*this.cast::<Self>(), &*overflow.cast::<Overflow>()) };
        // SAFETY: IRQs are disabled, by perf or else by the guard in `compat.h`.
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
/// `event` is a kernel counter owned by this value, with `callback` as its handler context. So no
/// overflow outlives the handler or anything that the handler owns.
pub(crate) struct Counter<H: Handler> {
    event: Handle,
    is_hardware: bool,
    callback: Arc<Callback<H>>,
}

impl<H: Handler> Counter<H> {
    /// Creates a per-CPU counter. Fails with `ENODEV` if the CPU is offline.
    pub(crate) fn on_cpu(attr: &Attr, cpu: usize, callback: &Arc<Callback<H>>) -> Result<Self> {
        Self::new(attr, c_int::try_from(cpu)?, None, callback)
    }

    /// Creates a per-thread counter. Fails with `ESRCH` if the thread has exited.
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
        // SAFETY: The task is null or alive, perf checks `cpu`, and `Self` keeps `callback` alive.
        let event = unsafe { sysprof_counter_new(attr, cpu, task, Arc::as_ptr(callback).cast()) };
        // INVARIANT: `Handle::new` rejects an `ERR_PTR`.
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
        // SAFETY: `self` owns the event by the invariant. Perf removes it and its inherited events
        // on their own CPUs with IRQs disabled, so no handler is running afterwards. On kernels
        // where one may be, `Callback::drop` waits for it.
        unsafe { sysprof_counter_free(self.event.as_ptr()) };
    }
}
