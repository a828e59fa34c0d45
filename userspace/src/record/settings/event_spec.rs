//! Parses event names (perf's, plus `cpu`, `disk` and `off-cpu`) and maps them to perf counters.

use std::str::FromStr;

use crate::pipeline::event::Cause;
use crate::profile::{EventKind, Name, Unit};
use crate::record::host::clock::SECOND;
use crate::record::host::tracefs;
use crate::sys::perf::abi;

/// Space-separated aliases of each event, indexed by `perf_event_attr.config`.
pub const HARDWARE: [&str; 10] = [
    "cycles cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend idle-cycles-frontend",
    "stalled-cycles-backend idle-cycles-backend",
    "ref-cycles",
];
pub const SOFTWARE: [&str; 9] = [
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
];
pub const CACHES: [&str; 7] = [
    "L1-dcache",
    "L1-icache",
    "LLC",
    "dTLB",
    "iTLB",
    "branch",
    "node",
];
/// The access and miss suffixes of each cache operation.
pub const CACHE_EVENTS: [[&str; 2]; 3] = [
    ["loads", "load-misses"],
    ["stores", "store-misses"],
    ["prefetches", "prefetch-misses"],
];

/// The samples per second assumed for a fixed-period event other than a clock: its rate is unknown.
const ASSUMED_RATE: u64 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventSpec {
    pub name: Name,
    pub event_type: EventType,
    /// The modes that are sampled, as selected by the suffixes `:u` and `:k`.
    pub in_user: bool,
    pub in_kernel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventType {
    Cpu,
    Disk,
    OffCpu,
    /// The `type` and `config` of `perf_event_attr`.
    Perf(u32, u64),
}

impl EventType {
    pub const CYCLES: Self = Self::Perf(
        abi::PERF_TYPE_HARDWARE,
        abi::PERF_COUNT_HW_CPU_CYCLES as u64,
    );
}

pub fn is_hardware(kind: u32) -> bool {
    matches!(
        kind,
        abi::PERF_TYPE_HARDWARE | abi::PERF_TYPE_HW_CACHE | abi::PERF_TYPE_RAW
    )
}

#[derive(Clone, Copy)]
pub struct CounterSpec {
    pub kind: u32,
    pub config: u64,
    /// Occurrences per sample, or samples per second if `is_frequency`.
    pub period: u64,
    pub is_frequency: bool,
}

impl CounterSpec {
    pub fn is_clock(&self) -> bool {
        self.kind == abi::PERF_TYPE_SOFTWARE && self.config <= abi::PERF_COUNT_SW_TASK_CLOCK.into()
    }

    pub fn rate(&self) -> u64 {
        if self.is_frequency {
            self.period
        } else if self.is_clock() {
            SECOND / self.period.max(1)
        } else {
            ASSUMED_RATE
        }
    }
}

impl EventSpec {
    pub fn cpu() -> Self {
        Self {
            name: Name::new("cpu"),
            event_type: EventType::Cpu,
            in_user: true,
            in_kernel: true,
        }
    }

    /// Returns whether a fixed sampling period (`-c`) applies to this event.
    pub fn takes_period(&self) -> bool {
        matches!(self.event_type, EventType::Perf(..))
    }

    pub fn is_hardware(&self) -> bool {
        matches!(self.event_type, EventType::Perf(kind, _) if is_hardware(kind))
    }

    pub fn is_tracepoint(&self) -> bool {
        matches!(
            self.event_type,
            EventType::Perf(abi::PERF_TYPE_TRACEPOINT, _)
        )
    }

    /// Returns the `cpu` event with this event's `:u` or `:k` suffix.
    pub fn to_cpu_clock(&self) -> Self {
        let name = match (self.in_user, self.in_kernel) {
            (true, false) => "cpu:u",
            (false, true) => "cpu:k",
            _ => "cpu",
        };
        Self {
            name: Name::new(name),
            event_type: EventType::Cpu,
            ..*self
        }
    }

    /// Returns the counter for this event. Without a `period` it samples at `rate` Hz.
    pub(super) fn counter(&self, period: Option<u64>, rate: f64) -> CounterSpec {
        let software = |config: u32| (abi::PERF_TYPE_SOFTWARE, u64::from(config));
        let ((kind, config), period) = match self.event_type {
            // Use the CPU clock: samples of the `cycles` event would represent varying durations.
            EventType::Cpu => (software(abi::PERF_COUNT_SW_CPU_CLOCK), None),
            EventType::Disk => (software(abi::PERF_COUNT_SW_PAGE_FAULTS_MAJ), Some(1)),
            EventType::OffCpu => (software(abi::PERF_COUNT_SW_CONTEXT_SWITCHES), Some(1)),
            EventType::Perf(kind @ abi::PERF_TYPE_TRACEPOINT, config) => {
                ((kind, config), period.or(Some(1)))
            }
            EventType::Perf(kind, config) => ((kind, config), period),
        };
        let mut counter = CounterSpec {
            kind,
            config,
            period: period.unwrap_or((rate.round() as u64).max(1)),
            is_frequency: period.is_none(),
        };
        if counter.is_clock() && counter.is_frequency {
            counter.period = (SECOND as f64 / rate) as u64;
            counter.is_frequency = false;
        }
        counter
    }

    pub fn describe(&self, counter: &CounterSpec) -> EventKind {
        match self.event_type {
            EventType::OffCpu => EventKind::interval(&self.name),
            _ if counter.is_clock() => {
                EventKind::count(&self.name, Unit::Samples, Some(counter.period))
            }
            _ => EventKind::count(&self.name, Unit::Events, None),
        }
    }

    /// Returns the cause of a sample that represents `period` occurrences of this event.
    #[inline]
    pub fn cause(&self, counter: &CounterSpec, period: u64, data_address: u64) -> Cause {
        match self.event_type {
            EventType::Cpu => Cause::Count(1),
            EventType::Disk => Cause::MajorFault(data_address),
            EventType::OffCpu => Cause::Switch,
            EventType::Perf(..) => Cause::Count(if counter.is_clock() { 1 } else { period }),
        }
    }

    #[inline]
    pub fn includes_mode(&self, in_kernel: bool) -> bool {
        if in_kernel {
            self.in_kernel
        } else {
            self.in_user
        }
    }
}

impl FromStr for EventSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, in_user, in_kernel) = match text.rsplit_once(':') {
            Some((name, "u")) => (name, true, false),
            Some((name, "k")) => (name, false, true),
            Some((name, "uk" | "ku")) => (name, true, true),
            _ => (text, true, true),
        };
        let event_type = match name {
            "cpu" => EventType::Cpu,
            "disk" | "off-cpu" if name != text => return Err(format!("{name} takes no :u or :k")),
            "disk" => EventType::Disk,
            "off-cpu" => EventType::OffCpu,
            _ => perf_event(name)?,
        };
        Ok(Self {
            name: Name::new(text),
            event_type,
            in_user,
            in_kernel,
        })
    }
}

fn perf_event(name: &str) -> Result<EventType, String> {
    let is_alias = |aliases: &&str| aliases.split(' ').any(|it| it == name);
    let index_in = |list: &[&str]| Some(list.iter().position(is_alias)? as u64);
    let cache = || {
        let mut caches = (0..).zip(CACHES);
        let (cache, rest) = caches.find_map(|(id, cache)| Some((id, name.strip_prefix(cache)?)))?;
        let mut suffixes = CACHE_EVENTS.as_flattened().iter();
        let id = suffixes.position(|&it| Some(it) == rest.strip_prefix('-'))? as u64;
        Some(cache | (id / 2) << 8 | (id % 2) << 16)
    };
    let raw = || u64::from_str_radix(name.strip_prefix('r')?, 16).ok();
    let found = (index_in(&HARDWARE)
        .map(|config| EventType::Perf(abi::PERF_TYPE_HARDWARE, config)))
    .or(index_in(&SOFTWARE).map(|config| EventType::Perf(abi::PERF_TYPE_SOFTWARE, config)))
    .or(cache().map(|config| EventType::Perf(abi::PERF_TYPE_HW_CACHE, config)))
    .or(raw().map(|config| EventType::Perf(abi::PERF_TYPE_RAW, config)));
    if let Some(event_type) = found {
        return Ok(event_type);
    }
    if let Some((group, event)) = name.split_once(':').filter(|_| !name.contains(['/', '.'])) {
        if perf_event(group).is_ok() || ["cpu", "disk", "off-cpu"].contains(&group) {
            return Err("an event's only suffixes are :u and :k".into());
        }
        let id = tracefs::id(group, event)?;
        return Ok(EventType::Perf(abi::PERF_TYPE_TRACEPOINT, id));
    }
    let aliases = HARDWARE.iter().chain(&SOFTWARE);
    let first_names = aliases.filter_map(|names| names.split(' ').next());
    Err(format!(
        "no such event; there are cpu, disk, off-cpu, wall, {}, cache events such as LLC-load-misses, \
         raw ones such as r01c2, and tracepoints such as sched:sched_wakeup",
        first_names.collect::<Vec<_>>().join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn event_names_match_perf() {
        for (name, kind, config) in [
            ("branch-misses", 0, 5),
            ("cs", 1, 3),
            ("major-faults:u", 1, 6),
            ("LLC-store-misses", 3, 0x1_01_02),
            ("branch-loads", 3, 5),
            ("r1c2", 4, 0x1c2),
        ] {
            let event: EventSpec = name.parse().unwrap();
            assert_eq!(event.event_type, EventType::Perf(kind, config));
        }
        assert!("cycle".parse::<EventSpec>().unwrap_err().contains("cycles"));
    }
}
