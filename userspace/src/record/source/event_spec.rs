//! The events that can be asked for, by perf's names and our own three.

use std::str::FromStr;

use super::Settings;
use crate::pipeline::event::Cause;
use crate::profile::{EventKind, Name, Unit};
use crate::sys::perf::abi;

/// A name's place is its `config`.
const HARDWARE: [&str; 10] = [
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
const SOFTWARE: [&str; 9] = [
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
const CACHES: [&str; 7] = [
    "L1-dcache",
    "L1-icache",
    "LLC",
    "dTLB",
    "iTLB",
    "branch",
    "node",
];
/// By operation: its accesses, then its misses.
const CACHE_EVENTS: [[&str; 2]; 3] = [
    ["loads", "load-misses"],
    ["stores", "store-misses"],
    ["prefetches", "prefetch-misses"],
];

const SECOND: u64 = 1_000_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventSpec {
    pub name: Name,
    pub event_type: EventType,
    /// By the suffixes `:u` and `:k`.
    pub in_user: bool,
    pub in_kernel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventType {
    Cpu,
    Disk,
    OffCpu,
    /// perf's `type` and `config`.
    Perf(u32, u64),
}

/// The perf counter behind an event.
#[derive(Clone, Copy)]
pub struct CounterSpec {
    pub kind: u32,
    pub config: u64,
    /// Occurrences per sample, or samples a second.
    pub period: u64,
    pub is_frequency: bool,
}

impl CounterSpec {
    pub fn is_clock(&self) -> bool {
        self.kind == abi::PERF_TYPE_SOFTWARE && self.config <= abi::PERF_COUNT_SW_TASK_CLOCK.into()
    }

    /// About how many samples it gives a second on a busy CPU.
    pub fn rate(&self) -> u64 {
        match self.is_frequency {
            true => self.period,
            false if self.is_clock() => SECOND / self.period.max(1),
            false => 10_000,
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

    /// Whether `-c` applies to it.
    pub fn takes_period(&self) -> bool {
        matches!(self.event_type, EventType::Perf(..))
    }

    /// `cpu` is counted by cycles if `has_cycles`. Rates are divided by `detuning`.
    pub fn counter(&self, settings: &Settings, has_cycles: bool, detuning: f64) -> CounterSpec {
        let software = |config: u32| (abi::PERF_TYPE_SOFTWARE, u64::from(config));
        let ((kind, config), period) = match self.event_type {
            EventType::Cpu if has_cycles => ((abi::PERF_TYPE_HARDWARE, 0), None),
            EventType::Cpu => (software(abi::PERF_COUNT_SW_CPU_CLOCK), None),
            EventType::Disk => (software(abi::PERF_COUNT_SW_PAGE_FAULTS_MAJ), Some(1)),
            EventType::OffCpu => (software(abi::PERF_COUNT_SW_CONTEXT_SWITCHES), Some(1)),
            EventType::Perf(kind @ abi::PERF_TYPE_TRACEPOINT, config) => {
                ((kind, config), settings.period.or(Some(1)))
            }
            EventType::Perf(kind, config) => ((kind, config), settings.period),
        };
        let rate = f64::from(settings.rate) / detuning;
        let mut counter = CounterSpec {
            kind,
            config,
            period: period.unwrap_or((rate.round() as u64).max(1)),
            is_frequency: period.is_none(),
        };
        if counter.is_clock() && counter.is_frequency {
            (counter.period, counter.is_frequency) = ((SECOND as f64 / rate) as u64, false);
        }
        counter
    }

    /// The entry for a profile's list of events.
    pub fn describe(&self, counter: &CounterSpec) -> EventKind {
        let (unit, period_ns) = match self.event_type {
            EventType::OffCpu => (Unit::Microseconds, None),
            _ if counter.is_clock() => (Unit::Samples, Some(counter.period)),
            EventType::Cpu => (Unit::Samples, Some(SECOND / counter.period)),
            EventType::Disk | EventType::Perf(..) => (Unit::Events, None),
        };
        EventKind {
            name: self.name.clone(),
            unit,
            period_ns,
        }
    }

    /// What a sample of this event means that stands for `period` occurrences.
    #[inline]
    pub fn cause(&self, counter: &CounterSpec, period: u64, data_address: u64) -> Cause {
        match self.event_type {
            EventType::Cpu => Cause::Count(1),
            EventType::Disk => Cause::MajorFault(data_address),
            EventType::OffCpu => Cause::Switch,
            EventType::Perf(..) => Cause::Count(if counter.is_clock() { 1 } else { period }),
        }
    }

    /// Whether a sample that was taken there is of this event.
    #[inline]
    pub fn wants(&self, in_kernel: bool) -> bool {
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
    let place = |list: &[&str]| {
        list.iter()
            .position(|names| names.split(' ').any(|it| it == name))
    };
    let cache = || {
        let (cache, rest) = (0..)
            .zip(CACHES)
            .find_map(|(id, cache)| Some((id, name.strip_prefix(cache)?)))?;
        let id = CACHE_EVENTS
            .as_flattened()
            .iter()
            .position(|&it| Some(it) == rest.strip_prefix('-'))?;
        Some(cache | (id as u64 / 2) << 8 | (id as u64 % 2) << 16)
    };
    let raw = || u64::from_str_radix(name.strip_prefix('r')?, 16).ok();
    let found = (place(&HARDWARE).map(|config| (abi::PERF_TYPE_HARDWARE, config as u64)))
        .or(place(&SOFTWARE).map(|config| (abi::PERF_TYPE_SOFTWARE, config as u64)))
        .or(cache().map(|config| (abi::PERF_TYPE_HW_CACHE, config)))
        .or(raw().map(|config| (abi::PERF_TYPE_RAW, config)));
    if let Some((kind, config)) = found {
        return Ok(EventType::Perf(kind, config));
    }
    if let Some((group, event)) = name.split_once(':').filter(|_| !name.contains(['/', '.'])) {
        let path = format!("/sys/kernel/tracing/events/{group}/{event}/id");
        let id = std::fs::read_to_string(&path).map_err(|error| {
            format!("no such tracepoint ({path}: {error}); an event's only suffixes are :u and :k")
        })?;
        let id = id
            .trim()
            .parse()
            .map_err(|_| format!("{path} holds no number"))?;
        return Ok(EventType::Perf(abi::PERF_TYPE_TRACEPOINT, id));
    }
    let first_names = HARDWARE
        .iter()
        .chain(&SOFTWARE)
        .filter_map(|names| names.split(' ').next());
    Err(format!(
        "no such event; there are cpu, disk, off-cpu, {}, cache events such as LLC-load-misses, \
         raw ones such as r01c2, and tracepoints such as sched:sched_wakeup",
        first_names.collect::<Vec<_>>().join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_mean_what_they_do_to_perf() {
        for (name, kind, config) in [
            ("branch-misses", 0, 5),
            ("cs", 1, 3),
            ("major-faults:u", 1, 6),
            ("LLC-store-misses", 3, 0x1_01_02),
            ("branch-loads", 3, 5),
            ("r1c2", 4, 0x1c2),
        ] {
            assert_eq!(
                name.parse::<EventSpec>().unwrap().event_type,
                EventType::Perf(kind, config)
            );
        }
        assert!("cycle".parse::<EventSpec>().unwrap_err().contains("cycles"));
    }
}
