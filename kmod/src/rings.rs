// SPDX-License-Identifier: GPL-2.0

//! A configured session's rings, one per CPU, and the writing of a trace into them.
//!
//! `abi::protocol` gives the order of the writes.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::Arc;

use crate::abi::protocol::{Claim, Shared, Word};
use crate::abi::{self, Ring, SysprofSample};
use crate::classic::Signal;
use crate::config::Shape;
use crate::limits::Share;
use crate::sys::context::{Context, Task};
use crate::sys::counter::Overflow;
use crate::sys::hotplug;
use crate::sys::pages::{Page, Pages};
use crate::sys::target::Namespace;
use crate::walk::{Stack, UserRegs};

/// How much of the stack the walk copies at a time. Smaller means more calls; larger, more waste.
pub(crate) const WINDOW_WORDS: usize = 2048 / 8;
/// The longest file name in a payload.
pub(crate) const MAX_NAME_BYTES: usize = 4096;
/// A payload ring holds at least this many of the largest payloads. Most are far smaller.
const PAYLOADS_PER_RING: usize = 64;
/// Leaves the user frames most of a trace.
const MAX_KERNEL_FRAMES: usize = 128;
/// How far above the main thread's first stack pointer nothing is needed by an unwinder.
const ABOVE_START_STACK: u64 = 16;

/// The task's user registers, unless it has none that belong to its memory.
#[inline]
pub(crate) fn user_regs(task: &Task) -> Option<UserRegs> {
    let Task { ip, sp, bp, bx, .. } = *task;
    (task.is_user_task && !task.in_execve).then_some(UserRegs {
        ip,
        sp,
        bp,
        bx,
        is_32_bit: !task.is_64_bit,
    })
}

/// How many bytes from `base` on the task's stack uses, if that can be told. A main stack ends at
/// its first stack pointer, and thread libraries put the thread pointer above a thread's stack.
#[inline]
fn stack_in_use(task: &Task, base: u64) -> Option<u64> {
    let main = task
        .start_stack
        .saturating_add(ABOVE_START_STACK)
        .checked_sub(base);
    let thread = task.fs_base.checked_sub(base);
    [main, thread].into_iter().flatten().min()
}

/// Aligned so that no two CPUs write to one cache line.
#[repr(align(64))]
struct CpuRing {
    pages: Pages,
    window: Pages,
    /// Set while a trace is being written, against an NMI that would write another.
    busy: AtomicBool,
    /// `payload_reserved` when the reader was last woken.
    woken_at: AtomicU64,
}

pub(crate) struct Rings {
    /// By CPU number.
    cpus: KVVec<Option<CpuRing>>,
    pub(crate) ring_bytes: usize,
    shape: Shape,
    namespace: Namespace,
    signal: Arc<Signal>,
    _memory: Share,
}

/// What a sample's source knows of it.
pub(crate) struct Cause<'a> {
    /// The fields that do not come from the task or its stack.
    pub(crate) sample: SysprofSample,
    pub(crate) overflow: Option<&'a Overflow>,
    pub(crate) name: &'a [u8],
}

impl Rings {
    pub(crate) fn new(shape: Shape, namespace: Namespace, signal: Arc<Signal>) -> Result<Self> {
        let largest = shape.stack_bytes + if shape.file_names { MAX_NAME_BYTES } else { 0 };
        let payload_bytes = match largest * PAYLOADS_PER_RING {
            0 => 0,
            bytes => bytes.next_power_of_two().max(PAGE_SIZE),
        };
        let ring_bytes = abi::PAYLOAD_OFFSET + payload_bytes;
        let n_rings = (0..hotplug::cpu_limit())
            .filter(|&cpu| shape.has_cpu(cpu))
            .count();
        let _memory = Share::memory((n_rings * (ring_bytes + PAGE_SIZE)) as u64)?;
        let new_ring = || -> Result<CpuRing> {
            Ok(CpuRing {
                pages: Pages::new(ring_bytes)?,
                window: Pages::new(WINDOW_WORDS * 8)?,
                busy: AtomicBool::new(false),
                woken_at: AtomicU64::new(0),
            })
        };
        let mut cpus = KVVec::with_capacity(hotplug::cpu_limit(), GFP_KERNEL)?;
        for cpu in 0..hotplug::cpu_limit() {
            cpus.push(shape.has_cpu(cpu).then(new_ring).transpose()?, GFP_KERNEL)?;
        }
        Ok(Self {
            cpus,
            ring_bytes,
            shape,
            namespace,
            signal,
            _memory,
        })
    }

    fn cpu(&self, cpu: usize) -> Option<&CpuRing> {
        self.cpus.get(cpu)?.as_ref()
    }

    pub(crate) fn ring(&self, cpu: usize) -> Option<Ring<'_>> {
        Ring::new(self.cpu(cpu)?.pages.words())
    }

    /// The page at an mmap offset.
    pub(crate) fn page(&self, index: usize) -> Option<Page<'_>> {
        let per_ring = self.ring_bytes / PAGE_SIZE;
        self.cpu(index.checked_div(per_ring)?)?
            .pages
            .page(index % per_ring)
    }

    /// Whether the running task is in the session's cgroup, if it has one.
    #[inline]
    pub(crate) fn wants_current(&self) -> bool {
        self.shape
            .cgroup
            .as_ref()
            .is_none_or(|cgroup| cgroup.holds_current())
    }

    /// Writes a trace of the running task, if the session is to see it. Interrupt context.
    #[inline]
    pub(crate) fn record(&self, context: &Context, cause: Cause<'_>) -> Option<()> {
        let cpu = self.cpu(context.cpu())?;
        let ring = Ring::new(cpu.pages.words())?;
        let task = context.task(&self.namespace);
        if task.pid <= 0 || task.tid <= 0 || !self.wants_current() {
            return None;
        }
        if cpu.busy.swap(true, Acquire) {
            ring.nested().fetch_add(1, Relaxed);
            return None;
        }
        self.write(context, cpu, &ring, &task, cause);

        // A quarter of the slots or of the payload bytes: the reader has three more to come in.
        let unannounced = ring.reserved().get().wrapping_sub(cpu.woken_at.get());
        if ring.produced().get() % (Ring::SLOTS / 4) == 0 || unannounced > ring.capacity() / 4 {
            cpu.woken_at.set(ring.reserved().get());
            self.signal.raise();
        }
        cpu.busy.store(false, Release);
        Some(())
    }

    #[inline]
    fn write(
        &self,
        context: &Context,
        cpu: &CpuRing,
        ring: &Ring<'_>,
        task: &Task,
        cause: Cause<'_>,
    ) {
        let Cause {
            mut sample,
            overflow,
            name,
        } = cause;
        let regs = user_regs(task);
        let base = task.sp & !7;
        let (mut stack_bytes, mut is_bounded) = (0, false);
        if regs.is_some() && self.shape.stack_bytes != 0 {
            let in_use =
                stack_in_use(task, base).filter(|&bytes| bytes <= self.shape.stack_bytes as u64);
            stack_bytes = in_use.map_or(self.shape.stack_bytes, |bytes| bytes as usize & !7);
            is_bounded = in_use.is_some();
        }
        let name_words = name.len().div_ceil(8);
        let claim = Claim::new(ring, (name_words * 8 + stack_bytes) as u64);
        let payload = ring.payload(claim.payload, name_words * 8 + stack_bytes);
        let (for_name, for_stack) = payload.split_at_checked(name_words).unwrap_or_default();
        for (word, bytes) in for_name.iter().zip(name.chunks(8)) {
            word.set(
                bytes
                    .iter()
                    .rev()
                    .fold(0, |word, &byte| (word << 8) | u64::from(byte)),
            );
        }

        let trace = ring.area.trace(claim.number);
        let kernel_room = trace.room().get(..MAX_KERNEL_FRAMES).unwrap_or_default();
        let n_kernel = overflow
            .filter(|_| self.shape.kernel_frames)
            .map_or(0, |o| o.kernel_stack(kernel_room));
        let (mut n_user, mut end) = (0, abi::END_NO_USER_STACK);
        if let Some(regs) = regs {
            let (copied, unbroken) = copy_stack(context, base, for_stack, is_bounded);
            let read = |address, into: &[AtomicU64]| {
                // Most stacks end well within a window. Reading on would be waste, or even a fault.
                let words = stack_in_use(task, address).map(|bytes| (bytes as usize / 8).max(2));
                let used = words.and_then(|words| into.get(..words));
                context.read_user(address, used.unwrap_or(into))
            };
            let room = trace.room().get(n_kernel..).unwrap_or_default();
            (n_user, end) = Stack::new(base, unbroken, cpu.window.words(), read).walk(&regs, room);
            (sample.sp, sample.bp, sample.bx) = (regs.sp, regs.bp, regs.bx);
            sample.stack_bytes = copied as u32 * 8;
            sample.flags |= if regs.is_32_bit {
                abi::SAMPLE_32_BIT
            } else {
                0
            };
        }
        if overflow.is_none() {
            sample.flags |= if task.in_syscall {
                0
            } else {
                abi::SAMPLE_IN_FAULT
            };
        }
        trace.set_header(task.pid, end == abi::END_FULL, n_kernel + n_user);
        (sample.tid, sample.n_kernel, sample.end) = (task.tid as u32, n_kernel as u16, end);
        (sample.payload, sample.name_bytes) = (claim.payload, name.len() as u16);
        ring.set_sample(claim.number, &sample);
        claim.publish(ring);
    }
}

/// Copies the stack from `base` on. Returns how many words of `into` it filled, and those of them
/// that come before any absent page: the walk must not take its zeros for the end of the chain.
///
/// A large local array leaves pages that were never touched. Where the stack's end is known, such a
/// page reads as zeros and the copy goes on; otherwise it is taken for the end.
#[inline]
fn copy_stack<'a>(
    context: &Context,
    base: u64,
    into: &'a [AtomicU64],
    is_bounded: bool,
) -> (usize, &'a [AtomicU64]) {
    if into.is_empty() {
        return (0, into);
    }
    let mut done = context.read_user(base, into);
    let unbroken = into.get(..done).unwrap_or_default();
    while is_bounded && done < into.len() {
        let in_page = (base as usize).wrapping_add(done * 8) % PAGE_SIZE;
        for word in into.iter().skip(done).take((PAGE_SIZE - in_page) / 8) {
            word.set(0);
            done += 1;
        }
        let rest = into.get(done..).unwrap_or_default();
        done += context.read_user(base.wrapping_add(done as u64 * 8), rest);
    }
    (done, unbroken)
}
