//! A recording's effective settings and its target's CPU time. The report's Quality section uses
//! them to explain missing samples. An imported profile lacks them.

use serde::{Deserialize, Serialize};

/// The effective settings, which may be lower than those requested.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// Sampling frequency per CPU in Hz, for frequency-based events.
    pub rate: u32,
    /// `kernel.perf_event_max_sample_rate` at the start; 0 if unknown.
    pub max_rate: u32,
    /// Whether any perf event has a fixed period (`-c`) instead of a frequency.
    pub has_period: bool,
    /// Whether `-C` selected the CPUs.
    pub has_cpu_list: bool,
    /// Maximum size of a sample's stack copy.
    pub stack_bytes: u32,
    /// Whether the stack copy size was reduced to fit the rings.
    pub stack_is_shrunk: bool,
    /// Whether the rings were shrunk because little memory was available.
    pub short_of_memory: bool,
    /// Whether the rings were shrunk to fit the user's locked-memory limit.
    pub short_of_locked_memory: bool,
    /// Whether each thread has its own clock counter on each CPU. Such a counter takes its first
    /// sample only after a full period, so short-lived threads are undersampled.
    pub clock_per_thread: bool,
    /// Whether only user mode was sampled, for lack of permission to sample the kernel.
    pub user_only: bool,
    /// Whether [`Usage::cpu_ns`] comes from tick-based accounting, and so is itself sampled.
    pub accounted_by_ticks: bool,
    /// Whether the kernel could not have loaded the module, so that advice must not offer it.
    pub lacks_module: bool,
}

/// The target's CPU time as the kernel accounts it, and how much of it was sampled. All fields are
/// measured over the same time range, so they stay comparable when profiles are merged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub cpu_ns: u64,
    /// CPU time represented by clock samples, including lost ones.
    pub sampled_ns: u64,
    /// Approximate part of `cpu_ns` spent in the kernel.
    pub kernel_ns: u64,
    /// Part of `cpu_ns` spent after the kernel detached a thread's perf counters, as it does in
    /// process teardown and for setuid programs.
    pub detached_ns: u64,
    pub threads_started: u64,
    /// CPU time of the target's children that predate the recording. Not included in `cpu_ns`.
    pub children_ns: u64,
}

impl Setup {
    pub fn is_unknown(&self) -> bool {
        // An import may know the size of its stack copies.
        Self {
            stack_bytes: 0,
            ..*self
        } == Self::default()
    }
}

impl Usage {
    /// Multiplies every field by `share`, a fraction of the recording.
    pub fn scale(&mut self, share: f64) {
        for value in [
            &mut self.cpu_ns,
            &mut self.sampled_ns,
            &mut self.kernel_ns,
            &mut self.detached_ns,
            &mut self.threads_started,
            &mut self.children_ns,
        ] {
            *value = (*value as f64 * share).round() as u64;
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.cpu_ns = self.cpu_ns.saturating_add(other.cpu_ns);
        self.sampled_ns = self.sampled_ns.saturating_add(other.sampled_ns);
        self.kernel_ns = self.kernel_ns.saturating_add(other.kernel_ns);
        self.detached_ns = self.detached_ns.saturating_add(other.detached_ns);
        self.threads_started = self.threads_started.saturating_add(other.threads_started);
        self.children_ns = self.children_ns.saturating_add(other.children_ns);
    }
}
