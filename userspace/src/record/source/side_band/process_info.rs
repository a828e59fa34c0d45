//! Reads each process's command line, parent and cgroup from `/proc`: perf records omit them.

use std::fs::{self, File};
use std::io::Read;

use rustc_hash::FxHashMap;

use crate::pipeline::event::{Batch, EventData, ProcessInfo};
use crate::profile::{Name, Process};
use crate::record::host::clock::now;
use crate::record::host::procfs;

/// Delay from a fork to the read. Most children `exec` by then; others may have set their title.
const FORK_DELAY_NS: u64 = 100_000_000;
/// How long to retry an empty `cmdline`. The kernel reports an `exec` before it sets up `argv`.
const RETRY_FOR_NS: u64 = 1_000_000_000;
/// Maximum bytes read from `cmdline`. [`Process::command_line`] shortens the result further.
const MAX_ARGUMENT_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct ProcessInfoReader {
    pub with_command_lines: bool,
    /// Timestamp from which each process is due to be read, by pid.
    due: FxHashMap<u32, u64>,
    /// Results not yet added to a batch: the timestamp of the read, the pid, and the data.
    pending: Vec<(u64, u32, ProcessInfo)>,
}

impl ProcessInfoReader {
    /// Schedules or cancels a read in response to a side-band event.
    pub fn observe(&mut self, time: u64, pid: u32, tid: u32, data: &EventData) {
        match data {
            // Timestamp 0 marks the synthetic `exec` of a command that has not started yet.
            EventData::Exec(_) if time != 0 => self.due.insert(pid, time),
            EventData::Fork { .. } if pid == tid => self.due.insert(pid, time + FORK_DELAY_NS),
            EventData::Exit if pid == tid => self.due.remove(&pid),
            _ => None,
        };
    }

    /// Polls `/proc` for the processes that are due. Appends results with timestamp <= `until`.
    ///
    /// A result carries the timestamp of its poll, and is held back until all earlier events have
    /// arrived. So it applies to the program that was running at that time, even after an `exec`.
    pub fn drain(&mut self, until: u64, batch: &mut Batch) {
        self.due.retain(|&pid, &mut due| {
            if due > until {
                return true;
            }
            let arguments = arguments(pid);
            let is_argv_unset = arguments.as_ref().is_some_and(Vec::is_empty);
            if is_argv_unset && until.saturating_sub(due) < RETRY_FOR_NS {
                return true;
            }
            let cmdline = arguments.filter(|_| self.with_command_lines);
            if let Some(info) = read_info(pid, cmdline) {
                self.pending.push((now(), pid, info));
            }
            false
        });
        for (time, pid, info) in self.pending.extract_if(.., |pending| pending.0 <= until) {
            batch.push(time, pid, pid, EventData::Info(info));
        }
    }

    pub fn read_info(&self, pid: u32) -> Option<ProcessInfo> {
        let arguments = self.with_command_lines.then(|| arguments(pid));
        read_info(pid, arguments.flatten())
    }
}

fn arguments(pid: u32) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = File::open(format!("/proc/{pid}/cmdline")).ok()?;
    file.take(MAX_ARGUMENT_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

fn read_info(pid: u32, arguments: Option<Vec<u8>>) -> Option<ProcessInfo> {
    let cgroup = read_cgroup(pid);
    Some(ProcessInfo {
        parent: procfs::thread_stat(pid, pid)?.ppid as u32,
        command_line: Process::command_line(&arguments.unwrap_or_default()),
        cgroup,
    })
}

fn read_cgroup(pid: u32) -> Name {
    cgroup(&fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default())
}

/// Returns a process's current cgroup, or `None` if it has exited.
pub fn cgroup_of(pid: u32) -> Option<Name> {
    // A zombie's cgroup may have been removed, and under cgroup v1 it reads as the root.
    Some(read_cgroup(pid)).filter(|name| !name.is_empty() && procfs::is_running(pid))
}

/// Parses `ID:CONTROLLERS:NAME` lines. Returns the v2 cgroup, or else systemd's v1 cgroup.
fn cgroup(lines: &[u8]) -> Name {
    let with_controllers = |wanted: &[u8]| {
        lines.split(|&byte| byte == b'\n').find_map(|line| {
            let mut parts = line.splitn(3, |&byte| byte == b':').skip(1);
            parts.next().filter(|&controllers| controllers == wanted)?;
            parts.next()
        })
    };
    Name::new(
        with_controllers(b"")
            .or_else(|| with_controllers(b"name=systemd"))
            .unwrap_or_default(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroup_v2_is_preferred() {
        let lines = b"2:cpu:/a\n1:name=systemd:/b\n0::/c:d\n";
        assert_eq!(&*cgroup(lines), "/c:d");
        assert_eq!(&*cgroup(&lines[..27]), "/b");
    }
}
