//! Reports of what folded text cannot hold: reads from disk, waits, losses and gaps in the names.

use insta::assert_snapshot;

use super::*;
use crate::profile::{
    Builder, EMPTY_STACK, EventKind, File, FileKind, Function, Name, Sample, StackEnd,
    SymbolStatus, Thread, Unit,
};

/// A frame is a function of `app`, a `[label]`, a `/file` that was read, or else `k:` and a
/// function of the kernel or `?:` and a stripped library.
fn profile(events: &[(&str, Unit)], samples: &[(u8, &str, u64, u64)]) -> Profile {
    let mut builder = Builder::default();
    let process = Name::new("app");
    let thread = builder.thread(Thread {
        process,
        ..Thread::default()
    });
    for &(event, frames, weight, bytes) in samples {
        let stack = frames.split(';').fold(EMPTY_STACK, |parent, frame| {
            let (name, file) = match frame.split_once(':') {
                Some(("k", name)) => (name, File::new(FileKind::Kernel, "[kernel]")),
                Some((_, name)) => (
                    name,
                    File {
                        symbol_status: SymbolStatus::Stripped,
                        ..File::new(FileKind::Program, "libz.so")
                    },
                ),
                None if frame.starts_with('[') => (frame, File::new(FileKind::Label, frame)),
                None if frame.starts_with('/') => (frame, File::new(FileKind::Data, frame)),
                None => (frame, File::new(FileKind::Program, "app")),
            };
            let function = Function {
                name: Name::new(name),
                named: file.symbol_status != SymbolStatus::Stripped,
                file: builder.file(file),
            };
            let location = builder.named_location(function, false);
            builder.stack(parent, location)
        });
        let end = if frames.starts_with("main") {
            StackEnd::Whole
        } else {
            StackEnd::PastWindow
        };
        builder.profile.samples.push(Sample {
            event,
            weight,
            bytes,
            end,
            ..Sample::new(thread, stack)
        });
    }
    let event = |&(name, unit): &(&str, Unit)| EventKind {
        name: Name::new(name),
        unit,
        period_ns: (unit == Unit::Samples).then_some(1_000_000),
    };
    builder.profile.info.events = events.iter().map(event).collect();
    builder.profile.info.backend = Name::new("module");
    builder.profile
}

fn report(profile: &Profile, format: Format) -> String {
    let options = Options {
        format,
        ..Options::default()
    };
    let mut text = Vec::new();
    write(
        &Selection::new(profile, &Filter::default()).unwrap(),
        &options,
        &mut text,
    )
    .unwrap();
    String::from_utf8(text).unwrap()
}

#[test]
fn reads_from_disk_have_bytes_and_a_table_by_file() {
    // Readahead has bytes but no weight.
    let samples = [
        (0, "main;load;k:filemap_fault;/data/index", 1, 4096),
        (0, "main;load;/data/index", 0, 124 << 10),
        (0, "main;scan;/data/log", 1, 2 << 20),
        (0, "main;scan;/data/log", 1, 2 << 20),
        (0, "main;touch;[swap]", 1, 4096),
    ];
    let profile = profile(&[("disk", Unit::Events)], &samples);
    assert_snapshot!(report(&profile, Format::Tree) + &report(&profile, Format::Folded));
}

#[test]
fn cpu_with_off_cpu_is_wall_clock_time() {
    let samples = [
        (0, "main;work", 400, 0),
        (1, "main;work;k:schedule;[preempted]", 100_000, 0),
        (1, "main;nap;k:schedule;[sleeping]", 500_000, 0),
    ];
    let events = [("cpu", Unit::Samples), ("off-cpu", Unit::Microseconds)];
    assert_snapshot!(report(&profile(&events, &samples), Format::Tree));
}

#[test]
fn the_biggest_gaps_are_explained() {
    let samples = [
        (0, "main;?:libz.so+0x10", 61, 0),
        (0, "[truncated];deep", 9, 0),
        (0, "main", 30, 0),
    ];
    let mut profile = profile(&[("cpu", Unit::Samples)], &samples);
    profile.info.losses.overrun = 7;
    assert_snapshot!(report(&profile, Format::Flat));
}
