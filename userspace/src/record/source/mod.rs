//! Collects samples from a backend (the kernel module or perf), and side-band records (mmap, fork,
//! exit and the like), into batches of pipeline events. Symbols and CFI are parsed on another
//! thread, so that draining a ring never stalls.

mod accounting;
mod blocked_threads;
mod drain_limit;
mod holding;
mod interpreters;
pub mod memory_budget;
mod module;
mod multiplexing;
pub mod perf;
mod sampler;
mod side_band;
mod sleepers;
pub mod starvation;
mod target_scope;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use accounting::Accounting;
use anyhow::{Result, anyhow, ensure};
use blocked_threads::BlockedThreads;
use holding::{Holding, SwitchLog};
use interpreters::InterpreterWatcher;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use perf::capabilities::PerfCapabilities;
use perf::hotplug::HotplugWatcher;
use perf::rings::PerfRings;
use perf::wakers::Wakers;
use sampler::Sampler;
use side_band::SideBand;
pub use side_band::process_info::cgroup_of;
use sleepers::Sleepers;
use target_scope::TargetScope;

use super::host::cgroup::CgroupState;
use super::host::clock::now;
use super::host::{cgroup, fd_limit, kernel, procfs};
use super::settings::{Backend, EventType, Runtimes, Settings, Target};
use crate::pipeline::event::Batch;
use crate::profile::{EventKind, Name, Setup};

/// Minimum number of free fds. With fewer, reads of `/proc` fail in misleading ways.
const MIN_FREE_FDS: usize = 8;
/// How often the target cgroup's path is checked, while it exists and while it is missing.
const CGROUP_POLL_NS: u64 = 100_000_000;
const MISSING_CGROUP_POLL_NS: u64 = 10_000_000;
/// `poll` truncates a shorter timeout to 0.
const MIN_POLL: Duration = Duration::from_millis(1);
/// Bounds on the heap used by one drain (one pass over all rings). Between them, a drain gets an
/// eighth of the heap budget, since several batches are in flight or kept for reuse at any time.
const MIN_DRAIN_BYTES: usize = 256 << 10;
const MAX_DRAIN_BYTES: usize = 16 << 20;

/// The backend, events and configuration that a [`Source`] actually uses, after any fallbacks.
#[derive(Clone, Default)]
pub struct SourceInfo {
    pub backend: Backend,
    /// The reason why [`Backend::Auto`] fell back to perf, if it did.
    pub fallback: Option<String>,
    pub events: Vec<EventKind>,
    pub setup: Setup,
    pub notes: Vec<Name>,
    /// Timestamp at which sampling began, after the possibly slow set-up.
    pub started: u64,
}

impl SourceInfo {
    fn note(&mut self, text: impl AsRef<[u8]>) {
        self.notes.push(Name::new(text));
    }
}

/// The drain thread's interface to a [`Source`] and the clock, so that tests can mock them.
pub trait EventSource {
    fn now(&self) -> u64;
    /// Waits until a ring needs draining or `max_wait` passes. Returns false if `stop` is readable.
    fn wait(&mut self, max_wait: Duration, stop: BorrowedFd<'_>) -> bool;
    /// Adds all events up to `time`, which must be in the past, or up to an earlier timestamp if
    /// they do not fit in one batch. Returns the timestamp reached.
    fn drain(&mut self, time: u64, batch: &mut Batch) -> u64;
    /// Continues a `/proc` rescan after CPU hotplug, if one is pending. Call it after each drain.
    fn rescan(&mut self, until: u64, batch: &mut Batch);
    fn handle_hotplug(&mut self, batch: &mut Batch);
    /// Stops sampling, drains the rest into `batch`, and returns the end timestamp. If that takes
    /// several batches, `send` gets all but the last, each with its own end timestamp.
    fn stop(self, batch: &mut Batch, send: impl FnMut(&mut Batch, u64)) -> u64;
}

/// The running counters of a recording, and their rings.
pub struct Source {
    /// The settings after adaptation to this machine, with the backend in use.
    settings: Settings,
    perf_caps: PerfCapabilities,
    scope: TargetScope,
    /// `None` only after a failure to reopen the counters on a recreated cgroup.
    sampler: Option<Sampler>,
    side_band: SideBand,
    hotplug: HotplugWatcher,
    /// `None` with `--runtimes off`.
    watcher: Option<InterpreterWatcher>,
    /// Only for the perf backend.
    holding: Option<Holding>,
    wakers: Option<Wakers>,
    /// Only for `off-cpu` without permission to sample the kernel.
    sleepers: Option<(Sleepers, BlockedThreads)>,
    accounting: Accounting,
    next_cgroup_check: u64,
    max_drain_bytes: usize,
    drained_until: u64,
    /// Whether the last drain stopped early at `max_drain_bytes`.
    is_behind: bool,
}

impl Source {
    /// Starts sampling. Adds the existing processes and their blocked threads to `batch`.
    pub fn start(settings: &Settings, batch: &mut Batch) -> Result<(Self, SourceInfo)> {
        ensure!(settings.rate > 0, "the rate must be above 0");
        ensure!(fd_limit::can_open(MIN_FREE_FDS), fd_limit::error());
        let mut base_info = SourceInfo::default();
        let settings = perf::capabilities::adapt(settings, &mut base_info);
        let mut source = Self {
            perf_caps: PerfCapabilities::probe(),
            scope: TargetScope::resolve(&settings)?,
            settings,
            sampler: None,
            side_band: SideBand::default(),
            hotplug: HotplugWatcher::default(),
            wakers: None,
            sleepers: None,
            watcher: None,
            holding: None,
            accounting: Accounting::default(),
            next_cgroup_check: 0,
            max_drain_bytes: (memory_budget::heap_budget() / 8)
                .clamp(MIN_DRAIN_BYTES, MAX_DRAIN_BYTES),
            drained_until: 0,
            is_behind: false,
        };
        // CPU hotplug does not affect per-thread counters.
        let hotplug =
            (source.scope.is_per_cpu()).then(|| HotplugWatcher::open(&source.scope.all_cpus));
        let side_band_error = source.side_band.open(&source.settings, &source.scope).err();
        source.hotplug = hotplug
            .filter(|_| side_band_error.is_none())
            .unwrap_or_default();
        let blocked = BlockedThreads::prepare(&source.settings);
        let needs_switches = source.settings.has_event(EventType::OffCpu);
        let requested = source.settings.backend;

        let mut attempt = |backend| match &side_band_error {
            // Without side-band records, only the module backend works, and not for `off-cpu`.
            Some(side_band_error) if backend == Backend::Perf || needs_switches => {
                Err(anyhow!("{side_band_error}"))
            }
            _ => source.start_backend(backend, base_info.clone(), batch),
        };
        let mut info = match requested {
            Backend::Auto => attempt(Backend::Module).or_else(|why| {
                let fallback = Some(why.to_string());
                attempt(Backend::Perf).map(|info| SourceInfo { fallback, ..info })
            })?,
            backend => attempt(backend)?,
        };

        if let Some(mut blocked) = blocked {
            if !source.scope.awaits_exec {
                let interpreters = source.watcher.as_ref().map(|it| &*it.interpreters);
                blocked.add_threads(&source.scope, interpreters, batch);
            }
            if info.backend == Backend::Perf && source.perf_caps.kernel_access.is_err() {
                let mut sleepers = Sleepers::new(blocked.event);
                sleepers.observe(&batch.events, &source.scope, &mut Vec::new());
                source.sleepers = Some((sleepers, blocked));
            }
        }
        if let Some(side_band_error) = side_band_error {
            info.note(format!(
                "Mappings were read from /proc, so short-lived processes lack symbols; {side_band_error}."
            ));
        }
        if source.settings.target == Target::System && !procfs::is_in_init_pid_ns() {
            info.note(
                "Only processes in this pid namespace are sampled: record outside the container \
                 to sample all.",
            );
        }
        info.setup.lacks_module =
            info.backend == Backend::Perf && kernel::why_no_module().is_some();
        source.settings.backend = info.backend;
        Ok((source, info))
    }

    /// Opens and starts a backend. After a failure, another backend can be tried.
    fn start_backend(
        &mut self,
        backend: Backend,
        mut info: SourceInfo,
        batch: &mut Batch,
    ) -> Result<SourceInfo> {
        info.backend = backend;
        let (sampler, wakers) = self.open_counters(&mut info)?;
        self.accounting = Accounting::open(&self.settings, &self.scope, &mut info);
        // Start the side-band counters first, so that even the first sample has its mappings.
        self.side_band.start(&self.settings, &self.scope, batch)?;
        let reads_runtimes = self.settings.runtimes == Runtimes::Auto;
        self.watcher = reads_runtimes.then(InterpreterWatcher::start).flatten();
        if let Some(watcher) = &mut self.watcher {
            watcher.observe(&batch.events);
            watcher.flush();
        }
        info.started = now();
        self.start_counters(sampler, wakers)?;
        self.accounting.read(now());
        Ok(info)
    }

    /// Opens the counters of `info.backend`, and the optional ones that record who woke a thread.
    fn open_counters(&self, info: &mut SourceInfo) -> Result<(Sampler, Option<Wakers>)> {
        let (settings, scope) = (&self.settings, &self.scope);
        let mut locked_bytes = self.side_band.locked_bytes();
        if settings.runtimes == Runtimes::Auto {
            locked_bytes += scope.all_cpus.len() * SwitchLog::locked_bytes();
        }
        let sampler = Sampler::open(settings, scope, &self.perf_caps, locked_bytes, info)?;
        let wakers = Wakers::open(settings, scope, &self.perf_caps).unwrap_or_else(|why| {
            info.note(format!("Wakers were not recorded; {why}."));
            None
        });
        ensure!(fd_limit::can_open(MIN_FREE_FDS), fd_limit::error());
        Ok((sampler, wakers))
    }

    fn start_counters(&mut self, sampler: Sampler, wakers: Option<Wakers>) -> Result<()> {
        let mut holding = None;
        match (&self.watcher, &sampler) {
            (Some(watcher), Sampler::Module(module)) => {
                if let Some(session) = module.python_session() {
                    watcher.set_session(session);
                }
            }
            (Some(watcher), Sampler::Perf(perf)) => {
                let interpreters = watcher.interpreters.clone();
                holding = Some(Holding::new(
                    &self.settings,
                    &self.scope,
                    perf,
                    interpreters,
                ));
            }
            (None, _) => {}
        }
        sampler.start(&self.scope)?;
        if let Some(wakers) = wakers.as_ref().filter(|_| !self.scope.awaits_exec) {
            wakers.rings.set_enabled(true)?;
        }
        self.sampler = Some(sampler);
        self.wakers = wakers;
        self.holding = holding;
        Ok(())
    }

    /// Excludes CPU time before `origin` from the accounting, as those samples are discarded.
    pub fn begin_at(&mut self, origin: u64) {
        self.accounting.begin_at(origin, now());
    }

    /// Returns the timestamp at which a drain must stop, if the events up to `time` do not fit.
    fn drain_limit(&self, time: u64) -> Option<u64> {
        let samples = self.sampler.iter().flat_map(Sampler::unread);
        let wakes = self.wakers.iter().flat_map(|wakers| wakers.rings.unread());
        let rings = samples.chain(wakes).chain(self.side_band.unread());
        let drain_limit =
            drain_limit::drain_limit(rings, self.max_drain_bytes)?.max(self.drained_until);
        (drain_limit < time).then_some(drain_limit)
    }

    fn take_events(&mut self, until: u64, batch: &mut Batch) {
        let first_sample = batch.events.len();
        self.take_samples(batch, |sampler, batch| sampler.drain(until, batch));
        if let Some(wakers) = &mut self.wakers {
            wakers.drain(until, batch);
        }
        self.take_side_band(until, batch, first_sample);
        self.drained_until = until;
    }

    /// Runs `take` on the sampler, and passes the samples and losses it adds to the accounting.
    fn take_samples(&mut self, batch: &mut Batch, take: impl FnOnce(&mut Sampler, &mut Batch)) {
        let Some(sampler) = &mut self.sampler else {
            return;
        };
        if let (Some(holding), Sampler::Perf(perf)) = (&self.holding, &*sampler) {
            holding.await_reads(&perf.rings.rings);
        }
        let first_sample = batch.events.len();
        let lost_before = batch.losses.samples();
        take(sampler, batch);
        let lost = batch.losses.samples() - lost_before;
        (self.accounting).count_samples(&batch.events[first_sample..], lost);
    }

    fn take_side_band(&mut self, until: u64, batch: &mut Batch, first_sample: usize) {
        let mut first_record = batch.events.len();
        self.side_band.drain(until, batch, first_sample);
        self.accounting.observe(&batch.events[first_record..]);
        let mut reads = Vec::new();
        if let Some((sleepers, blocked)) = &mut self.sleepers {
            let records = &batch.events[first_record..];
            blocked.observe(records);
            sleepers.distrust(self.side_band.overflow.take());
            let mut waits = sleepers.observe(records, &self.scope, &mut reads);
            waits.extend(sleepers.advance(until, &self.scope, &mut reads));
            let at = first_record;
            first_record += waits.len();
            batch.events.splice(at..at, waits);
        }
        self.follow_runtimes(until, batch, (first_sample, first_record));
        for (time, snapshot) in reads {
            snapshot.add_to(batch, time);
        }
    }

    /// Takes the indices in `batch` of the new samples, and of the side-band records after them.
    fn follow_runtimes(&mut self, until: u64, batch: &mut Batch, firsts: (usize, usize)) {
        let (first_sample, first_record) = firsts;
        let Some(watcher) = &mut self.watcher else {
            return;
        };
        let n_records = batch.events.len() - first_record;
        if let Some(holding) = &mut self.holding {
            watcher.add_children(&batch.events[first_record..]);
            holding.observe(&batch.events[first_record..]);
            holding.attach(batch, first_sample, until);
        }
        // `attach` may have removed samples. It needs the processes that exited in this drain.
        watcher.observe(&batch.events[batch.events.len() - n_records..]);
    }

    /// If the target cgroup was recreated at the same path, moves the counters to the new one.
    fn follow_cgroup(&mut self, time: u64, batch: &mut Batch) {
        let Some(cgroup) = &mut self.scope.cgroup else {
            self.next_cgroup_check = u64::MAX;
            return;
        };
        self.next_cgroup_check = time + CGROUP_POLL_NS;
        match cgroup::state(&self.scope.cgroup_path, cgroup) {
            CgroupState::Alive => return,
            CgroupState::Removed => {
                self.next_cgroup_check = time + MISSING_CGROUP_POLL_NS;
                return;
            }
            CgroupState::Replaced(successor) => {
                self.accounting.replace_cgroup(&successor);
                *cgroup = successor;
            }
        }
        // Free the old rings first: there may be memory for only one set.
        self.holding = None;
        if let Some(mut old) = self.sampler.take() {
            old.stop();
            old.finish(batch);
        }
        if let Some(mut old) = self.wakers.take() {
            old.finish(batch);
        }
        let mut info = SourceInfo {
            backend: self.settings.backend,
            ..SourceInfo::default()
        };
        let opened = self.open_counters(&mut info);
        let outcome = opened.and_then(|(sampler, wakers)| self.start_counters(sampler, wakers));
        let note = match outcome {
            Ok(()) => "The cgroup was removed and recreated. Recording continued in the new one, \
                 missing up to its first 0.1 s."
                .into(),
            Err(error) => format!("The cgroup was recreated, and cannot be sampled: {error}."),
        };
        batch.notes.push(Name::new(note));
    }
}

impl EventSource for Source {
    fn now(&self) -> u64 {
        now()
    }

    fn wait(&mut self, max_wait: Duration, stop: BorrowedFd<'_>) -> bool {
        let next_cgroup_check = self.scope.cgroup.as_ref().map(|_| self.next_cgroup_check);
        let deadlines = [self.accounting.delayed_start, next_cgroup_check];
        // Round up: `poll` truncates its timeout to milliseconds, and must not return early.
        let time_until =
            |due: u64| Duration::from_millis(due.saturating_sub(now()).div_ceil(1_000_000));
        let limits = deadlines.into_iter().flatten().map(time_until);
        let max_wait = if self.is_behind {
            Duration::ZERO
        } else {
            max_wait
        };
        let mut ring_limit = None;
        if let (Some(holding), Some(Sampler::Perf(perf))) = (&mut self.holding, &mut self.sampler) {
            holding.update(&mut perf.rings.rings);
            ring_limit = holding
                .is_holding()
                .then_some(perf.half_fill_time.max(MIN_POLL));
        }
        let max_wait = limits
            .chain(ring_limit)
            .chain(self.sleepers.as_ref().map(|_| sleepers::POLL_INTERVAL))
            .chain(self.side_band.arm())
            .fold(max_wait, Duration::min);

        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let mut fds = vec![readable(stop)];
        fds.extend(self.sampler.iter().flat_map(Sampler::fds).map(readable));
        let waker_rings = self.wakers.iter().map(|wakers| &wakers.rings);
        fds.extend(waker_rings.flat_map(PerfRings::fds).map(readable));
        fds.extend(self.side_band.fds().map(readable));
        let n_rings = fds.len();
        fds.extend(self.holding.iter().flat_map(Holding::fds).map(readable));
        let timeout = PollTimeout::try_from(max_wait).unwrap_or(PollTimeout::MAX);
        // `EINTR` only causes an early drain.
        let _ = poll(&mut fds, timeout);

        let revents_of = |fd: &PollFd<'_>| fd.revents().unwrap_or(PollFlags::empty());
        let mut revents = fds.iter().map(revents_of).collect::<Vec<_>>();
        // The remaining fds never hang up, and are reset by `Holding::update`.
        revents.truncate(n_rings);
        let mut revents = revents.into_iter();
        let keep_running = revents.next().is_some_and(|flags| flags.is_empty());
        if let Some(sampler) = &mut self.sampler {
            sampler.handle_poll(&mut revents);
        }
        if let Some(wakers) = &mut self.wakers {
            wakers.rings.handle_poll(&mut revents);
        }
        self.side_band.handle_poll(&mut revents);
        keep_running
    }

    fn drain(&mut self, time: u64, batch: &mut Batch) -> u64 {
        let max_bytes = batch.bytes() + self.max_drain_bytes;
        // `drain_limit` assumes full-size stack copies. Most are smaller, so more may still fit.
        let until = loop {
            let until = self.drain_limit(time).unwrap_or(time);
            self.take_events(until, batch);
            if until == time || batch.bytes() >= max_bytes {
                break until;
            }
        };
        self.is_behind = until < time;
        if let Some((sleepers, blocked)) = self.sleepers.as_mut().filter(|_| !self.is_behind) {
            let interpreters = self.watcher.as_ref().map(|it| &*it.interpreters);
            sleepers.read(blocked, interpreters, batch);
        }
        if until >= self.accounting.due {
            let began = now();
            self.take_samples(batch, Sampler::count_drops);
            batch.usage.add(&self.accounting.read(began));
        }
        if until >= self.next_cgroup_check && !self.is_behind {
            self.follow_cgroup(until, batch);
        }
        until
    }

    fn handle_hotplug(&mut self, batch: &mut Batch) {
        let cpus = self.hotplug.changed_cpus();
        self.take_samples(batch, |sampler, batch| sampler.handle_hotplug(&cpus, batch));
        if let Some(wakers) = &mut self.wakers {
            batch.losses.wakes += wakers.rings.close_drained();
            wakers.rings.handle_hotplug(&cpus);
        }
        if let Some(holding) = &mut self.holding {
            holding.handle_hotplug(&cpus);
        }
        self.side_band.handle_hotplug(&cpus, batch);
    }

    fn rescan(&mut self, until: u64, batch: &mut Batch) {
        self.side_band.rescan(until, batch);
    }

    fn stop(mut self, batch: &mut Batch, mut send: impl FnMut(&mut Batch, u64)) -> u64 {
        if let Some(sampler) = &self.sampler {
            sampler.stop();
        }
        let end = now();
        self.side_band.stop();
        // The target's CPU time keeps growing, so read it before the possibly long drain.
        let mut totals = None;
        while let Some(until) = self.drain_limit(end) {
            totals.get_or_insert_with(|| self.accounting.totals());
            self.take_events(until, batch);
            send(batch, until);
        }
        // Python frames are attached only to the samples of a regular drain.
        let has_python = self
            .watcher
            .as_ref()
            .is_some_and(|it| !it.interpreters.is_empty());
        if self.holding.is_some() && has_python {
            self.take_events(end, batch);
        }
        let first_sample = batch.events.len();
        self.take_side_band(u64::MAX, batch, first_sample);
        let totals = totals.unwrap_or_else(|| self.accounting.totals());
        let first_sample = batch.events.len();
        self.take_samples(batch, Sampler::finish);
        if let Some(wakers) = &mut self.wakers {
            wakers.finish(batch);
        }
        self.side_band.finish(batch, first_sample);
        batch.usage.add(&self.accounting.increment(totals));
        let state_of = |dir| cgroup::state(&self.scope.cgroup_path, dir);
        let state = self.scope.cgroup.as_ref().map(state_of);
        if let Some(CgroupState::Removed | CgroupState::Replaced(_)) = state {
            let note = "The cgroup was removed before the recording ended.";
            batch.notes.push(Name::new(note));
        }
        end
    }
}
