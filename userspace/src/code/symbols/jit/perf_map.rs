//! Parses `perf-PID.map` files: lines of `START SIZE NAME`, with the numbers in hex.
//!
//! Lines have no timestamps, and the runtime may buffer them indefinitely. The time when a line was
//! first seen is therefore only an upper bound on when its code was loaded.

use std::io::{BufRead, BufReader, Read};

use super::history::{History, HistoryBuilder};
use crate::code::image::Checkpoint;
use crate::profile::Name;

/// Longer files and lines are truncated.
const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_LINE_BYTES: u64 = 8 << 10;

/// Returns the symbols that each address has had over time. `checkpoints` holds the map's size over
/// time, oldest first.
pub fn look_up(map: impl Read, checkpoints: &[Checkpoint], addresses: &[u64]) -> Vec<History> {
    let mut histories = HistoryBuilder::new(addresses);
    let mut input = BufReader::with_capacity(1 << 16, map.take(MAX_FILE_BYTES));
    let mut line = Vec::new();
    loop {
        line.clear();
        let mut bounded = input.by_ref().take(MAX_LINE_BYTES);
        let Ok(1..) = bounded.read_until(b'\n', &mut line) else {
            break;
        };
        if !line.ends_with(b"\n") && input.skip_until(b'\n').is_err() {
            break;
        }
        let Some((start, size, name)) = parse(&line) else {
            continue;
        };
        let line_end = MAX_FILE_BYTES - input.get_ref().limit() - input.buffer().len() as u64;
        let seen = checkpoints.get(checkpoints.partition_point(|it| it.size < line_end));
        let load_time = 0..=seen.map_or(u64::MAX, |it| it.time);
        if !histories.add((start, size), load_time, || Name::new(name)) {
            break;
        }
    }
    histories.finish(|name| Some(name.clone()))
}

/// Parses a line into its start, size and name.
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
    fn real_world_line_formats_are_parsed() {
        let map = "10 8 JS:*a b.js:1\r\n\nnoise\n0x20  0x8\tint f(int)\n30 8 unfinished";
        let histories = look_up(map.as_bytes(), &[], &[0x17, 0x18, 0x20, 0x30]);
        let names: Vec<_> = histories.iter().map(|it| it.name_at(0..=0)).collect();
        assert_eq!(names, ["JS:*a b.js:1", "", "int f(int)", "unfinished"]);
    }

    #[test]
    fn a_line_is_superseded_only_by_one_seen_before_the_sample() {
        let checkpoints = [(7, 100), (14, 200)].map(|(size, time)| Checkpoint { size, time });
        let history = &look_up(&b"10 8 a\n10 8 b\n10 8 c\n"[..], &checkpoints, &[0x10])[0];
        let names = [50, 199, 200].map(|time| history.name_at(time..=time));
        assert_eq!(names, ["c or b or a", "c or b or a", "c or b"]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn an_address_has_the_name_of_every_line_that_covers_it(
            lines in prop::collection::vec((0..50u64, 0..30u64), 0..4),
            addresses in prop::collection::vec(0..80u64, 0..20),
        ) {
            let line = |(n, (start, size))| format!("{start:x} {size:x} {n}\n");
            let map: String = lines.iter().copied().enumerate().map(line).collect();
            for (address, history) in addresses.iter().zip(look_up(map.as_bytes(), &[], &addresses)) {
                let covers = |&n: &usize| (lines[n].0..lines[n].0 + lines[n].1).contains(address);
                let names: Vec<_> = (0..lines.len()).rev().filter(covers).map(|n| n.to_string()).collect();
                prop_assert_eq!(history.name_at(0..=0), names.join(" or "));
            }
        }
    }
}
