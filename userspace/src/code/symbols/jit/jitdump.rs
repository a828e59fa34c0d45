//! Parses `jit-PID.dump` files, as written by V8, wasmtime, Julia and CPython. The format is in
//! Linux's `tools/perf/Documentation/jitdump-specification.txt`.

use std::io::{BufRead, BufReader, Read, Seek};

use super::history::{History, HistoryBuilder};
use crate::profile::Name;

const MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
/// A record starts with its type, size and timestamp.
const RECORD_HEADER_BYTES: usize = 16;
/// Longer names are truncated.
const MAX_NAME_BYTES: u64 = 8 << 10;
/// Header flag: timestamps come from a CPU counter instead of `CLOCK_MONOTONIC`.
const ARCH_TIMESTAMP: u64 = 1;
/// About 36 years. A larger timestamp must be wall-clock time, not uptime.
const MAX_UPTIME_NS: u64 = 1 << 60;

/// A function's address range, from a load or move record.
struct CodeRecord {
    start: u64,
    size: u64,
    /// File offset of the name.
    name_at: u64,
    /// The process's `CLOCK_MONOTONIC`, or `None` if the jitdump uses another clock.
    timestamp: Option<u64>,
}

/// Returns the functions that each address has held over time. `clock_offset` is the process's
/// `CLOCK_MONOTONIC` minus the sample clock. Without it, the jitdump's timestamps are ignored.
pub fn look_up(
    dump: impl Read + Seek,
    clock_offset: Option<i64>,
    addresses: &[u64],
) -> Vec<History> {
    let mut input = BufReader::with_capacity(1 << 16, dump);
    let mut histories = HistoryBuilder::new(addresses);
    read_records(&mut input, |code| {
        let time = code.timestamp.zip(clock_offset);
        let time = time.and_then(|(time, offset)| time.checked_add_signed(offset.checked_neg()?));
        let loaded = time.map_or(0..=u64::MAX, |time| time..=time);
        histories.add((code.start, code.size), loaded, || code.name_at)
    });
    let mut names = rustc_hash::FxHashMap::default();
    histories.finish(|&at| (names.entry(at).or_insert_with(|| read_name(&mut input, at))).clone())
}

fn read_name(input: &mut BufReader<impl Read + Seek>, at: u64) -> Option<Name> {
    input.seek(std::io::SeekFrom::Start(at)).ok()?;
    let mut name = Vec::new();
    input.take(MAX_NAME_BYTES).read_until(0, &mut name).ok()?;
    // A missing terminator means that the record is still being written.
    let is_complete = name.pop() == Some(0) || name.len() as u64 + 1 == MAX_NAME_BYTES;
    (is_complete && !name.is_empty()).then(|| Name::new(name))
}

fn read<const N: usize>(input: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).ok().map(|()| bytes)
}

/// Calls `visit` on each load or move, until it returns false or the file ends or is corrupt.
fn read_records(
    input: &mut BufReader<impl Read + Seek>,
    mut visit: impl FnMut(CodeRecord) -> bool,
) -> Option<()> {
    let u32_at = |bytes: &[u8], index: usize| u32::from_ne_bytes(bytes.as_chunks().0[index]);
    let u64_at = |bytes: &[u8], index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
    input.rewind().ok()?;
    // Magic, version, header size, ELF machine, padding, PID, timestamp, flags.
    let header = read::<40>(input).filter(|header| u32_at(header, 0) == MAGIC)?;
    let is_monotonic = u64_at(&header, 4) & ARCH_TIMESTAMP == 0;
    let mut position = header.len() as u64;
    let mut record_at = u64::from(u32_at(&header, 2));
    // A move record has no name, only the index of the original load.
    let mut loads = rustc_hash::FxHashMap::default();
    loop {
        // Unlike `seek`, this keeps the buffer.
        input
            .seek_relative(record_at.checked_sub(position)? as i64)
            .ok()?;
        let header = read::<RECORD_HEADER_BYTES>(input)?;
        position = record_at + RECORD_HEADER_BYTES as u64;
        let range_and_name = match u32_at(&header, 0) {
            // PID and TID, virtual address, code address, size, index; then the name and code.
            CODE_LOAD => {
                let body = read::<40>(input)?;
                position += body.len() as u64;
                loads.insert(u64_at(&body, 4), position);
                Some((u64_at(&body, 2), u64_at(&body, 3), position))
            }
            // PID and TID, virtual address, old and new code address, size, index.
            CODE_MOVE => {
                let body = read::<48>(input)?;
                position += body.len() as u64;
                let name_at = loads.get(&u64_at(&body, 5));
                name_at.map(|&name_at| (u64_at(&body, 3), u64_at(&body, 4), name_at))
            }
            _ => None,
        };
        if let Some((start, size, name_at)) = range_and_name
            && !visit(CodeRecord {
                start,
                size,
                name_at,
                timestamp: Some(u64_at(&header, 1))
                    .filter(|time| is_monotonic && (1..MAX_UPTIME_NS).contains(time)),
            })
        {
            return None;
        }
        record_at += u64::from(u32_at(&header, 1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u32, time: u64, words: &[u64], rest: &[u8]) -> Vec<u8> {
        let size = (RECORD_HEADER_BYTES + 8 * words.len() + rest.len()) as u32;
        let words = std::iter::once(&time)
            .chain(words)
            .flat_map(|it| it.to_ne_bytes());
        let start = [kind, size].into_iter().flat_map(u32::to_ne_bytes);
        start.chain(words).chain(rest.iter().copied()).collect()
    }

    fn load(time: u64, start: u64, index: u64, name: &str) -> Vec<u8> {
        let rest = [name.as_bytes(), &[0; 17]].concat();
        record(CODE_LOAD, time, &[0, start, start, 16, index], &rest)
    }

    fn dump(flags: u32) -> Vec<u8> {
        let header = [MAGIC, 1, 40, 62, 0, 0, 0, 0, flags, 0].map(u32::to_ne_bytes);
        let lines = record(2, 5, &[0x100, 0], &[]);
        let records = [
            header.concat(),
            lines,
            load(10, 0x100, 1, "old"),
            load(20, 0x200, 2, "mover"),
            load(30, 0x100, 3, "new"),
            record(CODE_MOVE, 40, &[0, 0x100, 0x200, 0x100, 16, 2], &[]),
        ];
        records.concat()
    }

    fn names(dump: &[u8], clock_offset: Option<i64>, time: u64) -> Vec<String> {
        let histories = look_up(
            std::io::Cursor::new(dump),
            clock_offset,
            &[0x10f, 0x110, 0x200],
        );
        histories.iter().map(|it| it.name_at(time..=time)).collect()
    }

    #[test]
    fn the_timestamp_selects_one_function() {
        for (time, name) in [(10, "old"), (29, "old"), (30, "new"), (40, "mover")] {
            assert_eq!(names(&dump(0), Some(0), time), [name, "", "mover"]);
        }
        assert_eq!(names(&dump(0), Some(5), 25)[0], "new");
    }

    #[test]
    fn without_a_usable_clock_all_functions_are_listed() {
        assert_eq!(names(&dump(1), Some(0), 29)[0], "mover or new or old");
        assert_eq!(names(&dump(0), None, 29)[0], "mover or new or old");
    }

    #[test]
    fn a_truncated_or_corrupt_dump_gives_no_partial_names() {
        let dump = dump(0);
        for end in 0..dump.len() {
            let first = &names(&dump[..end], Some(0), 35)[0];
            assert!(["", "old", "new"].contains(&&first[..]), "{first}");
            let mut damaged = dump.clone();
            damaged[end] = 0;
            assert_eq!(names(&damaged, Some(0), 35).len(), 3);
        }
    }
}
