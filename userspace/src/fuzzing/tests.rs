//! Runs each fuzz target on valid seeds, on deterministic mutations of them, and on past failures.

use std::fs;
use std::path::Path;

use prost::Message;

use super::*;
use crate::formats::Format;
use crate::formats::perf_data::tests::words;
use crate::formats::testing::exported;
use crate::sys::perf::abi;

const FOLDED: &[u8] =
    "app;main;f(int, char)_[i];read;vfs_read_[k] 4\r\napp;main;é;run_[j] 2\n# note\n\
    app;a.so+0x1f 1\nmain;a < b && \"c\" 2\nmain;f;f;g 40\n"
        .as_bytes();

fn seeds(target: &str) -> Vec<Vec<u8>> {
    let profile = folded::read(FOLDED).unwrap();
    let export = |format| exported(&profile, format);
    let text = |text: &str| vec![text.into()];
    match target {
        "capture" => vec![capture_blocks(&profile)],
        "perf_records" => vec![perf_sample()],
        "perf_data" => perf_data::tests::all_encodings()
            .map(|it| it[8..].into())
            .into(),
        "syscap" => vec![export(Format::Syscap), syscap::tests::recording()],
        // The classic format is sysprof 1.x's XML.
        "xml" => vec![export(Format::Classic)],
        "folded" => vec![FOLDED.into()],
        "pprof" => vec![
            export(Format::Pprof),
            pprof::tests::message().encode_to_vec(),
        ],
        "perf_script" => text(perf_script::tests::TEXT),
        "compressed" => {
            let inner = zstd::encode_all(FOLDED, 1).unwrap();
            let mut outer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
            outer.write_all(&inner).unwrap();
            vec![outer.finish().unwrap()]
        }
        "maps" => text(
            "1000-3000 r-xp 00002000 fe:10 42   /a\\012b (deleted)\n1 2 8:1 /a /m\\040n rw - ext4\n",
        ),
        "kallsyms" => text(
            "1000 T _stext\n1000 t _ZN1a1bEi\n1100 T _etext\n2000 t _RNvCs12_3one3run\t[module]\n",
        ),
        "jit_map" => text("1000 100 outer function\n0x1008 8 inner\r\nfffffffffffffff0 20 last"),
        // The vDSO is the smallest real ELF file that every machine has.
        "elf" => Vec::from_iter(Contents::local_vdso().and_then(|it| it.read(0, it.size()))),
        _ => panic!("{target} has no seed"),
    }
}

/// Encodes a profile as the uncompressed blocks that [`super::capture`] takes.
fn capture_blocks(profile: &Profile) -> Vec<u8> {
    let (mut file, mut blocks) = (Vec::new(), Vec::new());
    capture::Writer::save(&mut file, profile).unwrap();
    // The file header has 12 bytes. A block header has the kind, two 32-bit sizes and a CRC.
    let mut rest = &file[12..];
    while let Some((header, after)) = rest.split_first_chunk::<13>() {
        let compressed;
        (compressed, rest) = after.split_at(u16::from_le_bytes([header[1], header[2]]).into());
        blocks.extend([header[0], header[5], header[6]]);
        blocks.extend(zstd::decode_all(compressed).unwrap());
    }
    blocks
}

/// Returns a record layout, then a `PERF_RECORD_SAMPLE` with a callchain, registers and a stack.
fn perf_sample() -> Vec<u8> {
    let sample_type = abi::PERF_SAMPLE_IP
        | abi::PERF_SAMPLE_TID
        | abi::PERF_SAMPLE_TIME
        | abi::PERF_SAMPLE_PERIOD
        | abi::PERF_SAMPLE_CALLCHAIN
        | abi::PERF_SAMPLE_REGS_USER
        | abi::PERF_SAMPLE_STACK_USER;
    // The registers are bx, bp, sp and ip.
    let layout = [sample_type.into(), 0, 0, 1 << 1 | 1 << 6 | 1 << 7 | 1 << 8];
    let header = u64::from(abi::PERF_RECORD_SAMPLE) | 2 << 32 | 144 << 48;
    let fixed = [header, 0x1100, 7 | 7 << 32, 1000, 10];
    let chain = [3, abi::PERF_CONTEXT_USER, 0x1100, 0x1201];
    let (registers, stack) = ([2, 0, 0x8000, 0x8000, 0x1100], [16, 0, 0x1201, 16]);
    words(&[&layout[..], &fixed, &chain, &registers, &stack].concat())
}

/// Returns a copy with up to three small changes, chosen by `rng_seed`.
fn mutated(valid: &[u8], rng_seed: u64) -> Vec<u8> {
    let mut random = crate::testing::random(rng_seed);
    let mut bytes = valid.to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        let end = (at + random.usize(1..=8)).min(bytes.len());
        match random.u8(..12) {
            0 => bytes.truncate(at + 1),
            1 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            2 => drop(bytes.drain(at + 1..end)),
            3 | 4 => bytes[at..end].fill(random.choice([0, 0xff, b'9']).unwrap()),
            5..8 => bytes[at] = valid[random.usize(..valid.len())],
            _ => bytes[at] = random.u8(..),
        }
    }
    bytes
}

/// With `SYSPROF_CORPUS`, also writes the seeds to that directory for `scripts/fuzz`.
#[test]
fn every_parser_accepts_its_seeds_and_survives_mutations() {
    let rounds = std::env::var("SYSPROF_MUTATIONS").map_or(2000, |text| text.parse().unwrap());
    for (name, run) in TARGETS {
        let mut accepted = 0;
        for (index, valid) in seeds(name).iter().enumerate() {
            assert!(run(valid), "{name} rejects seed {index}");
            if let Some(corpus) = std::env::var_os("SYSPROF_CORPUS") {
                let dir = Path::new(&corpus).join(name);
                fs::create_dir_all(&dir).unwrap();
                fs::write(dir.join(format!("seed-{index}")), valid).unwrap();
            }
            for round in 0..rounds {
                let outcome = std::panic::catch_unwind(|| run(&mutated(valid, round)));
                let failed = |_| panic!("{name}, seed {index}, mutation {round}");
                accepted += u32::from(outcome.unwrap_or_else(failed));
            }
        }
        assert!(accepted > 0, "{name} rejects every mutation");
    }
}

/// Each `fuzz/found/TARGET-*` once made that target fail, or is at the edge of its limits.
#[test]
fn fuzzer_findings_stay_fixed() {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/found");
    let entries: Vec<_> = dir.read_dir().unwrap().map(Result::unwrap).collect();
    assert!(!entries.is_empty());
    for entry in entries {
        let name = entry.file_name().into_string().unwrap();
        println!("{name}");
        target(name.split_once('-').unwrap().0)(&fs::read(entry.path()).unwrap());
    }
}
