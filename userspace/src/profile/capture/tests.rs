use proptest::prelude::*;

use super::*;
use crate::profile::{Name, Segment, StackId, *};

/// Returns a profile with `n` samples that uses every kind of field.
fn profile(n: u32) -> Profile {
    let mut builder = Builder::new(Info {
        backend: Name::new("module"),
        events: vec![EventKind::count("cpu", Unit::Samples, Some(1_000_000))],
        duration: 5,
        ..Info::default()
    });
    let kind = FileKind::Elf {
        build_id: vec![1, 2, 3],
        stamp: Some(FileStamp {
            size: 4,
            modified: u64::MAX,
        }),
        segments: vec![Segment {
            offset: 1,
            size: 2,
            address: 3,
        }],
    };
    let file = builder.file(File {
        symbol_status: SymbolStatus::Stripped,
        ..File::new(kind, b"/a \xff")
    });
    let mut stack = EMPTY_STACK;
    for i in 0..n {
        let thread = builder.thread(Thread {
            pid: 1,
            tid: i / 3,
            process: Name::new("app"),
            name: Name::new("é"),
            process_id: None,
        });
        let function = builder.function(Function {
            name: Name::new(format!("f{}", i % 7)),
            file,
            has_symbol: i % 7 != 0,
        });
        let location = builder.location(file, u64::from(i));
        builder.profile.locations[location].frames = vec![Frame {
            function,
            inlined: i % 2 == 0,
            source: (i % 3 != 0).then(|| (Name::new(format!("{}.c", i % 5)), i)),
        }];
        stack = builder.stack(
            [stack, stack, StackId(stack.0 / 2), EMPTY_STACK][i as usize % 4 * usize::from(i > 2)],
            location,
        );
        builder.profile.samples.push(Sample {
            time: u64::from(i ^ 1) * 1000,
            bytes: u64::from(i % 2),
            cpu: (i / 5) as u16,
            status: UNWIND_STATUSES[i as usize / 2 % 6],
            ..Sample::new(
                thread,
                [stack, StackId(stack.0 / 3), EMPTY_STACK][i as usize % 3],
            )
        });
    }
    builder.profile
}

fn saved(profile: &Profile) -> Vec<u8> {
    let mut bytes = Vec::new();
    Writer::save(&mut bytes, profile).unwrap();
    bytes
}

/// Writes a capture with ten samples per block. Returns it and the end offset of each such block.
fn streamed(original: &Profile) -> (Vec<u8>, Vec<usize>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = Writer::new(file.as_file(), &original.info).unwrap();
    let mut ends = Vec::new();
    for part in original.samples.chunks(10) {
        writer
            .append(&Profile {
                samples: part.into(),
                ..original.clone()
            })
            .unwrap();
        ends.push(file.as_file().metadata().unwrap().len() as usize);
    }
    writer.finish(original).unwrap();
    (std::fs::read(file.path()).unwrap(), ends)
}

#[test]
fn a_profile_round_trips_across_many_blocks() {
    for n in [0, 50, 70_000] {
        let profile = profile(n);
        assert!(
            read(&saved(&profile)[..], Detail::Timeline).unwrap() == profile,
            "{n}"
        );
    }
}

#[test]
fn wakeups_and_updated_processes_round_trip() {
    let mut original = profile(9);
    original.processes.push(Process {
        pid: 1,
        parent: 7,
        start: Some(0),
        cgroup: Name::new("/a"),
        ..Process::default()
    });
    original.threads[1].process_id = Some(ProcessId(0));
    let wakeup = |time, waker, stack| Wakeup {
        time,
        wakee_tid: 2,
        waker,
        stack,
    };
    original.wakeups = vec![
        wakeup(9, Some(ThreadId(1)), StackId(3)),
        wakeup(4, None, EMPTY_STACK),
    ];
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes, &original.info).unwrap();
    writer.append(&original).unwrap();
    original.processes[0].end = Some(8);
    original.processes[0].command_line = Name::new("app -v");
    writer.finish(&original).unwrap();
    assert_eq!(read(&bytes[..], Detail::Timeline).unwrap(), original);

    let copy = Copier::new(&original).with_all_samples().builder.profile;
    let waker = &copy.threads[copy.wakeups[0].waker.unwrap()];
    assert_eq!(
        copy.processes[waker.process_id.unwrap()],
        original.processes[0]
    );
    assert_eq!(
        copy.walk(copy.wakeups[0].stack).count(),
        original.walk(StackId(3)).count()
    );
}

#[test]
fn every_kind_of_file_and_event_round_trips() {
    let mut original = profile(1);
    let kernel = FileKind::Kernel {
        build_id: vec![7],
        relocation: RelocSymbol::Text.at(1 << 63),
    };
    // In format 1, these numbers mark a Python function.
    let (serial, started) = (u64::MAX, u64::MAX);
    let function = FileKind::runtime(Language::Python, "A.größe");
    let kinds = [
        kernel,
        FileKind::Jit { serial, started },
        FileKind::Pseudo,
        FileKind::Data,
        function,
    ];
    original
        .files
        .extend(kinds.map(|kind| File::new(kind, "/a")));
    original.info.events.push(EventKind::interval("off-cpu"));
    original
        .info
        .events
        .push(EventKind::count("delay", Unit::Microseconds, None));
    original.info.failed_reads.insert(ReadFailure::Crowded, 3);
    let mut bytes = Vec::new();
    Writer::save(&mut bytes, &original).unwrap();
    assert_eq!(read(&bytes[..], Detail::Timeline).unwrap(), original);
}

#[test]
fn a_format_1_capture_loads() {
    let bytes = include_bytes!("../../../tests/captures/format-1.sysprof");
    assert_eq!(read(&bytes[..], Detail::Timeline).unwrap(), profile(50));
}

#[test]
fn a_truncated_capture_yields_its_intact_blocks_and_a_warning() {
    let original = profile(50);
    let (bytes, ends) = streamed(&original);
    for length in 0..bytes.len() {
        let expected = 10 * ends.iter().filter(|&&end| end <= length).count();
        match read(&bytes[..length], Detail::Timeline) {
            Ok(profile) => {
                assert_eq!(profile.samples, original.samples[..expected], "{length}");
                assert!(profile.info.incomplete.contains("truncated"));
            }
            Err(error) => assert!(expected == 0 && error.to_string().contains("truncated")),
        }
    }
}

#[test]
fn corruption_of_any_byte_is_detected() {
    let original = profile(50);
    let (bytes, _) = streamed(&original);
    for offset in 0..bytes.len() {
        let mut bytes = bytes.clone();
        bytes[offset] ^= 0x10;
        if let Ok(profile) = read(&bytes[..], Detail::Timeline) {
            assert!(!profile.info.incomplete.is_empty(), "{offset}");
            assert!(original.samples.starts_with(&profile.samples));
        }
    }
}

#[test]
fn a_newer_format_version_is_reported() {
    let mut bytes = saved(&profile(1));
    bytes[8] = 3;
    let message = read(&bytes[..], Detail::Totals).unwrap_err().to_string();
    assert!(message.contains("format 3") && message.contains("newer sysprof-rs"));
}

#[test]
fn totals_merge_samples_that_differ_only_in_timestamp() {
    let mut profile = profile(1);
    profile.samples = (0..1000)
        .map(|time| Sample {
            time,
            ..profile.samples[0]
        })
        .collect();
    let samples = read(&saved(&profile)[..], Detail::Totals).unwrap().samples;
    assert_eq!(samples.len(), 1);
    assert_eq!((samples[0].count, samples[0].weight), (1000, 1000));
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn a_random_block_with_a_valid_crc_leaves_every_index_valid(
        kind in 1..=6u8,
        raw in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..40),
    ) {
        let (mut bytes, ends) = streamed(&profile(10));
        bytes.truncate(ends[0]);
        bytes.extend(crate::fuzzing::capture_block(kind, &raw));
        if let Ok(profile) = read(&bytes[..], Detail::Timeline) {
            let mut copier = Copier::new(&profile);
            for sample in &profile.samples {
                prop_assert_eq!(copier.sample(sample).weight, sample.weight);
            }
        }
    }
}
