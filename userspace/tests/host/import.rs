//! Reading what the real perf has just recorded.

use std::fs;

use serde_json::Value;

use crate::report::json;
use crate::stacks::with_app;
use crate::support::{self, BINARY, Scratch};

/// Runs a line of shell. perf keeps its cache of programs in the scratch folder.
fn shell(scratch: &Scratch, line: &str) -> String {
    let mut command = scratch.command("sh");
    support::stdout(
        command
            .args(["-ec", line])
            .env("HOME", scratch.path(""))
            .env("S", BINARY),
    )
}

fn record(options: &str) -> Scratch {
    let scratch = with_app();
    shell(
        &scratch,
        &format!("perf record -q -F 1000 {options} ./app >stream"),
    );
    scratch
}

fn cost(report: &Value, function: &str, key: &str) -> u64 {
    let mut rows = report["functions"].as_array().unwrap().iter();
    let row = rows.find(|row| row["name"] == function);
    row.unwrap_or_else(|| panic!("no {function} in {report:#}"))[key]
        .as_u64()
        .unwrap()
}

/// Checks the count of samples, and that of the hot functions, against `perf report`.
fn assert_as_perf_reports(scratch: &Scratch, file: &str) -> Value {
    let theirs = shell(
        scratch,
        &format!("perf report -i {file} -q --no-children -g none -F sample,sym"),
    );
    let rows: Vec<(u64, &str)> = (theirs.lines().map(str::split_whitespace))
        .filter_map(|mut words| Some((words.next()?.parse().ok()?, words.nth(1)?)))
        .collect();
    let ours = json(scratch, &[file]);
    assert_eq!(ours["samples"], rows.iter().map(|row| row.0).sum::<u64>());
    for function in ["hot", "warm"] {
        assert!(
            rows.contains(&(cost(&ours, function, "self"), function)),
            "{theirs}\n{ours:#}"
        );
    }
    assert_eq!(ours["functions"][0]["name"], "hot");
    ours
}

#[test]
fn call_chains_give_what_perf_reports() {
    for (options, file) in [("", "perf.data"), ("-z", "perf.data"), ("-o -", "stream")] {
        let scratch = record(&format!("-e cpu-clock:u -g {options}"));
        let report = assert_as_perf_reports(&scratch, file);
        assert!(
            cost(&report, "main", "total") > cost(&report, "hot", "self"),
            "{options}"
        );
        let piped = shell(&scratch, &format!("cat {file} | $S report - --format json"));
        assert_eq!(serde_json::from_str::<Value>(&piped).unwrap(), report);
    }
}

#[test]
fn stack_copies_are_unwound() {
    let scratch = record("-e cpu-clock:u --call-graph dwarf -z");
    let report = assert_as_perf_reports(&scratch, "perf.data");
    // libc keeps no frame pointers, so a chain would not get this far.
    assert!(cost(&report, "_start", "total") > cost(&report, "hot", "self"));
    assert!(report["whole_stacks"].as_f64().unwrap() > 0.95);
}

#[test]
fn a_recording_with_no_stacks_says_so() {
    let report = assert_as_perf_reports(&record("-e cpu-clock:u"), "perf.data");
    assert!(report["notes"].to_string().contains("no call stacks"));
}

#[test]
fn the_first_event_is_shown_and_the_others_can_be_picked() {
    let scratch = record("-e cpu-clock:u -e page-faults/period=1/u -g");
    let counted = shell(&scratch, "perf script -F event");
    for (pick, event) in [
        (&[][..], "cpu-clock"),
        (&["-e", "page-faults"], "page-faults"),
    ] {
        let report = json(&scratch, &[&["perf.data"], pick].concat());
        assert_eq!(report["samples"], counted.matches(event).count(), "{event}");
    }
    assert!(
        scratch
            .run(&["report", "perf.data"])
            .contains("Other events, for -e: page-faults")
    );
}

#[test]
fn a_rebuilt_program_is_named_from_perfs_copy_or_not_at_all() {
    let scratch = record("-e cpu-clock:u -g");
    fs::remove_file(scratch.path("app")).unwrap();
    fs::copy(BINARY, scratch.path("app")).unwrap();
    assert!(shell(&scratch, "$S report perf.data -n 1").contains(" hot "));
    let text = shell(&scratch, "rm -r .debug; $S report perf.data");
    assert!(
        text.contains("app, which has changed since it ran") && text.contains("app+0x"),
        "{text}"
    );
}

#[test]
fn a_time_range_picks_its_share() {
    let scratch = record("-e cpu-clock:u -g");
    let count = |range| {
        json(&scratch, &["perf.data", "--time", range])["samples"]
            .as_u64()
            .unwrap()
    };
    let (early, late) = (count("..100ms"), count("100ms.."));
    assert!(
        (1..=101).contains(&early) && early + late == count("0.."),
        "{early} {late}"
    );
}
