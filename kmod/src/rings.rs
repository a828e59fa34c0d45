// SPDX-License-Identifier: GPL-2.0

//! A configured session's rings, one per CPU, and the writing of a trace into them.
//!
//! `abi::protocol` gives the order of the writes.

use core::mem::MaybeUninit;
use core::sync::atomic::{compiler_fence, AtomicBool, AtomicU64, Ordering::*};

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
use crate::user_stack::{has_user_regs, user_regs, walk, Payload, WINDOW_WORDS};

/// The longest file name in a payload.
pub(crate) const MAX_NAME_BYTES: usize = 4096;
/// A payload ring holds at least this many of the largest payloads. Most are far smaller.
const PAYLOADS_PER_RING: usize = 64;
/// Leaves the user frames most of a trace.
const MAX_KERNEL_FRAMES: usize = 128;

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
    #[inline(always)]
    pub(crate) fn record(&self, context: &Context, cause: Cause<'_>) -> Option<()> {
        let mut task = MaybeUninit::uninit();
        let task = context.task(&self.namespace, &mut task);
        if task.pid <= 0 || task.tid <= 0 || !self.wants_current() {
            return None;
        }
        let cpu = self.cpu(context.cpu())?;
        let ring = Ring::new(cpu.pages.words())?;
        // Only an NMI on this CPU can come between the test and the store, and it ends before that.
        if cpu.busy.load(Relaxed) {
            ring.nested().fetch_add(1, Relaxed);
            return None;
        }
        cpu.busy.store(true, Relaxed);
        compiler_fence(SeqCst);
        let is_due = self.write(context, cpu, &ring, task, cause);
        cpu.busy.store(false, Release);
        if is_due {
            self.signal.raise();
        }
        Some(())
    }

    /// Returns whether the reader is to be woken.
    #[inline(always)]
    fn write(
        &self,
        context: &Context,
        cpu: &CpuRing,
        ring: &Ring<'_>,
        task: &Task,
        Cause {
            mut sample,
            overflow,
            name,
        }: Cause<'_>,
    ) -> bool {
        let stack_bytes = if has_user_regs(task) {
            self.shape.stack_bytes
        } else {
            0
        };
        let has_payload = stack_bytes != 0 || !name.is_empty();
        let Payload {
            claim,
            copied,
            unbroken,
        } = match has_payload {
            true => Payload::write(context, *ring, task, stack_bytes, name),
            false => Payload {
                claim: Claim::new(ring, 0),
                copied: 0,
                unbroken: &[],
            },
        };
        let trace = ring.area.trace(claim.number);
        let kernel_room = trace.room().get(..MAX_KERNEL_FRAMES).unwrap_or_default();
        let n_kernel = overflow
            .filter(|_| self.shape.kernel_frames)
            .map_or(0, |o| o.kernel_stack(kernel_room));

        if let Some(regs) = user_regs(task) {
            (sample.sp, sample.bp, sample.bx) = (regs.sp, regs.bp, regs.bx);
            sample.flags |= u8::from(regs.is_32_bit) * abi::SAMPLE_32_BIT;
        }
        sample.flags |= u8::from(overflow.is_none() && !task.in_syscall) * abi::SAMPLE_IN_FAULT;
        (sample.tid, sample.n_kernel) = (task.tid as u32, n_kernel as u16);
        (sample.payload, sample.name_bytes) = (claim.payload, name.len() as u16);
        sample.stack_bytes = copied.wrapping_mul(8) as u32;
        ring.set_sample(claim.number, &sample);

        let room = trace.room().get(n_kernel..).unwrap_or_default();
        let (n_user, end) = walk(context, task, unbroken, cpu.window.words(), room);
        trace.set_header(
            task.pid,
            end == abi::END_FULL,
            n_kernel.wrapping_add(n_user),
        );
        ring.set_end(claim.number, end);
        claim.publish(ring);

        // A quarter of the slots or of the payload bytes: the reader has three more to come in.
        let unannounced = || ring.reserved().get().wrapping_sub(cpu.woken_at.get());
        let is_due = ring.produced().get() % (Ring::SLOTS / 4) == 0
            || has_payload && unannounced() > ring.capacity() / 4;
        if is_due {
            cpu.woken_at.set(ring.reserved().get());
        }
        is_due
    }
}
