//! Default names of perf events, and merging of an event's per-PMU instances on hybrid CPUs.

use crate::formats::names::without_core_kind;
use crate::profile::{EventKind, Name};

pub const HARDWARE: u32 = 0;
pub const SOFTWARE: u32 = 1;
const CACHE: u32 = 3;
const RAW: u32 = 4;

// Each list is indexed by the kernel's event id.
const HARDWARE_NAMES: [&str; 10] = [
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];
const SOFTWARE_NAMES: [&str; 12] = [
    "cpu-clock",
    "task-clock",
    "page-faults",
    "context-switches",
    "cpu-migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "dummy",
    "bpf-output",
    "cgroup-switches",
];
const CACHES: [&str; 7] = [
    "L1-dcache",
    "L1-icache",
    "LLC",
    "dTLB",
    "iTLB",
    "branch",
    "node",
];
const ACCESSES: [[&str; 2]; 3] = [
    ["loads", "load-misses"],
    ["stores", "store-misses"],
    ["prefetches", "prefetch-misses"],
];

/// Returns perf's name for a `type` and `config`, for files without event descriptions.
pub fn usual_name(kind: u32, config: u64) -> String {
    // On hybrid CPUs, the upper 32 bits of a generic event's config select the PMU.
    let number = config as u32 as usize;
    let of_cache = || {
        let access = ACCESSES.get(number >> 8 & 0xff)?.get(number >> 16)?;
        Some(format!("{}-{access}", CACHES.get(number & 0xff)?))
    };
    let name = match kind {
        HARDWARE => HARDWARE_NAMES.get(number).map(|name| name.to_string()),
        SOFTWARE => SOFTWARE_NAMES
            .get(config as usize)
            .map(|name| name.to_string()),
        CACHE => of_cache(),
        RAW => Some(format!("r{config:x}")),
        _ => None,
    };
    name.unwrap_or_else(|| format!("{kind}/{config:#x}"))
}

/// Merges the per-PMU instances of each event, and returns each input's index in the result. Inputs
/// with the same entry in `pmus` stay separate, so a repeated event is not counted twice.
pub fn join_halves(events: &[EventKind], cores: &[u64]) -> (Vec<EventKind>, Vec<u8>) {
    let mut joined: Vec<(EventKind, Vec<u64>)> = Vec::new();
    let mut places = Vec::new();
    for (event, &core) in events.iter().zip(cores) {
        let whole = EventKind {
            name: Name::new(&*without_core_kind(&event.name)),
            ..event.clone()
        };
        let is_other_half =
            |(other, cores): &(EventKind, Vec<u64>)| *other == whole && !cores.contains(&core);
        let place = joined.iter().position(is_other_half);
        match place {
            Some(place) => joined[place].1.push(core),
            None => joined.push((whole, vec![core])),
        }
        places.push(place.unwrap_or(joined.len() - 1) as u8);
    }
    // An event that was opened on only one PMU keeps the PMU in its name.
    for (event, &place) in events.iter().zip(&places) {
        let (whole, cores) = &mut joined[usize::from(place)];
        if cores.len() == 1 {
            whole.name = event.name.clone();
        }
    }
    (joined.into_iter().map(|(event, _)| event).collect(), places)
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
            assert_eq!(usual_name(kind, config), name);
        }
    }

    #[test]
    fn only_the_halves_of_one_event_are_joined() {
        let event = |name: &str| EventKind {
            name: Name::new(name),
            unit: Unit::Events,
            period_ns: None,
        };
        let names = [
            "cpu_atom/cycles:Pu/",
            "cpu_core/cycles:Pu/",
            "cpu_core/branches/",
            "cpu_atom/instructions/u",
            "cpu_core/instructions/u",
            "cycles",
            "cycles",
        ];
        let (joined, places) = join_halves(&names.map(event), &[8, 4, 4, 8, 4, 0, 0]);
        let expected = [
            "cycles:Pu",
            "cpu_core/branches/",
            "instructions:u",
            "cycles",
            "cycles",
        ];
        assert_eq!(joined, expected.map(event));
        assert_eq!(places, [0, 0, 1, 2, 2, 3, 4]);
    }
}
