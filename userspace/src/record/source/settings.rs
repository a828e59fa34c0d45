//! What to record, and how.

use std::fmt;
use std::path::PathBuf;

use super::{EventSpec, EventType, procfs};
use crate::code::symbols::Search;
use crate::profile::Name;

pub const DEFAULT_RATE: u32 = 1000;

/// Whose samples are wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// Every process, and the kernel.
    System,
    /// These processes, with the threads and processes that they create.
    Processes(Vec<u32>),
    /// These threads alone.
    Threads(Vec<u32>),
    /// The tasks in or below this cgroup v2 folder.
    Cgroup(PathBuf),
}

/// Where samples come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Backend {
    /// The module if it can be used, else perf
    #[default]
    Auto,
    /// The sysprof kernel module
    Module,
    /// The kernel's perf events, which need no module
    Perf,
}

/// How callers are found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Unwind {
    /// Unwind tables, and frame pointers where there are none; with the module, in the kernel
    #[default]
    Auto,
    /// The same, but always by the reader, from a copy of the stack
    Copy,
    /// Frame pointers alone: cheapest, but stacks stop in code that is built without them
    Fp,
    /// In the kernel and from a copy, counting where the two disagree. It is for tests.
    #[value(hide = true)]
    Both,
}

impl Unwind {
    /// Frame pointers, on a processor for which there is no other way.
    pub fn where_possible(self) -> Self {
        if crate::arch::UNWINDS { self } else { Self::Fp }
    }

    /// What a profile calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Copy | Self::Both => "copy",
            Self::Fp => "fp",
        }
    }
}

/// Whether a runtime's own structures are read. No setting changes the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Runtimes {
    /// With the module, read Python's frames from its memory
    #[default]
    Auto,
    /// Read nothing of a runtime's memory
    Off,
}

/// What a [`Collector`](crate::Collector) records.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) target: Target,
    /// Whether processes are taken with the descendants that they have already.
    pub(crate) with_children: bool,
    pub(crate) backend: Backend,
    pub(crate) events: Vec<EventSpec>,
    pub(crate) rate: u32,
    /// Occurrences per sample, in place of the rate.
    pub(crate) period: Option<u64>,
    /// The events are on the processor's counters together or not at all.
    pub(crate) grouped: bool,
    /// Empty for all.
    pub(crate) cpus: Vec<u16>,
    pub(crate) unwind: Unwind,
    /// How much of the stack a sample carries to be unwound, if not the backend's default.
    pub(crate) stack_bytes: Option<u32>,
    /// The target is a command of this name that is held before its `exec`.
    pub(crate) awaited: Option<Name>,
    /// What the profile calls the target, if not what [`Target`] prints.
    pub(crate) title: Option<Name>,
    /// Whether the processes' command lines are kept.
    pub(crate) with_command_lines: bool,
    pub(crate) runtimes: Runtimes,
    pub(crate) search: Search,
    /// The perf backend's period is this many times the one asked for, so that work which repeats
    /// at that one is not always seen in the same phase.
    pub(crate) detuning: f64,
}

impl Settings {
    /// CPU time at 1 kHz with whole stacks, by whichever backend can be used.
    pub fn new(target: Target) -> Self {
        let amount = 0.015 + 0.01 * fastrand::f64();
        Self {
            target,
            with_children: false,
            backend: Backend::Auto,
            events: vec![EventSpec::cpu()],
            rate: DEFAULT_RATE,
            period: None,
            grouped: false,
            cpus: Vec::new(),
            unwind: Unwind::Auto.where_possible(),
            stack_bytes: None,
            awaited: None,
            title: None,
            with_command_lines: true,
            runtimes: Runtimes::Auto,
            search: Search::default(),
            detuning: if fastrand::bool() {
                1.0 + amount
            } else {
                1.0 - amount
            },
        }
    }

    /// Sets the backend.
    #[must_use]
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// Sets the samples a second on each CPU.
    #[must_use]
    pub fn rate(self, rate: u32) -> Self {
        Self { rate, ..self }
    }

    /// The stack bytes of a sample, for a backend with this default.
    pub(super) fn window_bytes(&self, default: u32) -> u32 {
        if self.unwind == Unwind::Fp {
            return 0;
        }
        self.stack_bytes.unwrap_or(default).next_multiple_of(8)
    }

    /// The place of an event among the profile's.
    pub(super) fn event_index(&self, wanted: EventType) -> Option<u8> {
        let place = self.events.iter().position(|it| it.event_type == wanted)?;
        place.try_into().ok()
    }

    pub(super) fn has_event(&self, wanted: EventType) -> bool {
        self.event_index(wanted).is_some()
    }
}

impl Target {
    /// Whether the processes or threads are all gone.
    pub(crate) fn has_ended(&self) -> bool {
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
            Self::System => write!(f, "all processes"),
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
