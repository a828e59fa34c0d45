//! Gathers events from a backend and from the side-band. It parses no program's file, so that
//! draining a ring never has to wait.

pub mod abilities;
mod accounting;
mod bell;
mod blocked;
mod census;
mod cgroup;
mod clock;
mod describer;
mod descriptors;
mod event_spec;
mod horizon;
mod hotplug;
mod kallsyms;
pub mod memory;
mod module;
mod module_session;
pub mod mounts;
mod moved_text;
mod multiplexing;
mod opener;
mod perf;
mod perf_rings;
pub mod privileges;
pub mod procfs;
mod python;
mod refusal;
mod ring_size;
mod sampler;
mod scope;
mod settings;
mod side_band;
mod task_account;
pub mod tracefs;
mod wakers;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use abilities::Abilities;
use accounting::Accounting;
use anyhow::{Result, anyhow, ensure};
use blocked::Blocked;
use cgroup::Fate;
use clock::{clock, is_later};
pub use clock::{now, wall_clock_offset};
pub use describer::cgroup_of;
pub use event_spec::EventSpec;
use event_spec::EventType;
use hotplug::HotplugWatcher;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
pub use opener::file_path;
use perf_rings::PerfRings;
use python::PythonWatcher;
use sampler::Sampler;
use scope::Scope;
pub use settings::{Backend, DEFAULT_RATE, Runtimes, Settings, Target, Unwind};
use side_band::SideBand;
use wakers::Wakers;

use crate::pipeline::event::Batch;
use crate::profile::{EventKind, Name, Setup};

/// With fewer free descriptors than this, reading `/proc` would fail in ways that mislead.
const MIN_DESCRIPTORS: usize = 8;
/// How often a cgroup's path is looked at, in nanoseconds, and how often while nothing is there.
const CGROUP_POLL: u64 = 100_000_000;
const MISSING_CGROUP_POLL: u64 = 10_000_000;
/// A drain may fill an eighth of [`memory::heap_budget`], within these bounds: several batches are in
/// use or kept as spares at a time.
const MIN_DRAIN_BYTES: usize = 256 << 10;
const MAX_DRAIN_BYTES: usize = 16 << 20;

/// How a source turned out.
#[derive(Clone, Default)]
pub struct SourceInfo {
    pub backend: Backend,
    /// Why the module was not taken, if the choice was ours.
    pub fallback: Option<String>,
    pub events: Vec<EventKind>,
    pub setup: Setup,
    pub notes: Vec<Name>,
    /// When sampling began. Getting ready for it can take a while.
    pub started: u64,
}

/// Running counters, and the rings that they fill.
pub struct Source {
    /// As they were adapted to the machine, with the backend that was taken.
    settings: Settings,
    abilities: Abilities,
    scope: Scope,
    /// Absent only if a cgroup's successor could not be followed.
    sampler: Option<Sampler>,
    side_band: SideBand,
    hotplug: HotplugWatcher,
    python: Option<PythonWatcher>,
    wakers: Option<Wakers>,
    accounting: Accounting,
    /// When to look at the cgroup's path again.
    cgroup_due: u64,
    /// About the most heap that a drain may fill.
    drain_bytes: usize,
    /// The time up to which all events have been taken.
    drained: u64,
    /// Whether the last drain left older records behind, as they did not fit.
    is_behind: bool,
}

impl Source {
    /// Starts sampling. `batch` gets the processes that exist already, and their blocked threads.
    pub fn start(settings: &Settings, batch: &mut Batch) -> Result<(Self, SourceInfo)> {
        ensure!(settings.rate > 0, "the rate must be above 0");
        if !descriptors::can_open(MIN_DESCRIPTORS) {
            return Err(descriptors::shortage());
        }
        let mut common = SourceInfo::default();
        let settings = abilities::adapt(settings, &mut common);
        let mut source = Self {
            abilities: Abilities::probe(),
            scope: Scope::resolve(&settings)?,
            settings,
            sampler: None,
            side_band: SideBand::default(),
            hotplug: HotplugWatcher::default(),
            wakers: None,
            python: None,
            accounting: Accounting::default(),
            cgroup_due: 0,
            drain_bytes: (memory::heap_budget() / 8).clamp(MIN_DRAIN_BYTES, MAX_DRAIN_BYTES),
            drained: 0,
            is_behind: false,
        };
        // Hotplug leaves the counters on threads alone.
        let hotplug =
            (source.scope.is_wide()).then(|| HotplugWatcher::open(&source.scope.all_cpus));
        let refusal = source.side_band.open(&source.settings, &source.scope).err();
        source.hotplug = hotplug.filter(|_| refusal.is_none()).unwrap_or_default();
        let blocked = Blocked::prepare(&source.settings);
        let needs_switches = source.settings.has_event(EventType::OffCpu);
        let wanted = source.settings.backend;

        let mut attempt = |backend| match &refusal {
            // Without the side-band, the module alone can go on, and only if it needs no switches.
            Some(refusal) if backend == Backend::Perf || needs_switches => {
                Err(anyhow!("{refusal}"))
            }
            _ => source.start_backend(backend, common.clone(), batch),
        };
        let mut facts = match wanted {
            Backend::Auto => attempt(Backend::Module).or_else(|why| {
                let fallback = Some(why.to_string());
                attempt(Backend::Perf).map(|facts| SourceInfo { fallback, ..facts })
            })?,
            backend => attempt(backend)?,
        };

        if let Some(blocked) = blocked {
            blocked.add_threads(&source.settings, &source.scope, batch, &mut facts);
        }
        if let Some(refusal) = refusal {
            facts.notes.push(Name::new(format!(
                "Mappings were read from /proc, so processes that lived briefly lack names; {refusal}."
            )));
        }
        if source.settings.target == Target::System && !procfs::is_in_first_pid_namespace() {
            facts.notes.push(Name::new(
                "Only the processes of this pid namespace are seen: record outside the container \
                 for all.",
            ));
        }
        source.settings.backend = facts.backend;
        Ok((source, facts))
    }

    /// Opens all that goes with a backend, and then starts it. After a failure another can be tried.
    fn start_backend(
        &mut self,
        backend: Backend,
        mut facts: SourceInfo,
        batch: &mut Batch,
    ) -> Result<SourceInfo> {
        facts.backend = backend;
        let (sampler, wakers) = self.open_counters(&mut facts)?;
        self.accounting = Accounting::open(&self.settings, &self.scope, &mut facts);
        // Mappings have to be known from before the first sample on.
        self.side_band.start(&self.settings, &self.scope, batch)?;
        self.python = sampler.python_session().and_then(PythonWatcher::start);
        if let Some(python) = &mut self.python {
            python.observe(&batch.events);
        }
        facts.started = now();
        self.start_counters(sampler, wakers)?;
        self.accounting.read(now());
        Ok(facts)
    }

    /// For `facts.backend`. If wakers cannot be recorded, that is only noted.
    fn open_counters(&self, facts: &mut SourceInfo) -> Result<(Sampler, Option<Wakers>)> {
        let Self {
            settings, scope, ..
        } = self;
        let locked_bytes = self.side_band.locked_bytes();
        let sampler = Sampler::open(settings, scope, &self.abilities, locked_bytes, facts)?;
        let wakers = Wakers::open(settings, scope).unwrap_or_else(|why| {
            let note = format!("Wakers were not recorded; {why}.");
            facts.notes.push(Name::new(note));
            None
        });
        if !descriptors::can_open(MIN_DESCRIPTORS) {
            return Err(descriptors::shortage());
        }
        Ok((sampler, wakers))
    }

    fn start_counters(&mut self, sampler: Sampler, wakers: Option<Wakers>) -> Result<()> {
        if let Some((python, session)) = self.python.as_ref().zip(sampler.python_session()) {
            python.move_to(session);
        }
        sampler.start(&self.scope)?;
        if let Some(wakers) = wakers.as_ref().filter(|_| !self.scope.awaits_exec) {
            wakers.rings.set_enabled(true)?;
        }
        self.sampler = Some(sampler);
        self.wakers = wakers;
        Ok(())
    }

    /// Leaves the CPU time before `origin` out of the batches' usage, as its samples will be.
    pub fn begin_at(&mut self, origin: u64) {
        self.accounting.begin_at(origin, now());
    }

    /// Waits until a ring needs draining or the time is up. False if `stop` became readable.
    pub fn wait(&mut self, time: Duration, stop: BorrowedFd<'_>) -> bool {
        let cgroup_due = self.scope.cgroup.as_ref().map(|_| self.cgroup_due);
        let deadlines = [self.accounting.beginning(), cgroup_due]
            .into_iter()
            .flatten();
        // The time-out is cut to whole milliseconds, and must not come early.
        let left = |due: u64| Duration::from_millis(due.saturating_sub(now()).div_ceil(1_000_000));
        let limits = deadlines.map(left).chain(self.side_band.arm());
        let time = limits.fold(
            if self.is_behind { Duration::ZERO } else { time },
            Duration::min,
        );

        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let mut fds = vec![readable(stop)];
        fds.extend(self.sampler.iter().flat_map(Sampler::fds).map(readable));
        let waker_rings = self.wakers.iter().map(|wakers| &wakers.rings);
        fds.extend(waker_rings.flat_map(PerfRings::fds).map(readable));
        fds.extend(self.side_band.fds().map(readable));
        let timeout = PollTimeout::try_from(time).unwrap_or(PollTimeout::MAX);
        // A signal only makes this drain an early one.
        let _ = poll(&mut fds, timeout);

        let answer = |fd: &PollFd<'_>| fd.revents().unwrap_or(PollFlags::empty());
        let mut answers = fds.iter().map(answer).collect::<Vec<_>>().into_iter();
        let goes_on = answers.next().is_some_and(|answer| answer.is_empty());
        if let Some(sampler) = &mut self.sampler {
            sampler.polled(&mut answers);
        }
        if let Some(wakers) = &mut self.wakers {
            wakers.rings.polled(&mut answers);
        }
        self.side_band.polled(&mut answers);
        goes_on
    }

    /// Adds all events up to `time`, which has passed, or up to an earlier time if they are too many
    /// for one batch. Returns that time.
    pub fn drain(&mut self, time: u64, batch: &mut Batch) -> u64 {
        let full = batch.bytes() + self.drain_bytes;
        // The horizon allows for whole stack copies, of which mostly a small part is used.
        let until = loop {
            let until = self.horizon(time).unwrap_or(time);
            self.take_events(until, batch);
            if until == time || batch.bytes() >= full {
                break until;
            }
        };
        self.is_behind = until < time;
        if until >= self.accounting.due() {
            let began = now();
            self.take_samples(batch, Sampler::count_drops);
            batch.usage.add(&self.accounting.read(began));
        }
        if until >= self.cgroup_due && !self.is_behind {
            self.follow_cgroup(until, batch);
        }
        until
    }

    /// Where a drain has to end, if it cannot go on up to `time`.
    fn horizon(&self, time: u64) -> Option<u64> {
        let samples = self.sampler.iter().flat_map(Sampler::unread);
        let wakes = self.wakers.iter().flat_map(|wakers| wakers.rings.unread());
        let rings = samples.chain(wakes).chain(self.side_band.unread());
        let horizon = horizon::horizon(rings, self.drain_bytes)?.max(self.drained);
        (horizon < time).then_some(horizon)
    }

    fn take_events(&mut self, until: u64, batch: &mut Batch) {
        let first_sample = batch.events.len();
        self.take_samples(batch, |sampler, batch| sampler.drain(until, batch));
        if let Some(wakers) = &mut self.wakers {
            wakers.drain(until, batch);
        }
        self.take_side_band(until, batch, first_sample);
        self.drained = until;
    }

    /// Has the sampler add samples or losses, and accounts for them.
    fn take_samples(&mut self, batch: &mut Batch, take: impl FnOnce(&mut Sampler, &mut Batch)) {
        let Some(sampler) = &mut self.sampler else {
            return;
        };
        let first_sample = batch.events.len();
        let lost_before = batch.losses.samples();
        take(sampler, batch);
        let lost = batch.losses.samples() - lost_before;
        (self.accounting).count_samples(&batch.events[first_sample..], lost);
    }

    fn take_side_band(&mut self, until: u64, batch: &mut Batch, first_sample: usize) {
        let first_notice = batch.events.len();
        self.side_band.drain(until, batch, first_sample);
        self.accounting.observe(&batch.events[first_notice..]);
        if let Some(python) = &mut self.python {
            python.observe(&batch.events[first_notice..]);
        }
    }

    /// Moves the counters to the cgroup that has taken the target's path, if there is one.
    fn follow_cgroup(&mut self, time: u64, batch: &mut Batch) {
        let Some(cgroup) = &mut self.scope.cgroup else {
            self.cgroup_due = u64::MAX;
            return;
        };
        self.cgroup_due = time + CGROUP_POLL;
        match cgroup::fate(&self.scope.cgroup_path, cgroup) {
            Fate::Alive => return,
            Fate::Removed => {
                self.cgroup_due = time + MISSING_CGROUP_POLL;
                return;
            }
            Fate::Replaced(successor) => {
                self.accounting.replace_cgroup(&successor);
                *cgroup = successor;
            }
        }
        // The old rings go first, as there may be memory for only one set.
        if let Some(mut old) = self.sampler.take() {
            old.stop();
            old.finish(batch);
        }
        if let Some(mut old) = self.wakers.take() {
            old.finish(batch);
        }
        let mut facts = SourceInfo {
            backend: self.settings.backend,
            ..SourceInfo::default()
        };
        let opened = self.open_counters(&mut facts);
        let outcome = opened.and_then(|(sampler, wakers)| self.start_counters(sampler, wakers));
        let note = match outcome {
            Ok(()) => {
                "The cgroup was removed and made again. The new one was followed, but for up \
                       to its first tenth of a second."
                    .into()
            }
            Err(error) => format!("The cgroup was made again, and is not followed: {error}."),
        };
        batch.notes.push(Name::new(note));
    }

    /// Takes in the CPUs that have come online.
    pub fn follow_hotplug(&mut self, batch: &mut Batch) {
        let cpus = self.hotplug.changed_cpus();
        self.take_samples(batch, |sampler, batch| sampler.follow_hotplug(&cpus, batch));
        if let Some(wakers) = &mut self.wakers {
            batch.losses.wakes += wakers.rings.close_retired();
            wakers.rings.follow_hotplug(&cpus);
        }
        self.side_band.follow_hotplug(&cpus, batch);
    }

    /// Reads a few processes again from `/proc` if a hotplug calls for that. Call it after each drain.
    pub fn rescan(&mut self, until: u64, batch: &mut Batch) {
        self.side_band.rescan(until, batch);
    }

    /// Stops sampling, and adds all that is left. If that is too much for one batch, `send` gets the
    /// earlier ones, each with the time up to which it goes. Returns when sampling ended.
    pub fn stop(mut self, batch: &mut Batch, mut send: impl FnMut(&mut Batch, u64)) -> u64 {
        if let Some(sampler) = &self.sampler {
            sampler.stop();
        }
        let end = now();
        self.side_band.stop();
        // The account runs on, so it is read before the samples are, which can take long.
        let mut totals = None;
        while let Some(until) = self.horizon(end) {
            totals.get_or_insert_with(|| self.accounting.totals());
            self.take_events(until, batch);
            send(batch, until);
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
        if let Some(cgroup) = &self.scope.cgroup
            && !matches!(cgroup::fate(&self.scope.cgroup_path, cgroup), Fate::Alive)
        {
            let note = "The cgroup was removed before the recording ended.";
            batch.notes.push(Name::new(note));
        }
        end
    }
}
