//! Decides whether a read of a thread's frames shows them exactly as they were at its sample.
//!
//! ```text
//! thread   ---sample--switch-out                  switch-in---
//! holder                        |---- read ----|
//! ```
//!
//! Context-switch records prove that the thread did not run from its switch-out to the end of the
//! read. A wait's sample is taken in the switch-out itself. For any other sample, the thread must
//! also not have returned to user mode before the switch-out.

use super::holder::Read;
use super::switch_log::Switches;
use crate::profile::ReadFailure;
use crate::sys::sched::Preemption;

/// The longest time from a sample to a switch-out that the sample's own IRQ caused. It includes
/// copying the stack, and is about 15 µs in a VM.
const MAX_SWITCH_DELAY_NS: u64 = 100_000;

#[derive(Clone, Copy)]
pub struct Sampled {
    pub tid: u32,
    pub time: u64,
    /// Whether the thread's context switches were being recorded by then.
    pub is_covered: bool,
    pub is_wait: bool,
    pub in_kernel: bool,
    /// Whether an IRQ or NMI took the sample, as opposed to a page fault or a system call.
    pub is_periodic: bool,
}

/// The holder of a sample's CPU.
#[derive(Clone, Copy)]
pub struct Hold {
    pub preemption: Preemption,
    /// The timestamp from which the process's samples make it read.
    pub since: u64,
}

pub enum Verdict<'a> {
    Exact(&'a Read),
    /// A wait that only the holder caused, by preempting the thread.
    OwnPreemption,
    Refused(ReadFailure),
}

/// Judges a sample. `reads` is sorted by thread and timestamp. `hold` is the sample's holder, or
/// why it had none. `is_real_time` queries a thread's scheduling policy.
pub fn judge<'a>(
    sample: Sampled,
    hold: Result<Hold, ReadFailure>,
    (reads, switches): (&'a [Read], &Switches),
    is_real_time: impl Fn(u32) -> Option<bool>,
) -> Verdict<'a> {
    let Sampled { tid, time, .. } = sample;
    if time <= switches.lost_until {
        return Verdict::Refused(ReadFailure::Resources);
    }
    if !sample.is_covered {
        return Verdict::Refused(hold.err().unwrap_or(ReadFailure::Starting));
    }
    let hold = hold.and_then(|it| {
        (it.since <= time)
            .then_some(it)
            .ok_or(ReadFailure::Starting)
    });
    let first = reads.partition_point(|read| (read.tid, read.interval.start) < (tid, time));
    let later = reads[first..].iter().take_while(|read| read.tid == tid);
    let off_cpu = switches.after(tid, time);
    let while_off_cpu = off_cpu.as_ref().and_then(|off_cpu| {
        let is_inside = |read: &&Read| {
            off_cpu.interval.start <= read.interval.start
                && read.interval.end < off_cpu.interval.end
        };
        Some((off_cpu, later.clone().find(is_inside)?))
    });
    if let Some((off_cpu, read)) = while_off_cpu {
        let (out, back) = (off_cpu.interval.start, off_cpu.interval.end);
        if sample.is_wait {
            let is_ours = off_cpu.is_preempted
                && read.interval.start - out < MAX_SWITCH_DELAY_NS
                && back - read.interval.end < MAX_SWITCH_DELAY_NS;
            return if is_ours {
                Verdict::OwnPreemption
            } else {
                Verdict::Exact(read)
            };
        }
        let has_same_stack = read.same_stack_from <= time;
        // A real-time holder runs before a normal thread can return to user mode, however long
        // that thread stays in the kernel. The kernel may write to the stack meanwhile.
        let is_certain = || {
            hold.is_ok_and(|it| it.preemption == Preemption::Certain)
                && read.listening_from <= time
                && (has_same_stack || sample.in_kernel)
                && is_real_time(tid) == Some(false)
        };
        // Only the sample that woke the holder can have caused the switch-out. And a thread that was
        // interrupted in user mode must have run on in order to block.
        let is_prompt = out - time.min(read.woken_at) <= MAX_SWITCH_DELAY_NS
            && (off_cpu.is_preempted || sample.in_kernel || !sample.is_periodic);
        if has_same_stack && is_prompt || is_certain() {
            return Verdict::Exact(read);
        }
    }
    Verdict::Refused(match hold {
        Err(cause) => cause,
        Ok(_) if sample.is_wait => ReadFailure::ShortWait,
        Ok(_) if is_real_time(tid) == Some(true) => ReadFailure::RealTime,
        Ok(hold) if hold.preemption == Preemption::Default => ReadFailure::OldScheduler,
        // The holder was next to run, so only the rest of the system call delayed it.
        Ok(hold)
            if sample.in_kernel
                && hold.preemption == Preemption::Likely
                && while_off_cpu.is_some() =>
        {
            ReadFailure::InKernel
        }
        Ok(_) => ReadFailure::Crowded,
    })
}
