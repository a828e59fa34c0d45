//! Process metadata: start and end timestamps, parent, command line and cgroup.

use crate::pipeline::event::ProcessInfo;
use crate::profile;

/// A process from a `fork` or `exec` to the next `exec` or its exit. Timestamps are in nanoseconds.
#[derive(Clone, Default)]
pub struct ProcessLifetime {
    pub info: ProcessInfo,
    /// `None` if no event reported it.
    pub start: Option<u64>,
    pub end: Option<u64>,
    /// Whether this or an earlier cut has samples of the process.
    pub is_sampled: bool,
}

impl ProcessLifetime {
    /// Converts to a profile's process entry. `origin` is the profile's start, in microseconds.
    pub fn to_process(&self, pid: u32, origin: u64) -> profile::Process {
        // Synthetic start-up events have timestamp 0.
        let start = self.start.filter(|&time| time != 0);
        profile::Process {
            pid,
            parent: self.info.parent,
            start: start.and_then(|time| (time / 1000).checked_sub(origin)),
            end: self.end.map(|time| (time / 1000).saturating_sub(origin)),
            command_line: self.info.command_line.clone(),
            cgroup: self.info.cgroup.clone(),
            origin: None,
        }
    }
}
