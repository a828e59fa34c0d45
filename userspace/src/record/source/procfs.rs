//! What `/proc` and `/sys` say of processes and of the machine.

use std::fs;
use std::path::Path;

use crate::pipeline::perf_record::MapLine;
use crate::profile::Name;

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into())
}

/// A number under `/proc/sys/kernel`.
pub fn setting(name: &str) -> Option<i64> {
    text(format!("/proc/sys/kernel/{name}"))?
        .trim()
        .parse()
        .ok()
}

/// The CPUs that are online or could be brought online. Never empty.
pub fn present_cpus() -> Vec<u16> {
    let range = |part: &str| {
        let (from, to) = part.split_once('-').unwrap_or((part, part));
        Some(from.parse::<u16>().ok()?..=to.parse().ok()?)
    };
    let list = text("/sys/devices/system/cpu/present").unwrap_or_default();
    let cpus: Vec<u16> = list.trim().split(',').filter_map(range).flatten().collect();
    let count = || std::thread::available_parallelism().map_or(1, usize::from) as u16;
    if cpus.is_empty() {
        (0..count()).collect()
    } else {
        cpus
    }
}

/// Whether there are big and little cores, whose cycles are different events of different worth.
pub fn has_unlike_cpus() -> bool {
    let units = fs::read_dir("/sys/bus/event_source/devices")
        .into_iter()
        .flatten()
        .flatten();
    units
        .filter(|unit| unit.path().join("cpus").exists())
        .count()
        > 1
}

/// The words of a line of `/proc/ID/status`.
fn status_field<'a>(status: &'a str, name: &str) -> impl DoubleEndedIterator<Item = &'a str> {
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    line.unwrap_or_default().split_whitespace()
}

/// A bit of a mask in our own status.
fn own_bit(field: &str, bit: i32) -> bool {
    let status = text("/proc/self/status").unwrap_or_default();
    let mask = status_field(&status, field)
        .next()
        .and_then(|hex| u128::from_str_radix(hex, 16).ok());
    mask.is_some_and(|mask| mask >> bit & 1 == 1)
}

pub fn may_lock_memory() -> bool {
    const CAP_IPC_LOCK: i32 = 14;
    own_bit("CapEff", CAP_IPC_LOCK)
}

pub fn ignores_signal(signal: i32) -> bool {
    own_bit("SigIgn", signal - 1)
}

pub fn process_of(tid: u32) -> Option<u32> {
    status_field(&text(format!("/proc/{tid}/status"))?, "Tgid")
        .next()?
        .parse()
        .ok()
}

/// A process's id in its own namespace, and its effective user.
pub fn identity(tid: u32) -> Option<(u32, u32)> {
    let status = text(format!("/proc/{tid}/status"))?;
    let pid = status_field(&status, "NStgid")
        .next_back()
        .or(status_field(&status, "Tgid").next())?;
    Some((
        pid.parse().ok()?,
        status_field(&status, "Uid").nth(1)?.parse().ok()?,
    ))
}

/// A field of `/proc/ID/stat`, numbered as in its manual, from the state (3) on.
pub fn stat_field(id: u32, number: usize) -> Option<String> {
    let stat = text(format!("/proc/{id}/stat"))?;
    Some(
        stat.rsplit_once(')')?
            .1
            .split_whitespace()
            .nth(number - 3)?
            .into(),
    )
}

/// Seconds from boot to the process's start.
pub fn start_time(pid: u32) -> Option<u64> {
    let ticks = nix::unistd::sysconf(nix::unistd::SysconfVar::CLK_TCK).ok()??;
    stat_field(pid, 22)?
        .parse::<u64>()
        .ok()?
        .checked_div(ticks as u64)
}

pub fn is_running(tid: u32) -> bool {
    stat_field(tid, 3).is_some_and(|state| state != "Z" && state != "X")
}

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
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

pub fn thread_name(tid: u32) -> Option<Name> {
    let comm = fs::read(format!("/proc/{tid}/comm")).ok()?;
    Some(Name::new(comm.strip_suffix(b"\n").unwrap_or(&comm)))
}

pub fn maps(tid: u32) -> Vec<MapLine> {
    let text = fs::read(format!("/proc/{tid}/maps")).unwrap_or_default();
    text.split(|&byte| byte == b'\n')
        .filter_map(parse_map)
        .collect()
}

/// `START-END rwxp OFFSET MAJOR:MINOR INODE   PATH`
pub fn parse_map(line: &[u8]) -> Option<MapLine> {
    let mut words = line.splitn(6, |&byte| byte == b' ');
    let mut word = || str::from_utf8(words.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = word()?.split_once('-')?;
    let (is_code, offset) = (word()?.contains('x'), hex(word()?)?);
    let (major, minor) = word()?.split_once(':')?;
    Some(MapLine {
        start: hex(start)?,
        end: hex(end)?,
        offset,
        is_code,
        device: (hex(major)? as u32, hex(minor)? as u32),
        inode: word()?.parse().ok()?,
        build_id: Vec::new(),
        path: unescape(words.next().unwrap_or_default().trim_ascii_start(), b"\n"),
    })
}

/// Undoes the kernel's `\012` for those bytes that it writes so.
pub fn unescape(mut text: &[u8], escaped: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    while let Some(&byte) = text.split_off_first() {
        let code = || u8::from_str_radix(str::from_utf8(text.get(..3)?).ok()?, 8).ok();
        match (byte == b'\\')
            .then(code)
            .flatten()
            .filter(|code| escaped.contains(code))
        {
            Some(code) => {
                bytes.push(code);
                text = &text[3..];
            }
            None => bytes.push(byte),
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_blanks_and_odd_bytes() {
        let line = parse_map(b"1000-3000 r-xp 00002000 fe:10 42      /a \xff\\012b\\040 (deleted)")
            .unwrap();
        assert_eq!(
            (line.start, line.end, line.offset),
            (0x1000, 0x3000, 0x2000)
        );
        assert_eq!(
            (line.is_code, line.device, line.inode),
            (true, (254, 16), 42)
        );
        assert_eq!(line.path, b"/a \xff\nb\\040 (deleted)");
        assert_eq!(
            parse_map(b"1000-2000 rw-p 00000000 00:00 0 ").unwrap().path,
            b""
        );
        assert_eq!(parse_map(b"1000-2000 rw-p"), None);
    }
}
