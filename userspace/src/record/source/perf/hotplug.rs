//! Detects CPU hotplug without sending IPIs.
//!
//! Taking a CPU offline detaches its perf events permanently and silently, even if the attempt
//! fails halfway. Uevents do not reach a container and sysfs does not show failed attempts, so the
//! perf core itself is queried through a [`HotplugProbe`] on each CPU.

use std::cell::LazyCell;

use crate::record::host::procfs;
use crate::sys::perf::HotplugProbe;

#[derive(Default)]
pub struct HotplugWatcher {
    /// One entry per CPU. The probe is `None` while the CPU is offline.
    probes: Vec<(u16, Option<HotplugProbe>)>,
}

impl HotplugWatcher {
    /// Must be called before opening the counters that hotplug could detach.
    pub fn open(cpus: &[u16]) -> Self {
        let probe = |&cpu| (cpu, HotplugProbe::open(cpu));
        let probes = cpus.iter().map(probe).collect();
        Self { probes }
    }

    /// Returns the CPUs that have gone offline, come online, or both, since the last call.
    pub fn changed_cpus(&mut self) -> Vec<u16> {
        // Only an optimisation: probing an offline CPU fails, and with SMT disabled there are many.
        let offline = LazyCell::new(procfs::offline_cpus);
        let mut changed = Vec::new();
        for (cpu, probe) in &mut self.probes {
            if probe.as_ref().is_some_and(HotplugProbe::is_attached) {
                continue;
            }
            let was_online = probe.take().is_some();
            if !offline.contains(cpu) {
                *probe = HotplugProbe::open(*cpu);
            }
            if was_online || probe.is_some() {
                changed.push(*cpu);
            }
        }
        changed
    }
}
