//! Gathers events from a backend and from the side-band. It looks nothing up and parses no file,
//! so that draining a ring never has to wait.

mod event_spec;
mod module;
mod module_session;
pub mod mounts;
mod opener;
mod perf;
mod perf_rings;
pub mod procfs;
mod scope;
mod settings;
mod side_band;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use event_spec::EventSpec;
use event_spec::EventType;
use module::ModuleSampler;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::{ClockId, clock_gettime};
pub use opener::file_path;
use perf::PerfSampler;
use scope::Scope;
pub use settings::{Backend, DEFAULT_RATE, Settings, Target};
use side_band::SideBand;

use crate::pipeline::event::{Batch, EventData};
use crate::profile::{EventKind, Name};

/// After the side-band has woken the reader, it may not do so again for this long.
const SIDE_BAND_REST: Duration = Duration::from_millis(2);
/// How soon side-band records are seen that wake nobody.
const SIDE_BAND_POLL: Duration = Duration::from_millis(20);

fn clock(id: ClockId) -> u64 {
    clock_gettime(id).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

/// The time on the clock of all events, in nanoseconds.
pub fn now() -> u64 {
    clock(ClockId::CLOCK_MONOTONIC)
}

/// Whether a record belongs to a later drain than the one that began at `until`.
///
/// What a sample depends on was in its ring before the sample was taken. So a drain that takes
/// only what is older than its own start misses nothing that those samples need.
#[inline]
fn is_later(time: u64, until: u64) -> bool {
    // In a time namespace our clock may be far behind the kernel's; nothing must wait for it.
    const ABSURD: u64 = 60_000_000_000;
    time > until && time - until < ABSURD
}

/// How a source turned out.
#[derive(Clone, Default)]
pub struct SourceInfo {
    pub backend: Backend,
    /// Why the module was not taken, if the choice was ours.
    pub fallback: Option<String>,
    pub events: Vec<EventKind>,
    pub notes: Vec<Name>,
}

enum Sampler {
    Module(ModuleSampler),
    Perf(PerfSampler),
}

/// Running counters, and the rings that they fill.
pub struct Source {
    sampler: Sampler,
    side_band: SideBand,
    side_band_rests: bool,
}

impl Source {
    /// Starts sampling. `batch` gets the processes that exist already.
    pub fn start(settings: &Settings, batch: &mut Batch) -> Result<(Self, SourceInfo)> {
        ensure!(settings.rate > 0, "the rate must be above 0");
        let scope = Scope::resolve(settings)?;
        let mut side_band = SideBand::default();
        let refusal = side_band.open(settings, &scope).err();
        let mut refusal = refusal.map(|failure| perf::explain(failure, settings));
        if settings
            .events
            .iter()
            .any(|event| event.event_type == EventType::OffCpu)
            && let Some(refusal) = refusal.take()
        {
            return Err(refusal);
        }
        let mut is_watching = false;
        let mut start = |backend| -> Result<(Sampler, SourceInfo)> {
            let mut facts = SourceInfo {
                backend,
                ..SourceInfo::default()
            };
            let sampler = match backend {
                Backend::Perf => match refusal.take() {
                    Some(refusal) => return Err(refusal),
                    None => Sampler::Perf(PerfSampler::open(settings, &scope, &mut facts)?),
                },
                _ => Sampler::Module(ModuleSampler::open(settings, &scope, &mut facts)?),
            };
            if !std::mem::replace(&mut is_watching, true) {
                watch(&mut side_band, settings, &scope, batch)?;
            }
            match &sampler {
                Sampler::Module(module) => module.start()?,
                Sampler::Perf(perf) if !scope.awaits_exec => perf.rings.set_enabled(true)?,
                Sampler::Perf(_) => {}
            }
            Ok((sampler, facts))
        };
        let (sampler, mut facts) = match settings.backend {
            Backend::Auto => start(Backend::Module).or_else(|why| {
                let (sampler, facts) = start(Backend::Perf)?;
                let fallback = Some(why.to_string());
                anyhow::Ok((sampler, SourceInfo { fallback, ..facts }))
            })?,
            backend => start(backend)?,
        };
        if side_band.rings.is_none() {
            facts.notes.push(Name::new(
                "perf_event_open is refused here, so mappings were read from /proc: processes \
                 that lived briefly lack names.",
            ));
        }
        let source = Self {
            sampler,
            side_band,
            side_band_rests: false,
        };
        Ok((source, facts))
    }

    /// Waits until a ring needs draining or the time is up. False if `stop` became readable.
    pub fn wait(&mut self, mut time: Duration, stop: BorrowedFd<'_>) -> bool {
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let mut fds = vec![readable(stop)];
        match &self.sampler {
            Sampler::Module(module) => fds.push(readable(module.device.as_fd())),
            Sampler::Perf(perf) => fds.extend(perf.rings.fds().map(readable)),
        }
        let first_of_side_band = fds.len();
        match &self.side_band.rings {
            Some(_) if self.side_band_rests => time = time.min(SIDE_BAND_REST),
            Some(rings) => fds.extend(rings.fds().map(readable)),
            None => time = time.min(SIDE_BAND_POLL),
        }
        if !self.side_band.is_urgent {
            time = time.min(SIDE_BAND_POLL);
        }
        // A signal only makes this drain an early one.
        let _ = poll(
            &mut fds,
            PollTimeout::try_from(time).unwrap_or(PollTimeout::MAX),
        );
        let answers: Vec<_> = fds
            .iter()
            .map(|fd| fd.revents().unwrap_or(PollFlags::empty()))
            .collect();
        let has = |flag| move |answer: &PollFlags| answer.contains(flag);
        let (of_sampler, of_side_band) = answers.split_at(first_of_side_band);
        match &mut self.sampler {
            Sampler::Module(module) if !of_sampler[1].is_empty() => drop(module.device.mark_seen()),
            Sampler::Module(_) => {}
            Sampler::Perf(perf) => perf
                .rings
                .pass_over(&mut of_sampler[1..].iter().map(has(PollFlags::POLLHUP))),
        }
        if let Some(rings) = &mut self.side_band.rings {
            rings.pass_over(&mut of_side_band.iter().map(has(PollFlags::POLLHUP)));
        }
        self.side_band_rests =
            self.side_band.is_urgent && of_side_band.iter().any(has(PollFlags::POLLIN));
        answers[0].is_empty()
    }

    /// Adds all events up to the time `until`, which has passed.
    pub fn drain(&mut self, until: u64, batch: &mut Batch) {
        let first_event = batch.events.len();
        match &mut self.sampler {
            Sampler::Module(module) => module.drain(until, batch),
            Sampler::Perf(perf) => perf.drain(until, batch),
        }
        self.side_band.drain(until, batch, first_event);
    }

    /// Takes in the CPUs that have come online. The module does that for its own counters.
    pub fn follow_hotplug(&mut self, batch: &mut Batch) {
        let time = now();
        if self
            .side_band
            .rings
            .as_mut()
            .is_some_and(|rings| rings.follow_hotplug())
        {
            self.side_band.snapshot(&procfs::processes(), time, batch);
        }
        if let Sampler::Perf(perf) = &mut self.sampler {
            perf.rings.follow_hotplug();
        }
    }

    /// Stops sampling, and adds all that is left. Returns when sampling ended.
    pub fn stop(mut self, batch: &mut Batch) -> u64 {
        // Neither can fail on an open session, and dropping it would end the sampling anyway.
        let _ = match &self.sampler {
            Sampler::Module(module) => module.device.stop(),
            Sampler::Perf(perf) => perf.rings.set_enabled(false),
        };
        let end = now();
        let _ = self
            .side_band
            .rings
            .as_ref()
            .map(|rings| rings.set_enabled(false));
        self.drain(u64::MAX, batch);
        if let Sampler::Perf(perf) = &self.sampler {
            batch.losses.overrun += perf.rings.untold_losses();
        }
        batch.losses.side_band += self
            .side_band
            .rings
            .map_or(0, |rings| rings.untold_losses());
        end
    }
}

/// Starts the side-band, and tells of what came before it.
fn watch(
    side_band: &mut SideBand,
    settings: &Settings,
    scope: &Scope,
    batch: &mut Batch,
) -> Result<()> {
    if let Some((name, &pid)) = settings.awaited.clone().zip(scope.processes.first()) {
        // Counters start a little before the kernel tells of the `exec`.
        batch.push(0, pid, pid, EventData::Exec(name));
        return Ok(());
    }
    if let Some(rings) = &side_band.rings {
        rings.set_enabled(true).context("cannot follow processes")?;
        let processes = if scope.is_wide() {
            procfs::processes()
        } else {
            scope.processes.clone()
        };
        side_band.snapshot(&processes, 0, batch);
    }
    Ok(())
}
