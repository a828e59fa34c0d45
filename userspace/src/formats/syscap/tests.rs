//! Tests on synthetic files that mimic Sysprof's recorders, and round trips of the exporter.

use std::io::{Cursor, Write};

use anyhow::Result;
use flate2::write::GzEncoder;

use super::*;
use crate::code::symbols::Symbolizer;
use crate::formats::perf_data::tests::words;
use crate::formats::testing::{as_folded, exported};
use crate::formats::{Format, ImportOptions, folded};
use crate::profile::{Detail, Profile};

fn symbolized(bytes: &[u8]) -> Result<Profile> {
    let mut profile = read(Cursor::new(bytes), &ImportOptions::new(Detail::Timeline))?;
    Symbolizer::default().resymbolize(&mut profile);
    Ok(profile)
}

/// Returns a frame (Sysprof's term for a record) whose body is the concatenation of `parts`.
fn frame(kind: u8, pid: u64, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = FRAME_HEADER_BYTES + (body.len() + 1).next_multiple_of(8);
    let mut frame = [words(&[length as u64 | pid << 32, 5000, kind.into()]), body].concat();
    frame.resize(length, 0);
    frame
}

fn sample(pid: u64, addresses: &[u64]) -> Vec<u8> {
    let count_and_tid = words(&[addresses.len() as u64 | pid << 32]);
    frame(SAMPLE, pid, &[&count_and_tid, &words(addresses)])
}

fn map(pid: u64, path: &str) -> Vec<u8> {
    frame(
        MAP,
        pid,
        &[&words(&[0x1000, 0x2000, 0, 0]), path.as_bytes()],
    )
}

fn chunk(path: &str, data: &[u8]) -> Vec<u8> {
    let sizes = (1 | (data.len() as u32) << 16).to_le_bytes();
    let path = format!("{path:\0<256}");
    frame(FILE_CHUNK, 0, &[&sizes, path.as_bytes(), data])
}

fn gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

fn file(frames: &[Vec<u8>]) -> Vec<u8> {
    let mut header = [&MAGIC[..], &[1, 1, 0, 0], b"2024-02-29T23:59:59Z"].concat();
    header.resize(HEADER_BYTES, 0);
    [header, frames.concat()].concat()
}

pub fn recording() -> Vec<u8> {
    let symbol_records = words(&[0x1100, 0x1180, 7 | 64 << 32, 0, 0, 0, 0, 0]);
    let symbols = [&symbol_records[..], b"main\0"].concat();
    let kallsyms = b"ffffffff81000000 T schedule\nffffffff81000100 T idle\n";
    let idle = 0xffffffff81000100;
    file(&[
        sample(7, &[KERNEL_CONTEXT, idle, idle, USER_CONTEXT, 0x1180]),
        frame(PROCESS, 7, &[b"/usr/bin/app --flag"]),
        map(7, "/nowhere/first.so"),
        frame(FORK, 7, &[&words(&[8])]),
        sample(8, &[USER_CONTEXT, 0x1500, 0x1601]),
        map(7, "/nowhere/second.so"),
        sample(7, &[USER_CONTEXT, 0x1500, 0x9000]),
        chunk("__symbols__", &symbols),
        chunk("/proc/kallsyms.gz", &gzip(kallsyms)),
    ])
}

#[test]
fn embedded_symbols_take_priority_over_the_current_mapping() {
    let profile = symbolized(&recording()).unwrap();
    let stacks = "app;[unknown];second.so+0x500 1\n\
                  app;first.so+0x600;first.so+0x500 1\n\
                  app;main;schedule_[k];idle_[k] 1\n";
    assert_eq!(as_folded(&profile), stacks);
    assert_eq!(
        (profile.info.started, profile.samples[0].time),
        (1_709_251_199, 5)
    );
}

#[test]
fn stacks_and_losses_round_trip() {
    let stacks = "main;a b;read_[k] 2\nmain;nap;[sleeping] 3\n";
    let mut profile = folded::read(stacks.as_bytes()).unwrap();
    profile.info.losses.overrun = 9;
    let again = symbolized(&exported(&profile, Format::Syscap)).unwrap();
    assert_eq!(
        (&*as_folded(&again), again.info.losses.samples()),
        (stacks, 9)
    );
}

#[test]
fn a_truncated_file_loads_with_a_warning() {
    let bytes = file(&[sample(1, &[1]), sample(1, &[2])]);
    let profile = symbolized(&bytes[..bytes.len() - 1]).unwrap();
    assert_eq!(profile.samples.len(), 1);
    assert!(profile.info.incomplete.contains("truncated"));
}

#[test]
fn an_embedded_decompression_bomb_is_rejected() {
    let compressed = gzip(&vec![0; 13 << 20]);
    let chunks: Vec<_> = compressed
        .chunks(60_000)
        .map(|part| chunk("/proc/kallsyms.gz", part))
        .collect();
    assert!(
        format!("{:#}", symbolized(&file(&chunks)).unwrap_err())
            .contains("bytes to decode in memory")
    );
}

#[test]
fn a_stack_too_deep_for_sysprof_is_truncated() {
    let text = format!("main;{}leaf 1", "f;".repeat(3000));
    let bytes = exported(&folded::read(text.as_bytes()).unwrap(), Format::Syscap);
    let reread = read(Cursor::new(bytes), &ImportOptions::new(Detail::Totals)).unwrap();
    let folded = as_folded(&reread);
    assert!(folded.contains("[truncated];f;") && folded.ends_with(";f;leaf 1\n"));
    // Two of the 1,024 addresses are context markers.
    assert_eq!(reread.walk(reread.samples[0].stack).count(), 1022);
}
