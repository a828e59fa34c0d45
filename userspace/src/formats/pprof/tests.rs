//! Messages put together by hand. The host tests read what Go's runtime writes.

use prost::Message;

use super::messages::{Function, Line, Location, Mapping, Profile, Sample, ValueType};
use super::*;
use crate::analysis::{Filter, Selection};
use crate::formats::testing::{as_folded, survives_mutation};
use crate::profile::{Builder, EMPTY_STACK, File, FileKind, Name, Thread, Unit};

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

/// `main` with `inner` inlined, which calls an address that has no name.
fn message() -> Profile {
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

/// Reads a message and names its addresses, as loading does.
fn named(bytes: &[u8]) -> anyhow::Result<crate::profile::Profile> {
    let mut profile = read(bytes)?;
    crate::code::symbols::Symbolizer::default().improve(&mut profile);
    Ok(profile)
}

#[test]
fn sample_types_become_events_with_the_last_as_the_default() {
    let bytes = message().encode_to_vec();
    assert!(recognise(&bytes));
    let profile = named(&bytes).unwrap();
    assert_eq!(
        as_folded(&profile),
        "main;inner_[i] 3\nmain;inner_[i];app+0x202 1\n"
    );
    let events = profile.info.events.iter();
    let events: Vec<_> = events
        .map(|it| (&*it.name, it.unit, it.period_ns))
        .collect();
    assert_eq!(
        events,
        [
            ("cpu", Unit::Samples, Some(10)),
            ("space/bytes", Unit::Events, None)
        ]
    );
}

#[test]
fn what_cannot_be_shown_truly_is_refused() {
    let refusal = |change: fn(&mut Profile)| {
        let mut message = message();
        change(&mut message);
        format!("{:#}", read(&message.encode_to_vec()[..]).unwrap_err())
    };
    assert!(refusal(|it| it.sample[0].value[0] = -1).contains("negative"));
    assert!(refusal(|it| it.sample[0].location_id = vec![9]).contains("a location that"));
    assert!(refusal(|it| it.sample[0].location_id = vec![1; 20_000]).contains("deeper"));
    let empty_samples = b"\x12\0".repeat(5_000_001);
    assert!(
        read(&empty_samples[..])
            .unwrap_err()
            .to_string()
            .contains("limit")
    );
}

#[test]
fn the_first_mapping_is_the_main_program() {
    let mut builder = Builder::new(crate::formats::names::info("test"));
    let thread = builder.thread(Thread::default());
    let mut stack = EMPTY_STACK;
    for file in [
        File::new(FileKind::Program, "/lib/libc.so.6"),
        File::new(FileKind::Program, "/bin/app"),
        File::new(FileKind::Kernel, "[kernel]"),
    ] {
        let location = crate::formats::names::locate_in(&mut builder, Name::new("f"), file, false);
        stack = builder.stack(stack, location);
    }
    let sample = crate::profile::Sample::new(thread, stack);
    builder.profile.samples.push(sample);
    let mut bytes = Vec::new();
    let selection = Selection::new(&builder.profile, &Filter::default()).unwrap();
    write(&selection, &mut bytes).unwrap();
    let message = Profile::decode(&bytes[..]).unwrap();
    assert_eq!(
        message.string_table[message.mapping[0].filename as usize],
        b"/bin/app"
    );
}

#[test]
fn a_mutated_message_never_panics() {
    survives_mutation(&message().encode_to_vec(), named);
}
