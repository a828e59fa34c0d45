//! What a profile knows beside its samples: the lives of its processes, and who woke whom.

use std::sync::Arc;

use super::name::MAX_BYTES;
use super::{Name, Origin, Profile, StackId, ThreadId};

/// One run of one program: from `fork` or `exec` to the next `exec`, or to its exit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    /// Its parent's pid; 0 if unknown.
    pub parent: u32,
    /// Microseconds since the recording began; `None` if it was running by then. With `pid`, this
    /// tells it from every other process.
    pub start: Option<u64>,
    /// `None` if it outlived the recording.
    pub end: Option<u64>,
    /// Empty if it is unknown or was left out.
    pub command_line: Name,
    /// Its path in the cgroup hierarchy, such as `/system.slice/cron.service`; empty if unknown.
    pub cgroup: Name,
    /// Takes the place of the profile's host and labels. A capture does not store it.
    pub origin: Option<Arc<Origin>>,
}

impl Process {
    /// A command line from arguments that each end in a zero byte, as in `/proc/PID/cmdline`.
    ///
    /// One that is too long for a [`Name`] loses its middle, since a compiler's ends in its source file.
    pub fn command_line(arguments: &[u8]) -> Name {
        let blank_for_zero = |&byte: &u8| if byte == 0 { b' ' } else { byte };
        let line: Vec<u8> = arguments.iter().map(blank_for_zero).collect();
        let line = line.trim_ascii();
        if line.len() <= MAX_BYTES {
            return Name::new(line);
        }
        // Less than half each, to leave room for the mark and for escapes.
        let kept = MAX_BYTES * 3 / 8;
        Name::new([&line[..kept], " … ".as_bytes(), &line[line.len() - kept..]].concat())
    }
}

impl Profile {
    /// Counts the processes' times from a beginning that is so many microseconds later.
    pub fn move_processes_back(&mut self, microseconds: u64) {
        for process in self.processes.iter_mut() {
            process.start = process.start.and_then(|it| it.checked_sub(microseconds));
            process.end = process.end.map(|it| it.saturating_sub(microseconds));
        }
    }
}

/// The moment at which a sleeping thread was made ready to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wake {
    /// Microseconds since the recording began. It lies within the wait that it ends.
    pub time: u64,
    /// The id of the thread that was asleep.
    pub woken_tid: u32,
    /// `None` for an interrupt, such as a timer's: the thread that it happened to interrupt did nothing.
    pub waker: Option<ThreadId>,
    /// The waker's stack; of an interrupt, the kernel's frames alone.
    pub stack: StackId,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_command_line_keeps_both_ends() {
        assert_eq!(&*Process::command_line(b"cc\0-c\0a.c\0"), "cc -c a.c");
        let long = format!("cc\0{}slow.c\0", "-I/usr/include\0".repeat(1000));
        let line = Process::command_line(long.as_bytes());
        assert!(line.starts_with("cc -I") && line.ends_with(" slow.c"));
    }
}
