//! Tests of `diff` on recordings with unsampled or preempted time.

use insta::assert_snapshot;
use serde_json::Value;

use super::timeline_tests::{CPU, OFF_CPU, Recording, cpu_only};
use super::{Style, diff};
use crate::analysis::{Basis, Comparison, Filter};

fn compared(sides: [Recording; 2], filter: &Filter) -> (String, Value) {
    let sides =
        sides.map(|it| [diff::Recording::new("run".into(), &it.0.profile, filter).unwrap()]);
    let [before, after] = sides.each_ref().map(|it| diff::runs_of(it));
    let mut comparison = Comparison::of_runs(&before, &after);
    comparison.sort(Basis::Amount);
    let diff = diff::Diff::new([&sides[0], &sides[1]], &comparison);
    let mut text = Vec::new();
    diff.write_text(Style::default(), &mut text).unwrap();
    let json = diff.json();
    (String::from_utf8(text).unwrap(), json)
}

#[test]
fn the_overall_change_uses_kernel_accounting() {
    let run = |(samples, cpu_ms): (u64, u64)| {
        let mut it = Recording::new();
        let thread = it.thread(10, "server");
        it.add(thread, CPU, 0, samples, "main;parse");
        it.add(thread, CPU, 0, 100, "main;paint");
        it.0.profile.info.usage.sampled_ns = (samples + 100) * 1_000_000;
        it.0.profile.info.usage.cpu_ns = cpu_ms * 1_000_000;
        it
    };
    let runs = || [(900, 1000), (850, 2000)].map(run);
    let (text, json) = compared(runs(), &cpu_only());
    assert_snapshot!(text);
    assert_eq!(json["time"]["after"].as_f64().unwrap().round(), 2e6);
    // The kernel accounts CPU time for the entire target, so it cannot apply to a filtered part.
    let mut focused = cpu_only();
    focused.focus = Some(regex_lite::Regex::new("paint").unwrap());
    let (_, json) = compared(runs(), &focused);
    assert_eq!(json["time"]["percent"], 0.0);
    assert_eq!(json["time"]["accounted"], false);
}

#[test]
fn preemption_and_the_blocking_it_causes_are_excluded() {
    let run = |[cpu, preempted, joined]: [u64; 3]| {
        let mut it = Recording::new();
        let (main, worker) = (it.thread(10, "server"), it.thread(11, "worker"));
        it.add(worker, CPU, 0, cpu, "work");
        it.add(worker, OFF_CPU, 0, preempted * 1000, "work;[preempted]");
        it.add(main, OFF_CPU, 0, joined * 1000, "main;join;[sleeping]");
        it
    };
    let against_quiet = |after| compared([[1000, 10, 1010], after].map(run), &Filter::default());
    let (text, json) = against_quiet([1000, 900, 1900]);
    assert_snapshot!(text);
    assert_eq!(json["waiting_for_cpu"]["change"], 890_000.0);
    assert_eq!(json["time"]["significant"], false);
    for slower in [[1500, 900, 2400], [1000, 10, 1900]] {
        assert_eq!(against_quiet(slower).1["time"]["significant"], true);
    }
    let functions = json["functions"].as_array().unwrap();
    assert!(functions.iter().all(|it| it["significant"] == false));
    // A timer sleep cannot be caused by another thread's preemption.
    let mut sleeper = run([1000, 900, 0]);
    let main = sleeper.thread(10, "server");
    let nap = "main;c:clock_nanosleep;[sleeping]";
    sleeper.add(main, OFF_CPU, 0, 1_900_000, nap);
    let (_, json) = compared([run([1000, 10, 1010]), sleeper], &Filter::default());
    assert_eq!(json["time"]["significant"], true);
}

#[test]
fn periods_of_different_lengths_are_compared_by_rate() {
    let period = |seconds: u64, rebuild: u64| {
        let mut it = Recording::new();
        let thread = it.thread(10, "server");
        it.add(thread, CPU, 0, seconds * 300, "main;serve");
        it.add(thread, CPU, 0, seconds * rebuild, "main;rebuild_index");
        let usage = &mut it.0.profile.info.usage;
        usage.sampled_ns = seconds * (300 + rebuild) * 1_000_000;
        usage.cpu_ns = usage.sampled_ns + seconds * 3_000_000;
        let mut recording = diff::Recording::new("dir".into(), &it.0.profile, &cpu_only()).unwrap();
        recording.unattributed.scale(13.0 / seconds as f64);
        [recording]
    };
    let (calm, storm) = (period(75, 0), period(13, 600));
    let mut comparison = Comparison::of_runs(&diff::runs_of(&calm), &diff::runs_of(&storm));
    comparison.sort(Basis::Amount);
    let diff = diff::Diff {
        period: Some(13_000_000),
        ..diff::Diff::new([&calm, &storm], &comparison)
    };
    let mut text = Vec::new();
    diff.write_text(Style::plain(80), &mut text).unwrap();
    assert_snapshot!(String::from_utf8(text).unwrap());
}

#[test]
fn a_function_of_both_sides_is_shown_in_the_later_binary() {
    let run = |(binary, samples): (&str, u64)| {
        let mut it = Recording::new();
        let thread = it.thread(10, "app");
        it.add(thread, CPU, 0, samples, "main;validate");
        (it.0.profile.files.iter_mut()).for_each(|it| it.path = binary.into());
        it
    };
    let (text, _) = compared([("/v1", 1000), ("/v2", 2000)].map(run), &cpu_only());
    assert!(text.contains("v2") && !text.contains("v1"), "{text}");
}
