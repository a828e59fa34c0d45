//! A small, valid seed input for each fuzz target.

use crate::analysis::{Filter, Selection};
use crate::code::image::Contents;
use crate::formats::{self, Format};
use crate::profile::Profile;
use crate::profile::capture::Writer;
use crate::sys::perf::abi;

pub fn folded() -> Vec<u8> {
    "app;main;parse_[i];read;vfs_read_[k] 4\r\napp;main;é;run_[j] 2\n# note\napp;a.so+0x1f 1\n"
        .into()
}

fn profile() -> Profile {
    formats::folded::read(&folded()[..]).unwrap()
}

fn exported(format: Format) -> Vec<u8> {
    let (profile, mut bytes) = (profile(), Vec::new());
    let selection = Selection::new(&profile, &Filter::default()).unwrap();
    formats::export::write(&selection, format, &mut bytes).unwrap();
    bytes
}

pub fn xml() -> Vec<u8> {
    exported(Format::Classic)
}

pub fn syscap() -> Vec<u8> {
    exported(Format::Syscap)
}

pub fn pprof() -> Vec<u8> {
    exported(Format::Pprof)
}

pub fn perf_script() -> Vec<u8> {
    "# note\nmy app 7/8 [001] 1.000001: 250000 cpu-clock:u:\n\tffffffff81000010 read+0x10 \
     ([kernel.kallsyms])\n\t1190 f (inlined)\n\t1190 _Z1gi (/no/app)\n\napp 7 1.5000000: 9 cycles: \
     10 [unknown] (/no/a.so)\n"
        .into()
}

pub fn packed() -> Vec<u8> {
    let inner = zstd::encode_all(&folded()[..], 1).unwrap();
    let mut outer = flate2::read::GzEncoder::new(&inner[..], flate2::Compression::none());
    let mut bytes = Vec::new();
    std::io::copy(&mut outer, &mut bytes).unwrap();
    bytes
}

pub fn capture() -> Vec<u8> {
    let (mut file, mut blocks) = (Vec::new(), Vec::new());
    Writer::save(&mut file, &profile()).unwrap();
    let mut rest = &file[12..];
    while let Some((header, after)) = rest.split_first_chunk::<13>() {
        let packed;
        (packed, rest) = after.split_at(u16::from_le_bytes([header[1], header[2]]).into());
        blocks.extend([header[0], header[5], header[6]]);
        blocks.extend(zstd::decode_all(packed).unwrap());
    }
    blocks
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

const FIELDS: u64 = (abi::PERF_SAMPLE_IP
    | abi::PERF_SAMPLE_TID
    | abi::PERF_SAMPLE_TIME
    | abi::PERF_SAMPLE_PERIOD
    | abi::PERF_SAMPLE_CALLCHAIN
    | abi::PERF_SAMPLE_REGS_USER
    | abi::PERF_SAMPLE_STACK_USER) as u64;
/// bx, bp, sp and ip.
const REGISTERS: u64 = 1 << 1 | 1 << 6 | 1 << 7 | 1 << 8;
const WHO: u64 = 7 | 7 << 32;

fn record(kind: u32, body: &[u64]) -> Vec<u64> {
    [
        &[u64::from(kind) | 2 << 32 | (8 + 8 * body.len() as u64) << 48],
        body,
    ]
    .concat()
}

fn sample() -> Vec<u64> {
    let chain = [3, abi::PERF_CONTEXT_USER, 0x1100, 0x1201];
    let (registers, stack) = ([2, 0, 0x8000, 0x8000, 0x1100], [16, 0, 0x1201, 16]);
    let body = [&[0x1100, WHO, 1000, 10][..], &chain, &registers, &stack].concat();
    record(abi::PERF_RECORD_SAMPLE, &body)
}

pub fn perf_record() -> Vec<u8> {
    bytes(&[vec![FIELDS, 0, 0, REGISTERS], sample()].concat())
}

pub fn perf_data() -> Vec<u8> {
    let text = |text: &[u8; 8]| u64::from_le_bytes(*text);
    let data = [
        record(
            abi::PERF_RECORD_COMM,
            &[WHO, text(b"app\0\0\0\0\0"), WHO, 1],
        ),
        record(
            abi::PERF_RECORD_MMAP,
            &[WHO, 0x1000, 0x1000, 0, text(b"/no/app\0"), WHO, 2],
        ),
        record(
            abi::PERF_RECORD_FORK,
            &[8 | 7 << 32, 8 | 7 << 32, 3, WHO, 3],
        ),
        sample(),
        record(abi::PERF_RECORD_LOST, &[1, 5, WHO, 2000]),
        record(68, &[]),
    ]
    .concat();
    let header = [
        104,
        112,
        104,
        112,
        216,
        8 * data.len() as u64,
        0,
        0,
        0,
        0,
        0,
        0,
    ];
    let event = [
        96 << 32,
        0,
        100,
        FIELDS,
        0,
        1 << 18,
        0,
        0,
        0,
        0,
        REGISTERS,
        16,
        0,
        0,
    ];
    bytes(&[&header[..], &event, &data].concat())
}

pub fn maps() -> Vec<u8> {
    "1000-3000 r-xp 00002000 fe:10 42   /a\\012b (deleted)\n1 2 8:1 /a /m\\040n rw - ext4\n".into()
}

pub fn kallsyms() -> Vec<u8> {
    "1000 T _stext\n1000 t _ZN1a1bEi\n1100 T _etext\n2000 t _RNvCs12_3one3run\t[module]\n".into()
}

pub fn jit_map() -> Vec<u8> {
    "1000 100 outer function\n0x1008 8 inner\r\nfffffffffffffff0 20 last".into()
}

/// Returns the vDSO, the smallest real ELF file that every machine has.
pub fn elf() -> Vec<u8> {
    let vdso = Contents::own_vdso().unwrap();
    vdso.read(0, vdso.size()).unwrap()
}
