//! Receives the cuts (per-interval profiles) of a continuous recording. Symbolizes each one, sets
//! its wall-clock start time, and updates its processes' cgroups.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use rustc_hash::FxHashMap;

use super::collector::Shared;
use super::host::{clock, procfs};
use super::settings::Runtimes;
use super::sink::{InFlightGuard, RawCut};
use super::source;
use crate::code::symbols::Symbolizer;
use crate::profile::Profile;
use crate::runtimes::python;

/// Minimum change in the offset between the wall clock and the event clock that counts as a step.
/// NTP slews both equally, so only setting the wall clock or a suspend changes it this much.
const CLOCK_STEP_NS: i64 = 100_000_000;

/// An iterator of cuts, which ends once the collector has finished.
pub struct Cuts {
    receiver: Receiver<RawCut>,
    symbolizer: Arc<Symbolizer>,
    shared: Arc<Shared>,
    runtimes: Runtimes,
    clock_offset: i64,
    online_cpus: Vec<u16>,
}

pub struct Cut {
    pub profile: Profile,
    /// Backpressure: until this is dropped, the next cut keeps growing, up to its size limit.
    _in_flight: InFlightGuard,
}

impl Cuts {
    pub(super) fn new(
        receiver: Receiver<RawCut>,
        symbolizer: Arc<Symbolizer>,
        shared: Arc<Shared>,
        runtimes: Runtimes,
    ) -> Self {
        Self {
            receiver,
            symbolizer,
            shared,
            runtimes,
            clock_offset: clock::wall_clock_offset(),
            online_cpus: procfs::online_cpus(),
        }
    }

    fn set_start_time(&mut self, profile: &mut Profile, start: u64) {
        let offset = clock::wall_clock_offset();
        let step = offset - self.clock_offset;
        // Ignore small changes, so that each cut starts exactly where the previous one ended.
        if step.abs() >= CLOCK_STEP_NS {
            self.clock_offset = offset;
            let seconds = step as f64 / 1e9;
            let or_sleep = if step > 0 {
                ", or the machine slept"
            } else {
                ""
            };
            profile.info.note(&format!(
                "The clock was stepped by {seconds:+.1} s{or_sleep}. This profile is dated by the new time."
            ));
        }
        let time = (start / 1000).saturating_add_signed(self.clock_offset / 1000);
        profile.info.set_start_time(time);
    }

    fn note_hotplug(&mut self, profile: &mut Profile) {
        let online = procfs::online_cpus();
        let before = std::mem::replace(&mut self.online_cpus, online.clone());
        for (cpus, others, change) in [
            (&before, &online, "went offline"),
            (&online, &before, "came online"),
        ] {
            for cpu in cpus.iter().filter(|cpu| !others.contains(cpu)) {
                profile.info.note(&format!("CPU {cpu} {change}."));
            }
        }
    }

    /// Rereads the processes' cgroups, since no record reports a migration. Parents are read too,
    /// because a child that exits before its cgroup is read is assigned its parent's.
    fn update_cgroups(&self, profile: &mut Profile) {
        let mut cgroups = FxHashMap::default();
        for process in profile.processes.iter_mut() {
            let parent = process.parent;
            (cgroups.entry(parent)).or_insert_with(|| source::cgroup_of(parent));
            // An empty cgroup means that this pid was never seen in `/proc`.
            if process.end.is_some() || process.cgroup.is_empty() {
                continue;
            }
            let cgroup = cgroups.entry(process.pid);
            if let Some(cgroup) = cgroup.or_insert_with(|| source::cgroup_of(process.pid)) {
                process.cgroup = cgroup.clone();
            }
        }
        self.shared.with(|store| {
            for (&pid, cgroup) in &cgroups {
                if let Some(cgroup) = cgroup {
                    store.move_to_cgroup(pid, cgroup);
                }
            }
        });
    }
}

impl Iterator for Cuts {
    type Item = Cut;

    fn next(&mut self) -> Option<Cut> {
        let RawCut {
            mut unsymbolized,
            start,
            in_flight,
        } = self.receiver.recv().ok()?;
        self.set_start_time(&mut unsymbolized.profile, start);
        self.note_hotplug(&mut unsymbolized.profile);
        self.update_cgroups(&mut unsymbolized.profile);
        let mut profile = self.symbolizer.symbolize_cut(unsymbolized);
        python::advise(&mut profile, self.runtimes == Runtimes::Auto);
        Some(Cut {
            profile,
            _in_flight: in_flight,
        })
    }
}
