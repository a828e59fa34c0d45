//! Default names of perf events, and merging of an event's per-PMU instances on hybrid CPUs.

use crate::formats::symbolic::strip_hybrid_pmu;
use crate::profile::{EventKind, Name};
use crate::record::settings::{self, CACHE_EVENTS, CACHES};

pub const HARDWARE: u32 = 0;
pub const SOFTWARE: u32 = 1;
const CACHE: u32 = 3;
const RAW: u32 = 4;

/// The software events that follow those of `settings::SOFTWARE`, and that `record` does not offer.
const OTHER_SOFTWARE: [&str; 3] = ["dummy", "bpf-output", "cgroup-switches"];

/// Returns perf's name for a `type` and `config`, for files without event descriptions.
pub fn default_name(kind: u32, config: u64) -> String {
    // On hybrid CPUs, the upper 32 bits of a generic event's config select the PMU.
    let number = config as u32 as usize;
    let cache_name = || {
        let access = CACHE_EVENTS.get(number >> 8 & 0xff)?.get(number >> 16)?;
        Some(format!("{}-{access}", CACHES.get(number & 0xff)?))
    };
    let first_alias = |aliases: &&str| aliases.split(' ').next().map(String::from);
    let mut software = settings::SOFTWARE.iter().chain(&OTHER_SOFTWARE);
    let name = match kind {
        HARDWARE => settings::HARDWARE.get(number).and_then(first_alias),
        SOFTWARE => software.nth(config as usize).and_then(first_alias),
        CACHE => cache_name(),
        RAW => Some(format!("r{config:x}")),
        _ => None,
    };
    name.unwrap_or_else(|| format!("{kind}/{config:#x}"))
}

/// Merges the per-PMU instances of each event, and returns each input's index in the result. `pmus`
/// has each input's PMU. Inputs on the same PMU stay separate, or they would count twice.
pub fn merge_hybrid(events: &[EventKind], pmus: &[u64]) -> (Vec<EventKind>, Vec<u8>) {
    let mut merged: Vec<(EventKind, Vec<u64>)> = Vec::new();
    let mut indices = Vec::new();
    for (event, &pmu) in events.iter().zip(pmus) {
        let generic = EventKind {
            name: Name::new(&*strip_hybrid_pmu(&event.name)),
            ..event.clone()
        };
        let is_sibling =
            |(other, pmus): &(EventKind, Vec<u64>)| *other == generic && !pmus.contains(&pmu);
        let index = merged.iter().position(is_sibling);
        match index {
            Some(index) => merged[index].1.push(pmu),
            None => merged.push((generic, vec![pmu])),
        }
        indices.push(index.unwrap_or(merged.len() - 1) as u8);
    }
    // An event that was opened on only one PMU keeps the PMU in its name.
    for (event, &index) in events.iter().zip(&indices) {
        let (generic, pmus) = &mut merged[usize::from(index)];
        if pmus.len() == 1 {
            generic.name = event.name.clone();
        }
    }
    (
        merged.into_iter().map(|(event, _)| event).collect(),
        indices,
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Unit;

    #[test]
    fn standard_events_have_perfs_names() {
        for (kind, config, name) in [
            (HARDWARE, 3, "cache-misses"),
            (HARDWARE, 8 << 32, "cycles"),
            (SOFTWARE, 3, "context-switches"),
            (CACHE, 0x1_01_02, "LLC-store-misses"),
            (RAW, 0x1c2, "r1c2"),
            (HARDWARE, 99, "0/0x63"),
        ] {
            assert_eq!(default_name(kind, config), name);
        }
    }

    #[test]
    fn only_per_pmu_instances_of_one_event_are_merged() {
        let event = |name| EventKind::count(name, Unit::Events, None);
        let names = [
            "cpu_atom/cycles:Pu/",
            "cpu_core/cycles:Pu/",
            "cpu_core/branches/",
            "cpu_atom/instructions/u",
            "cpu_core/instructions/u",
            "cycles",
            "cycles",
        ];
        let (merged, indices) = merge_hybrid(&names.map(event), &[8, 4, 4, 8, 4, 0, 0]);
        let expected = [
            "cycles:Pu",
            "cpu_core/branches/",
            "instructions:u",
            "cycles",
            "cycles",
        ];
        assert_eq!(merged, expected.map(event));
        assert_eq!(indices, [0, 0, 1, 2, 2, 3, 4]);
    }
}
