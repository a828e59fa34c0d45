//! Facts about a recording as a whole.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::profile::{Labels, Name, Setup, Usage};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Info {
    /// `module` or `perf`, or the format that the profile was imported from.
    pub backend: Name,
    /// `auto`, `copy` or `fp`; for an import empty, or `none` if it has no call stacks.
    pub unwind: Name,
    /// What was recorded: a command line, `pid 12`, `all processes`.
    pub target: Name,
    /// Never empty.
    pub events: Vec<EventKind>,
    /// Seconds since 1970 at which recording began; 0 if unknown.
    pub started: u64,
    /// The microseconds to add to `started`, where they are known.
    #[serde(skip_serializing_if = "is_zero")]
    pub started_fraction: u32,
    /// Microseconds; 0 if the samples have no times.
    pub duration: u64,
    /// For recordings that were merged on the clock, the sum of their durations: it leaves out the
    /// gaps, and counts each host.
    #[serde(skip)]
    pub summed_duration: Option<u64>,
    pub host: Name,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    pub kernel: Name,
    pub machine: Name,
    pub cpus: u32,
    /// Tells whether the running kernel is the one whose addresses the profile holds.
    pub boot_id: Name,
    pub losses: Losses,
    #[serde(skip_serializing_if = "Setup::is_unknown")]
    pub setup: Setup,
    #[serde(skip_serializing_if = "Usage::is_unknown")]
    pub usage: Usage,
    #[serde(skip_serializing_if = "Unwinding::is_unknown")]
    pub unwinding: Unwinding,
    /// The kernel's functions that are in the profile, and the address at which each starts.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub kernel_starts: BTreeSet<(Name, u64)>,
    /// The size of the files that it was read from, which sets the limits of an export.
    #[serde(skip)]
    pub file_bytes: Option<u64>,
    /// What a reader of the profile should be told, a sentence each.
    pub notes: Vec<Name>,
    /// Why the file gave only a part of the recording; empty if it gave all.
    #[serde(skip)]
    pub incomplete: Name,
    /// This user recorded it on this machine, so the paths in it are not of a stranger's choosing.
    #[serde(skip)]
    pub is_own: bool,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

/// The figures of an [`Info`] that grow with time, for some stretch of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    losses: Losses,
    usage: Usage,
    unwinding: Unwinding,
}

impl Info {
    /// When recording began, in microseconds since 1970.
    pub fn start_time(&self) -> u64 {
        let whole = self.started.saturating_mul(1_000_000);
        whole.saturating_add(self.started_fraction.into())
    }

    pub fn set_start_time(&mut self, microseconds: u64) {
        self.started = microseconds / 1_000_000;
        self.started_fraction = (microseconds % 1_000_000) as u32;
    }

    /// Takes those figures out, and leaves them zero.
    pub fn take_tally(&mut self) -> Tally {
        Tally {
            losses: std::mem::take(&mut self.losses),
            usage: std::mem::take(&mut self.usage),
            unwinding: std::mem::take(&mut self.unwinding),
        }
    }

    pub fn add_tally(&mut self, more: &Tally) {
        self.losses.add(&more.losses);
        self.usage.add(&more.usage);
        self.unwinding.add(&more.unwinding);
    }

    /// The share of the user stacks that the module unwound by its tables, with no copy. Nothing
    /// where that does not apply: for perf, frame pointers alone, and captures from before.
    pub fn unwound_in_kernel(&self) -> Option<f64> {
        let Unwinding {
            user_stacks,
            in_kernel,
            ..
        } = self.unwinding;
        let applies = &*self.backend == "module" && &*self.unwind != "fp" && user_stacks > 0;
        applies.then(|| (in_kernel as f64 / user_stacks as f64).min(1.0))
    }

    /// A kernel address as the kernel's own messages and tools write it, such as `schedule+0x1f`.
    /// Unlike the address, that is the same at each boot.
    pub fn kernel_place(&self, function: &Name, address: u64) -> Option<String> {
        let mut starts =
            (self.kernel_starts).range((function.clone(), 0)..=(function.clone(), address));
        let (_, start) = starts.next_back()?;
        Some(format!("{function}+{:#x}", address - start))
    }

    /// Adds a note, unless it is there already.
    pub fn note(&mut self, text: &str) {
        if !self.notes.iter().any(|note| &**note == text) {
            self.notes.push(Name::new(text));
        }
    }
}

/// Who unwound the user stacks, in numbers of samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unwinding {
    pub user_stacks: u64,
    /// Unwound to their end by the module's tables.
    pub in_kernel: u64,
    /// Cut where the stack copy ended.
    pub past_copy: u64,
    /// Those of them whose copy ended early, at a page that was not resident.
    pub at_absent_page: u64,
    /// Unwound by both the module and the reader, as a test of the two.
    pub compared: u64,
    /// Those of them on which the two disagree.
    pub differing: u64,
}

impl Unwinding {
    fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    pub fn add(&mut self, more: &Self) {
        self.user_stacks = self.user_stacks.saturating_add(more.user_stacks);
        self.in_kernel = self.in_kernel.saturating_add(more.in_kernel);
        self.past_copy = self.past_copy.saturating_add(more.past_copy);
        self.at_absent_page = self.at_absent_page.saturating_add(more.at_absent_page);
        self.compared = self.compared.saturating_add(more.compared);
        self.differing = self.differing.saturating_add(more.differing);
    }
}

/// One of the things that were sampled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventKind {
    /// `cpu`, `disk`, `off-cpu`, or a perf event's name.
    pub name: Name,
    pub unit: Unit,
    /// The CPU time that one sample stands for, if the event is a clock.
    pub period_ns: Option<u64>,
}

/// What a sample's weight counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Samples,
    Events,
    Microseconds,
}

/// What did not reach the profile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Losses {
    /// Samples that found a ring full, or were overwritten before the reader came.
    pub overrun: u64,
    /// Samples that the kernel counted as lost although the ring had room.
    pub dropped: u64,
    /// Samples that interrupted another on the same CPU.
    pub nested: u64,
    /// Samples that the reader threw away because unwinding fell too far behind.
    pub backlog: u64,
    /// Records of mappings, names, forks and exits; without them frames may lack names.
    pub side_band: u64,
    /// Records of who woke a thread.
    pub wakes: u64,
    /// Times that the kernel paused sampling because it cost too much.
    pub throttles: u64,
}

impl Losses {
    pub fn samples(&self) -> u64 {
        self.overrun
            .saturating_add(self.dropped)
            .saturating_add(self.nested)
            .saturating_add(self.backlog)
    }

    pub fn add(&mut self, more: &Self) {
        self.overrun = self.overrun.saturating_add(more.overrun);
        self.dropped = self.dropped.saturating_add(more.dropped);
        self.nested = self.nested.saturating_add(more.nested);
        self.backlog = self.backlog.saturating_add(more.backlog);
        self.side_band = self.side_band.saturating_add(more.side_band);
        self.wakes = self.wakes.saturating_add(more.wakes);
        self.throttles = self.throttles.saturating_add(more.throttles);
    }
}
