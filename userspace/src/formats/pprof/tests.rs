//! Tests on synthetic pprof messages. The host tests cover real profiles from Go's runtime.

use std::os::unix::fs::MetadataExt;

use prost::Message;

use super::messages::{Function, Line, Location, Mapping, Profile, Sample, ValueType};
use super::*;
use crate::analysis::{Filter, Quality, Selection};
use crate::formats::testing::{as_folded, exported};
use crate::formats::{Format, ImportOptions, symbolic};
use crate::profile::{
    Builder, Detail, EMPTY_STACK, EventKind, File, FileKind, Name, SymbolStatus, Thread, Unit,
};

const STRINGS: [&str; 9] = [
    "",
    "cpu",
    "nanoseconds",
    "space",
    "bytes",
    "main",
    "inner",
    "/no/app",
    "a.c",
];

/// Returns a profile in which `inner`, inlined into `main`, calls an unsymbolized address. Names,
/// types and units are indices into [`STRINGS`].
pub fn message() -> Profile {
    let kind = |r#type, unit| ValueType { r#type, unit };
    let line = |function_id| Line {
        function_id,
        line: 7,
    };
    let location = |id, line| Location {
        id,
        mapping_id: 1,
        address: 0x1000 + id,
        line,
    };
    let function = |id, name| Function {
        id,
        name,
        system_name: 0,
        filename: 8,
    };
    let sample = |location_id, value| Sample {
        location_id,
        value,
        label: Vec::new(),
    };
    Profile {
        sample_type: vec![kind(3, 4), kind(1, 2)],
        sample: vec![
            sample(vec![1], vec![64, 30]),
            sample(vec![2, 1], vec![0, 10]),
        ],
        mapping: vec![Mapping {
            id: 1,
            memory_start: 0x1000,
            file_offset: 0x200,
            filename: 7,
            ..Mapping::default()
        }],
        location: vec![location(1, vec![line(2), line(1)]), location(2, Vec::new())],
        function: vec![function(1, 5), function(2, 6)],
        string_table: STRINGS.map(Vec::from).into(),
        period: 10,
        ..Profile::default()
    }
}

fn read(bytes: &[u8]) -> anyhow::Result<crate::profile::Profile> {
    super::read(bytes, &ImportOptions::new(Detail::Totals))
}

fn symbolized(bytes: &[u8]) -> anyhow::Result<crate::profile::Profile> {
    let mut profile = read(bytes)?;
    crate::code::symbols::Symbolizer::default().resymbolize(&mut profile);
    Ok(profile)
}

#[test]
fn sample_types_become_events_with_the_last_as_the_default() {
    let bytes = message().encode_to_vec();
    assert!(recognise(&bytes));
    let profile = symbolized(&bytes).unwrap();
    assert_eq!(
        as_folded(&profile),
        "main;inner_[i] 3\nmain;inner_[i];app+0x202 1\n"
    );
    let cpu = EventKind::count("cpu", Unit::Samples, Some(10));
    let space = EventKind::count("space/bytes", Unit::Events, None);
    assert_eq!(profile.info.events, [cpu, space]);
}

#[test]
fn invalid_or_oversized_profiles_are_rejected() {
    let error_of = |change: fn(&mut Profile)| {
        let mut message = message();
        change(&mut message);
        format!("{:#}", read(&message.encode_to_vec()[..]).unwrap_err())
    };
    assert!(error_of(|it| it.sample[0].value[1] = -1).contains("negative"));
    assert!(error_of(|it| it.sample[0].location_id = vec![9]).contains("a location that"));
    assert!(error_of(|it| it.sample[0].location_id = vec![1; 20_000]).contains("deeper"));
    let empty_samples = b"\x12\0".repeat(5_000_001);
    let error = read(&empty_samples).unwrap_err();
    assert!(error.to_string().contains("limit"));
}

#[test]
fn a_sample_type_with_negative_values_is_left_out_unless_it_is_the_default() {
    let mut message = message();
    message.sample[0].value[0] = -1;
    let profile = symbolized(&message.encode_to_vec()).unwrap();
    assert_eq!((profile.info.events.len(), profile.sample_count()), (1, 4));
    assert!(profile.info.notes[0].contains("space/bytes has negative values"));
}

/// Builds one sample per stack. `;` separates locations, and `>` the frames within one.
fn of_stacks(stacks: &[&str], source: &str) -> Profile {
    let mut message = Profile {
        sample_type: vec![ValueType { r#type: 1, unit: 0 }],
        string_table: ["", "samples", source].map(Vec::from).into(),
        ..Profile::default()
    };
    for stack in stacks {
        let mut location_id = Vec::new();
        for frames in stack.rsplit(';') {
            let mut line = Vec::new();
            for name in frames.rsplit('>') {
                let id = message.string_table.len();
                message.string_table.push(name.into());
                message.function.push(Function {
                    id: id as u64,
                    name: 0,
                    system_name: id as i64,
                    filename: 2,
                });
                line.push(Line {
                    function_id: id as u64,
                    line: 1,
                });
            }
            let id = message.location.len() as u64 + 1;
            message.location.push(Location {
                id,
                line,
                ..Location::default()
            });
            location_id.push(id);
        }
        message.sample.push(Sample {
            location_id,
            value: vec![1],
            label: Vec::new(),
        });
    }
    message
}

#[test]
fn drop_frames_matches_demangled_names_and_prunes_callees() {
    let stacks = [
        "main;a;malloc;sample",
        "main;b>_Znwm>inner;sample",
        "main;_ZN5store5flushEv;malloc_kept",
        "main;xmalloc",
        "malloc;c;malloc",
    ];
    let mut message = of_stacks(&stacks, "a.c");
    let patterns = message.string_table.len() as i64;
    (message.drop_frames, message.keep_frames) = (patterns, patterns + 1);
    (message.string_table).extend(["malloc.*|operator new", ".*_kept"].map(Vec::from));
    assert_eq!(
        as_folded(&symbolized(&message.encode_to_vec()).unwrap()),
        "main;a 1\nmain;b 1\nmain;store::flush();malloc_kept 1\nmain;xmalloc 1\nmalloc;c 1\n"
    );
    message.string_table[patterns as usize] = "(".into();
    let error = symbolized(&message.encode_to_vec()).unwrap_err();
    assert!(error.to_string().contains("drop_frames"));
}

#[test]
fn completeness_is_inferred_only_for_go_stacks() {
    let deep = |root: &str| format!("{root}{}", ";main.f".repeat(63));
    let stacks = [
        "runtime.main;main.main",
        "main.worker",
        &deep("main.worker"),
        &deep("main.f"),
    ];
    let complete = |stacks: &[&str], source| {
        let profile = symbolized(&of_stacks(stacks, source).encode_to_vec()).unwrap();
        Quality::new(&Selection::new(&profile, &Filter::default()).unwrap()).complete_stacks()
    };
    assert_eq!(complete(&stacks, "main.go"), Some(0.75));
    assert_eq!(complete(&["Thread.run;App.work"], "App.java"), None);
}

#[test]
fn a_binary_newer_than_the_profile_is_not_symbolized() {
    let program = std::env::current_exe().unwrap();
    let status = |time_nanos| {
        let mut message = Profile {
            time_nanos,
            ..message()
        };
        message.string_table[7] = program.as_os_str().as_encoded_bytes().into();
        symbolized(&message.encode_to_vec()).unwrap().files[0].symbol_status
    };
    let modified = program.metadata().unwrap().mtime() * 1_000_000_000;
    assert_eq!(status(modified - 60_000_000_000), SymbolStatus::Changed);
    assert_ne!(status(modified), SymbolStatus::Changed);
}

#[test]
fn the_first_mapping_is_the_main_program() {
    let mut builder = Builder::new(symbolic::info("test"));
    let thread = builder.thread(Thread::default());
    let mut stack = EMPTY_STACK;
    for file in [
        File::new(FileKind::ELF, "/lib/libc.so.6"),
        File::new(FileKind::ELF, "/bin/app"),
        File::new(FileKind::KERNEL, "[kernel]"),
    ] {
        let location = symbolic::locate_in(&mut builder, Name::new("f"), file, false);
        stack = builder.stack(stack, location);
    }
    let sample = crate::profile::Sample::new(thread, stack);
    builder.profile.samples.push(sample);
    let bytes = exported(&builder.profile, Format::Pprof);
    let message = Profile::decode(&bytes[..]).unwrap();
    assert_eq!(
        message.string_table[message.mapping[0].filename as usize],
        b"/bin/app"
    );
}
