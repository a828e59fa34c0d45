// SPDX-License-Identifier: GPL-2.0

//! Writes a trace (one ring slot) for the current task to this CPU's ring. IRQ or NMI context.
//!
//! ```text
//! | kernel frames | user frames from unwind tables | frame-pointer chain of the remainder |
//! ```
//!
//! The payload holds a dump of the remainder's stack. `abi::protocol` defines the write order.

use core::mem::MaybeUninit;
use core::sync::atomic::{compiler_fence, AtomicU64, Ordering::*};

use crate::abi::protocol::{Claim, Shared, Word};
use crate::abi::{self, Ring, SysprofSample, SysprofUnwind};
use crate::arch;
use crate::fp_walk::UserRegs;
use crate::rings::{CpuRing, Rings};
use crate::sys::context::{Context, Task};
use crate::sys::counter::Overflow;
use crate::uretprobe::Uretprobes;
use crate::user_stack::{self, user_regs, Payload, Unwound};

/// Leaves most of a trace for user frames.
const MAX_KERNEL_FRAMES: usize = 128;

/// The data that an overflow handler or tracepoint supplies for a sample.
pub(crate) struct SampleInput<'a> {
    /// Has the fields that do not come from the task or its stack.
    pub(crate) sample: SysprofSample,
    pub(crate) overflow: Option<&'a Overflow>,
    pub(crate) name: &'a [u8],
}

/// Writes a trace of the current task, unless the session filters it out.
#[inline(always)]
pub(crate) fn record(rings: &Rings, context: &Context, input: SampleInput<'_>) -> Option<()> {
    let mut task = MaybeUninit::uninit();
    let task = context.task(&rings.namespace, &mut task);
    let is_idle_irq = || {
        let is_idle = input.overflow.is_some_and(|overflow| overflow.is_idle);
        is_idle && rings.options.interrupts && context.in_nested_irq()
    };
    let has_ids = task.pid > 0 && task.tid > 0;
    if !(has_ids || is_idle_irq()) || !rings.in_cgroup() {
        return None;
    }
    if input.overflow.is_some_and(|overflow| overflow.in_entry) {
        task.has_user_regs = false;
    }
    if arch::HAS_LINK_REGISTER && task.has_uretprobes {
        task.bx = context.restore_lr(task.bx, task.sp);
    }
    let cpu = rings.cpu(context.cpu())?;
    let ring = Ring::new(cpu.pages.words())?;
    // Only an NMI on this CPU can run between the load and the store, and it completes first.
    if cpu.busy.load(Relaxed) {
        ring.nested().fetch_add(1, Relaxed);
        return None;
    }
    cpu.busy.store(true, Relaxed);
    compiler_fence(SeqCst);
    let writer = Writer {
        rings,
        context,
        cpu,
        ring,
        task,
    };
    // A session with `CONFIG_PYTHON` has a payload ring even if it never uses it.
    let has_payloads =
        rings.options.stack_bytes != 0 || !input.name.is_empty() || rings.interpreters.is_in_use();
    let wake = if !has_payloads && rings.unwinder.is_none() {
        writer.write::<true>(input)
    } else {
        writer.write::<false>(input)
    };
    cpu.busy.store(false, Release);
    if wake {
        rings.readiness.set();
    }
    Some(())
}

/// Exclusive write access to one CPU's ring.
struct Writer<'a> {
    rings: &'a Rings,
    context: &'a Context,
    cpu: &'a CpuRing,
    ring: Ring<'a>,
    task: &'a Task,
}

/// The part of a user stack that the unwind tables did not cover.
struct Remainder {
    /// Registers of its innermost frame, or `None` if nothing remains.
    regs: Option<UserRegs>,
    /// It starts at the sampled frame, so the full register set is valid.
    from_sample: bool,
    /// Number of table-unwound frames before it in the trace.
    n_unwound: usize,
    /// The trace's `END_*` value if nothing remains.
    end: u8,
    /// Unwinding stopped for a transient reason: a missing table page or a VMA update.
    is_transient: bool,
    wakes_reader: bool,
}

impl Writer<'_> {
    /// Writes the trace, and returns whether to wake the reader. `IS_PLAIN` selects a much shorter
    /// instantiation for traces that have no payload and use no unwind tables.
    #[inline(always)]
    fn write<const IS_PLAIN: bool>(&self, input: SampleInput<'_>) -> bool {
        let Self { ring, task, .. } = *self;
        let options = &self.rings.options;
        let mut sample = input.sample;
        let mut claim = Claim::new(&ring, 0);
        let trace = ring.area.trace(claim.number);

        let n_kernel = match input.overflow {
            Some(overflow) if options.kernel_frames => {
                overflow.kernel_stack(trace.room(), MAX_KERNEL_FRAMES)
            }
            _ => 0,
        };
        let out = trace.room().get(n_kernel..).unwrap_or_default();
        let rest = if IS_PLAIN {
            self.full_stack()
        } else {
            self.unwind(claim.number, sample.time, out)
        };

        let has_python = !IS_PLAIN
            && self.rings.interpreters.is_in_use()
            && self.write_python(sample.time, &mut claim).is_some();
        if has_python {
            sample.flags |= abi::SAMPLE_PYTHON;
        }

        let stack_bytes = if rest.regs.is_some() {
            options.stack_bytes
        } else {
            0
        };
        let has_payload = stack_bytes != 0 || !input.name.is_empty();
        let mut copy: &[AtomicU64] = &[];
        if has_payload && !IS_PLAIN {
            let payload = Payload {
                name: input.name,
                has_registers: options.registers && rest.from_sample && stack_bytes != 0,
                sp: rest.regs.map_or(0, |regs| regs.sp),
                max_stack_bytes: stack_bytes,
                dump_both_ends: rest.is_transient && stack_bytes != 0,
            };
            let copied = payload.write(self.context, task, ring, &mut claim);
            copy = copied.prefix;
            if copied.gap != 0 {
                let mut summary = ring.unwind(claim.number);
                summary.stack_gap = copied.gap;
                ring.set_unwind(claim.number, &summary);
            }
            sample.stack_bytes = copied.words.wrapping_mul(8) as u32;
            sample.name_bytes = input.name.len() as u16;
            if payload.has_registers {
                sample.flags |= abi::SAMPLE_REGISTERS;
            }
        }

        if let Some(regs) = rest.regs.or(user_regs(task)) {
            sample.sp = regs.sp;
            sample.bp = regs.bp;
            sample.bx = regs.bx;
            if regs.is_32_bit {
                sample.flags |= abi::SAMPLE_32_BIT;
            }
        }
        if input.overflow.is_none() && !task.in_syscall {
            sample.flags |= abi::SAMPLE_IN_FAULT;
        }
        sample.tid = task.tid as u32;
        sample.n_kernel = n_kernel as u16;
        sample.payload = claim.payload;
        ring.set_sample(claim.number, &sample);

        let (n_chain, end) = match &rest.regs {
            Some(regs) => {
                let out = out.get(rest.n_unwound..).unwrap_or_default();
                let stack = user_stack::stack(self.context, task, regs, copy, self.window());
                stack.walk(regs, options.switches_stacks, out)
            }
            None => (0, rest.end),
        };
        let n_addresses = n_kernel.wrapping_add(rest.n_unwound).wrapping_add(n_chain);
        trace.set_header(task.pid, end == abi::END_FULL, n_addresses);
        ring.set_end(claim.number, end);
        claim.publish(&ring);
        self.passed_watermark(has_payload && !IS_PLAIN || has_python) || rest.wakes_reader
    }

    #[inline(always)]
    fn write_python(&self, now: u64, claim: &mut Claim) -> Option<()> {
        let workspace = self.cpu.python.as_ref().filter(|_| self.may_read_task())?;
        let interpreters = &self.rings.interpreters;
        interpreters.write(self.context, self.task, now, workspace, self.ring, claim)
    }

    /// Checked on every sample, because a process can gain privileges at any time.
    #[inline(always)]
    fn may_read_task(&self) -> bool {
        self.rings.creds.may_read_current(self.context)
    }

    #[inline(always)]
    fn window(&self) -> &[AtomicU64] {
        self.cpu.window.words()
    }

    #[inline(always)]
    fn full_stack(&self) -> Remainder {
        Remainder {
            regs: user_regs(self.task),
            from_sample: true,
            n_unwound: 0,
            end: abi::END_NO_USER_STACK,
            is_transient: false,
            wakes_reader: false,
        }
    }

    /// Unwinds into `out` with the session's tables, if any, and returns the remainder.
    #[inline(always)]
    fn unwind(&self, number: u64, now: u64, out: &[AtomicU64]) -> Remainder {
        let full = self.full_stack();
        let (Some(unwinder), Some(state)) = (&self.rings.unwinder, &self.cpu.unwinding) else {
            return full;
        };
        let unwound = match full.regs {
            Some(regs) if !regs.is_32_bit && self.may_read_task() => {
                unwinder.unwind(self.context, state, self.task, now, self.window(), out)
            }
            _ => None,
        };
        let Some(Unwound {
            mut summary,
            rest,
            needs_restart,
            wakes_reader,
        }) = unwound
        else {
            self.ring.set_unwind(number, &SysprofUnwind::default());
            return full;
        };
        let compares = self.rings.options.compares;
        if needs_restart && !compares {
            summary.n_unwound = 0;
        }
        self.ring.set_unwind(number, &summary);
        let from_sample = compares || rest.is_some() && summary.n_unwound == 0;
        Remainder {
            regs: if from_sample {
                full.regs
            } else {
                rest.map(UserRegs::from)
            },
            from_sample,
            n_unwound: summary.n_unwound.into(),
            end: if summary.end == abi::UNWIND_FULL {
                abi::END_FULL
            } else {
                abi::END_OF_CHAIN
            },
            is_transient: matches!(summary.end, abi::UNWIND_NO_TABLE | abi::UNWIND_BUSY),
            wakes_reader,
        }
    }

    /// Returns whether a quarter of the slots or payload bytes were written since the last
    /// watermark wake-up. The other three quarters give the reader time to respond.
    #[inline(always)]
    fn passed_watermark(&self, has_payload: bool) -> bool {
        let Self { ring, cpu, .. } = self;
        let new_bytes = || ring.reserved().get().wrapping_sub(cpu.last_wakeup.get());
        let wake = ring.produced().get() % (Ring::SLOTS / 4) == 0
            || has_payload && new_bytes() > ring.capacity() / 4;
        if wake {
            cpu.last_wakeup.set(ring.reserved().get());
        }
        wake
    }
}
