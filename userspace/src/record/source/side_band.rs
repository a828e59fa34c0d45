//! Collects side-band events (mappings, comms, forks, exits and context switches) for both
//! backends: first a snapshot of `/proc`, then the records of a `PERF_COUNT_SW_DUMMY` counter.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::PollFlags;
use rustc_hash::FxHashMap;

use super::bell::Bell;
use super::census::Census;
use super::clock::{SECOND, is_later, now};
use super::describer::Describer;
use super::event_spec::EventType;
use super::horizon::Unread;
use super::opener::Opener;
use super::perf_rings::{Failure, PerfRings, Plan};
use super::scope::Scope;
use super::{Settings, Target, descriptors, memory, procfs, refusal};
use crate::pipeline::event::{Batch, EventData};
use crate::pipeline::perf_record::{Dated, Layout, Notice};
use crate::profile::Name;
use crate::sys::page_size;
use crate::sys::perf::{Attr, abi};

const FIELDS: u64 = (abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME) as u64;
const RING_BYTES: usize = 512 << 10;
const SWITCH_RING_BYTES: usize = 2 << 20;
/// Ring size under a low memlock limit, provided that it is at most a quarter of that limit.
const MODEST_RING_BYTES: usize = 128 << 10;
/// An mmap record may hold a path of 4 kB.
const MIN_RING_BYTES: usize = 8 << 10;
/// Polling interval when there is no [`MmapNotifier`].
const POLL: Duration = Duration::from_millis(20);
/// Nanoseconds for which a process's `/proc` snapshot stays valid when there are no rings.
const SNAPSHOT_LASTS: u64 = SECOND;
/// Maximum duration of one step of a `/proc` rescan, after which the rings are drained.
const RESCAN_STEP_NS: u64 = 2_000_000;
const DESCRIPTORS_TO_OPEN: usize = 3;

/// Returns the attr of an unprivileged dummy counter on `CLOCK_MONOTONIC`, the base of all attrs.
pub fn dummy() -> Attr {
    let mut attr = Attr {
        type_: abi::PERF_TYPE_SOFTWARE,
        config: abi::PERF_COUNT_SW_DUMMY.into(),
        clockid: libc::CLOCK_MONOTONIC,
        ..Attr::default()
    };
    attr.set_use_clockid(1);
    attr.set_exclude_kernel(1);
    attr
}

#[derive(Default)]
pub struct SideBand {
    /// `None` if `perf_event_open` failed.
    rings: Option<PerfRings>,
    bell: Option<Bell>,
    is_started: bool,
    wants_data: bool,
    opener: Opener,
    census: Census,
    describer: Describer,
    /// Timestamp of each process's last `/proc` snapshot. Used only when there are no rings.
    looked: FxHashMap<u32, u64>,
    rescan: Rescan,
    has_run_out_of_descriptors: bool,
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
    pub fn open(&mut self, settings: &Settings, scope: &Scope) -> Result<()> {
        self.wants_data = settings.has_event(EventType::Disk);
        self.describer.with_command_lines = settings.with_command_lines;
        let wants_switches = settings.has_event(EventType::OffCpu);
        let mut attr = dummy();
        attr.sample_type = FIELDS;
        attr.set_sample_id_all(1);
        attr.set_mmap(1);
        attr.set_mmap2(1);
        attr.set_mmap_data(self.wants_data.into());
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_task(1);
        attr.set_context_switch(wants_switches.into());
        scope.apply(&mut attr);
        attr.set_inherit((!scope.is_wide()).into());
        let mut ring_bytes = ring_bytes(wants_switches, scope.all_cpus.len());
        loop {
            let plan = Plan {
                ring_bytes,
                ..Plan::new(vec![attr], scope.watched(), scope.all_cpus.clone())
            };
            match PerfRings::open(plan) {
                Ok(rings) => {
                    self.rings = Some(rings);
                    return Ok(());
                }
                Err(Failure::Map(_)) if ring_bytes > MIN_RING_BYTES.max(page_size()) => {
                    ring_bytes /= 2;
                }
                Err(failure) => {
                    // The user's events did not cause this, so keep them out of the message.
                    let mut settings = settings.clone();
                    settings.events = Settings::new(Target::System).events;
                    return Err(refusal::explain(failure, &settings));
                }
            }
        }
    }

    /// Returns the locked memory of the rings, including the notifier's, which are opened later.
    pub fn locked_bytes(&self) -> usize {
        let bytes = |it: &PerfRings| it.locked_bytes() + it.rings.len() * Bell::locked_bytes();
        self.rings.as_ref().map_or(0, bytes)
    }

    /// Enables the counters and adds synthetic events for existing processes. Idempotent.
    pub fn start(&mut self, settings: &Settings, scope: &Scope, batch: &mut Batch) -> Result<()> {
        if std::mem::replace(&mut self.is_started, true) {
            return Ok(());
        }
        self.bell = self.rings.as_ref().and_then(|_| Bell::open(scope));
        if let Some((name, &pid)) = settings.awaited.clone().zip(scope.processes.first()) {
            // The counters start slightly before the kernel reports the `exec`.
            self.tell(0, pid, pid, EventData::Exec(name), batch);
            return Ok(());
        }
        if scope.is_wide() {
            // The idle task is sampled for the IRQs that run on it, but is not in `/proc`.
            batch.push(0, 0, 0, EventData::Rename(Name::new("swapper")));
        }
        if let Some(rings) = &self.rings {
            rings.set_enabled(true).context("cannot enable side-band records")?;
            let processes = if scope.is_wide() {
                procfs::processes()
            } else {
                scope.processes.clone()
            };
            self.snapshot(&processes, 0, batch);
        }
        Ok(())
    }

    /// Prepares for a `poll`, and returns its maximum timeout.
    pub fn arm(&mut self) -> Option<Duration> {
        if !self.rescan.is_done() || self.census.is_checking() {
            return Some(Duration::ZERO);
        }
        self.bell.as_mut().map_or(Some(POLL), Bell::arm)
    }

    pub fn unread(&self) -> impl Iterator<Item = &dyn Unread> {
        self.rings.iter().flat_map(PerfRings::unread)
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let bell = self.bell.as_ref().filter(|bell| !bell.is_busy);
        let sets = self.rings.iter().chain(bell.map(|bell| &bell.rings));
        sets.flat_map(PerfRings::fds)
    }

    /// Consumes one `revents` per fd of [`Self::fds`].
    pub fn polled(&mut self, answers: &mut impl Iterator<Item = PollFlags>) {
        let bell = self.bell.as_mut().map(|bell| &mut bell.rings);
        for rings in self.rings.iter_mut().chain(bell) {
            rings.polled(answers);
        }
    }

    /// Reopens the counters and starts a rescan, since a new CPU may have run without records.
    pub fn follow_hotplug(&mut self, changed_cpus: &[u16], batch: &mut Batch) {
        let Some(rings) = &mut self.rings else {
            return;
        };
        batch.losses.side_band += rings.close_retired();
        if let Some(bell) = &mut self.bell {
            bell.follow_hotplug(changed_cpus);
        }
        if rings.follow_hotplug(changed_cpus) {
            self.rescan.processes.extend(procfs::processes());
        }
    }

    /// Runs one step of a rescan after the drain up to `until`. All at once could overrun a ring.
    pub fn rescan(&mut self, until: u64, batch: &mut Batch) {
        if self.rescan.is_done() {
            return;
        }
        let deadline = now() + RESCAN_STEP_NS;
        loop {
            if let Some(pid) = self.rescan.next_process() {
                let threads = procfs::threads(pid);
                self.read_name(pid, pid, until, batch);
                self.read_process(pid, &threads, until, batch);
                let others = threads.into_iter().filter(|&tid| tid != pid);
                self.rescan.threads.extend(others.map(|tid| (pid, tid)));
            } else if let Some((pid, tid)) = self.rescan.threads.pop() {
                self.read_name(pid, tid, until, batch);
            }
            if self.rescan.is_done() || now() >= deadline {
                break;
            }
        }
        self.census.doubt(until);
        self.check_descriptors(batch);
    }

    pub fn stop(&self) {
        // Cannot fail on open counters.
        let _ = self.rings.as_ref().map(|rings| rings.set_enabled(false));
    }

    /// Adds the final losses or, without rings, snapshots for the samples from `first_sample` on.
    pub fn finish(&mut self, batch: &mut Batch, first_sample: usize) {
        match &self.rings {
            Some(rings) => batch.losses.side_band += rings.untold_losses(),
            None => self.look_up_processes(now(), batch, first_sample),
        }
    }

    /// Drains the records up to `until`. The new samples in `batch` begin at `first_sample`.
    pub fn drain(&mut self, until: u64, batch: &mut Batch, first_sample: usize) {
        let samples = first_sample..batch.events.len();
        let (notices, may_have_lost) = self.take_records(until, batch);
        if may_have_lost {
            self.census.doubt(until);
        }
        if self.census.is_in_doubt() {
            for sample in &batch.events[samples] {
                self.census.add(sample.pid, sample.tid);
                if self.rescan.processes.contains(&sample.pid) {
                    self.rescan.sampled.insert(sample.pid);
                }
            }
        }
        let mut has_mapped = false;
        for dated in notices {
            let Dated { time, pid, tid, .. } = dated;
            let data = match dated.notice {
                Notice::Map(line) => {
                    has_mapped |= super::file_path(&line).is_some() && line.is_code;
                    EventData::Map(self.opener.mapping(pid, tid, Some(time), &line))
                }
                Notice::Change(data) => data,
                Notice::Lost(_) | Notice::Throttled => continue,
            };
            self.tell(time, pid, tid, data, batch);
        }
        if has_mapped {
            self.check_descriptors(batch);
        }
        self.describer.drain(until, batch);
        if self.rings.is_none() {
            self.look_up_processes(until, batch, first_sample);
        }
        if until != u64::MAX {
            for (pid, tid) in self.census.departed(until) {
                self.tell(until, pid, tid, EventData::Exit, batch);
            }
        }
    }

    /// Returns the records sorted by timestamp, and whether any may have been lost.
    fn take_records(&mut self, until: u64, batch: &mut Batch) -> (Vec<Dated>, bool) {
        let Some(rings) = &mut self.rings else {
            return (Vec::new(), true);
        };
        let layout = Layout {
            sample_type: FIELDS,
            lacks_build_ids: true,
            ..Layout::default()
        };
        let mut notices = Vec::new();
        let mut may_have_lost = false;
        let mut is_busy = false;
        for ring in &mut rings.rings {
            may_have_lost |= ring.ring.is_half_full();
            ring.ring.drain(|record| {
                let Some(dated) = layout.notice(record) else {
                    return true;
                };
                is_busy |= !matches!(
                    dated.notice,
                    Notice::Change(EventData::SwitchIn | EventData::SwitchOut { .. })
                );
                if is_later(dated.time, until) {
                    return false;
                }
                if let Notice::Lost(count) = dated.notice {
                    ring.lost += count;
                    batch.losses.side_band += count;
                    may_have_lost = true;
                } else if dated.pid != 0 {
                    // Pid 0 is the idle task or a task outside this pid namespace.
                    notices.push(dated);
                }
                true
            });
        }
        if let Some(bell) = &mut self.bell {
            bell.is_busy = is_busy;
        }
        // The opener must see an `exec` before the later mappings, which may be on another CPU.
        notices.sort_by_key(|dated| dated.time);
        (notices, may_have_lost)
    }

    fn tell(&mut self, time: u64, pid: u32, tid: u32, data: EventData, batch: &mut Batch) {
        self.describer.observe(time, pid, tid, &data);
        // A child inherits its parent's stale mappings, so it needs a rescan too.
        if let EventData::Fork { parent_pid, .. } = data
            && self.rescan.processes.contains(&parent_pid)
        {
            self.rescan.processes.insert(pid);
        }
        match data {
            EventData::Fork { .. } | EventData::Rename(_) => self.census.add(pid, tid),
            EventData::Exec(_) => {
                self.opener.forget(pid);
                self.census.exec(pid);
            }
            EventData::Exit => {
                let was_the_last = self.census.remove(pid, tid);
                if was_the_last {
                    self.opener.forget(pid);
                }
            }
            // The process's fork record may have been lost.
            EventData::Map(_) if self.census.is_in_doubt() => self.census.add(pid, tid),
            _ => {}
        }
        batch.push(time, pid, tid, data);
    }

    /// Adds synthetic events with timestamp `time` for the current state of `processes`.
    fn snapshot(&mut self, processes: &[u32], time: u64, batch: &mut Batch) {
        for &pid in processes {
            let threads = procfs::threads(pid);
            for &tid in &threads {
                self.read_name(pid, tid, time, batch);
            }
            self.read_process(pid, &threads, time, batch);
        }
        self.check_descriptors(batch);
    }

    fn read_name(&mut self, pid: u32, tid: u32, time: u64, batch: &mut Batch) {
        if let Some(name) = procfs::thread_name(tid) {
            self.tell(time, pid, tid, EventData::Rename(name), batch);
        }
    }

    /// Adds a process's command line, parent, cgroup and mappings from `/proc`.
    fn read_process(&mut self, pid: u32, threads: &[u32], time: u64, batch: &mut Batch) {
        if let Some(description) = self.describer.describe(pid) {
            batch.push(time, pid, pid, EventData::Describe(description));
        }
        // A main thread that has exited shows no mappings, so try a few threads.
        let mut maps = threads.iter().take(4).map(|&tid| (tid, procfs::maps(tid)));
        let (tid, lines) = maps
            .find(|(_, lines)| !lines.is_empty())
            .unwrap_or_default();
        for line in lines.iter().filter(|line| line.is_code || self.wants_data) {
            let mapping = self.opener.mapping(pid, tid, None, line);
            batch.push(time, pid, tid, EventData::Map(mapping));
        }
    }

    fn check_descriptors(&mut self, batch: &mut Batch) {
        if !self.has_run_out_of_descriptors && !descriptors::can_open(DESCRIPTORS_TO_OPEN) {
            self.has_run_out_of_descriptors = true;
            batch.notes.push(Name::new(descriptors::note()));
        }
    }

    /// Snapshots the process of each new sample. This is the fallback when there are no rings.
    fn look_up_processes(&mut self, now: u64, batch: &mut Batch, first_sample: usize) {
        for index in first_sample..batch.events.len() {
            let pid = batch.events[index].pid;
            let time = batch.events[index].time;
            let last = self.looked.get(&pid);
            if last.is_none_or(|&then| time > then + SNAPSHOT_LASTS) {
                self.looked.insert(pid, time);
                self.snapshot(&[pid], time - 1, batch);
            }
        }
        (self.looked).retain(|_, then| *then + SNAPSHOT_LASTS >= now);
    }
}

/// Returns the size of one ring, leaving most memory and most of the memlock limit for samples.
fn ring_bytes(wants_switches: bool, n_rings: usize) -> usize {
    let wanted = if wants_switches {
        SWITCH_RING_BYTES
    } else {
        RING_BYTES
    };
    let lockable = memory::lockable() / n_rings;
    let of_lockable = (lockable / 10).max(MODEST_RING_BYTES.min(lockable / 4));
    let of_memory = memory::ring_budget() / n_rings / 8;
    let bytes = wanted.min(of_lockable).min(of_memory);
    1 << bytes.max(MIN_RING_BYTES).max(page_size()).ilog2()
}
