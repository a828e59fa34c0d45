//! A common interface to the kernel module backend and the perf backend.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, ensure};
use nix::poll::PollFlags;

use super::SourceInfo;
use super::drain_limit::UnreadRecords;
use super::module::ModuleSampler;
use super::perf::PerfSampler;
use super::perf::capabilities::PerfCapabilities;
use super::target_scope::TargetScope;
use crate::pipeline::event::Batch;
use crate::record::settings::{Backend, EventSpec, Settings};

/// Samples between reads of a CPU's lost counts. Each read is an IPI, so this adds 0.1% to the
/// interrupts of sampling, and none on an idle CPU.
const SAMPLES_PER_DROP_CHECK: u64 = 1000;

pub enum Sampler {
    Module(Box<ModuleSampler>),
    Perf(Box<PerfSampler>),
}

impl Sampler {
    /// Opens `info.backend` without starting it. `locked_bytes` is what the side-band rings lock.
    pub fn open(
        settings: &Settings,
        scope: &TargetScope,
        perf_caps: &PerfCapabilities,
        locked_bytes: usize,
        info: &mut SourceInfo,
    ) -> Result<Self> {
        if info.backend == Backend::Perf {
            let sampler = PerfSampler::open(settings, scope, perf_caps, locked_bytes, info)?;
            return Ok(Self::Perf(sampler.into()));
        }
        let mut sampler = ModuleSampler::open(settings, scope, info)?;
        // The module's per-thread counters have no CPU, so the kernel binds them to the first PMU.
        let has_hardware = settings.events.iter().any(EventSpec::is_hardware);
        if has_hardware && !scope.is_per_cpu() && !perf_caps.hybrid_pmus.is_empty() {
            ensure!(
                settings.backend != Backend::Auto,
                "the module counts on only one core type of a hybrid CPU"
            );
            sampler.counts_on_one_pmu = true;
            info.note(
                "This is a hybrid CPU, and the module counts hardware events on only one core \
                 type: `-b perf` counts on all.",
            );
        }
        Ok(Self::Module(sampler.into()))
    }

    pub fn start(&self, scope: &TargetScope) -> Result<()> {
        match self {
            Self::Module(module) => module.start(),
            Self::Perf(_) if scope.awaits_exec => Ok(()),
            Self::Perf(perf) => Ok(perf.rings.set_enabled(true)?),
        }
    }

    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Module(module) => vec![module.device.as_fd()],
            Self::Perf(perf) => perf.rings.fds().collect(),
        }
    }

    /// Consumes one `revents` per fd of [`Self::fds`].
    pub fn handle_poll(&mut self, revents: &mut impl Iterator<Item = PollFlags>) {
        match self {
            Self::Module(module) => {
                if revents.next().is_some_and(|flags| !flags.is_empty()) {
                    // Cannot fail on an open session.
                    let _ = module.device.mark_seen();
                }
            }
            Self::Perf(perf) => perf.rings.handle_poll(revents),
        }
    }

    pub fn unread(&self) -> Vec<&dyn UnreadRecords> {
        match self {
            Self::Module(module) => module.unread().collect(),
            Self::Perf(perf) => perf.rings.unread().collect(),
        }
    }

    pub fn drain(&mut self, until: u64, batch: &mut Batch) {
        match self {
            Self::Module(module) => module.drain(until, batch),
            Self::Perf(perf) => perf.drain(until, batch),
        }
    }

    /// Adds the samples that perf lost although the ring had space, which no record reports.
    pub fn count_drops(&mut self, batch: &mut Batch) {
        if let Self::Perf(perf) = self {
            batch.losses.dropped += perf.rings.take_drops(SAMPLES_PER_DROP_CHECK);
        }
    }

    /// Reopens perf counters after a CPU hotplug. The module handles hotplug itself.
    pub fn handle_hotplug(&mut self, changed_cpus: &[u16], batch: &mut Batch) {
        if let Self::Perf(perf) = self {
            batch.losses.overrun += perf.rings.close_drained();
            perf.rings.handle_hotplug(changed_cpus);
        }
    }

    pub fn stop(&self) {
        // Neither can fail on an open session, and closing it would stop sampling anyway.
        let _ = match self {
            Self::Module(module) => module.device.stop(),
            Self::Perf(perf) => perf.rings.set_enabled(false),
        };
    }

    pub fn finish(&mut self, batch: &mut Batch) {
        self.drain(u64::MAX, batch);
        match self {
            Self::Module(module) => batch.notes.extend(module.multiplexing_notes()),
            Self::Perf(perf) => {
                batch.losses.dropped += perf.rings.take_drops(0);
                batch.losses.overrun += perf.rings.unreported_losses();
                batch.notes.extend(perf.multiplexing_notes());
            }
        }
    }
}
