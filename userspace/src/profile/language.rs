//! The languages whose frames are read from a runtime's memory, and why such a read can fail.

use serde::{Deserialize, Serialize};

use super::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Language {
    Python,
}

impl Language {
    /// A capture stores a language as its index in this list.
    pub const ALL: [Self; 1] = [Self::Python];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Python => "Python",
        }
    }

    /// Returns the suffix of its frames in folded stacks.
    pub fn folded_suffix(self) -> &'static str {
        match self {
            Self::Python => "_[p]",
        }
    }

    /// Returns OpenTelemetry's `profile.frame.type`.
    pub fn frame_type(self) -> &'static str {
        match self {
            Self::Python => "cpython",
        }
    }

    /// Returns the pseudo-frame that replaces its frames in a sample for which they were not read.
    pub fn unknown_frames(self) -> &'static str {
        match self {
            Self::Python => "[unknown Python frames]",
        }
    }
}

/// Formats the name of a runtime's function as `QUALNAME (FILE)`.
pub fn function_name(qualified_name: &str, path: &str) -> Name {
    // Code without a source file has a pseudo-path such as `<frozen os>`.
    let short = path.rsplit('/').next().unwrap_or(path);
    Name::new(format!("{qualified_name} ({short})"))
}

/// Extracts `FILE` from the result of [`function_name`].
pub fn file_in_name(name: &str) -> Option<&str> {
    Some(name.strip_suffix(')')?.split_once(" (")?.1)
}

/// Why a sample has no frames of its runtime. With perf, a *holder* thread preempts the sampled
/// thread to read them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReadFailure {
    /// The thread ran on, because the scheduler did not pick the holder in time.
    Crowded,
    /// The same, on a kernel that gives the holder no short time slice.
    OldScheduler,
    /// The thread ran on, because it has a real-time policy.
    RealTime,
    /// The thread was sampled in a system call that went on for long.
    InKernel,
    /// The thread woke up before it was read.
    ShortWait,
    /// The event is a tracepoint that cannot safely wake a holder.
    Tracepoint,
    /// The CPU had no holder yet, or the process had not been found.
    Starting,
    /// The recorder's cpuset excludes the CPU.
    Cpuset,
    /// There were no fds, locked memory or threads left for holding.
    Resources,
    /// Yama denied the read.
    Yama,
    /// The read was denied for another reason.
    Denied,
    /// The runtime was changing its frames, or they do not fit the native stack.
    Inconsistent,
}
