//! Holds the HTML report's analysis to that of `report`. Both get the same random recordings and
//! filters, and `tests.mjs` compares every field.

use std::ops::Range;
use std::process::Command;

use fastrand::Rng;
use itertools::Itertools;
use regex_lite::Regex;
use serde_json::{Value, json};

use crate::analysis::{CallTree, Filter, Grouping, NodeId, Selection};
use crate::profile::{EventKind, Name, Unit};
use crate::ui::report::timeline_tests::{CPU, OFF_CPU, Recording, SECOND, SLEEP, WAKE};
use crate::ui::report::{Format, Options};

const RECORDINGS: u64 = 100;
const FILTERS: usize = 8;
const DISK: u8 = 2;
/// Most times are multiples of this, so that ties are common.
const TICK: u64 = 10_000;
const END: u64 = 3 * SECOND;

fn callers(random: &mut Rng) -> String {
    const NAMES: [&str; 6] = [
        "serve",
        "fetch",
        "serve",
        "inline_get",
        "c:qsort",
        "[unknown]",
    ];
    let frames = (0..random.usize(..4)).map(|_| NAMES[random.usize(..NAMES.len())]);
    std::iter::once("main").chain(frames).join(";")
}

fn blocking_call(random: &mut Rng) -> String {
    match random.u8(..10) {
        0..4 => format!("c:pthread_mutex_lock;{SLEEP}"),
        4 => format!("c:pthread_cond_timedwait;{SLEEP}"),
        5 => format!("c:pthread_cond_wait;{SLEEP}"),
        6 | 7 => "c:read;k:pipe_read;k:schedule;[sleeping]".into(),
        8 => "k:schedule;[preempted]".into(),
        _ => "runtime.futex;[sleeping]".into(),
    }
}

/// Each thread runs and waits at its own pace. Some wait all the time.
fn recording(random: &mut Rng) -> Recording {
    let mut it = Recording::new();
    let disk = EventKind::count("disk", Unit::Events, None);
    it.0.profile.info.events.push(disk);
    let has_wakeups = random.u8(..5) > 0;
    let paces = &[1, 1, 10, 100, END / TICK][random.usize(..5)..];
    // Each thread has a second comm, from some time on.
    let comms = |tid| ["t", "renamed"].map(|name| it.thread(tid, &format!("{name}{tid}")));
    let threads: Vec<_> = (1..=random.u32(2..9)).map(comms).collect();
    for (tid, comms) in (1..).zip(&threads) {
        let pace = paces[random.usize(..paces.len())];
        let sites = [(); 3].map(|()| callers(random) + ";" + &blocking_call(random));
        let (mut time, renamed) = (0, random.u64(..4 * END));
        while time < END {
            let thread = comms[usize::from(time > renamed)];
            let (start, site) = (time, &sites[random.usize(..sites.len())]);
            let scale = if random.u8(..50) == 0 { 30 } else { pace };
            // A long wait has several fragments, and rounding may leave a gap between them.
            for fragment in 0..[1, 1, 1, 3][random.usize(..4)] {
                let length = (TICK * scale * random.u64(1..4)).min(END.saturating_sub(time));
                if length > 0 {
                    it.add(thread, OFF_CPU, time, length, site).count = u32::from(fragment == 0);
                }
                time += length + u64::from(random.u8(..9) == 0);
            }
            if has_wakeups && random.u8(..6) > 0 {
                let waker = threads.get(random.usize(..=threads.len())).map(|it| it[0]);
                let time = (time.min(END) - 2).max(start);
                it.wake(time, tid, waker, &format!("{};{WAKE}", callers(random)));
            }
            for _ in 0..random.u8(..3) {
                if time < END {
                    it.add(thread, CPU, time, 5, &callers(random));
                    let read = callers(random) + ";c:read;/var/db";
                    it.add(thread, DISK, time, random.u64(..2), &read).bytes = 4096;
                }
                time += TICK / 2;
            }
        }
    }
    let profile = &mut it.0.profile;
    profile.samples.sort_by_key(|it| it.time);
    for (line, location) in (1..).zip(&mut profile.locations) {
        for frame in &mut location.frames {
            frame.inlined = profile.functions[frame.function].name.starts_with("inline");
            frame.source = Some((Name::new("server.c"), line));
        }
    }
    it
}

fn time_range(random: &mut Rng) -> Option<Range<u64>> {
    let start = random.u64(..END / TICK) * TICK + random.u64(..2);
    random.bool().then(|| start..random.u64(start + 1..=END))
}

fn filter(random: &mut Rng) -> Filter {
    let events = ["wall", "wall", "wall", "off-cpu", "cpu", "disk"];
    let hidden = ["fetch", "pthread_mutex_lock", "sleeping"].get(random.usize(..9));
    let tids = (1..4).filter(|_| random.u8(..5) == 0);
    Filter {
        threads: tids.map(|tid| tid.to_string()).collect(),
        event: Some(events[random.usize(..events.len())].into()),
        time: time_range(random),
        hide: hidden.map(|it| Regex::new(it).unwrap()),
        mine: random.u8(..4) == 0,
        no_inline: random.u8(..4) == 0,
        ..Filter::default()
    }
}

/// Returns each function's descendants, as lines of a path and its self and total weight.
fn descendants(selection: &Selection) -> Value {
    let calls = CallTree::new(selection, Grouping::Function);
    let of_function = |symbol| {
        let tree = calls.descendants(symbol);
        let name = |id: NodeId| calls.symbol(tree[id].call.symbol()).full_name();
        let line = |id: NodeId| {
            let path = tree.ancestry(id).map(name).join("<");
            format!("{path} {} {}", tree[id].self_weight, tree[id].total)
        };
        let lines = tree.ids().filter(|&id| tree[id].total > 0).map(line);
        (
            calls.symbol(symbol).full_name(),
            json!(Vec::from_iter(lines)),
        )
    };
    let all = calls.costs().into_iter().map(|it| of_function(it.symbol));
    Value::Object(all.collect())
}

fn expected(it: &Recording, filter: &Filter) -> Value {
    let selection = Selection::new(&it.0.profile, filter).unwrap();
    let report = |format, function: Option<&str>| {
        let options = Options {
            format,
            function: function.map(String::from),
            limit: Some(usize::MAX),
            ..Options::default()
        };
        it.json(filter.clone(), options)
    };
    let has_weight = selection.samples().any(|(_, weight)| weight > 0);
    let of_functions = |format| has_weight.then(|| report(format, Some(".")));
    json!({
        "event": filter.event,
        "time": filter.time.as_ref().map(|it| [it.start, it.end]),
        "tids": filter.threads,
        "hide": filter.hide.as_ref().map(Regex::as_str),
        "mine": filter.mine,
        "noInline": filter.no_inline,
        "flat": report(Format::Flat, None),
        "callers": of_functions(Format::Callers),
        "lines": of_functions(Format::Lines),
        "waits": (selection.measure.unit == Unit::Microseconds).then(|| report(Format::Waits, None)),
        "descendants": descendants(&selection),
    })
}

/// Returns the data that the page embeds.
fn exported(it: &Recording, filter: &Filter) -> String {
    let selection = Selection::new(&it.0.profile, filter).unwrap();
    let options = super::Options {
        no_source: true,
        ..super::Options::default()
    };
    let mut page = Vec::new();
    super::write(&selection, &options, &mut page).unwrap();
    let page = String::from_utf8(page).unwrap();
    let (_, rest) = page.split_once("octet-stream\">").unwrap();
    rest.split_once('<').unwrap().0.into()
}

#[test]
fn the_pages_analysis_matches_report() {
    let fixture = |stream| {
        let mut random = crate::testing::random(stream);
        let it = recording(&mut random);
        let cases = Vec::from_iter((0..FILTERS).map(|_| expected(&it, &filter(&mut random))));
        let on_export = Filter {
            event: Some("wall".into()),
            ..filter(&mut random)
        };
        json!({
            "data": exported(&it, &Filter::default()),
            "cases": cases,
            "filtered": {"data": exported(&it, &on_export), "expected": expected(&it, &on_export)},
        })
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        Value::from_iter((0..RECORDINGS).map(fixture)).to_string(),
    )
    .unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/src/ui/html/tests.mjs");
    let output = Command::new("node").arg(script).arg(file.path()).output();
    let output = output.expect("`make setup` installs Node");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
}
