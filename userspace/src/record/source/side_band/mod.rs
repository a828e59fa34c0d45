//! Collects side-band events (mappings, comms, forks, exits and context switches) for both
//! backends: first a snapshot of `/proc`, then the records of a `PERF_COUNT_SW_DUMMY` counter.

pub mod mapped_files;
mod mmap_notifier;
pub mod process_info;
mod remapped_text;
mod thread_set;

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use mapped_files::FileOpener;
use mmap_notifier::MmapNotifier;
use nix::poll::PollFlags;
use process_info::ProcessInfoReader;
use rustc_hash::FxHashMap;
use thread_set::ThreadSet;

use super::drain_limit::UnreadRecords;
use super::memory_budget;
use super::perf::errors;
use super::perf::rings::{OpenError, PerfRings, RingConfig};
use super::target_scope::TargetScope;
use crate::pipeline::event::{Batch, EventData};
use crate::pipeline::perf_record::{RecordLayout, SideBandRecord, TimedRecord};
use crate::profile::Name;
use crate::record::host::clock::{SECOND, now, should_defer};
use crate::record::host::{fd_limit, procfs};
use crate::record::settings::{EventType, Settings, Target};
use crate::sys::page_size;
use crate::sys::perf::{DUMMY_SAMPLE_TYPE, dummy_attr};

const RING_BYTES: usize = 512 << 10;
const SWITCH_RING_BYTES: usize = 2 << 20;
/// Ring size under a low memlock limit, provided that it is at most a quarter of that limit.
const SMALL_RING_BYTES: usize = 128 << 10;
/// An mmap record may hold a path of 4 kB.
const MIN_RING_BYTES: usize = 8 << 10;
/// A ring with less free space may fill up before its drain ends.
const MIN_FREE_BYTES: u64 = 1024;
/// Polling interval when there is no [`MmapNotifier`].
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Nanoseconds for which a process's `/proc` snapshot stays valid when there are no rings.
const SNAPSHOT_TTL: u64 = SECOND;
/// Maximum duration of one step of a `/proc` rescan, after which the rings are drained.
const RESCAN_STEP_NS: u64 = 2_000_000;
/// Free fds needed to open a mapped file.
const FDS_PER_MAPPING: usize = 3;

#[derive(Default)]
pub struct SideBand {
    /// `None` if `perf_event_open` failed.
    rings: Option<PerfRings>,
    notifier: Option<MmapNotifier>,
    is_started: bool,
    with_data_maps: bool,
    opener: FileOpener,
    live_threads: ThreadSet,
    process_info: ProcessInfoReader,
    /// Timestamp of each process's last `/proc` snapshot. Used only when there are no rings.
    last_snapshot: FxHashMap<u32, u64>,
    rescan: Rescan,
    is_out_of_fds: bool,
    /// The time in which a full ring may have dropped context-switch records, until it is taken.
    pub overflow: Option<Range<u64>>,
}

/// The processes and threads that remain to be reread from `/proc` after a CPU hotplug.
#[derive(Default)]
struct Rescan {
    processes: BTreeSet<u32>,
    /// The subset of `processes` that has been sampled meanwhile, and is read first.
    sampled: BTreeSet<u32>,
    threads: Vec<(u32, u32)>,
}

impl Rescan {
    fn is_done(&self) -> bool {
        self.processes.is_empty() && self.threads.is_empty()
    }

    fn next_process(&mut self) -> Option<u32> {
        let first = self.sampled.pop_first();
        let pid = first.or_else(|| self.processes.first().copied())?;
        self.processes.remove(&pid);
        Some(pid)
    }
}

impl SideBand {
    /// Opens the rings. After a failure, `self` is still usable and falls back to `/proc`.
    pub fn open(&mut self, settings: &Settings, scope: &TargetScope) -> Result<()> {
        self.with_data_maps = settings.has_event(EventType::Disk);
        self.process_info.with_command_lines = settings.with_command_lines;
        let with_switches = settings.has_event(EventType::OffCpu);
        let mut attr = dummy_attr();
        attr.sample_type = DUMMY_SAMPLE_TYPE;
        attr.set_sample_id_all(1);
        attr.set_mmap(1);
        attr.set_mmap2(1);
        attr.set_mmap_data(self.with_data_maps.into());
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_task(1);
        attr.set_context_switch(with_switches.into());
        scope.configure_attr(&mut attr);
        attr.set_inherit((!scope.is_per_cpu()).into());
        let mut ring_bytes = ring_bytes(with_switches, scope.all_cpus.len());
        loop {
            let targets = scope.side_band_targets();
            let config = RingConfig::new(vec![attr], targets, &scope.all_cpus, ring_bytes);
            match PerfRings::open(config) {
                Ok(rings) => {
                    self.rings = Some(rings);
                    return Ok(());
                }
                Err(OpenError::Mmap(_)) if ring_bytes > MIN_RING_BYTES.max(page_size()) => {
                    ring_bytes /= 2;
                }
                Err(failure) => {
                    // The user's events did not cause this, so keep them out of the message.
                    let mut settings = settings.clone();
                    settings.events = Settings::new(Target::System).events;
                    return Err(errors::explain(failure, &settings));
                }
            }
        }
    }

    /// Returns the locked memory of the rings, including the notifier's, which are opened later.
    pub fn locked_bytes(&self) -> usize {
        let bytes =
            |it: &PerfRings| it.locked_bytes() + it.rings.len() * MmapNotifier::locked_bytes();
        self.rings.as_ref().map_or(0, bytes)
    }

    /// Enables the counters and adds synthetic events for existing processes. Idempotent.
    pub fn start(
        &mut self,
        settings: &Settings,
        scope: &TargetScope,
        batch: &mut Batch,
    ) -> Result<()> {
        if std::mem::replace(&mut self.is_started, true) {
            return Ok(());
        }
        self.notifier = self.rings.as_ref().and_then(|_| MmapNotifier::open(scope));
        if let Some((name, &pid)) = settings
            .launched_command
            .clone()
            .zip(scope.processes.first())
        {
            // The counters start slightly before the kernel reports the `exec`.
            self.emit(0, pid, pid, EventData::Exec(name), batch);
            return Ok(());
        }
        if scope.is_per_cpu() {
            // The idle task is sampled for the IRQs that run on it, but is not in `/proc`.
            batch.push(0, 0, 0, EventData::Comm(Name::new("swapper")));
        }
        if let Some(rings) = &self.rings {
            rings
                .set_enabled(true)
                .context("cannot enable side-band records")?;
            self.snapshot(&scope.current_processes(), 0, batch);
        }
        Ok(())
    }

    /// Prepares for a `poll`, and returns its maximum timeout.
    pub fn arm(&mut self) -> Option<Duration> {
        if !self.rescan.is_done() || self.live_threads.is_rescanning() {
            return Some(Duration::ZERO);
        }
        self.notifier
            .as_mut()
            .map_or(Some(POLL_INTERVAL), MmapNotifier::arm)
    }

    pub fn unread(&self) -> impl Iterator<Item = &dyn UnreadRecords> {
        self.rings.iter().flat_map(PerfRings::unread)
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let notifier = self.notifier.as_ref().filter(|notifier| !notifier.is_busy);
        let notifier_rings = notifier.map(|notifier| &notifier.rings);
        let sets = self.rings.iter().chain(notifier_rings);
        sets.flat_map(PerfRings::fds)
    }

    /// Consumes one `revents` per fd of [`Self::fds`].
    pub fn handle_poll(&mut self, revents: &mut impl Iterator<Item = PollFlags>) {
        let notifier = self.notifier.as_mut().map(|notifier| &mut notifier.rings);
        for rings in self.rings.iter_mut().chain(notifier) {
            rings.handle_poll(revents);
        }
    }

    /// Reopens the counters and starts a `/proc` rescan: a new CPU may have run tasks unrecorded.
    pub fn handle_hotplug(&mut self, changed_cpus: &[u16], batch: &mut Batch) {
        let Some(rings) = &mut self.rings else {
            return;
        };
        batch.losses.side_band += rings.close_drained();
        if let Some(notifier) = &mut self.notifier {
            notifier.handle_hotplug(changed_cpus);
        }
        if rings.handle_hotplug(changed_cpus) {
            self.rescan.processes.extend(procfs::processes());
        }
    }

    /// Runs one step of the `/proc` rescan. Its events get `until`, the end of the last drain.
    pub fn rescan(&mut self, until: u64, batch: &mut Batch) {
        if self.rescan.is_done() {
            return;
        }
        let deadline = now() + RESCAN_STEP_NS;
        loop {
            if let Some(pid) = self.rescan.next_process() {
                let threads = procfs::threads(pid);
                self.read_comm(pid, pid, until, batch);
                self.read_process(pid, &threads, until, batch);
                let others = threads.into_iter().filter(|&tid| tid != pid);
                self.rescan.threads.extend(others.map(|tid| (pid, tid)));
            } else if let Some((pid, tid)) = self.rescan.threads.pop() {
                self.read_comm(pid, tid, until, batch);
            }
            if self.rescan.is_done() || now() >= deadline {
                break;
            }
        }
        self.live_threads.schedule_rescan(until);
        self.check_fd_limit(batch);
    }

    pub fn stop(&self) {
        // Cannot fail on open counters.
        let _ = self.rings.as_ref().map(|rings| rings.set_enabled(false));
    }

    /// Adds the final losses. If there are no rings, instead snapshots the processes of the samples
    /// from index `first_sample` on.
    pub fn finish(&mut self, batch: &mut Batch, first_sample: usize) {
        match &self.rings {
            Some(rings) => batch.losses.side_band += rings.unreported_losses(),
            None => self.snapshot_sampled(now(), batch, first_sample),
        }
    }

    /// Drains the records up to `until`. The new samples in `batch` begin at `first_sample`.
    pub fn drain(&mut self, until: u64, batch: &mut Batch, first_sample: usize) {
        let samples = first_sample..batch.events.len();
        let (records, may_have_lost) = self.take_records(until, batch);
        if may_have_lost {
            self.live_threads.schedule_rescan(until);
        }
        if self.live_threads.is_rescan_scheduled() {
            for sample in &batch.events[samples] {
                self.live_threads.add(sample.pid, sample.tid);
                if self.rescan.processes.contains(&sample.pid) {
                    self.rescan.sampled.insert(sample.pid);
                }
            }
        }
        let mut has_mapped = false;
        for timed in records {
            let TimedRecord { time, pid, tid, .. } = timed;
            let data = match timed.side_band {
                SideBandRecord::Map(entry) => {
                    has_mapped |= entry.file_path().is_some() && entry.is_code;
                    EventData::Map(self.opener.mapping(pid, tid, Some(time), &entry))
                }
                SideBandRecord::Change(data) => data,
                SideBandRecord::Lost(_) | SideBandRecord::Throttled => continue,
            };
            self.emit(time, pid, tid, data, batch);
        }
        if has_mapped {
            self.check_fd_limit(batch);
        }
        self.process_info.drain(until, batch);
        if self.rings.is_none() {
            self.snapshot_sampled(until, batch, first_sample);
        }
        if until != u64::MAX {
            for (pid, tid) in self.live_threads.find_exited(until) {
                self.emit(until, pid, tid, EventData::Exit, batch);
            }
        }
    }

    /// Returns the records sorted by timestamp, and whether any may have been lost.
    fn take_records(&mut self, until: u64, batch: &mut Batch) -> (Vec<TimedRecord>, bool) {
        let Some(rings) = &mut self.rings else {
            return (Vec::new(), true);
        };
        let layout = RecordLayout {
            sample_type: DUMMY_SAMPLE_TYPE,
            no_build_ids: true,
            ..RecordLayout::default()
        };
        let mut records = Vec::new();
        let mut may_have_lost = false;
        let mut is_busy = false;
        for ring in &mut rings.rings {
            may_have_lost |= ring.ring.is_half_full();
            // `PERF_RECORD_LOST` comes only with the next record, which may be much later.
            let is_full = ring.ring.free_bytes() < MIN_FREE_BYTES;
            let full_since = is_full.then(|| ring.records().last()).flatten();
            ring.ring.drain(|record| {
                let Some(mut timed) = layout.side_band(record) else {
                    return true;
                };
                is_busy |= !matches!(
                    timed.side_band,
                    SideBandRecord::Change(EventData::SwitchIn | EventData::SwitchOut { .. })
                );
                if should_defer(timed.time, until) {
                    return false;
                }
                if let SideBandRecord::Change(EventData::SwitchOut { cpu, .. }) =
                    &mut timed.side_band
                {
                    *cpu = ring.cpu;
                }
                if let SideBandRecord::Lost(count) = timed.side_band {
                    ring.reported_losses += count;
                    batch.losses.side_band += count;
                    may_have_lost = true;
                } else if timed.pid != 0 {
                    // Pid 0 is the idle task or a task outside this pid namespace.
                    records.push(timed);
                }
                true
            });
            if let Some((since, _)) = full_since {
                let start = self
                    .overflow
                    .as_ref()
                    .map_or(since, |it| it.start.min(since));
                self.overflow = Some(start..now());
            }
        }
        if let Some(notifier) = &mut self.notifier {
            notifier.is_busy = is_busy;
        }
        // `FileOpener` must see an `exec` before the later mappings, which may be on another CPU.
        records.sort_by_key(|timed| timed.time);
        (records, may_have_lost)
    }

    fn emit(&mut self, time: u64, pid: u32, tid: u32, data: EventData, batch: &mut Batch) {
        self.process_info.observe(time, pid, tid, &data);
        // A child inherits its parent's stale mappings, so it needs a rescan too.
        if let EventData::Fork { parent_pid, .. } = data
            && self.rescan.processes.contains(&parent_pid)
        {
            self.rescan.processes.insert(pid);
        }
        match data {
            EventData::Fork { .. } | EventData::Comm(_) => self.live_threads.add(pid, tid),
            EventData::Exec(_) => {
                self.opener.remove_process(pid);
                self.live_threads.exec(pid);
            }
            EventData::Exit => {
                let was_the_last = self.live_threads.remove(pid, tid);
                if was_the_last {
                    self.opener.remove_process(pid);
                }
            }
            // The process's fork record may have been lost.
            EventData::Map(_) if self.live_threads.is_rescan_scheduled() => {
                self.live_threads.add(pid, tid)
            }
            _ => {}
        }
        batch.push(time, pid, tid, data);
    }

    /// Adds synthetic events with timestamp `time` for the current state of `processes`.
    fn snapshot(&mut self, processes: &[u32], time: u64, batch: &mut Batch) {
        for &pid in processes {
            let threads = procfs::threads(pid);
            for &tid in &threads {
                self.read_comm(pid, tid, time, batch);
            }
            self.read_process(pid, &threads, time, batch);
        }
        self.check_fd_limit(batch);
    }

    fn read_comm(&mut self, pid: u32, tid: u32, time: u64, batch: &mut Batch) {
        if let Some(name) = procfs::thread_comm(tid) {
            self.emit(time, pid, tid, EventData::Comm(name), batch);
        }
    }

    /// Adds a process's command line, parent, cgroup and mappings from `/proc`.
    fn read_process(&mut self, pid: u32, threads: &[u32], time: u64, batch: &mut Batch) {
        if let Some(info) = self.process_info.read_info(pid) {
            batch.push(time, pid, pid, EventData::Info(info));
        }
        // A main thread that has exited shows no mappings, so try a few threads.
        let mut maps = threads.iter().take(4).map(|&tid| (tid, procfs::maps(tid)));
        let Some((tid, mut entries)) = maps.find(|(_, entries)| !entries.is_empty()) else {
            return;
        };
        entries.retain(|entry| entry.is_code || self.with_data_maps);
        for entry in &entries {
            let mapping = self.opener.mapping(pid, tid, None, entry);
            batch.push(time, pid, tid, EventData::Map(mapping));
        }
    }

    fn check_fd_limit(&mut self, batch: &mut Batch) {
        if !self.is_out_of_fds && !fd_limit::can_open(FDS_PER_MAPPING) {
            self.is_out_of_fds = true;
            batch.notes.push(Name::new(fd_limit::note()));
        }
    }

    /// Snapshots the process of each new sample. This is the fallback when there are no rings.
    fn snapshot_sampled(&mut self, now: u64, batch: &mut Batch, first_sample: usize) {
        for index in first_sample..batch.events.len() {
            let pid = batch.events[index].pid;
            let time = batch.events[index].time;
            let last = self.last_snapshot.get(&pid);
            if last.is_none_or(|&taken_at| time > taken_at + SNAPSHOT_TTL) {
                self.last_snapshot.insert(pid, time);
                self.snapshot(&[pid], time - 1, batch);
            }
        }
        (self.last_snapshot).retain(|_, taken_at| *taken_at + SNAPSHOT_TTL >= now);
    }
}

/// Returns the size of one ring, leaving most memory and most of the memlock limit for samples.
fn ring_bytes(with_switches: bool, n_rings: usize) -> usize {
    let wanted = if with_switches {
        SWITCH_RING_BYTES
    } else {
        RING_BYTES
    };
    let lockable = memory_budget::lockable_bytes() / n_rings;
    let memlock_share = (lockable / 10).max(SMALL_RING_BYTES.min(lockable / 4));
    let memory_share = memory_budget::ring_budget() / n_rings / 8;
    let bytes = wanted.min(memlock_share).min(memory_share);
    1 << bytes.max(MIN_RING_BYTES).max(page_size()).ilog2()
}
