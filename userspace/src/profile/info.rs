//! Metadata of a recording: backend, events, machine, and loss and unwinding statistics.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::profile::{Labels, Name, ReadFailure, Setup, Usage};

/// The [`Info::target`] of a system-wide recording.
pub const ALL_PROCESSES: &str = "all processes";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Info {
    /// `module` or `perf`, or the format that the profile was imported from.
    pub backend: Name,
    /// Unwind mode: `auto`, `copy` or `fp`. For an import: empty, or `none` if it has no stacks.
    pub unwind: Name,
    /// What was recorded: a command line, `pid 12`, `all processes`.
    pub target: Name,
    /// The sampled events. Never empty.
    pub events: Vec<EventKind>,
    /// Start of the recording in seconds since the epoch; 0 if unknown.
    pub started: u64,
    /// Sub-second part of `started`, in microseconds; 0 if unknown.
    #[serde(skip_serializing_if = "is_default")]
    pub started_fraction: u32,
    /// Duration in microseconds; 0 if the samples have no timestamps.
    pub duration: u64,
    /// For recordings merged by wall-clock time, the parts of `duration` that none of them covers.
    #[serde(skip)]
    pub gaps: Option<Vec<Range<u64>>>,
    pub host: Name,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    pub kernel: Name,
    pub machine: Name,
    pub cpus: u32,
    /// Used to check that the profile's kernel addresses belong to the running kernel.
    pub boot_id: Name,
    pub losses: Losses,
    #[serde(skip_serializing_if = "is_default")]
    pub setup: Setup,
    #[serde(skip_serializing_if = "is_default")]
    pub usage: Usage,
    #[serde(skip_serializing_if = "is_default")]
    pub unwinding: UnwindStats,
    /// Number of samples whose runtime frames are unknown, by cause.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub failed_reads: BTreeMap<ReadFailure, u64>,
    /// Name and start address of each kernel function in the profile.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub kernel_starts: BTreeSet<(Name, u64)>,
    /// The base name of the file or directory that was loaded, if there was only one.
    #[serde(skip)]
    pub file_name: Name,
    /// Total size of the input files, from which export limits are derived.
    #[serde(skip)]
    pub file_bytes: Option<u64>,
    /// Notes to show to the user, one sentence each.
    pub notes: Vec<Name>,
    /// Why only part of the recording could be loaded; empty if all of it was.
    #[serde(skip)]
    pub incomplete: Name,
    /// Whether this user recorded it on this machine, so that the paths in it can be trusted.
    #[serde(skip)]
    pub is_trusted: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The cumulative counters of an [`Info`], over some time range.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordingStats {
    losses: Losses,
    usage: Usage,
    unwinding: UnwindStats,
    failed_reads: BTreeMap<ReadFailure, u64>,
}

impl Info {
    /// Returns the start of the recording in microseconds since the epoch.
    pub fn start_time(&self) -> u64 {
        let whole = self.started.saturating_mul(1_000_000);
        whole.saturating_add(self.started_fraction.into())
    }

    pub fn set_start_time(&mut self, microseconds: u64) {
        self.started = microseconds / 1_000_000;
        self.started_fraction = (microseconds % 1_000_000) as u32;
    }

    /// Returns how much of `range` was recorded, in microseconds.
    pub fn recorded_time(&self, range: Range<u64>) -> u64 {
        let (start, end) = (range.start, range.end.min(self.duration));
        let gaps = self.gaps.as_deref().unwrap_or_default();
        let gaps = gaps[gaps.partition_point(|gap| gap.end <= start)..].iter();
        let inside = |gap: &Range<u64>| gap.end.min(end).saturating_sub(gap.start.max(start));
        let missing: u64 = gaps.take_while(|gap| gap.start < end).map(inside).sum();
        end.saturating_sub(start) - missing
    }

    /// Returns whether the profile was symbolized from its binaries, and so has any lines they have.
    pub fn has_read_binaries(&self) -> bool {
        matches!(&*self.backend, "module" | "perf" | "perf.data")
    }

    pub fn is_system_wide(&self) -> bool {
        &*self.target == ALL_PROCESSES
    }

    pub fn take_stats(&mut self) -> RecordingStats {
        RecordingStats {
            losses: std::mem::take(&mut self.losses),
            usage: std::mem::take(&mut self.usage),
            unwinding: std::mem::take(&mut self.unwinding),
            failed_reads: std::mem::take(&mut self.failed_reads),
        }
    }

    pub fn add_stats(&mut self, other: &RecordingStats) {
        self.losses.add(&other.losses);
        self.usage.add(&other.usage);
        self.unwinding.add(&other.unwinding);
        self.add_failed_reads(&other.failed_reads);
    }

    pub fn add_failed_reads(&mut self, counts: &BTreeMap<ReadFailure, u64>) {
        for (&cause, &count) in counts {
            let total = self.failed_reads.entry(cause).or_default();
            *total = total.saturating_add(count);
        }
    }

    /// Returns the fraction of user stacks that the kernel module unwound without a stack copy.
    /// Returns `None` for the perf backend, for `fp` mode, and for captures without these
    /// statistics.
    pub fn unwound_in_kernel(&self) -> Option<f64> {
        let UnwindStats {
            user_stacks,
            in_kernel,
            ..
        } = self.unwinding;
        let applies = &*self.backend == "module" && &*self.unwind != "fp" && user_stacks > 0;
        applies.then(|| (in_kernel as f64 / user_stacks as f64).min(1.0))
    }

    /// Formats a kernel address as `schedule+0x1f`, which is stable across boots.
    pub fn kernel_symbol(&self, function: &Name, address: u64) -> Option<String> {
        let mut starts =
            (self.kernel_starts).range((function.clone(), 0)..=(function.clone(), address));
        let (_, start) = starts.next_back()?;
        Some(format!("{function}+{:#x}", address - start))
    }

    pub fn note(&mut self, text: &str) {
        if !self.notes.iter().any(|note| &**note == text) {
            self.notes.push(Name::new(text));
        }
    }
}

/// Sample counts by how the user stack was unwound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct UnwindStats {
    pub user_stacks: u64,
    /// Completely unwound by the kernel module, using its unwind tables.
    pub in_kernel: u64,
    /// Truncated at the end of the stack copy.
    pub past_copy: u64,
    /// Subset of `past_copy` whose copy ended early at a non-resident page.
    pub at_absent_page: u64,
    /// Unwound by both the kernel module and the recorder, as a cross-check.
    pub compared: u64,
    /// Subset of `compared` where the results differ.
    pub differing: u64,
}

impl UnwindStats {
    pub fn add(&mut self, other: &Self) {
        self.user_stacks = self.user_stacks.saturating_add(other.user_stacks);
        self.in_kernel = self.in_kernel.saturating_add(other.in_kernel);
        self.past_copy = self.past_copy.saturating_add(other.past_copy);
        self.at_absent_page = self.at_absent_page.saturating_add(other.at_absent_page);
        self.compared = self.compared.saturating_add(other.compared);
        self.differing = self.differing.saturating_add(other.differing);
    }
}

/// A sampled event, in perf's sense.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventKind {
    /// `cpu`, `disk`, `off-cpu`, or a perf event's name.
    pub name: Name,
    #[serde(default)]
    pub semantics: Semantics,
    pub unit: Unit,
    /// CPU time that one sample represents, if the event is a clock.
    pub period_ns: Option<u64>,
}

impl EventKind {
    pub fn count(name: &str, unit: Unit, period_ns: Option<u64>) -> Self {
        Self {
            name: Name::new(name),
            semantics: Semantics::Count,
            unit,
            period_ns,
        }
    }

    pub fn interval(name: &str) -> Self {
        Self {
            semantics: Semantics::Interval,
            ..Self::count(name, Unit::Microseconds, None)
        }
    }

    pub fn is_interval(&self) -> bool {
        self.semantics == Semantics::Interval
    }
}

/// What an event's samples are. This decides how they are clipped to a time range and merged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Semantics {
    /// The whole weight belongs to the sample's timestamp.
    #[default]
    Count,
    /// The sample lasts from its timestamp for as many microseconds as its weight.
    Interval,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Samples,
    Events,
    Microseconds,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Losses {
    /// Samples lost to a full ring, or overwritten before the recorder consumed them.
    pub overrun: u64,
    /// Samples that the kernel counted as lost although the ring had free space.
    pub dropped: u64,
    /// Samples that interrupted another sample on the same CPU.
    pub nested: u64,
    /// Samples that the recorder discarded because unwinding fell too far behind.
    pub backlog: u64,
    /// Side-band records (mmap, comm, fork, exit). Losing them may leave frames unsymbolized.
    pub side_band: u64,
    /// Lost wake-up records.
    pub wakes: u64,
    /// Number of times that the kernel throttled sampling.
    pub throttles: u64,
}

impl Losses {
    pub fn samples(&self) -> u64 {
        self.overrun
            .saturating_add(self.dropped)
            .saturating_add(self.nested)
            .saturating_add(self.backlog)
    }

    pub fn add(&mut self, other: &Self) {
        self.overrun = self.overrun.saturating_add(other.overrun);
        self.dropped = self.dropped.saturating_add(other.dropped);
        self.nested = self.nested.saturating_add(other.nested);
        self.backlog = self.backlog.saturating_add(other.backlog);
        self.side_band = self.side_band.saturating_add(other.side_band);
        self.wakes = self.wakes.saturating_add(other.wakes);
        self.throttles = self.throttles.saturating_add(other.throttles);
    }
}
