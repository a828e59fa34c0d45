//! Opens and manages a set of perf counters on each CPU. The counters of one CPU share a ring.
//!
//! A lost record is an *overrun* if its ring was full, and a *drop* if the ring had space.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use libc::{ENODEV, ENOENT, ESRCH};
use nix::poll::PollFlags;
use nix::sys::signal::Signal;
use rustc_hash::FxHashMap;

use super::capabilities::CorePmu;
use crate::arch;
use crate::pipeline::event::Event;
use crate::pipeline::perf_record::{RecordLayout, TimedRecord};
use crate::record::host::procfs;
use crate::record::settings::is_hardware;
use crate::record::source::drain_limit::UnreadRecords;
use crate::record::source::target_scope::PerfTargets;
use crate::sys::page_size;
use crate::sys::perf::{Attr, Counter, Header, PerfTarget, Ring, abi, dummy_attr};

/// Heap used by a parsed record, in addition to a copy of its bytes.
const RECORD_OVERHEAD: usize = size_of::<TimedRecord>() + size_of::<Event>();
/// Size of the smallest record, a context switch: header, pid and tid, and timestamp.
const MIN_RECORD_BYTES: usize = 24;

pub struct RingConfig {
    pub attrs: Vec<Attr>,
    pub grouped: bool,
    pub targets: PerfTargets,
    pub cpus: Vec<u16>,
    /// A power of two, and at least one page.
    pub ring_bytes: usize,
    /// Unread bytes at which `poll` wakes. The default is a quarter of the ring.
    pub wakeup_bytes: u32,
    pub hybrid_pmus: Vec<CorePmu>,
}

pub enum OpenError {
    /// `perf_event_open` or the set-up failed for the attr at this index.
    Open(usize, io::Error),
    Mmap(io::Error),
}

pub struct CpuRing {
    pub cpu: u16,
    pub ring: Ring,
    /// Maps a counter's perf id to the index of its attr.
    pub ids: FxHashMap<u64, u8>,
    pub reported_losses: u64,
    /// Whether the ring was at least half full when last drained. The kernel writes
    /// `PERF_RECORD_LOST` only once there is space for another record.
    pub may_have_overrun: bool,
    /// Whether the last drain left records behind in a ring that may have overrun.
    pub has_backlog: bool,
    /// Samples delivered since the counters' lost counts were last read.
    pub samples_since_read: u64,
    /// All samples drained so far, including the idle task's.
    pub n_samples: u64,
    /// Whether each sample sends a signal. It also wakes any `poll`, so the ring is not polled.
    pub is_signalling: bool,
    /// Whether the counters were disabled after a hotplug. The ring is kept until it is drained.
    pub is_draining: bool,
    /// Only used to locate a record's timestamp, which is at the same offset for all counters.
    layout: RecordLayout,
    counters: Vec<Counter>,
    /// The index of each counter's attr.
    attr_indices: Vec<u8>,
    /// Index of the counter to poll. Earlier ones have hung up because their threads exited.
    poll_index: usize,
    /// Dummy software counters. They are never multiplexed, so they measure the targets' run time.
    baselines: Vec<Counter>,
}

pub struct PerfRings {
    pub config: RingConfig,
    pub rings: Vec<CpuRing>,
    /// CPUs whose counters have yet to be reopened after a hotplug.
    pending_cpus: Vec<u16>,
}

impl PerfRings {
    /// Opens the counters disabled. [`Self::set_enabled`] or `enable_on_exec` starts them.
    pub fn open(config: RingConfig) -> Result<Self, OpenError> {
        let mut rings: Vec<CpuRing> = Vec::new();
        for &cpu in &config.cpus {
            rings.extend(config.open_on(cpu)?);
        }
        let has_no_counter = |&index: &usize| !rings.iter().any(|ring| ring.has_counter(index));
        if let Some(index) = (0..config.attrs.len()).find(has_no_counter) {
            let is_cpu_missing = config.is_system_wide() || config.is_hybrid(index);
            let errno = if is_cpu_missing { ENODEV } else { ESRCH };
            return Err(OpenError::Open(index, io::Error::from_raw_os_error(errno)));
        }
        Ok(Self {
            config,
            rings,
            pending_cpus: Vec::new(),
        })
    }

    /// Returns the layout of the samples of the attr at `index`.
    pub fn sample_layout(&self, index: usize) -> RecordLayout {
        RecordLayout {
            sample_type: self.config.attrs[index].sample_type,
            user_registers: self.config.attrs[index].sample_regs_user,
            max_frames: procfs::max_callchain_frames(),
            ..RecordLayout::default()
        }
    }

    pub fn locked_bytes(&self) -> usize {
        self.rings.len() * (self.config.ring_bytes + page_size())
    }

    /// Returns whether one of `cpus` is sampled but has no counter for the attr at `index`.
    pub fn is_missing_on(&self, index: usize, cpus: &[u16]) -> bool {
        let counts =
            |cpu| (self.rings.iter()).any(|ring| ring.cpu == cpu && ring.has_counter(index));
        (cpus.iter()).any(|&cpu| self.config.cpus.contains(&cpu) && !counts(cpu))
    }

    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        self.rings
            .iter()
            .try_for_each(|ring| ring.set_enabled(enabled))
    }

    pub fn unread(&self) -> impl Iterator<Item = &dyn UnreadRecords> {
        self.rings.iter().map(|ring| ring as _)
    }

    /// Returns one fd to poll for each ring that can still receive records.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let polled = self.rings.iter().filter(|ring| ring.is_polled());
        polled.map(|ring| ring.counters[ring.poll_index].as_fd())
    }

    /// Consumes one `revents` per fd of [`Self::fds`]. After `POLLHUP`, polls the next counter.
    pub fn handle_poll(&mut self, revents: &mut impl Iterator<Item = PollFlags>) {
        let rings = self.rings.iter_mut();
        for ring in rings.filter(|ring| ring.is_polled()) {
            let flags = revents.next().unwrap_or(PollFlags::empty());
            if flags.contains(PollFlags::POLLHUP) {
                ring.poll_index += 1;
            }
        }
    }

    /// Replaces the counters on hotplugged CPUs, and returns whether it opened any. The next call
    /// retries failures. Call it only while the counters are enabled.
    pub fn handle_hotplug(&mut self, changed_cpus: &[u16]) -> bool {
        for &cpu in changed_cpus {
            for ring in self.rings.iter_mut().filter(|ring| ring.cpu == cpu) {
                // The counters may still be live, if the CPU came online as they were being opened.
                let _ = ring.set_enabled(false);
                ring.is_draining = true;
            }
            if self.config.cpus.contains(&cpu) && !self.pending_cpus.contains(&cpu) {
                self.pending_cpus.push(cpu);
            }
        }
        let before = self.rings.len();
        for cpu in std::mem::take(&mut self.pending_cpus) {
            match self.config.open_on(cpu) {
                Ok(None) => {}
                Ok(Some(ring)) if ring.set_enabled(true).is_ok() => self.rings.push(ring),
                _ => self.pending_cpus.push(cpu),
            }
        }
        self.rings.len() > before
    }

    /// Closes the empty rings that hotplug replaced, and returns their [`Self::unreported_losses`].
    pub fn close_drained(&mut self) -> u64 {
        let is_done = |ring: &mut CpuRing| ring.is_draining && ring.ring.unread_bytes() == 0;
        let closed = self.rings.extract_if(.., is_done);
        closed.map(|ring| ring.unreported_losses()).sum()
    }

    /// Returns the number of new drops. Reading a counter costs an IPI, so a ring is skipped until
    /// it has delivered `min_samples`.
    pub fn take_drops(&mut self, min_samples: u64) -> u64 {
        let mut drops = 0;
        for ring in &mut self.rings {
            if ring.samples_since_read < min_samples {
                continue;
            }
            ring.samples_since_read = 0;
            let unreported = ring.unreported_losses();
            // If the ring is or was nearly full, these losses may be overruns instead.
            if !ring.may_have_overrun && !ring.ring.is_half_full() {
                ring.reported_losses += unreported;
                drops += unreported;
            }
        }
        drops
    }

    /// Returns the losses that no `PERF_RECORD_LOST` has reported, as no record has followed them.
    pub fn unreported_losses(&self) -> u64 {
        self.rings.iter().map(CpuRing::unreported_losses).sum()
    }

    /// Returns each attr's `time_running` over the targets' run time: below 1 if multiplexed.
    pub fn running_shares(&self) -> Vec<f64> {
        let mut time_running = vec![0; self.config.attrs.len()];
        let mut run_time = time_running.clone();
        for ring in self.rings.iter().filter(|ring| !ring.baselines.is_empty()) {
            for reading in ring.counters.iter().filter_map(|it| it.read().ok()) {
                if let Some(&index) = ring.ids.get(&reading.id) {
                    time_running[usize::from(index)] += reading.time_running;
                }
            }
            // A counter's own `time_enabled` would include its thread's time on other CPUs.
            let baselines = ring.baselines.iter().filter_map(|it| it.read().ok());
            let time: u64 = baselines.map(|reading| reading.time_running).sum();
            for index in (0..run_time.len()).filter(|&index| ring.has_counter(index)) {
                run_time[index] += time;
            }
        }
        let share = |(time_running, run_time): (u64, u64)| match run_time {
            0 => 1.0,
            _ => time_running as f64 / run_time as f64,
        };
        time_running.into_iter().zip(run_time).map(share).collect()
    }
}

impl CpuRing {
    /// Updates `may_have_overrun`. Call it before each drain.
    #[inline]
    pub fn check_fill(&mut self) {
        if self.ring.unread_bytes() > 0 {
            self.may_have_overrun = self.has_backlog || self.ring.is_half_full();
        }
    }

    fn is_polled(&self) -> bool {
        self.poll_index < self.counters.len() && !self.is_signalling
    }

    /// Makes each sample signal one of our threads, or none. `signal_of` takes an attr's index.
    pub fn signal_samples(&mut self, tid: Option<u32>, signal_of: impl Fn(u8) -> Option<Signal>) {
        for (counter, &index) in self.counters.iter().zip(&self.attr_indices) {
            // This fails only for lack of memory, and the reads are then refused.
            let _ = counter.signal_overflows(tid.zip(signal_of(index)));
        }
        self.is_signalling = tid.is_some();
    }

    fn has_counter(&self, index: usize) -> bool {
        self.ids.values().any(|&it| usize::from(it) == index)
    }

    fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        // The baseline counters start last and stop first, so that a counter that was never
        // multiplexed does not get a running share below 1.
        let (first, second) = if enabled {
            (&self.counters, &self.baselines)
        } else {
            (&self.baselines, &self.counters)
        };
        (first.iter().chain(second)).try_for_each(|counter| counter.set_enabled(enabled))
    }

    fn unreported_losses(&self) -> u64 {
        let readings = self.counters.iter().filter_map(|it| it.read().ok());
        let total_lost: u64 = readings.map(|reading| reading.lost).sum();
        total_lost.saturating_sub(self.reported_losses)
    }
}

impl UnreadRecords for CpuRing {
    fn max_heap_bytes(&self) -> usize {
        let bytes = self.ring.unread_bytes() as usize;
        bytes + bytes / MIN_RECORD_BYTES * RECORD_OVERHEAD
    }

    fn records(&self) -> Box<dyn Iterator<Item = (u64, usize)> + '_> {
        let mut start = 0;
        Box::new(std::iter::from_fn(move || {
            let header = Header::of(self.ring.peek_word(start)?);
            let time = (self.ring).peek_word(start + self.layout.time_index(header)?)?;
            start += usize::from(header.size / 8).max(1);
            Some((time, usize::from(header.size) + RECORD_OVERHEAD))
        }))
    }
}

impl RingConfig {
    pub fn new(attrs: Vec<Attr>, targets: PerfTargets, cpus: &[u16], ring_bytes: usize) -> Self {
        Self {
            attrs,
            grouped: false,
            targets,
            cpus: cpus.to_vec(),
            ring_bytes,
            wakeup_bytes: (ring_bytes / 4) as u32,
            hybrid_pmus: Vec::new(),
        }
    }

    /// Returns whether the counters are system-wide, and so are detached by CPU hotplug.
    fn is_system_wide(&self) -> bool {
        !matches!(self.targets, PerfTargets::Threads(_))
    }

    /// Returns whether the attr is a hardware event on a hybrid CPU, where some PMUs may reject it.
    fn is_hybrid(&self, index: usize) -> bool {
        !self.hybrid_pmus.is_empty() && is_hardware(self.attrs[index].type_)
    }

    /// Returns `None` for an offline CPU, an event that the CPU cannot count, or an exited thread.
    fn open_counter(
        &self,
        index: usize,
        target: PerfTarget<'_>,
        cpu: u16,
        group: Option<&Counter>,
    ) -> io::Result<Option<Counter>> {
        let mut attr = self.attrs[index];
        attr.set_disabled(1);
        attr.set_watermark(1);
        attr.wakeup_watermark = self.wakeup_bytes;
        let mut outcome = Counter::open(attr, target, cpu, group);
        let errno = |outcome: &io::Result<Counter>| outcome.as_ref().err()?.raw_os_error();
        // Without an explicit PMU type, the kernel may try only the first core PMU.
        if self.is_hybrid(index)
            && errno(&outcome) == Some(ENOENT)
            && let Some(pmu) = self.hybrid_pmus.iter().find(|it| it.cpus.contains(&cpu))
        {
            if attr.type_ == abi::PERF_TYPE_RAW {
                attr.type_ = pmu.pmu_type;
            } else {
                attr.config |= u64::from(pmu.pmu_type) << abi::PERF_PMU_TYPE_SHIFT;
            }
            outcome = Counter::open(attr, target, cpu, group);
        }
        match errno(&outcome) {
            Some(ESRCH | ENODEV) => Ok(None),
            Some(ENOENT) if self.is_hybrid(index) => Ok(None),
            _ => outcome.map(Some),
        }
    }

    /// Opens one CPU's counters and ring. Returns `None` if no counter applies to that CPU.
    fn open_on(&self, cpu: u16) -> Result<Option<CpuRing>, OpenError> {
        let mut counters: Vec<Counter> = Vec::new();
        let mut attr_indices = Vec::new();
        let mut baselines = Vec::new();
        let mut ids = FxHashMap::default();
        let mut ring = None;
        for target in self.targets.to_vec() {
            let leader = counters.len();
            for index in 0..self.attrs.len() {
                let failed = |error| OpenError::Open(index, error);
                let group = counters.get(leader).filter(|_| self.grouped);
                let opened = self.open_counter(index, target, cpu, group);
                let Some(counter) = opened.map_err(failed)? else {
                    continue;
                };
                match counters.first() {
                    Some(owner) => counter.share_ring(owner).map_err(failed)?,
                    None => ring = Some(counter.map(self.ring_bytes).map_err(OpenError::Mmap)?),
                }
                ids.insert(counter.read().map_err(failed)?.id, index as u8);
                attr_indices.push(index as u8);
                counters.push(counter);
            }
            if let Some(hardware) = self.attrs.iter().find(|attr| is_hardware(attr.type_)) {
                let mut attr = dummy_attr();
                attr.set_disabled(1);
                attr.set_inherit(hardware.inherit());
                attr.set_enable_on_exec(hardware.enable_on_exec());
                // Both counters then exclude time in a guest with a mediated PMU.
                attr.set_exclude_guest(hardware.exclude_guest());
                baselines.extend(Counter::open(attr, target, cpu, None).ok());
            }
        }
        Ok(ring.map(|ring| CpuRing {
            cpu,
            ring,
            ids,
            reported_losses: 0,
            may_have_overrun: false,
            counters,
            attr_indices,
            poll_index: 0,
            baselines,
            has_backlog: false,
            samples_since_read: 0,
            n_samples: 0,
            is_signalling: false,
            is_draining: false,
            layout: RecordLayout {
                sample_type: self.attrs[0].sample_type,
                ..RecordLayout::default()
            },
        }))
    }
}

/// Sets the `PERF_SAMPLE_*` fields, adding registers and a stack copy unless `stack_bytes` is 0.
pub fn set_sample_fields(attr: &mut Attr, mut fields: u32, stack_bytes: u32) {
    if stack_bytes != 0 {
        fields |= abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER;
        attr.sample_regs_user = arch::PERF_REGISTERS;
        attr.sample_stack_user = stack_bytes;
    }
    attr.sample_type = fields.into();
    attr.set_sample_id_all(1);
}
