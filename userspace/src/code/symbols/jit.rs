//! Names generated code from a perf map: lines of `START SIZE NAME`, the first two in hex.

use std::io::{BufRead, BufReader, Read, Seek};

use super::{Found, jitdump};
use crate::code::image::JitMap;
use crate::profile::{Name, SymbolStatus, UNKNOWN};

/// The rest of a longer file or line is not read.
const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_LINE_BYTES: u64 = 8 << 10;

/// The frames at each of these addresses.
pub fn names(map: Option<&JitMap>, addresses: &[u64]) -> (SymbolStatus, Vec<Vec<Found>>) {
    let file = map
        .and_then(JitMap::hold)
        .filter(|file| (&**file).rewind().is_ok());
    let dump = map.and_then(JitMap::dump);
    let mut names = match &file {
        Some(file) => look_up(&**file, addresses),
        None => vec![None; addresses.len()],
    };
    if let Some((dump, old_bytes)) = dump {
        // The dump knows which of its records are stale, so it is believed before the map.
        for (name, in_dump) in names
            .iter_mut()
            .zip(jitdump::look_up(dump, old_bytes, addresses))
        {
            *name = in_dump.or(name.take());
        }
    }
    let symbol_status = if file.is_some() || dump.is_some() {
        SymbolStatus::Found
    } else {
        SymbolStatus::Missing
    };
    let found =
        |name: Option<Name>| vec![name.map_or_else(|| Found::placeholder(UNKNOWN), Found::named)];
    (symbol_status, names.into_iter().map(found).collect())
}

/// The name of the last line that covers each address. Memory follows the addresses, not the file.
pub fn look_up(map: impl Read, addresses: &[u64]) -> Vec<Option<Name>> {
    let mut sorted = addresses.to_vec();
    sorted.sort_unstable();
    // A line claims a run of the sorted addresses. These form a segment tree, so that a line which
    // covers them all costs no more than one which covers few.
    let mut claims: Vec<Option<(usize, Name)>> = vec![None; 2 * sorted.len()];
    let leaf = |address: u64| sorted.len() + sorted.partition_point(|&it| it < address);
    let mut input = BufReader::with_capacity(1 << 16, map.take(MAX_FILE_BYTES));
    let mut line = Vec::new();
    for number in 0.. {
        line.clear();
        let Ok(1..) = input
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
        else {
            break;
        };
        if !line.ends_with(b"\n") && input.skip_until(b'\n').is_err() {
            break;
        }
        let Some((start, size, name)) = parse(&line) else {
            continue;
        };
        let mut from = leaf(start);
        let mut to = leaf(start.saturating_add(size));
        let claim = (from < to).then(|| (number, Name::new(name)));
        while from < to {
            if from % 2 == 1 {
                claims[from] = claim.clone();
            }
            if to % 2 == 1 {
                claims[to - 1] = claim.clone();
            }
            from = from.div_ceil(2);
            to /= 2;
        }
    }
    let latest = |&address: &u64| {
        let nodes =
            std::iter::successors(Some(leaf(address)), |&node| (node > 1).then_some(node / 2));
        let claim = nodes
            .filter_map(|node| claims[node].as_ref())
            .max_by_key(|claim| claim.0);
        claim.map(|(_, name)| name.clone())
    };
    addresses.iter().map(latest).collect()
}

/// The start, size and name in a line of a map.
pub fn parse(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    let mut rest = line
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(line)
        .trim_ascii();
    let mut number = || {
        let (word, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
        rest = after.trim_ascii_start();
        let word = str::from_utf8(word).ok()?;
        u64::from_str_radix(word.strip_prefix("0x").unwrap_or(word), 16).ok()
    };
    Some((number()?, number()?, rest))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lines_as_runtimes_really_write_them_are_read() {
        let map = "10 8 JS:*a b.js:1\r\n\nnoise\n0x20  0x8\tint f(int)\n30 8 unfinished";
        let names = look_up(map.as_bytes(), &[0x17, 0x18, 0x20, 0x30]);
        let names: Vec<_> = names.iter().map(Option::as_deref).collect();
        assert_eq!(
            names,
            [
                Some("JS:*a b.js:1"),
                None,
                Some("int f(int)"),
                Some("unfinished")
            ]
        );
    }

    proptest! {
        #[test]
        fn the_last_line_that_covers_an_address_wins(
            lines in prop::collection::vec((0..50u64, 0..30u64), 0..10),
            addresses in prop::collection::vec(0..80u64, 0..20),
        ) {
            let line = |(n, (start, size))| format!("{start:x} {size:x} {n}\n");
            let map: String = lines.iter().copied().enumerate().map(line).collect();
            for (address, name) in addresses.iter().zip(look_up(map.as_bytes(), &addresses)) {
                let last = lines.iter().rposition(|&(start, size)| (start..start + size).contains(address));
                prop_assert_eq!(name, last.map(|n| Name::new(n.to_string())));
            }
        }
    }
}
