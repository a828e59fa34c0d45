// SPDX-License-Identifier: GPL-2.0

//! The per-CPU rings of a session (one open of the device) that an ioctl has configured, and the
//! other state that its overflow handlers use.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

use crate::abi::{self, Ring};
use crate::config::SampleOptions;
use crate::limits::Charge;
use crate::python::{Interpreters, WORKSPACE_BYTES};
use crate::readiness::PollReadiness;
use crate::sys::access::PtraceCreds;
use crate::sys::compat::SetOnce;
use crate::sys::hotplug::{self, Listener};
use crate::sys::pages::{Page, Pages};
use crate::sys::target::Namespace;
use crate::unwind::{CpuState, Unwinder};
use crate::user_stack::WALK_BUFFER_WORDS;

/// Cache-line aligned to avoid false sharing between CPUs.
#[repr(align(64))]
pub(crate) struct CpuRing {
    pub(crate) pages: Pages,
    /// Buffer for the part of the user stack that is being walked.
    pub(crate) walk_buffer: Pages,
    pub(crate) unwind_state: Option<CpuState>,
    pub(crate) python_workspace: Option<Pages>,
    /// Set while a sample is being written, so that a nested NMI does not write another.
    pub(crate) is_writing: AtomicBool,
    /// Value of `payload_reserved` when the consumer was last woken.
    pub(crate) reserved_at_wakeup: AtomicU64,
    /// Set for a ring added on hotplug. The initial rings are charged together in [`Rings`].
    _memory: Option<Charge>,
}

impl CpuRing {
    pub(crate) fn bytes(options: &SampleOptions) -> u64 {
        let cache = if options.has_unwinder {
            CpuState::BYTES
        } else {
            0
        };
        let python = if options.python { WORKSPACE_BYTES } else { 0 };
        (abi::PAYLOAD_OFFSET + options.payload_bytes + PAGE_SIZE + cache + python) as u64
    }

    fn new(options: &SampleOptions, memory: Option<Charge>) -> Result<Self> {
        Ok(Self {
            pages: Pages::new(abi::PAYLOAD_OFFSET + options.payload_bytes)?,
            walk_buffer: Pages::new(WALK_BUFFER_WORDS * 8)?,
            unwind_state: options.has_unwinder.then(CpuState::new).transpose()?,
            python_workspace: (options.python.then(|| Pages::new(WORKSPACE_BYTES))).transpose()?,
            is_writing: AtomicBool::new(false),
            reserved_at_wakeup: AtomicU64::new(0),
            _memory: memory,
        })
    }
}

/// Nanoseconds for which a hardware event was enabled and was running, summed over its released
/// counters. The two differ if perf multiplexed the event.
#[derive(Default)]
pub(crate) struct EventTimes {
    pub(crate) enabled: AtomicU64,
    pub(crate) running: AtomicU64,
}

pub(crate) struct Rings {
    /// Indexed by CPU number. A ring lives until the session ends.
    cpus: KVVec<SetOnce<CpuRing>>,
    n_rings: AtomicU64,
    pub(crate) options: SampleOptions,
    pub(crate) namespace: Namespace,
    pub(crate) readiness: PollReadiness,
    pub(crate) unwinder: Option<Unwinder>,
    pub(crate) interpreters: Interpreters,
    /// Unwind tables and Python offsets control which addresses a sample reads, so they are applied
    /// only to tasks that these credentials could ptrace.
    pub(crate) creds: PtraceCreds,
    pub(crate) times: [EventTimes; abi::MAX_EVENTS],
    _memory: Charge,
}

impl Rings {
    pub(crate) fn new(
        options: SampleOptions,
        namespace: Namespace,
        readiness: PollReadiness,
    ) -> Result<Self> {
        let mut initial_cpus = KVVec::new();
        let mut cpus = KVVec::with_capacity(hotplug::nr_cpu_ids(), GFP_KERNEL)?;
        for cpu in 0..hotplug::nr_cpu_ids() {
            cpus.push(SetOnce::new(), GFP_KERNEL)?;
            if options.has_cpu(cpu) && (!options.late_rings || hotplug::is_online(cpu)) {
                initial_cpus.push(cpu, GFP_KERNEL)?;
            }
        }
        let n_rings = initial_cpus.len() as u64;
        let memory = Charge::memory(n_rings * CpuRing::bytes(&options))?;
        for &cpu in &initial_cpus {
            cpus[cpu].populate(CpuRing::new(&options, None)?);
        }
        let new_unwinder = || Unwinder::new(options.table_bytes, options.stack_bytes);
        let rings = Self {
            cpus,
            n_rings: AtomicU64::new(n_rings),
            unwinder: options.has_unwinder.then(new_unwinder).transpose()?,
            interpreters: Interpreters::new(),
            creds: PtraceCreds::current(),
            times: Default::default(),
            options,
            namespace,
            readiness,
            _memory: memory,
        };
        if rings.options.late_rings {
            rings.publish_count(n_rings);
        }
        Ok(rings)
    }

    /// Allocates a ring for a selected CPU that is online and has none yet.
    pub(crate) fn add_ring(&self, cpu: usize) -> Result {
        let needs_ring =
            self.options.has_cpu(cpu) && hotplug::is_online(cpu) && self.cpu(cpu).is_none();
        let Some(slot) = self.cpus.get(cpu).filter(|_| needs_ring) else {
            return Ok(());
        };
        let memory = Charge::memory(CpuRing::bytes(&self.options))?;
        if slot.populate(CpuRing::new(&self.options, Some(memory))?) {
            // If two rings are added concurrently, the later increment sees both.
            self.publish_count(self.n_rings.fetch_add(1, AcqRel) + 1);
            self.readiness.set();
        }
        Ok(())
    }

    /// Stores the ring count in every ring, since user space may check any of them.
    fn publish_count(&self, n_rings: u64) {
        for ring in self.all() {
            ring.n_rings().fetch_max(n_rings, Release);
        }
    }

    pub(crate) fn ring_bytes(&self) -> usize {
        abi::PAYLOAD_OFFSET + self.options.payload_bytes
    }

    #[inline]
    pub(crate) fn cpu(&self, cpu: usize) -> Option<&CpuRing> {
        self.cpus.get(cpu)?.as_ref()
    }

    pub(crate) fn ring(&self, cpu: usize) -> Option<Ring<'_>> {
        Ring::new(self.cpu(cpu)?.pages.words())
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = Ring<'_>> {
        (0..self.cpus.len()).filter_map(|cpu| self.ring(cpu))
    }

    /// Returns the page at an `mmap` page offset.
    pub(crate) fn page(&self, index: usize) -> Result<Page<'_>> {
        let per_ring = self.ring_bytes() / PAGE_SIZE;
        let cpu = index / per_ring;
        match self.cpu(cpu) {
            Some(ring) => ring.pages.page(index % per_ring).ok_or(EINVAL),
            None if self.options.has_cpu(cpu) => Err(ENODEV),
            None => Err(EINVAL),
        }
    }

    /// Returns whether the current task passes the session's cgroup filter, if any.
    #[inline]
    pub(crate) fn in_cgroup(&self) -> bool {
        self.options
            .cgroup
            .as_ref()
            .is_none_or(|cgroup| cgroup.contains_current())
    }
}

impl Listener for Rings {
    fn online(&self, cpu: usize) {
        if let Err(error) = self.add_ring(cpu) {
            pr_notice!("CPU {} came online, and gets no ring: {:?}\n", cpu, error);
        }
    }
}
