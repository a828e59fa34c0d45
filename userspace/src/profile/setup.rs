//! How a recording was made and what its target used: what the Quality lines need to name the true
//! cause of a gap. In an imported profile all of it is zero.

use serde::{Deserialize, Serialize};

/// The settings that were in force, which may be less than those asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// Samples a second on each CPU, for the events that have a rate.
    pub rate: u32,
    /// `kernel.perf_event_max_sample_rate` at the start; 0 if unknown.
    pub max_rate: u32,
    /// Whether one of perf's events has a period, as `-c` sets, in place of the rate.
    pub has_period: bool,
    /// Whether `-C` picked the CPUs.
    pub has_cpu_list: bool,
    /// The most stack that a sample carries.
    pub stack_bytes: u32,
    /// Whether the stack copy was made smaller to fit the rings.
    pub stack_is_shrunk: bool,
    /// The rings are smaller than wanted because little memory was available.
    pub short_of_memory: bool,
    /// The rings are smaller than wanted because this user may lock no more.
    pub short_of_locked_memory: bool,
    /// Each thread has its own clock on each CPU, which starts with a whole period to go.
    pub clock_per_thread: bool,
    /// This user may not sample the kernel.
    pub user_only: bool,
    /// [`Usage::cpu_ns`] is itself sampled, by the kernel's tick.
    pub accounted_by_ticks: bool,
}

/// The target's CPU time by the kernel's accounting, and how much of it was sampled.
///
/// All fields cover the same stretches of time, so a sum of increments can be compared within
/// itself however a recording is cut.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub cpu_ns: u64,
    /// What the samples of a clock, and those counted as lost, stand for.
    pub sampled_ns: u64,
    /// The part of `cpu_ns` that was spent in the kernel, roughly.
    pub kernel_ns: u64,
    /// The part of `cpu_ns` that no counter on a thread sees: the teardown of a process, and
    /// set-user-id programs.
    pub detached_ns: u64,
    pub threads_started: u64,
    /// The time of the children that a process had before the attach. It is no part of `cpu_ns`.
    pub children_ns: u64,
}

impl Setup {
    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }
}

impl Usage {
    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    pub fn scale(&mut self, share: f64) {
        for figure in [
            &mut self.cpu_ns,
            &mut self.sampled_ns,
            &mut self.kernel_ns,
            &mut self.detached_ns,
            &mut self.threads_started,
            &mut self.children_ns,
        ] {
            *figure = (*figure as f64 * share).round() as u64;
        }
    }

    pub fn add(&mut self, more: &Self) {
        self.cpu_ns = self.cpu_ns.saturating_add(more.cpu_ns);
        self.sampled_ns = self.sampled_ns.saturating_add(more.sampled_ns);
        self.kernel_ns = self.kernel_ns.saturating_add(more.kernel_ns);
        self.detached_ns = self.detached_ns.saturating_add(more.detached_ns);
        self.threads_started = self.threads_started.saturating_add(more.threads_started);
        self.children_ns = self.children_ns.saturating_add(more.children_ns);
    }
}
