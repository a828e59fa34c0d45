// SPDX-License-Identifier: GPL-2.0

//! The classic (sysprof 1.x) ring: one `SysprofMmapArea` that the hrtimers of all CPUs write to.

use core::mem::MaybeUninit;
use core::sync::atomic::{fence, AtomicU64, Ordering::*};

use kernel::prelude::*;
use kernel::sync::Arc;

use crate::abi::{Area, Trace, AREA_WORDS, END_FULL, KERNEL_MARKER, N_TRACES, TRACE_WORDS};
use crate::fp_walk::Stack;
use crate::limits::Charge;
use crate::per_cpu::PerCpuCounters;
use crate::readiness::PollReadiness;
use crate::sys::context::Context;
use crate::sys::counter::{Attr, Callback, Handler, Overflow, CPU_CLOCK};
use crate::sys::pages::{Page, Pages};
use crate::sys::spinlock::RawSpinLock;
use crate::sys::target::Namespace;
use crate::sys::{hotplug, waker::Waker};
use crate::user_stack::{read_stack, user_regs, WALK_BUFFER_WORDS};
use crate::{abi, timer};

/// Size of each CPU's scratch area: a trace (one ring slot) and the walker's read buffer. The stack
/// is walked into this area, so that the lock is held only to copy the finished trace.
const SCRATCH_WORDS: usize = TRACE_WORDS + WALK_BUFFER_WORDS;

/// The `rate` module parameter, in Hz per CPU.
static RATE: AtomicU64 = AtomicU64::new(0);

/// Must be called before the device can be opened.
pub(crate) fn set_rate(rate: u64) {
    RATE.store(rate, Relaxed);
}

pub(crate) struct ClassicRing {
    pub(crate) readiness: PollReadiness,
    pub(crate) namespace: Namespace,
    area: Pages,
    scratch: Pages,
    /// Protects writes to `area` and `produced`.
    lock: RawSpinLock,
    produced: AtomicU64,
    throttled: AtomicU64,
    period: u64,
    _memory: Charge,
}

/// The per-CPU timers of a classic session. Dropping this stops sampling.
pub(crate) struct ClassicSampler {
    _counters: PerCpuCounters<ClassicRing>,
    _rate: Charge,
}

impl ClassicRing {
    pub(crate) fn new() -> Result<Arc<Callback<Self>>> {
        let rate = RATE.load(Relaxed);
        let scratch_bytes = hotplug::nr_cpu_ids() * SCRATCH_WORDS * 8;
        Callback::new(Self {
            _memory: Charge::memory((AREA_WORDS * 8 + scratch_bytes) as u64)?,
            readiness: PollReadiness::new(Arc::new(Waker::new()?, GFP_KERNEL)?),
            namespace: Namespace::current()?,
            area: Pages::new(AREA_WORDS * 8)?,
            scratch: Pages::new(scratch_bytes)?,
            lock: RawSpinLock::new()?,
            produced: AtomicU64::new(0),
            throttled: AtomicU64::new(0),
            period: timer::NSEC_PER_SEC.checked_div(rate).ok_or(EINVAL)?,
        })
    }

    pub(crate) fn start(ring: &Arc<Callback<Self>>) -> Result<ClassicSampler> {
        // The spinlock is safe to take because an hrtimer's handler never runs in an NMI.
        let attr = Attr {
            kind: abi::KIND_SOFTWARE,
            config: CPU_CLOCK,
            period: timer::first_interval(ring.period),
            ..Attr::default()
        };
        Ok(ClassicSampler {
            _rate: Charge::rate(RATE.load(Relaxed))?,
            _counters: PerCpuCounters::start(attr, ring.clone(), |_| true)?,
        })
    }

    pub(crate) fn page(&self, index: usize) -> Option<Page<'_>> {
        self.area.page(index)
    }

    pub(crate) fn produced(&self) -> u64 {
        self.produced.load(Relaxed)
    }

    pub(crate) fn throttled(&self) -> u64 {
        self.throttled.load(Relaxed)
    }

    /// Copies the oldest surviving trace numbered `next` or later, and advances `next` past it.
    pub(crate) fn read_next(&self, next: &AtomicU64, into: Trace<'_>) -> Option<()> {
        let area = Area::new(self.area.words())?;
        self.lock.with(|| {
            let produced = self.produced();
            let number = next
                .load(Relaxed)
                .max(produced.saturating_sub(N_TRACES as u64));
            (number < produced).then(|| {
                into.copy_from(area.trace(number));
                next.store(number + 1, Relaxed);
            })
        })
    }

    /// Records a trace of the current task. Runs in IRQ context.
    fn sample(&self, context: &Context, in_kernel: bool) -> Option<()> {
        let mut task = MaybeUninit::uninit();
        let task = context.task(&self.namespace, &mut task);
        if task.pid <= 0 {
            return None;
        }
        let scratch = self
            .scratch
            .words()
            .chunks_exact(SCRATCH_WORDS)
            .nth(context.cpu())?;
        let trace = Trace::new(scratch)?;
        // In place of kernel frames, a kernel-mode trace starts with one marker address.
        // `room` is the trace's whole address array.
        let (marker, out) = trace.room().split_at_checked(usize::from(in_kernel))?;
        marker
            .iter()
            .for_each(|word| word.store(KERNEL_MARKER, Relaxed));
        let buffer = scratch.get(TRACE_WORDS..)?;
        let stack = Stack::new(0, &[], buffer, |address, into| {
            read_stack(context, task, address, into)
        });
        let walked = user_regs(task).map(|regs| stack.walk(&regs, false, out));
        let (count, end) = walked.unwrap_or_default();
        // `END_FULL` means that the trace is full, so the stack is truncated.
        trace.set_header(task.pid, end == END_FULL, marker.len() + count);

        let area = Area::new(self.area.words())?;
        self.lock.with(|| {
            let number = self.produced();
            area.trace(number).copy_from(trace);
            let produced = number.wrapping_add(1);
            self.produced.store(produced, Relaxed);
            // A consumer that sees the new `head` must also see the completed slot.
            fence(Release);
            area.head().store(produced % N_TRACES as u64, Relaxed);
        });
        self.readiness.set();
        Some(())
    }
}

impl Handler for ClassicRing {
    fn overflow(&self, context: &Context, overflow: &Overflow) {
        let start = context.now();
        self.sample(context, overflow.in_kernel);
        if timer::rearm(context, overflow, self.period, start) || overflow.throttled {
            self.throttled.fetch_add(1, Relaxed);
        }
    }
}
