//! Notices CPU hotplug without interrupting any CPU.
//!
//! Going offline detaches a CPU's perf events for good, and so does an attempt that fails halfway.
//! Nothing tells their owner. Uevents do not reach a container, and sysfs shows no failed attempt,
//! so the perf core itself is asked, through a [`HotplugProbe`] on each CPU.

use std::cell::LazyCell;

use super::{procfs, side_band};
use crate::sys::perf::HotplugProbe;

#[derive(Default)]
pub struct HotplugWatcher {
    /// A CPU has no probe while it is offline.
    probes: Vec<(u16, Option<HotplugProbe>)>,
}

impl HotplugWatcher {
    /// Call it before opening the counters that it is to watch over.
    pub fn open(cpus: &[u16]) -> Self {
        let probes = cpus.iter().map(|&cpu| (cpu, probe(cpu))).collect();
        Self { probes }
    }

    /// The CPUs that have gone offline, come online, or both, since the last call.
    pub fn changed_cpus(&mut self) -> Vec<u16> {
        // It only spares failing calls, which are many with SMT switched off.
        let offline = LazyCell::new(procfs::offline_cpus);
        let mut changed = Vec::new();
        for (cpu, slot) in &mut self.probes {
            if slot.as_ref().is_some_and(HotplugProbe::is_attached) {
                continue;
            }
            let was_online = slot.take().is_some();
            if !offline.contains(cpu) {
                *slot = probe(*cpu);
            }
            if was_online || slot.is_some() {
                changed.push(*cpu);
            }
        }
        changed
    }
}

fn probe(cpu: u16) -> Option<HotplugProbe> {
    HotplugProbe::open(side_band::dummy(), cpu).ok()
}
