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
use crate::rings::{CpuRing, Rings};
use crate::sys::context::{Context, Task};
use crate::sys::counter::Overflow;
use crate::uretprobe::Uretprobes;
use crate::user_stack::{self, user_regs, Payload, Unwound};
use crate::walk::UserRegs;

/// Leaves most of a trace for user frames.
const MAX_KERNEL_FRAMES: usize = 128;

/// The data that an overflow handler or tracepoint supplies for a sample.
pub(crate) struct Cause<'a> {
    /// Has the fields that do not come from the task or its stack.
    pub(crate) sample: SysprofSample,
    pub(crate) overflow: Option<&'a Overflow>,
    pub(crate) name: &'a [u8],
}

/// Writes a trace of the current task, unless the session filters it out.
#[inline(always)]
pub(crate) fn record(rings: &Rings, context: &Context, cause: Cause<'_>) -> Option<()> {
    let mut task = MaybeUninit::uninit();
    let task = context.task(&rings.namespace, &mut task);
    let is_interrupt_work = || {
        let is_idle = cause.overflow.is_some_and(|overflow| overflow.is_idle);
        is_idle && rings.shape.interrupts && context.interrupted_an_interrupt()
    };
    let has_ids = task.pid > 0 && task.tid > 0;
    if !(has_ids || is_interrupt_work()) || !rings.wants_current() {
        return None;
    }
    if cause.overflow.is_some_and(|overflow| overflow.in_entry) {
        task.has_user_regs = false;
    }
    if arch::HAS_LINK_REGISTER && task.has_uretprobes {
        task.bx = context.restore_link(task.bx, task.sp);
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
        rings.shape.stack_bytes != 0 || !cause.name.is_empty() || rings.interpreters.is_in_use();
    let is_due = if !has_payloads && rings.unwinder.is_none() {
        writer.write::<true>(cause)
    } else {
        writer.write::<false>(cause)
    };
    cpu.busy.store(false, Release);
    if is_due {
        rings.signal.raise();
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
struct Rest {
    /// Registers of its innermost frame, or `None` if nothing remains.
    regs: Option<UserRegs>,
    /// It starts at the sampled frame, so the full register set is valid.
    is_whole: bool,
    /// Number of table-unwound frames before it in the trace.
    n_unwound: usize,
    /// The trace's `END_*` value if nothing remains.
    end: u8,
    /// Unwinding stopped for a transient reason: a missing table page or a VMA update.
    awaits_rows: bool,
    wakes_reader: bool,
}

impl Writer<'_> {
    /// Writes the trace, and returns whether to wake the reader. `IS_PLAIN` selects a much shorter
    /// instantiation for traces that have no payload and use no unwind tables.
    #[inline(always)]
    fn write<const IS_PLAIN: bool>(&self, cause: Cause<'_>) -> bool {
        let Self { ring, task, .. } = *self;
        let shape = &self.rings.shape;
        let mut sample = cause.sample;
        let mut claim = Claim::new(&ring, 0);
        let trace = ring.area.trace(claim.number);

        let n_kernel = match cause.overflow {
            Some(overflow) if shape.kernel_frames => {
                overflow.kernel_stack(trace.room(), MAX_KERNEL_FRAMES)
            }
            _ => 0,
        };
        let room = trace.room().get(n_kernel..).unwrap_or_default();
        let rest = if IS_PLAIN {
            self.whole_stack()
        } else {
            self.unwind(claim.number, sample.time, room)
        };

        let has_python = !IS_PLAIN
            && self.rings.interpreters.is_in_use()
            && self.write_python(sample.time, &mut claim).is_some();
        if has_python {
            sample.flags |= abi::SAMPLE_PYTHON;
        }

        let stack_bytes = if rest.regs.is_some() {
            shape.stack_bytes
        } else {
            0
        };
        let has_payload = stack_bytes != 0 || !cause.name.is_empty();
        let mut copy: &[AtomicU64] = &[];
        if has_payload && !IS_PLAIN {
            let payload = Payload {
                name: cause.name,
                has_registers: shape.registers && rest.is_whole && stack_bytes != 0,
                sp: rest.regs.map_or(0, |regs| regs.sp),
                max_stack_bytes: stack_bytes,
                wants_both_ends: rest.awaits_rows && stack_bytes != 0,
            };
            let copied = payload.write(self.context, task, ring, &mut claim);
            copy = copied.unbroken;
            if copied.gap != 0 {
                let mut summary = ring.unwind(claim.number);
                summary.stack_gap = copied.gap;
                ring.set_unwind(claim.number, &summary);
            }
            sample.stack_bytes = copied.words.wrapping_mul(8) as u32;
            sample.name_bytes = cause.name.len() as u16;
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
        if cause.overflow.is_none() && !task.in_syscall {
            sample.flags |= abi::SAMPLE_IN_FAULT;
        }
        sample.tid = task.tid as u32;
        sample.n_kernel = n_kernel as u16;
        sample.payload = claim.payload;
        ring.set_sample(claim.number, &sample);

        let (n_chain, end) = match &rest.regs {
            Some(regs) => {
                let room = room.get(rest.n_unwound..).unwrap_or_default();
                let stack = user_stack::stack(self.context, task, regs, copy, self.window());
                stack.walk(regs, shape.switches_stacks, room)
            }
            None => (0, rest.end),
        };
        let n_addresses = n_kernel.wrapping_add(rest.n_unwound).wrapping_add(n_chain);
        trace.set_header(task.pid, end == abi::END_FULL, n_addresses);
        ring.set_end(claim.number, end);
        claim.publish(&ring);
        self.has_gained_a_quarter(has_payload && !IS_PLAIN || has_python) || rest.wakes_reader
    }

    #[inline(always)]
    fn write_python(&self, now: u64, claim: &mut Claim) -> Option<()> {
        let workspace = self.cpu.python.as_ref().filter(|_| self.may_inspect())?;
        let interpreters = &self.rings.interpreters;
        interpreters.write(self.context, self.task, now, workspace, self.ring, claim)
    }

    /// Checked on every sample, because a process can gain privileges at any time.
    #[inline(always)]
    fn may_inspect(&self) -> bool {
        self.rings.inspector.may_read_current(self.context)
    }

    #[inline(always)]
    fn window(&self) -> &[AtomicU64] {
        self.cpu.window.words()
    }

    #[inline(always)]
    fn whole_stack(&self) -> Rest {
        Rest {
            regs: user_regs(self.task),
            is_whole: true,
            n_unwound: 0,
            end: abi::END_NO_USER_STACK,
            awaits_rows: false,
            wakes_reader: false,
        }
    }

    /// Unwinds into `out` with the session's tables, if any, and returns the remainder.
    #[inline(always)]
    fn unwind(&self, number: u64, now: u64, room: &[AtomicU64]) -> Rest {
        let whole = self.whole_stack();
        let (Some(unwinder), Some(state)) = (&self.rings.unwinder, &self.cpu.unwinding) else {
            return whole;
        };
        let unwound = match whole.regs {
            Some(regs) if !regs.is_32_bit && self.may_inspect() => {
                unwinder.unwind(self.context, state, self.task, now, self.window(), room)
            }
            _ => None,
        };
        let Some(Unwound {
            mut summary,
            rest,
            wants_restart,
            wakes_reader,
        }) = unwound
        else {
            self.ring.set_unwind(number, &SysprofUnwind::default());
            return whole;
        };
        let compares = self.rings.shape.compares;
        if wants_restart && !compares {
            summary.n_unwound = 0;
        }
        self.ring.set_unwind(number, &summary);
        let is_whole = compares || rest.is_some() && summary.n_unwound == 0;
        Rest {
            regs: if is_whole {
                whole.regs
            } else {
                rest.map(UserRegs::from)
            },
            is_whole,
            n_unwound: summary.n_unwound.into(),
            end: if summary.end == abi::UNWIND_FULL {
                abi::END_FULL
            } else {
                abi::END_OF_CHAIN
            },
            awaits_rows: matches!(summary.end, abi::UNWIND_NO_TABLE | abi::UNWIND_BUSY),
            wakes_reader,
        }
    }

    /// Returns whether a quarter of the slots or payload bytes were written since the last
    /// watermark wake-up. The other three quarters give the reader time to respond.
    #[inline(always)]
    fn has_gained_a_quarter(&self, has_payload: bool) -> bool {
        let Self { ring, cpu, .. } = self;
        let unannounced = || ring.reserved().get().wrapping_sub(cpu.woken_at.get());
        let is_due = ring.produced().get() % (Ring::SLOTS / 4) == 0
            || has_payload && unannounced() > ring.capacity() / 4;
        if is_due {
            cpu.woken_at.set(ring.reserved().get());
        }
        is_due
    }
}
