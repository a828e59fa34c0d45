//! What is known of one run of one program, apart from its code.

use crate::pipeline::event::Description;
use crate::profile;

/// From a `fork` or an `exec` to the next `exec`, or to the exit. Times are those of the events.
#[derive(Clone, Default)]
pub struct Life {
    pub description: Description,
    /// Nothing if no event has told of it.
    pub start: Option<u64>,
    pub end: Option<u64>,
}

impl Life {
    /// The entry for a profile that began at `origin`, in microseconds.
    pub fn entry(&self, pid: u32, origin: u64) -> profile::Process {
        // What a recording begins with is told at the time 0.
        let start = self.start.filter(|&time| time != 0);
        profile::Process {
            pid,
            parent: self.description.parent,
            start: start.and_then(|time| (time / 1000).checked_sub(origin)),
            end: self.end.map(|time| (time / 1000).saturating_sub(origin)),
            command_line: self.description.command_line.clone(),
            cgroup: self.description.cgroup.clone(),
            origin: None,
        }
    }
}
