//! Fuzz targets: each runs one parser on arbitrary bytes, and panics on a bug in it or its result.
//! `scripts/fuzz` drives them with libFuzzer, and `tests.rs` with seeded mutations.

#[cfg(test)]
mod tests;

use std::io::{self, Cursor, Write};

use anyhow::Result;
use clap::ValueEnum;

use crate::analysis::{CallTree, Filter, GroupBy, Grouping, Quality, Selection};
use crate::arch::Machine;
use crate::code::address::FileOffset;
use crate::code::image::{Contents, Image};
use crate::code::symbols::elf_resolver::ElfResolver;
use crate::code::symbols::kernel::Kallsyms;
use crate::code::symbols::{SearchOptions, jit};
use crate::code::unwind::Rule;
use crate::formats::{self, ImportOptions, classic, folded, perf_data, perf_script, pprof, syscap};
use crate::pipeline::event::{Batch, Cause, EventData};
use crate::pipeline::perf_record::RecordLayout;
use crate::profile::{Detail, Name, Profile, capture};
use crate::record::host::{mounts, procfs};
use crate::ui::report;

/// Runs a parser on any bytes, and returns whether it accepted them.
pub type Target = fn(&[u8]) -> bool;

const TARGETS: [(&str, Target); 13] = [
    ("capture", capture),
    ("perf_records", perf_records),
    ("perf_data", perf_data),
    ("syscap", syscap),
    ("xml", |it| {
        check(classic::read(it, &import_options(it).budget), it)
    }),
    ("folded", |it| check(folded::read(it), it)),
    ("pprof", |it| {
        check(pprof::read(it, &import_options(it)), it)
    }),
    ("perf_script", |it| {
        check(perf_script::read(it, &import_options(it)), it)
    }),
    // Decompression and format detection.
    ("compressed", |it| {
        check(formats::read_bytes(it, detail(it)), it)
    }),
    ("maps", maps),
    ("kallsyms", kallsyms),
    ("jit_map", jit_map),
    ("elf", elf),
];

/// Looks up a target by name.
pub fn target(name: &str) -> Target {
    let found = TARGETS.into_iter().find(|target| target.0 == name);
    found.expect("a target of that name").1
}

fn detail(bytes: &[u8]) -> Detail {
    [Detail::Totals, Detail::Timeline][bytes.len() % 2]
}

fn import_options(bytes: &[u8]) -> ImportOptions {
    ImportOptions::new(detail(bytes))
}

/// Checks that an accepted profile's totals agree, then runs a report or export chosen by `bytes`.
fn check(profile: Result<Profile>, bytes: &[u8]) -> bool {
    let Ok(mut profile) = profile else {
        return false;
    };
    crate::code::symbols::Symbolizer::default().resymbolize(&mut profile);
    let Ok(selection) = Selection::new(&profile, &Filter::default()) else {
        return false;
    };
    let call_tree = CallTree::new(&selection, Grouping::Function);
    let self_total: u64 = call_tree
        .functions()
        .iter()
        .map(|cost| cost.self_weight)
        .sum();
    assert_eq!(self_total, call_tree.total_weight());
    assert_eq!(Quality::new(&selection).samples, call_tree.samples);

    let (reports, exports) = (
        report::Format::value_variants(),
        formats::Format::value_variants(),
    );
    let choice = crc32fast::hash(bytes) as usize % (reports.len() + exports.len());
    let mut text = Vec::new();
    if let Some(&format) = reports.get(choice) {
        let breakdowns = GroupBy::value_variants();
        let options = report::Options {
            format,
            json: bytes.len().is_multiple_of(3),
            by: breakdowns
                .get(bytes.len() % (4 * breakdowns.len()))
                .copied(),
            depth: 1 + bytes.len() % 5,
            style: report::Style::plain((bytes.len() % 90) as u16),
            ..report::Options::default()
        };
        // An error, as for a line report without line information, is not a bug.
        let _ = report::write(&selection, &options, &mut text);
        let text = String::from_utf8(text).expect("a report is UTF-8");
        assert!(
            !text.contains(|c: char| c.is_control() && c != '\n'),
            "{text:?}"
        );
    } else if call_tree.total_weight() > 0 {
        let _ =
            formats::export::write(&selection, exports[choice - reports.len()], &mut io::sink());
    }
    true
}

/// Fuzzes capture blocks, given as (kind, 16-bit length, content). Compression and checksums are
/// added here, or no mutation would get past them.
fn capture(bytes: &[u8]) -> bool {
    let (mut file, mut rest) = ([&capture::MAGIC[..], &[1, 0, 0, 0]].concat(), bytes);
    while let Some((&[kind, low, high], after)) = rest.split_first_chunk()
        && let Some((raw, after)) = after.split_at_checked(u16::from_le_bytes([low, high]).into())
    {
        file.extend(capture_block(kind, raw));
        rest = after;
    }
    file.extend(rest);
    check(capture::read(&file[..], detail(bytes)), bytes)
}

/// Compresses `raw`, and prepends a capture block's header with a valid checksum.
pub(crate) fn capture_block(kind: u8, raw: &[u8]) -> Vec<u8> {
    let compressed = zstd::bulk::compress(raw, -5).unwrap();
    let sizes = [compressed.len(), raw.len()].map(|size| (size as u32).to_le_bytes());
    let header = [&[kind], sizes.as_flattened()].concat();
    let checksum = crc32fast::hash(&[&header[..], &compressed].concat());
    [&header[..], &checksum.to_le_bytes(), &compressed].concat()
}

/// Fuzzes the perf record decoder. The input is four words for a `RecordLayout`, then one record.
fn perf_records(bytes: &[u8]) -> bool {
    let words = bytes.as_chunks().0.iter().take(8192);
    let words: Vec<u64> = words.map(|&word| u64::from_le_bytes(word)).collect();
    let [
        sample_type,
        read_format,
        branch_sample_type,
        user_registers,
        ref record @ ..,
    ] = words[..]
    else {
        return false;
    };
    let layout = RecordLayout {
        sample_type,
        read_format,
        branch_sample_type,
        user_registers,
        machine: [Machine::X86_64, Machine::Arm64][(read_format >> 1 & 1) as usize],
        max_frames: 127,
        is_precise: read_format & 1 == 1,
        no_build_ids: read_format & 2 == 2,
    };
    let mut batch = Batch::default();
    if let Some(sample) = layout.sample(record) {
        sample.add_to(&mut batch, 0, Cause::Count(1));
    }
    for event in &batch.events {
        if let EventData::Sample(sample) = &event.data {
            let (kernel, user, stack) = sample.parts(&batch.words);
            let others = sample.other_registers(&batch.words).len();
            assert_eq!(others, sample.registers.map_or(0, |it| it.others.count()));
            assert_eq!(
                kernel.len() + user.len() + stack.len() + others,
                batch.words.len()
            );
        }
    }
    layout.side_band(record).is_some() || !batch.events.is_empty()
}

/// Fuzzes the `perf.data` importer. The input excludes the magic.
fn perf_data(bytes: &[u8]) -> bool {
    let whole = [perf_data::MAGIC, bytes].concat();
    if perf_data::is_pipe(&whole) {
        return check(
            perf_data::read_pipe(&whole[..], &import_options(bytes)),
            bytes,
        );
    }
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&whole).unwrap();
    check(perf_data::read_file(file, &import_options(bytes)), bytes)
}

fn syscap(bytes: &[u8]) -> bool {
    check(
        syscap::read(Cursor::new(bytes), &import_options(bytes)),
        bytes,
    )
}

fn maps(bytes: &[u8]) -> bool {
    mounts::resolve(&mounts::of_device(bytes, "8:1"), "/a/b".into());
    let lines = bytes.split(|&byte| byte == b'\n');
    let parsed = lines.filter_map(|line| Some((line, procfs::parse_map(line)?)));
    let checked = parsed.inspect(|(line, map)| assert!(map.path.len() < line.len()));
    checked.count() > 0
}

/// Lookup addresses: near those in the fuzzer's seed inputs, and at the extremes.
const ADDRESSES: [u64; 8] = [0, 1, 0x1000, 0x1008, 0x1100, 0x2001, u64::MAX - 1, u64::MAX];

fn assert_printable(name: &Name) {
    assert!(name.len() <= 4096 && !name.contains(char::is_control));
}

fn kallsyms(bytes: &[u8]) -> bool {
    let mut symbols = Kallsyms::new(bytes);
    symbols.look_up(&ADDRESSES[2..4]);
    let found = symbols.look_up(&ADDRESSES).into_iter().flatten();
    found.inspect(|(name, _)| assert_printable(name)).count() > 0
}

/// Checks that an address resolves to the same symbol alone and in a batch.
fn jit_map(bytes: &[u8]) -> bool {
    let look_up = |addresses| {
        let histories = jit::perf_map::look_up(bytes, &[], addresses).into_iter();
        Vec::from_iter(histories.map(|it| it.name(it.candidates(0..=0))))
    };
    let names = look_up(&ADDRESSES);
    let index = bytes.len() % ADDRESSES.len();
    assert_eq!(look_up(&ADDRESSES[index..=index])[0], names[index]);
    names.iter().flatten().for_each(assert_printable);
    names.iter().any(Option::is_some)
}

/// Looks up symbols, PLT stubs, debug info and unwind rules at offsets across the file.
fn elf(bytes: &[u8]) -> bool {
    let contents = Contents::Bytes(bytes.into());
    let image = std::sync::Arc::new(Image::opened(crate::code::image::VDSO.into(), Ok(contents)));
    let (file, mut scratch) = (
        image.profile_file(),
        crate::code::image::RowScratch::default(),
    );
    let mut resolver = ElfResolver::new(
        &file,
        image.clone(),
        &SearchOptions::default(),
        &mut Vec::new(),
    );
    for offset in (0..bytes.len() as u64)
        .step_by(1 + bytes.len() / 32)
        .map(FileOffset)
    {
        assert!(!resolver.find(offset).is_empty());
        if let Some(address) = offset.to_elf(file.segments()) {
            Rule::find(&image, address, &mut scratch, |_| 0);
        }
    }
    image.elf().is_ok()
}
