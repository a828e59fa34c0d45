//! Mappings, names, forks, exits and context switches, for both backends: one look at `/proc`, and
//! from then on the records of a perf counter that counts nothing.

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
/// With a record for each context switch.
const SWITCH_RING_BYTES: usize = 2 << 20;
/// Where little may be locked, a ring gets this much if that leaves the samples most of it.
const MODEST_RING_BYTES: usize = 128 << 10;
/// A record of a mapping may hold a path of 4 kB.
const MIN_RING_BYTES: usize = 8 << 10;
/// How soon records are seen where no bell rings for them.
const POLL: Duration = Duration::from_millis(20);
/// Without records, what `/proc` said of a process is trusted for this many nanoseconds.
const SNAPSHOT_LASTS: u64 = SECOND;
/// A rescan of `/proc` goes back to the rings after this many nanoseconds.
const RESCAN_STEP_NS: u64 = 2_000_000;
/// Opening a mapping's file takes up to this many descriptors at once.
const DESCRIPTORS_TO_OPEN: usize = 3;

/// A counter that counts nothing, needs no privilege and is on the clock of all events.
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
    /// Absent where `perf_event_open` is refused.
    rings: Option<PerfRings>,
    bell: Option<Bell>,
    is_started: bool,
    wants_data: bool,
    opener: Opener,
    census: Census,
    describer: Describer,
    /// When `/proc` was last read for each process, if there are no rings.
    looked: FxHashMap<u32, u64>,
    rescan: Rescan,
    has_run_out_of_descriptors: bool,
}

/// What has yet to be read again from `/proc` after a hotplug.
#[derive(Default)]
struct Rescan {
    processes: BTreeSet<u32>,
    /// Those of them that have been sampled meanwhile. They go first.
    sampled: BTreeSet<u32>,
    /// The process and id of each thread whose name is still to be read.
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
    /// On failure it can still be used, and then relies on `/proc`.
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
                    // No event that the user asked for is to blame.
                    let mut settings = settings.clone();
                    settings.events = Settings::new(Target::System).events;
                    return Err(refusal::explain(failure, &settings));
                }
            }
        }
    }

    /// What it takes, or will, of the memory that may be locked.
    pub fn locked_bytes(&self) -> usize {
        let bytes = |it: &PerfRings| it.locked_bytes() + it.rings.len() * Bell::locked_bytes();
        self.rings.as_ref().map_or(0, bytes)
    }

    /// Starts the records, and tells of what came before them. A second call does nothing.
    pub fn start(&mut self, settings: &Settings, scope: &Scope, batch: &mut Batch) -> Result<()> {
        if std::mem::replace(&mut self.is_started, true) {
            return Ok(());
        }
        self.bell = self.rings.as_ref().and_then(|_| Bell::open(scope));
        if let Some((name, &pid)) = settings.awaited.clone().zip(scope.processes.first()) {
            // Counters start a little before the kernel tells of the `exec`.
            self.tell(0, pid, pid, EventData::Exec(name), batch);
            return Ok(());
        }
        if scope.is_wide() {
            // The idle task is sampled for the interrupts that it hosts, and is not in `/proc`.
            batch.push(0, 0, 0, EventData::Rename(Name::new("swapper")));
        }
        if let Some(rings) = &self.rings {
            rings.set_enabled(true).context("cannot follow processes")?;
            let processes = if scope.is_wide() {
                procfs::processes()
            } else {
                scope.processes.clone()
            };
            self.snapshot(&processes, 0, batch);
        }
        Ok(())
    }

    /// Gets ready for a wait, and returns how long that may last at most.
    pub fn arm(&mut self) -> Option<Duration> {
        if !self.rescan.is_done() || self.census.is_checking() {
            return Some(Duration::ZERO);
        }
        self.bell.as_mut().map_or(Some(POLL), Bell::arm)
    }

    pub fn unread(&self) -> impl Iterator<Item = &dyn Unread> {
        self.rings.iter().flat_map(PerfRings::unread)
    }

    /// What to poll.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let bell = self.bell.as_ref().filter(|bell| !bell.is_busy);
        let sets = self.rings.iter().chain(bell.map(|bell| &bell.rings));
        sets.flat_map(PerfRings::fds)
    }

    /// Takes what `poll` said of each of [`Self::fds`].
    pub fn polled(&mut self, answers: &mut impl Iterator<Item = PollFlags>) {
        let bell = self.bell.as_mut().map(|bell| &mut bell.rings);
        for rings in self.rings.iter_mut().chain(bell) {
            rings.polled(answers);
        }
    }

    /// A CPU that has come online may have run for a while with no records.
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

    /// Does the next step of a rescan, if one is under way, after the drain up to `until`. All of it
    /// at once could take longer than a ring lasts.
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
        // It cannot fail on open counters.
        let _ = self.rings.as_ref().map(|rings| rings.set_enabled(false));
    }

    /// Adds what the last samples need, those from `first_sample` on, and the last losses.
    pub fn finish(&mut self, batch: &mut Batch, first_sample: usize) {
        match &self.rings {
            Some(rings) => batch.losses.side_band += rings.untold_losses(),
            None => self.look_up_processes(now(), batch, first_sample),
        }
    }

    /// Takes the records up to the time `until`. The samples from `first_sample` on are new.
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

    /// The records in their order of time, and whether any may be missing.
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
                    // Neither the idle task, nor one outside our pid namespace.
                    notices.push(dated);
                }
                true
            });
        }
        if let Some(bell) = &mut self.bell {
            bell.is_busy = is_busy;
        }
        // The opener has to hear of an exec before the mappings that follow it on another CPU.
        notices.sort_by_key(|dated| dated.time);
        (notices, may_have_lost)
    }

    /// Adds an event to the batch, and keeps track of the threads that live.
    fn tell(&mut self, time: u64, pid: u32, tid: u32, data: EventData, batch: &mut Batch) {
        self.describer.observe(time, pid, tid, &data);
        // A child inherits what is out of date in its parent.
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
            // The process's start may have been lost.
            EventData::Map(_) if self.census.is_in_doubt() => self.census.add(pid, tid),
            _ => {}
        }
        batch.push(time, pid, tid, data);
    }

    /// Tells of these processes as they are now, as if at `time`.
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

    /// Its description and its mappings.
    fn read_process(&mut self, pid: u32, threads: &[u32], time: u64, batch: &mut Batch) {
        if let Some(description) = self.describer.describe(pid) {
            batch.push(time, pid, pid, EventData::Describe(description));
        }
        // A main thread that has ended shows no mappings.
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

    /// Stands in for the records, by reading `/proc` for the process of each new sample.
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

/// The samples' rings are to have most of the memory, and most of what may be locked.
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
