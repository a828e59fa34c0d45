//! Reads information about processes and the machine from `/proc` and `/sys`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{SysconfVar, sysconf};
use procfs_core::FromRead;
use procfs_core::process::{Stat, Status};
use rustc_hash::FxHashMap;

use super::clock::SECOND;
use crate::pipeline::perf_record::MapEntry;
use crate::profile::Name;

pub const MAX_COMM_BYTES: usize = 15;

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into())
}

/// Reads a numeric sysctl under `/proc/sys/kernel`.
pub fn sysctl(name: &str) -> Option<i64> {
    let value = text(format!("/proc/sys/kernel/{name}"))?;
    value.trim().parse().ok()
}

pub fn max_callchain_frames() -> usize {
    sysctl("perf_event_max_stack").unwrap_or(127) as usize
}

/// Returns the number after `key` in lines of the form `KEY NUMBER ..`.
pub fn keyed_number(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == key)?;
        words.next()?.parse().ok()
    })
}

/// Parses a list such as `0-3,8`.
pub fn parse_cpu_list(list: &str) -> Vec<u16> {
    let range = |part: &str| {
        let (from, to) = part.split_once('-').unwrap_or((part, part));
        Some(from.parse::<u16>().ok()?..=to.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// Reads a CPU list from sysfs, falling back to the available parallelism. Never empty.
fn cpus(state: &str) -> Vec<u16> {
    let list = text(format!("/sys/devices/system/cpu/{state}")).unwrap_or_default();
    let cpus = parse_cpu_list(&list);
    if cpus.is_empty() {
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        return (0..count as u16).collect();
    }
    cpus
}

/// Returns the CPUs that are online or could be brought online.
pub fn present_cpus() -> Vec<u16> {
    cpus("present")
}

pub fn online_cpus() -> Vec<u16> {
    cpus("online")
}

/// Returns the offline CPUs, or none if sysfs is not mounted.
pub fn offline_cpus() -> Vec<u16> {
    parse_cpu_list(&text("/sys/devices/system/cpu/offline").unwrap_or_default())
}

pub fn ticks_to_ns(ticks: u64) -> u64 {
    let per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100);
    ticks.saturating_mul(SECOND / per_second as u64)
}

/// Returns the total and kernel-mode busy time of `cpus` (all if empty), in nanoseconds.
pub fn busy_time(cpus: &[u16]) -> Option<(u64, u64)> {
    let is_wanted = |number: &str| match number.parse() {
        Ok(cpu) => cpus.contains(&cpu),
        Err(_) => cpus.is_empty(),
    };
    let mut in_user = 0;
    let mut in_kernel = 0;
    for line in text("/proc/stat")?.lines() {
        let mut words = line.split_whitespace();
        let name = words.next().and_then(|name| name.strip_prefix("cpu"));
        if !name.is_some_and(is_wanted) {
            continue;
        }
        let ticks: Vec<u64> = words.map_while(|word| word.parse().ok()).collect();
        let &[user, nice, system, _idle, _iowait, irq, softirq] = ticks.first_chunk()?;
        in_user += user + nice;
        in_kernel += system + irq + softirq;
    }
    Some((ticks_to_ns(in_user + in_kernel), ticks_to_ns(in_kernel)))
}

/// Initial namespaces have fixed inode numbers. If `kind` is compiled out, there is only one.
fn is_in_init_ns(kind: &str, inode: u64) -> bool {
    let namespace = fs::metadata(format!("/proc/self/ns/{kind}")).ok();
    namespace.is_none_or(|it| it.ino() == inode)
}

pub fn is_in_init_user_ns() -> bool {
    is_in_init_ns("user", 0xefff_fffd)
}

pub fn is_in_init_pid_ns() -> bool {
    is_in_init_ns("pid", 0xefff_fffc)
}

/// Parses `/proc/ID/status`. It is converted to text first, since a comm need not be UTF-8.
pub fn status(id: impl std::fmt::Display) -> Option<Status> {
    Status::from_read(text(format!("/proc/{id}/status"))?.as_bytes()).ok()
}

/// Checks for a capability in our own user namespace.
pub fn has_capability(capability: i32) -> bool {
    status("self").is_some_and(|it| it.capeff >> capability & 1 == 1)
}

pub fn has_seccomp_filter() -> bool {
    status("self").is_some_and(|it| it.seccomp > Some(0))
}

pub fn ignores_signal(signal: i32) -> bool {
    status("self").is_some_and(|it| it.sigign >> (signal - 1) & 1 == 1)
}

/// Returns a process's pending signals, with bit 0 for signal 1.
pub fn pending_signals(pid: u32) -> u64 {
    status(pid).map_or(0, |it| it.shdpnd)
}

/// Returns a thread's ID in its own PID namespace.
pub fn innermost_id(tid: u32) -> Option<u32> {
    let status = status(tid)?;
    Some(
        status
            .nspid
            .and_then(|ids| ids.last().copied())
            .unwrap_or(status.pid) as u32,
    )
}

/// Returns how long a thread has run, and how long it has waited in run queues.
pub fn scheduler_times(tid: u32) -> Option<(Duration, Duration)> {
    let text = fs::read_to_string(format!("/proc/{tid}/schedstat")).ok()?;
    let mut times = text
        .split(' ')
        .map(|it| it.parse().ok().map(Duration::from_nanos));
    times.next()?.zip(times.next()?)
}

/// Returns false for a kernel thread, and for a thread that is exiting or gone.
pub fn has_memory(tid: u32) -> bool {
    fs::read(format!("/proc/{tid}/statm")).is_ok_and(|sizes| !sizes.starts_with(b"0 "))
}

/// Returns how often a thread has been switched out.
pub fn context_switches(tid: u32) -> Option<u64> {
    let status = status(tid)?;
    Some(status.voluntary_ctxt_switches? + status.nonvoluntary_ctxt_switches?)
}

/// Returns `AT_ENTRY` of a 64-bit process.
pub fn entry_point(pid: u32) -> Option<u64> {
    let bytes = fs::read(format!("/proc/{pid}/auxv")).ok()?;
    let mut entries = bytes
        .as_chunks()
        .0
        .as_chunks()
        .0
        .iter()
        .map(|it: &[_; 2]| it.map(u64::from_ne_bytes));
    entries.find_map(|[kind, value]| (kind == libc::AT_ENTRY).then_some(value))
}

pub fn process_of(tid: u32) -> Option<u32> {
    Some(status(tid)?.tgid as u32)
}

/// Returns a process's PID in its own namespace, and its effective UID.
pub fn ns_pid_and_euid(tid: u32) -> Option<(u32, u32)> {
    let status = status(tid)?;
    let pid = status.nstgid.and_then(|mut pids| pids.pop());
    Some((pid.unwrap_or(status.tgid) as u32, status.euid))
}

pub fn stat(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// Like [`stat`], but cheaper if there are many threads, as the kernel doesn't sum their times.
pub fn thread_stat(pid: u32, tid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/task/{tid}/stat")).ok()
}

/// Returns a process's start time in seconds since boot.
pub fn start_time(pid: u32) -> Option<u64> {
    Some(ticks_to_ns(stat(pid)?.starttime) / SECOND)
}

pub fn is_running(tid: u32) -> bool {
    !has_exited(tid, tid)
}

/// Returns whether a thread is a zombie or gone. False if unreadable, as when we are out of fds.
pub fn has_exited(pid: u32, tid: u32) -> bool {
    match thread_stat(pid, tid) {
        Some(stat) => matches!(stat.state, 'Z' | 'X'),
        None => !Path::new(&format!("/proc/{pid}/task/{tid}")).exists(),
    }
}

/// Returns the descendants of `roots`, parents first, excluding this process and its descendants.
pub fn descendants(roots: &[u32]) -> Vec<u32> {
    let mut children: FxHashMap<u32, Vec<u32>> = FxHashMap::default();
    for pid in processes() {
        if pid != std::process::id()
            && !roots.contains(&pid)
            && let Some(stat) = stat(pid)
        {
            children.entry(stat.ppid as u32).or_default().push(pid);
        }
    }
    let mut tree = roots.to_vec();
    let mut next = 0;
    while let Some(parent) = tree.get(next) {
        tree.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    tree.split_off(roots.len())
}

fn numbered_entries(dir: &str) -> Vec<u32> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn processes() -> Vec<u32> {
    numbered_entries("/proc")
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

pub fn thread_comm(tid: u32) -> Option<Name> {
    let comm = fs::read(format!("/proc/{tid}/comm")).ok()?;
    Some(Name::new(comm.strip_suffix(b"\n").unwrap_or(&comm)))
}

/// Returns the running processes with this name, excluding this process.
pub fn processes_named(name: &str) -> Vec<u32> {
    let comm = Name::new(&name.as_bytes()[..name.len().min(MAX_COMM_BYTES)]);
    // A comm is truncated, so check a longer name against `exe` and the first two arguments.
    let has_full_name = |pid: u32| {
        let file = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let arguments = text(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let mut paths = arguments.split('\0').take(2).map(Path::new).chain([&*file]);
        paths.any(|path| path.file_name().is_some_and(|it| it == name))
    };
    let mut found = processes();
    found.retain(|&pid| {
        pid != std::process::id()
            && thread_comm(pid).is_some_and(|it| it == comm)
            && (name.len() <= MAX_COMM_BYTES || has_full_name(pid))
            && threads(pid).into_iter().any(|tid| !has_exited(pid, tid))
    });
    found
}

pub fn maps(tid: u32) -> Vec<MapEntry> {
    let text = fs::read(format!("/proc/{tid}/maps")).unwrap_or_default();
    text.split(|&byte| byte == b'\n')
        .filter_map(parse_map)
        .collect()
}

/// Parses a line of `/proc/ID/maps`: `START-END rwxp OFFSET MAJOR:MINOR INODE   PATH`.
/// `procfs_core` is not used, because it rejects paths that are not UTF-8.
pub fn parse_map(line: &[u8]) -> Option<MapEntry> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = field()?.split_once('-')?;
    let is_code = field()?.contains('x');
    let offset = hex(field()?)?;
    let (major, minor) = field()?.split_once(':')?;
    Some(MapEntry {
        start: hex(start)?,
        end: hex(end)?,
        offset,
        is_code,
        device: (hex(major)? as u32, hex(minor)? as u32),
        inode: field()?.parse().ok()?,
        build_id: Vec::new(),
        path: unescape(fields.next().unwrap_or_default().trim_ascii_start(), b"\n"),
    })
}

/// Decodes the kernel's octal escapes, such as `\012`, but only for the bytes in `escaped`.
pub fn unescape(mut text: &[u8], escaped: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    while let Some(&byte) = text.split_off_first() {
        let code = || u8::from_str_radix(str::from_utf8(text.get(..3)?).ok()?, 8).ok();
        if byte == b'\\'
            && let Some(code) = code().filter(|code| escaped.contains(code))
        {
            bytes.push(code);
            text = &text[3..];
        } else {
            bytes.push(byte);
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_spaces_and_non_utf8_bytes() {
        let line = b"1000-3000 r-xp 00002000 fe:10 42      /a \xff\\012b\\040 (deleted)";
        let line = parse_map(line).unwrap();
        assert_eq!((line.start, line.end), (0x1000, 0x3000));
        assert_eq!((line.offset, line.is_code), (0x2000, true));
        assert_eq!((line.device, line.inode), ((254, 16), 42));
        assert_eq!(line.path, b"/a \xff\nb\\040 (deleted)");
        let anonymous = parse_map(b"1000-2000 rw-p 00000000 00:00 0 ").unwrap();
        assert_eq!(anonymous.path, b"");
        assert_eq!(parse_map(b"1000-2000 rw-p"), None);
    }
}
