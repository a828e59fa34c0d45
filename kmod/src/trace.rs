// SPDX-License-Identifier: GPL-2.0

//! Writes a trace (one ring slot) for the current task to this CPU's ring. IRQ or NMI context.
//!
//! ```text
//! | kernel frames | user frames from unwind tables | frame-pointer chain of the remainder |
//! ```
//!
//! The remainder is the part of the user stack that the tables could not unwind. The trace's
//! payload (its variable-length data) holds a stack copy of the remainder, for user space to
//! unwind. `abi::protocol` defines the write order.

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

/// Limit that leaves most of a trace's addresses for user frames.
const MAX_KERNEL_FRAMES: usize = 128;

/// The data that an overflow handler or tracepoint supplies for a sample.
pub(crate) struct SampleInput<'a> {
    /// The caller sets only the fields that do not come from the task or its stack.
    pub(crate) sample: SysprofSample,
    pub(crate) overflow: Option<&'a Overflow>,
    /// Empty unless the sample is a file read.
    pub(crate) file_path: &'a [u8],
}

/// Writes a trace of the current task, unless the session filters it out.
#[inline(always)]
pub(crate) fn record(rings: &Rings, context: &Context, input: SampleInput<'_>) -> Option<()> {
    let mut task = MaybeUninit::uninit();
    let task = context.task(&rings.namespace, &mut task);
    let is_idle_irq = || {
        let is_idle = input.overflow.is_some_and(|overflow| overflow.is_idle);
        is_idle && rings.options.idle_irqs && context.in_nested_irq()
    };
    let has_ids = task.pid > 0 && task.tid > 0;
    if !(has_ids || is_idle_irq()) || !rings.in_cgroup() {
        return None;
    }
    if input
        .overflow
        .is_some_and(|overflow| overflow.in_entry_code)
    {
        task.has_user_regs = false;
    }
    if arch::HAS_LINK_REGISTER && task.has_uretprobes {
        // On arm64, `bx` holds the link register.
        task.bx = context.restore_lr(task.bx, task.sp);
    }
    let cpu = rings.cpu(context.cpu())?;
    let ring = Ring::new(cpu.pages.words())?;
    // Only an NMI on this CPU can run between the load and the store, and it completes first.
    if cpu.is_writing.load(Relaxed) {
        ring.nested().fetch_add(1, Relaxed);
        return None;
    }
    cpu.is_writing.store(true, Relaxed);
    compiler_fence(SeqCst);
    let writer = Writer {
        rings,
        context,
        cpu,
        ring,
        task,
    };
    // Don't test the payload ring's size: with `CONFIG_PYTHON` it exists even if it is never used.
    let has_payloads = rings.options.stack_bytes != 0
        || !input.file_path.is_empty()
        || rings.interpreters.is_in_use();
    let wake = if !has_payloads && rings.unwinder.is_none() {
        writer.write::<true>(input)
    } else {
        writer.write::<false>(input)
    };
    cpu.is_writing.store(false, Release);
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
    /// The remainder is the entire user stack, so all of the sampled registers are valid for it.
    is_entire_stack: bool,
    /// Number of table-unwound frames before it in the trace.
    n_unwound: usize,
    /// The trace's `END_*` value if nothing remains.
    end: u8,
    /// Unwinding stopped for a transient reason: the rules for this code have not been uploaded
    /// yet, or the VMAs are being updated.
    is_transient: bool,
    wakes_consumer: bool,
}

impl Writer<'_> {
    /// Writes the trace, and returns whether to wake the ring's consumer. `IS_CHAIN_ONLY` selects a
    /// much shorter instantiation for traces that have no payload and use no unwind tables.
    #[inline(always)]
    fn write<const IS_CHAIN_ONLY: bool>(&self, input: SampleInput<'_>) -> bool {
        let Self { ring, task, .. } = *self;
        let options = &self.rings.options;
        let mut sample = input.sample;
        let mut claim = Claim::new(&ring, 0);
        let trace = ring.area.trace(claim.number);

        let n_kernel = match input.overflow {
            Some(overflow) if options.kernel_frames => {
                // `room` is the trace's whole address array.
                overflow.kernel_stack(trace.room(), MAX_KERNEL_FRAMES)
            }
            _ => 0,
        };
        let out = trace.room().get(n_kernel..).unwrap_or_default();
        let remainder = if IS_CHAIN_ONLY {
            self.entire_stack()
        } else {
            self.unwind(claim.number, sample.time, out)
        };

        let has_python = !IS_CHAIN_ONLY
            && self.rings.interpreters.is_in_use()
            && self.write_python(sample.time, &mut claim).is_some();
        if has_python {
            sample.flags |= abi::SAMPLE_PYTHON;
        }

        let stack_bytes = if remainder.regs.is_some() {
            options.stack_bytes
        } else {
            0
        };
        let has_payload = stack_bytes != 0 || !input.file_path.is_empty();
        let mut stack_copy: &[AtomicU64] = &[];
        if has_payload && !IS_CHAIN_ONLY {
            let payload = Payload {
                file_path: input.file_path,
                has_registers: options.registers && remainder.is_entire_stack && stack_bytes != 0,
                sp: remainder.regs.map_or(0, |regs| regs.sp),
                max_stack_bytes: stack_bytes,
                copy_both_ends: remainder.is_transient && stack_bytes != 0,
            };
            let copied = payload.write(self.context, task, ring, &mut claim);
            stack_copy = copied.prefix;
            if copied.gap != 0 {
                let mut summary = ring.unwind(claim.number);
                summary.stack_gap = copied.gap;
                ring.set_unwind(claim.number, &summary);
            }
            sample.stack_bytes = copied.words.wrapping_mul(8) as u32;
            sample.name_bytes = input.file_path.len() as u16;
            if payload.has_registers {
                sample.flags |= abi::SAMPLE_REGISTERS;
            }
        }

        if let Some(regs) = remainder.regs.or(user_regs(task)) {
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

        let (n_chain, end) = match &remainder.regs {
            Some(regs) => {
                let out = out.get(remainder.n_unwound..).unwrap_or_default();
                let stack =
                    user_stack::stack(self.context, task, regs, stack_copy, self.walk_buffer());
                stack.walk(regs, options.may_switch_stacks, out)
            }
            None => (0, remainder.end),
        };
        let n_addresses = n_kernel
            .wrapping_add(remainder.n_unwound)
            .wrapping_add(n_chain);
        // `END_FULL` means that the trace is full, so the stack is truncated.
        trace.set_header(task.pid, end == abi::END_FULL, n_addresses);
        ring.set_end(claim.number, end);
        claim.publish(&ring);
        self.passed_watermark(has_payload && !IS_CHAIN_ONLY || has_python)
            || remainder.wakes_consumer
    }

    #[inline(always)]
    fn write_python(&self, now: u64, claim: &mut Claim) -> Option<()> {
        let workspace = self
            .cpu
            .python_workspace
            .as_ref()
            .filter(|_| self.may_read_task())?;
        let interpreters = &self.rings.interpreters;
        interpreters.write(self.context, self.task, now, workspace, self.ring, claim)
    }

    /// Checked on every sample, because a process can gain privileges at any time.
    #[inline(always)]
    fn may_read_task(&self) -> bool {
        self.rings.creds.may_read_current(self.context)
    }

    #[inline(always)]
    fn walk_buffer(&self) -> &[AtomicU64] {
        self.cpu.walk_buffer.words()
    }

    #[inline(always)]
    fn entire_stack(&self) -> Remainder {
        Remainder {
            regs: user_regs(self.task),
            is_entire_stack: true,
            n_unwound: 0,
            end: abi::END_NO_USER_STACK,
            is_transient: false,
            wakes_consumer: false,
        }
    }

    /// Unwinds into `out` with the session's tables, if any, and returns the remainder.
    #[inline(always)]
    fn unwind(&self, number: u64, now: u64, out: &[AtomicU64]) -> Remainder {
        let entire = self.entire_stack();
        let (Some(unwinder), Some(state)) = (&self.rings.unwinder, &self.cpu.unwind_state) else {
            return entire;
        };
        let unwound = match entire.regs {
            Some(regs) if !regs.is_32_bit && self.may_read_task() => {
                unwinder.unwind(self.context, state, self.task, now, self.walk_buffer(), out)
            }
            _ => None,
        };
        let Some(Unwound {
            mut summary,
            resume_frame,
            needs_restart,
            wakes_consumer,
        }) = unwound
        else {
            self.ring.set_unwind(number, &SysprofUnwind::default());
            return entire;
        };
        let compares_unwinders = self.rings.options.compares_unwinders;
        if needs_restart && !compares_unwinders {
            summary.n_unwound = 0;
        }
        self.ring.set_unwind(number, &summary);
        let is_entire_stack =
            compares_unwinders || resume_frame.is_some() && summary.n_unwound == 0;
        Remainder {
            regs: if is_entire_stack {
                entire.regs
            } else {
                resume_frame.map(UserRegs::from)
            },
            is_entire_stack,
            n_unwound: summary.n_unwound.into(),
            end: if summary.end == abi::UNWIND_FULL {
                abi::END_FULL
            } else {
                abi::END_OF_CHAIN
            },
            is_transient: matches!(summary.end, abi::UNWIND_NO_TABLE | abi::UNWIND_BUSY),
            wakes_consumer,
        }
    }

    /// Returns whether a quarter of the slots or payload bytes were written since the last
    /// watermark wake-up. The other three quarters give the consumer time to respond.
    #[inline(always)]
    fn passed_watermark(&self, has_payload: bool) -> bool {
        let Self { ring, cpu, .. } = self;
        let new_bytes = || {
            ring.reserved()
                .get()
                .wrapping_sub(cpu.reserved_at_wakeup.get())
        };
        let wake = ring.produced().get() % (Ring::SLOTS / 4) == 0
            || has_payload && new_bytes() > ring.capacity() / 4;
        if wake {
            cpu.reserved_at_wakeup.set(ring.reserved().get());
        }
        wake
    }
}
