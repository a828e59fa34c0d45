//! Process lifetimes and wake-ups, which a profile records alongside its samples.

use std::sync::Arc;

use super::name::MAX_BYTES;
use super::{Name, Origin, StackId, ThreadId};

/// One run of one program: from `fork` or `exec` to the next `exec`, or to its exit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    /// The parent's pid; 0 if unknown.
    pub parent: u32,
    /// Microseconds since the recording began; `None` if already running. Unique per `pid`.
    pub start: Option<u64>,
    /// `None` if it outlived the recording.
    pub end: Option<u64>,
    /// Empty if unknown or omitted.
    pub command_line: Name,
    /// Path in the cgroup hierarchy, such as `/system.slice/cron.service`; empty if unknown.
    pub cgroup: Name,
    /// Overrides the profile's host and labels. Not stored in captures.
    pub origin: Option<Arc<Origin>>,
}

impl Process {
    /// Joins NUL-terminated arguments, as in `/proc/PID/cmdline`. If they are too long for a
    /// [`Name`], the middle is elided, because a compiler's command line ends in its source file.
    pub fn command_line(arguments: &[u8]) -> Name {
        let nul_to_space = |&byte: &u8| if byte == 0 { b' ' } else { byte };
        let line: Vec<u8> = arguments.iter().map(nul_to_space).collect();
        let line = line.trim_ascii();
        if line.len() <= MAX_BYTES {
            return Name::new(line);
        }
        // Keep less than half at each end, to leave space for the ellipsis and for escapes.
        let kept = MAX_BYTES * 3 / 8;
        Name::new([&line[..kept], " … ".as_bytes(), &line[line.len() - kept..]].concat())
    }
}

/// A wake-up: a sleeping thread became runnable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wakeup {
    /// Microseconds since the recording began. Falls within the wakee's off-CPU interval.
    pub time: u64,
    pub wakee_tid: u32,
    /// `None` for a wake-up from an IRQ, which is not attributed to the interrupted thread.
    pub waker: Option<ThreadId>,
    /// The waker's stack. For an IRQ, only the kernel frames.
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
