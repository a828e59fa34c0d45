//! Names generated code from a `jit-PID.dump`, as V8, wasmtime, Julia and CPython write it. Linux's
//! `tools/perf/Documentation/jitdump-specification.txt` has the format.
//!
//! A profile keeps an address but not the times of its samples. So where the process has put one
//! function after another at an address, the name lists them rather than blame one.

use std::io::{BufReader, Read, Seek};

use crate::profile::Name;

const MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
/// A record begins with its kind, its size and a time.
const RECORD_HEADER_BYTES: usize = 16;
/// The rest of a longer name is not read.
const MAX_NAME_BYTES: u64 = 8 << 10;
/// The most functions that are listed for one address.
const MAX_LISTED: usize = 3;
/// A forged dump may have every record cover every address. A real one stays far below this many
/// pairs of the two.
const MAX_MATCHES: usize = 1 << 26;

/// A function's place in memory, from some record on.
struct Placement {
    start: u64,
    size: u64,
    /// Where its name is in the file.
    name_at: u64,
    /// Where the record is.
    record_at: u64,
}

/// The names of the code at each address. The first `old_bytes` of the dump were written before the
/// recording, so of those records only the last for an address counts.
pub fn look_up(dump: impl Read + Seek, old_bytes: u64, addresses: &[u64]) -> Vec<Option<Name>> {
    let mut input = BufReader::with_capacity(1 << 16, dump);
    let mut sorted = addresses.to_vec();
    sorted.sort_unstable();
    // For each address, where the names of its functions are, oldest first.
    let mut names: Vec<Vec<u64>> = vec![Vec::new(); sorted.len()];
    let mut matches = 0;
    read_records(&mut input, |code| {
        let first = sorted.partition_point(|&it| it < code.start);
        let end = sorted.partition_point(|&it| it < code.start.saturating_add(code.size));
        for list in &mut names[first..end] {
            if code.record_at < old_bytes {
                list.clear();
            } else if list.len() > 2 * MAX_LISTED {
                list.remove(0);
            }
            list.push(code.name_at);
        }
        matches += end - first;
        matches < MAX_MATCHES
    });
    let mut texts = rustc_hash::FxHashMap::default();
    let name = |&address: &u64| {
        let mut distinct: Vec<Name> = Vec::new();
        for &at in names[sorted.partition_point(|&it| it < address)]
            .iter()
            .rev()
        {
            let text: &Option<Name> = texts.entry(at).or_insert_with(|| read_name(&mut input, at));
            distinct.extend(text.clone().filter(|text| !distinct.contains(text)));
        }
        let mut parts: Vec<&str> = distinct
            .iter()
            .map(|name| &**name)
            .take(MAX_LISTED)
            .collect();
        if distinct.len() > MAX_LISTED {
            parts.push("..");
        }
        match &distinct[..] {
            [] => None,
            [only] => Some(only.clone()),
            _ => Some(Name::new(parts.join(" or "))),
        }
    };
    addresses.iter().map(name).collect()
}

fn read_name(input: &mut BufReader<impl Read + Seek>, at: u64) -> Option<Name> {
    use std::io::BufRead;
    input.seek(std::io::SeekFrom::Start(at)).ok()?;
    let mut name = Vec::new();
    input.take(MAX_NAME_BYTES).read_until(0, &mut name).ok()?;
    // Without its end, the record is still being written.
    let is_whole = name.pop() == Some(0) || name.len() as u64 + 1 == MAX_NAME_BYTES;
    (is_whole && !name.is_empty()).then(|| Name::new(name))
}

fn read<const N: usize>(input: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).ok().map(|()| bytes)
}

/// Shows `visit` each placement, for as long as it returns true and the file is sound.
fn read_records(
    input: &mut BufReader<impl Read + Seek>,
    mut visit: impl FnMut(Placement) -> bool,
) -> Option<()> {
    let number = |bytes: &[u8], index: usize| u32::from_ne_bytes(bytes.as_chunks().0[index]);
    let word = |bytes: &[u8], index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
    input.rewind().ok()?;
    // The magic, a version and the header's size.
    let header = read::<12>(input).filter(|header| number(header, 0) == MAGIC)?;
    let mut position = header.len() as u64;
    let mut record_at = u64::from(number(&header, 2));
    // A move has no name, only the index of the load that it moves.
    let mut loads = rustc_hash::FxHashMap::default();
    loop {
        // Unlike a seek, this keeps what is buffered.
        input
            .seek_relative(record_at.checked_sub(position)? as i64)
            .ok()?;
        let header = read::<RECORD_HEADER_BYTES>(input)?;
        position = record_at + RECORD_HEADER_BYTES as u64;
        let placed = match number(&header, 0) {
            // Process and thread, virtual address, code address, size, index; the name; the code.
            CODE_LOAD => {
                let body = read::<40>(input)?;
                position += body.len() as u64;
                loads.insert(word(&body, 4), position);
                Some((word(&body, 2), word(&body, 3), position))
            }
            // Process and thread, virtual address, old and new code address, size, index.
            CODE_MOVE => {
                let body = read::<48>(input)?;
                position += body.len() as u64;
                let name_at = loads.get(&word(&body, 5));
                name_at.map(|&name_at| (word(&body, 3), word(&body, 4), name_at))
            }
            _ => None,
        };
        if let Some((start, size, name_at)) = placed
            && !visit(Placement {
                start,
                size,
                name_at,
                record_at,
            })
        {
            return None;
        }
        record_at += u64::from(number(&header, 1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u32, words: &[u64], rest: &[u8]) -> Vec<u8> {
        let size = (RECORD_HEADER_BYTES + 8 * words.len() + rest.len()) as u32;
        let words = [&[0], words]
            .concat()
            .into_iter()
            .flat_map(u64::to_ne_bytes)
            .collect();
        [
            kind.to_ne_bytes().into(),
            size.to_ne_bytes().into(),
            words,
            rest.to_vec(),
        ]
        .concat()
    }

    fn load(start: u64, index: u64, name: &str) -> Vec<u8> {
        record(
            CODE_LOAD,
            &[0, start, start, 16, index],
            &[name.as_bytes(), &[0; 17]].concat(),
        )
    }

    fn dump() -> Vec<u8> {
        let header = [MAGIC, 1, 40, 62, 0, 0, 0, 0, 0, 0]
            .map(u32::to_ne_bytes)
            .concat();
        let moved = record(CODE_MOVE, &[0, 0x300, 0x200, 0x300, 16, 2], &[]);
        let lines = record(2, &[0x100, 0], &[]);
        let records = [
            header,
            lines,
            load(0x100, 1, "old"),
            load(0x200, 2, "mover"),
            load(0x100, 3, "new"),
            moved,
        ];
        records.concat()
    }

    fn names(dump: &[u8], old_bytes: usize) -> Vec<String> {
        let addresses = [0x10f, 0x110, 0x200, 0x308];
        let names = look_up(std::io::Cursor::new(dump), old_bytes as u64, &addresses);
        names
            .into_iter()
            .map(|name| name.unwrap_or_default().to_string())
            .collect()
    }

    #[test]
    fn an_address_that_was_reused_while_recording_has_both_names() {
        let dump = dump();
        assert_eq!(names(&dump, 0), ["new or old", "", "mover", "mover"]);
        assert_eq!(names(&dump, dump.len()), ["new", "", "mover", "mover"]);
    }

    #[test]
    fn a_dump_that_is_cut_or_damaged_gives_only_whole_names() {
        let dump = dump();
        for end in 0..dump.len() {
            let first = &names(&dump[..end], 0)[0];
            assert!(["", "old", "new or old"].contains(&&first[..]), "{first}");
            let mut damaged = dump.clone();
            damaged[end] = 0;
            assert_eq!(names(&damaged, 0).len(), 4);
        }
    }
}
