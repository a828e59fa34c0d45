//! Report tests for data that folded stacks cannot express: disk reads, off-CPU time, lost samples
//! and truncated stacks.

use insta::assert_snapshot;
use unicode_width::UnicodeWidthStr;

use super::*;
use crate::profile::{
    Builder, EMPTY_STACK, EventKind, File, FileKind, Function, Info, Name, Sample, StackId,
    SymbolStatus, Thread, Unit, UnwindStatus,
};

const MS: u64 = 1_000_000;

/// Adds a stack. Frame syntax: `name` is a function of `program`, `[label]` a pseudo-frame, `/path`
/// a file read, `k:name` is in the kernel, `c:name` in libc, and `?:name` in a stripped library.
pub fn add_stack(builder: &mut Builder, program: &str, frames: &str) -> StackId {
    frames.split(';').fold(EMPTY_STACK, |parent, frame| {
        let (name, mut file) = match frame.split_once(':') {
            Some(("k", name)) => (name, File::new(FileKind::KERNEL, "[kernel]")),
            Some(("c", name)) => (name, File::new(FileKind::ELF, "/lib/libc.so.6")),
            Some(("?", name)) => (name, File::new(FileKind::ELF, "libz.so")),
            _ if frame.starts_with('[') => (frame, File::new(FileKind::Pseudo, frame)),
            _ if frame.starts_with('/') => (frame, File::new(FileKind::Data, frame)),
            _ => (frame, File::new(FileKind::ELF, program)),
        };
        let has_symbol = !frame.starts_with("?:");
        if !has_symbol {
            file.symbol_status = SymbolStatus::Stripped;
        }
        let function = Function {
            name: Name::new(name),
            file: builder.file(file),
            has_symbol,
        };
        let location = builder.symbolic_location(function, false);
        builder.stack(parent, location)
    })
}

/// Builds a profile of `app`. Each sample is (event index, frames, weight, bytes read).
fn profile(events: &[(&str, Unit)], samples: &[(u8, &str, u64, u64)]) -> Profile {
    let mut builder = Builder::default();
    let process = Name::new("app");
    let thread = builder.thread(Thread {
        process,
        ..Thread::default()
    });
    for &(event, frames, weight, bytes) in samples {
        let stack = add_stack(&mut builder, "app", frames);
        let status = if frames.starts_with("main") {
            UnwindStatus::Complete
        } else {
            UnwindStatus::PastStackCopy
        };
        builder.profile.samples.push(Sample {
            event,
            weight,
            bytes,
            status,
            ..Sample::new(thread, stack)
        });
    }
    let event = |&(name, unit): &(&str, Unit)| match name {
        "off-cpu" => EventKind::interval(name),
        _ => EventKind::count(name, unit, (unit == Unit::Samples).then_some(1_000_000)),
    };
    builder.profile.info.events = events.iter().map(event).collect();
    builder.profile.info.backend = Name::new("module");
    builder.profile
}

pub fn format(format: Format) -> Options {
    Options {
        format,
        ..Options::default()
    }
}

pub fn render(profile: &Profile, filter: &Filter, options: &Options) -> String {
    let (selection, mut text) = (Selection::new(profile, filter).unwrap(), Vec::new());
    write(&selection, options, &mut text).unwrap();
    String::from_utf8(text).unwrap()
}

fn report(profile: &Profile, kind: Format) -> String {
    render(profile, &Filter::default(), &format(kind))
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
fn the_largest_defects_are_explained() {
    let samples = [
        (0, "main;?:libz.so+0x10", 61, 0),
        (0, "[truncated];deep", 9, 0),
        (0, "main", 30, 0),
    ];
    let mut profile = profile(&[("cpu", Unit::Samples)], &samples);
    profile.info.losses.overrun = 7;
    assert_snapshot!(report(&profile, Format::Flat));
}

#[test]
fn a_cjk_name_keeps_the_file_column_aligned() {
    let samples = [(0, "main;计算订单的总价", 2, 0), (0, "main;parse", 1, 0)];
    let text = report(&profile(&[("cpu", Unit::Samples)], &samples), Format::Flat);
    let file_column = |line: &str| {
        let before = line.strip_suffix("File").or(line.strip_suffix("app"));
        before.map(str::width)
    };
    let columns: Vec<usize> = text.lines().filter_map(file_column).collect();
    assert!(text.contains("计算订单的总价  app"), "{text}");
    assert_eq!(columns, [columns[0]; 4], "{text}");
}

/// Builds a profile in which perf sampled 0.4 s of 1 s of CPU time, and applies `change`. Returns
/// its coverage (the sampled share of CPU time) from the JSON report, and its Quality section.
fn coverage(change: impl FnOnce(&mut Info)) -> (Option<f64>, Vec<String>) {
    let mut profile = profile(&[("cpu", Unit::Samples)], &[(0, "main", 400, 0)]);
    profile.info.setup.clock_per_thread = true;
    profile.info.usage.cpu_ns = 1000 * MS;
    profile.info.usage.sampled_ns = 400 * MS;
    change(&mut profile.info);
    let json: serde_json::Value = serde_json::from_str(&report(&profile, Format::Json)).unwrap();
    let text = report(&profile, Format::Flat);
    let lines = text.lines().skip_while(|it| !it.starts_with("Quality:"));
    let lines: Vec<_> = lines.map(|line| line.trim().to_owned()).collect();
    assert_eq!(json["notes"], serde_json::json!(lines[1..]));
    (json["coverage"].as_f64(), lines)
}

#[test]
fn unsampled_cpu_time_is_reported_with_its_cause() {
    type Change = fn(&mut Info);
    let cases: [(Change, &str); 5] = [
        (
            |info| info.usage.threads_started = 2500,
            "It started 2,500 threads, and perf samples each only after a whole period (1.0 ms), \
             so short threads and processes are missed: use the module, or record with -a",
        ),
        (
            |info| info.usage.detached_ns = 550 * MS,
            "550.0 ms went to the teardown of processes",
        ),
        (
            |info| (info.setup.user_only, info.usage.kernel_ns) = (true, 590 * MS),
            "The target spends time in the kernel",
        ),
        (
            |info| info.setup.user_only = true,
            "The target spends time in the kernel",
        ),
        (|_| {}, "The sampling timer came late"),
    ];
    for (change, cause) in cases {
        let (share, lines) = coverage(change);
        assert_eq!((share, lines.len()), (Some(0.4), 3), "{lines:?}");
        assert!(lines[0].ends_with(", 40.0% coverage."), "{lines:?}");
        let amount = "600.0 ms of the target's 1.00 s of CPU time (60.0%) has no samples.";
        assert_eq!(lines[1], amount);
        assert!(lines[2].starts_with(cause), "{lines:?}");
    }
}

#[test]
fn good_coverage_is_json_only_and_needs_accounting() {
    let quality =
        ["Quality: 100.0% complete stacks, 100.0% symbolized leaves, 0 samples lost.".to_owned()];
    let good = coverage(|info| info.usage.sampled_ns = 950 * MS);
    assert_eq!(good, (Some(0.95), quality.to_vec()));
    let unknown = coverage(|info| info.usage = Default::default());
    assert_eq!(unknown, (None, quality.to_vec()));
}

#[test]
fn existing_children_are_reported_from_a_tenth_of_cpu_time() {
    let lines = |children_ms| {
        let change = |info: &mut Info| {
            info.usage.sampled_ns = 1000 * MS;
            info.usage.children_ns = children_ms * MS;
        };
        coverage(change).1
    };
    assert_eq!(lines(99).len(), 1);
    assert!(lines(100)[1].ends_with("They are not recorded: add --children."));
}
