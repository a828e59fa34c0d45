//! Tests on synthetic `perf.data` files. The host tests cover files from the real perf.

use std::io::Write;

use super::*;
use crate::formats::testing::as_folded;
use crate::profile::Detail;
use crate::sys::perf::abi;

const SAMPLE_TYPE: u32 = abi::PERF_SAMPLE_IP
    | abi::PERF_SAMPLE_TID
    | abi::PERF_SAMPLE_TIME
    | abi::PERF_SAMPLE_ID
    | abi::PERF_SAMPLE_PERIOD
    | abi::PERF_SAMPLE_CALLCHAIN;
const PID_TID: u64 = 7 | 7 << 32;

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Returns a user-mode record. The types from 64 up are perf's own: 64 is `HEADER_ATTR`, 68 is
/// `FINISHED_ROUND`, and 81 and 83 are `COMPRESSED` and `COMPRESSED2`.
fn record(kind: u32, body: &[u8]) -> Vec<u8> {
    let header = u64::from(kind) | 2 << 32 | (body.len() as u64 + 8) << 48;
    [&words(&[header]), body].concat()
}

/// Returns the attr of hardware event `config`, with `sample_id_all`.
fn attribute(config: u64) -> Vec<u8> {
    words(&[64 << 32, config, 100, SAMPLE_TYPE.into(), 0, 1 << 18, 0, 0])
}

fn side_band(kind: u32, time: u64, body: &[u64], text: &str) -> Vec<u8> {
    let text = format!("{text:\0<16}");
    record(
        kind,
        &[&words(body), text.as_bytes(), &words(&[PID_TID, time, 1])].concat(),
    )
}

fn map(time: u64, path: &str) -> Vec<u8> {
    side_band(
        abi::PERF_RECORD_MMAP,
        time,
        &[PID_TID, 0x1000, 0x1000, 0],
        path,
    )
}

fn sample(time: u64, id: u64, period: u64) -> Vec<u8> {
    let fixed = words(&[0x1100, PID_TID, time, id, period]);
    let callchain = words(&[3, abi::PERF_CONTEXT_USER, 0x1100, 0x1201]);
    record(abi::PERF_RECORD_SAMPLE, &[fixed, callchain].concat())
}

/// Returns records in which the second mmap is written one round after a sample that needs it.
fn data() -> Vec<u8> {
    [
        side_band(abi::PERF_RECORD_COMM, 0, &[PID_TID], "app"),
        map(0, "/no/old"),
        sample(1000, 1, 10),
        sample(5000, 1, 30),
        record(68, &[]),
        map(3000, "/no/new"),
        sample(4000, 2, 1),
        side_band(abi::PERF_RECORD_LOST, 6000, &[1, 5], ""),
        record(68, &[]),
    ]
    .concat()
}

const STACKS: &str = "app;new+0x200;new+0x100 30\napp;old+0x200;old+0x100 10\n";

/// Returns the `PERF_RECORD_HEADER_ATTR` of an event whose samples have this `id`.
fn event_record(attribute: Vec<u8>, id: u64) -> Vec<u8> {
    record(64, &[attribute, words(&[id])].concat())
}

fn pipe_of(records: &[Vec<u8>]) -> Vec<u8> {
    [&MAGIC[..], &words(&[16]), &records.concat()].concat()
}

fn pipe(data: &[u8]) -> Vec<u8> {
    let event = |config| event_record(attribute(config), config + 1);
    pipe_of(&[event(0), event(1), data.into()])
}

/// Returns a file-mode recording whose only feature is `HEADER_HOSTNAME`.
fn file(data: &[u8]) -> Vec<u8> {
    let end = 280 + data.len() as u64;
    // Header size, attribute size, then (offset, size) of the attributes, data and event types.
    let layout = [104, 80, 120, 160, 280, data.len() as u64, 0, 0];
    let (feature_bits, event_ids) = ([1 << 3, 0, 0, 0], [1, 2]);
    let header = words(&[&layout[..], &feature_bits, &event_ids].concat());
    let event = |config| [attribute(config), words(&[104 + 8 * config, 8])].concat();
    let feature = [&words(&[end + 16, 8])[..], b"\x04\0\0\0box\0"].concat();
    [&MAGIC[..], &header, &event(0), &event(1), data, &feature].concat()
}

/// Compresses `data` into two records, split at an arbitrary offset.
fn compressed(data: &[u8]) -> Vec<u8> {
    let zstd_data = zstd::encode_all(data, 1).unwrap();
    let (first, second) = zstd_data.split_at(zstd_data.len() / 2);
    let second = [&words(&[second.len() as u64]), second, &[0; 3]].concat();
    [record(81, first), record(83, &second)].concat()
}

/// Returns the same records in file mode and pipe mode, plain and compressed.
pub fn all_encodings() -> [Vec<u8>; 4] {
    let (data, zstd_data) = (data(), compressed(&data()));
    [file(&data), pipe(&data), file(&zstd_data), pipe(&zstd_data)]
}

fn read(bytes: &[u8]) -> Result<Profile> {
    if is_pipe(bytes) {
        return read_pipe(bytes, &ImportOptions::new(Detail::Timeline));
    }
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    read_file(file, &ImportOptions::new(Detail::Timeline))
}

#[test]
fn file_and_pipe_modes_give_the_same_profile() {
    for bytes in all_encodings() {
        let profile = read(&bytes).unwrap();
        assert_eq!(as_folded(&profile), STACKS);
        let samples: Vec<_> = profile
            .samples
            .iter()
            .map(|it| (it.time, it.event))
            .collect();
        assert_eq!(samples, [(0, 0), (3, 1), (4, 0)]);
        let events: Vec<_> = profile.info.events.iter().map(|it| &*it.name).collect();
        assert_eq!(
            (events, profile.info.losses.samples()),
            (vec!["cycles", "instructions"], 5)
        );
        assert_eq!(
            &*profile.info.host,
            if is_pipe(&bytes) { "" } else { "box" }
        );
    }
}

#[test]
fn hybrid_pmu_events_are_merged() {
    let event = |config, id| event_record(attribute(config), id);
    // The `instructions` event, which has no samples, then `cycles` on two PMUs.
    let records = [event(1, 3), event(8 << 32, 1), event(4 << 32, 2), data()];
    let profile = read(&pipe_of(&records)).unwrap();
    let names: Vec<_> = profile.info.events.iter().map(|it| &*it.name).collect();
    assert_eq!(names, ["instructions", "cycles"]);
    assert_eq!(as_folded(&profile), STACKS.replace("30", "31"));
}

#[test]
fn an_unidentified_kernel_is_not_symbolized() {
    const TEXT: u64 = 0xffff_ffff_8100_0000;
    let body = [u64::from(u32::MAX), TEXT, 1 << 24, TEXT];
    let map = side_band(abi::PERF_RECORD_MMAP, 0, &body, "[kernel.kallsyms]_stext\0");
    let ip = TEXT + 0x10_0000;
    let mut sample = record(
        abi::PERF_RECORD_SAMPLE,
        &words(&[ip, PID_TID, 1000, 1, 1, 2, abi::PERF_CONTEXT_KERNEL, ip]),
    );
    sample[4] = abi::PERF_RECORD_MISC_KERNEL as u8;
    let profile = read(&pipe(&[map, sample].concat())).unwrap();
    assert!(profile.info.boot_id.is_empty());
    assert!(
        profile
            .functions
            .iter()
            .all(|function| !function.has_symbol)
    );
}

#[test]
fn precise_and_guest_samples_get_the_right_leaf() {
    let mut precise = attribute(0);
    // The lower of the two bits of `precise_ip`.
    precise[41] |= 0x80;
    let event = event_record(precise, 1);
    let mut skidded = sample(1000, 1, 10);
    skidded[8..16].copy_from_slice(&words(&[0x1080]));
    let mut in_guest = sample(2000, 1, 30);
    in_guest[4] = abi::PERF_RECORD_MISC_GUEST_KERNEL as u8;
    let name = side_band(abi::PERF_RECORD_COMM, 0, &[PID_TID], "app");
    let profile = read(&pipe_of(&[event, name, map(0, "/no/a"), skidded, in_guest])).unwrap();
    let folded = as_folded(&profile);
    assert!(
        folded.contains("app;a+0x200;a+0x80 10\n") && folded.contains(";[guest] 30\n"),
        "{folded}"
    );
}

#[test]
fn an_unfinished_file_loads_with_a_warning() {
    let mut bytes = file(&data());
    bytes.truncate(280 + data().len() - 3);
    bytes[48..56].fill(0);
    let profile = read(&bytes).unwrap();
    assert_eq!(as_folded(&profile), STACKS);
    assert!(profile.info.incomplete.contains("truncated"));
}

#[test]
fn a_decompression_bomb_is_rejected() {
    // 0x70 bytes form records of an unknown type, and compress to almost nothing.
    let error = read(&pipe(&compressed(&vec![0x70; 64 << 20]))).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("10000 per byte of the input file"),
        "{error}"
    );
}
