//! The settings of a recording: target, backend, events, rate and unwinding method.

mod event_spec;

use std::fmt;
use std::path::PathBuf;

pub use event_spec::{CACHE_EVENTS, CACHES, HARDWARE, SOFTWARE};
pub use event_spec::{CounterSpec, EventSpec, EventType, is_hardware};

use super::host::procfs;
use crate::code::symbols::SearchOptions;
use crate::profile::{ALL_PROCESSES, Name};

pub const DEFAULT_RATE: u32 = 1000;
/// A perf record's size field has 16 bits, and the kernel truncates the stack copy to fit.
pub const PERF_MAX_STACK_BYTES: u32 = 65_528;
/// The smallest stack copy.
pub const MIN_STACK_BYTES: u32 = 256;

/// The tasks to sample.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// Every process, and the kernel.
    System,
    /// These processes, including the threads and processes that they create.
    Processes(Vec<u32>),
    /// Only these threads.
    Threads(Vec<u32>),
    /// The tasks in or below this cgroup v2 directory.
    Cgroup(PathBuf),
}

/// The source of samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Backend {
    /// The kernel module if it is usable, otherwise perf
    #[default]
    Auto,
    /// The sysprof kernel module
    Module,
    /// perf_event_open, which needs no module
    Perf,
}

/// The method of unwinding user stacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Unwind {
    /// CFI, or frame pointers where there is none; the module unwinds in the kernel
    #[default]
    Auto,
    /// Like auto, but always in user space, from a copy of the stack
    Copy,
    /// Frame pointers only: cheapest, but stacks are truncated in code built without them
    Fp,
    /// Both in the kernel and from a copy, counting mismatches. For tests.
    #[value(hide = true)]
    Both,
}

impl Unwind {
    /// Returns `self`, or [`Self::Fp`] on an architecture without CFI unwinding.
    pub fn or_fallback(self) -> Self {
        if crate::arch::CAN_UNWIND {
            self
        } else {
            Self::Fp
        }
    }

    /// Returns the name stored in a profile.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Copy | Self::Both => "copy",
            Self::Fp => "fp",
        }
    }
}

/// Whether to read interpreter frames from a language runtime's memory. The target is not modified.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Runtimes {
    /// Read Python frames from the interpreter's memory
    #[default]
    Auto,
    /// Do not read a runtime's memory
    Off,
}

/// The settings of a [`Collector`](crate::Collector).
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) target: Target,
    /// Whether the target processes' existing descendants are sampled too.
    pub(crate) with_children: bool,
    pub(crate) backend: Backend,
    pub(crate) events: Vec<EventSpec>,
    pub(crate) rate: u32,
    /// Sampling period as an event count. Overrides `rate`.
    pub(crate) period: Option<u64>,
    /// Whether the events form a perf group, which is scheduled on the PMU as a unit.
    pub(crate) grouped: bool,
    /// The CPUs to sample. Empty means all.
    pub(crate) cpus: Vec<u16>,
    pub(crate) unwind: Unwind,
    /// Size of the stack copy. `None` selects the backend's default.
    pub(crate) stack_bytes: Option<u32>,
    /// The name of the target command, if it is a child that is paused before its `exec`.
    pub(crate) launched_command: Option<Name>,
    /// The target's name in the profile. Defaults to the `Display` form of [`Target`].
    pub(crate) title: Option<Name>,
    pub(crate) with_command_lines: bool,
    pub(crate) runtimes: Runtimes,
    pub(crate) search: SearchOptions,
    /// Random factor near 1 on the perf backend's period. Without it, work that repeats at the
    /// requested period would always be sampled in the same phase.
    pub(crate) period_scale: f64,
}

impl Settings {
    /// Returns the defaults: CPU time at 1 kHz with complete stacks, on any usable backend.
    pub fn new(target: Target) -> Self {
        let jitter = 0.015 + 0.01 * fastrand::f64();
        let sign = if fastrand::bool() { 1.0 } else { -1.0 };
        Self {
            target,
            with_children: false,
            backend: Backend::Auto,
            events: vec![EventSpec::cpu()],
            rate: DEFAULT_RATE,
            period: None,
            grouped: false,
            cpus: Vec::new(),
            unwind: Unwind::Auto.or_fallback(),
            stack_bytes: None,
            launched_command: None,
            title: None,
            with_command_lines: true,
            runtimes: Runtimes::Auto,
            search: SearchOptions::default(),
            period_scale: 1.0 + sign * jitter,
        }
    }

    /// Sets the backend.
    #[must_use]
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// Sets the sampling rate, in samples per second per CPU.
    #[must_use]
    pub fn rate(self, rate: u32) -> Self {
        Self { rate, ..self }
    }

    pub(super) fn stack_copy_bytes(&self, default: u32) -> u32 {
        if self.unwind == Unwind::Fp {
            return 0;
        }
        self.stack_bytes.unwrap_or(default).next_multiple_of(8)
    }

    pub(super) fn event_index(&self, wanted: EventType) -> Option<u8> {
        let index = self.events.iter().position(|it| it.event_type == wanted)?;
        index.try_into().ok()
    }

    /// Returns the counter for an event. The sampling rate is divided by `period_scale`.
    pub(super) fn counter(&self, event: &EventSpec, period_scale: f64) -> CounterSpec {
        event.counter(self.period, f64::from(self.rate) / period_scale)
    }

    pub(super) fn has_event(&self, wanted: EventType) -> bool {
        self.event_index(wanted).is_some()
    }
}

impl Target {
    pub(crate) fn has_exited(&self) -> bool {
        let is_running = |&tid: &u32| procfs::is_running(tid);
        let has_threads = |&pid: &u32| procfs::threads(pid).iter().any(is_running);
        match self {
            Self::Processes(pids) => !pids.iter().any(|pid| is_running(pid) || has_threads(pid)),
            Self::Threads(tids) => !tids.iter().any(is_running),
            Self::System | Self::Cgroup(_) => false,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |ids: &[u32]| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        match self {
            Self::System => f.write_str(ALL_PROCESSES),
            Self::Processes(pids) => write!(f, "pid {}", list(pids)),
            Self::Threads(tids) => write!(f, "thread {}", list(tids)),
            Self::Cgroup(path) => write!(f, "cgroup {}", path.display()),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Module => "module",
            Self::Perf => "perf",
        })
    }
}
