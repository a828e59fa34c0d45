//! Tests the agent's directory of captures (one per interval, called "cuts" in metric names) and
//! the commands that read it.
//! `run_synced` makes the program wait for an idle recorder before each page fault.

use std::fs;
use std::time::SystemTime;

use crate::support::agent::AGENT_DIR;
use crate::support::recording::{CAPTURE, Running};
use crate::support::{Scratch, succeed, words};

fn now() -> String {
    format!(
        "@{:.6}",
        SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
    )
}

#[test]
fn report_diff_and_export_take_a_time_range_of_the_directory() {
    let scratch = Scratch::with_app("known_stacks");
    let start = now();
    let script = "./app spin; date +@%s.%N >middle; ./app sort";
    let mut agent = scratch.agent("--every 0.1 -e page-faults -c 1 --");
    scratch.run_synced(agent.args(["sh", "-c", script]).env("FAULTS", "50"));
    let middle = scratch.read("middle");
    let middle = middle.trim();
    let before = scratch.stacks(&["--since", &start, "--until", middle]);
    let after = scratch.stacks(&["--since", middle]);
    before.assert_count(";main;spin;$", 50);
    after.assert_count("qsort.*;spin;$", 50);
    let own = scratch.stacks(&["--since", middle, "--mine"]);
    own.assert_count(r"^app;main;sort;\w+;spin;$", 50);
    assert_eq!(own.total(), after.total());
    before.assert_never("qsort");
    after.assert_never(";main;spin;");
    assert_eq!(
        before.total() + after.total(),
        scratch.stacks(&["--since", "-1h"]).total()
    );

    let ranges = [
        "diff",
        AGENT_DIR,
        "--before-since",
        &start,
        "--since",
        middle,
    ];
    let text = scratch.run(&ranges);
    assert!(text.contains("capture since 2"), "{text}");
    let diff = scratch.run_json(&[&ranges[..], &["-f", "json"]].concat());
    assert_eq!(diff["before"]["weight"], before.total());
    assert_eq!(diff["after"]["weight"], after.total());
    // The sides are scaled to one length, so their rates are compared.
    let [first, second] = [[&*start, middle], [middle, "now"]].map(|[since, until]| {
        let report = scratch.run_json(&[
            "report", AGENT_DIR, "--json", "--since", since, "--until", until,
        ]);
        report["duration_us"].as_f64().unwrap()
    });
    assert_eq!(diff["time"]["per_us"], second);
    let scaled = before.total() as f64 * second / first;
    assert!(
        (diff["time"]["before"].as_f64().unwrap() / scaled - 1.0).abs() < 0.01,
        "{diff}"
    );
    let mut functions = diff["functions"].as_array().unwrap().iter();
    let sort = functions.find(|it| it["name"] == "sort").unwrap();
    assert_eq!(sort["total"]["before"], 0.0);
    assert_eq!(sort["significant"], true, "{diff}");
    let overlapping = ["--before-until", "now", "--since", middle];
    let message = scratch.fail(&[&["diff", AGENT_DIR], &overlapping[..]].concat());
    assert!(message.contains("overlap"), "{message}");
    for output in ["out.html", "out.folded"] {
        scratch.run(&["export", AGENT_DIR, "--until", middle, "-o", output]);
    }
    let exported = scratch.read("out.folded");
    assert!(exported.contains(";spin") && !exported.contains("qsort"));
    let message = scratch.fail(&["report", AGENT_DIR, "--until", "2d"]);
    assert!(message.contains("nothing was recorded before"), "{message}");
}

#[test]
fn labels_group_and_filter_several_agents_directories() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let mut totals = Vec::new();
    fs::create_dir(scratch.path("fleet")).unwrap();
    for zone in ["a", "b"] {
        let arguments = format!("-p {} --label env=prod --label zone={zone}", app.pid());
        let mut agent = Running::start(&mut scratch.agent(&arguments));
        scratch.wait_for_increase("samples_total", 10);
        agent.terminate();
        totals.push((zone.to_string(), scratch.stacks(&[]).total()));
        fs::rename(scratch.path(AGENT_DIR), scratch.path("fleet").join(zone)).unwrap();
    }
    let mut zones = scratch.groups(&["fleet", "--by", "label=zone"]);
    zones.sort();
    // Each agent shifts its sampling period by up to 2.5%, and merging rescales the weights to the
    // shorter period.
    for ((zone, merged), (name, alone)) in zones.iter().zip(&totals) {
        let scaled = *alone..=alone * 106 / 100 + 1;
        assert!(
            zone == name && scaled.contains(merged),
            "{zones:?} {totals:?}"
        );
    }
    assert_eq!(zones.len(), 2);
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    let zone_b = scratch.groups(&[
        "fleet", "--by", "host", "--label", "zone=b", "--host", &host,
    ]);
    assert_eq!(zone_b, [(host, zones[1].1)]);
    let labels = scratch.groups(&["fleet/a", "--by", "label"]);
    assert_eq!(labels, [("env=prod, zone=a".into(), totals[0].1)]);
    assert!(scratch.run(&["report", "fleet"]).contains("(env=prod)."));
}

#[test]
fn the_directory_has_a_size_limit_and_a_lock() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let arguments = format!("-p {} --every 0.05 --max-size 6k", app.pid());
    let mut agent = Running::start(&mut scratch.agent(&arguments));
    scratch.wait_for_increase("removed_cuts_total{limit=\"size\"}", 3);
    assert!(!scratch.agent(&arguments).status().unwrap().success());
    assert!(scratch.log().contains("another agent is using"));
    agent.terminate();
    let bytes: u64 = (scratch.agent_captures().iter())
        .map(|it| it.metadata().unwrap().len())
        .sum();
    assert!((1..=6 << 10).contains(&bytes), "{bytes}");
    assert_eq!(bytes as f64, scratch.metric("folder_bytes"));
}

#[test]
fn oversized_debug_info_falls_back_to_symbols_with_a_note() {
    let scratch = Scratch::with_app("known_stacks-debug");
    scratch
        .run_synced(&mut scratch.agent("--max-debug-info 1k -e page-faults -c 1 -- ./app inline"));
    let stacks = scratch.stacks(&[]);
    stacks.assert_fault_samples(";main;outer;");
    stacks.assert_never(r"_\[i\]");
    assert!(
        scratch.notes().contains("app has no lines"),
        "{}",
        scratch.log()
    );
}

#[test]
fn a_replay_gives_each_cpu_its_rate_and_the_captures_stacks() {
    let scratch = Scratch::with_app("known_stacks");
    succeed(&mut scratch.recorder(&["./app", "spin"]));
    fs::rename(scratch.path(CAPTURE), scratch.path("played")).unwrap();
    succeed(&mut scratch.agent("--replay played --replay-cpus 4 -d 0.5"));
    scratch
        .stacks(&[])
        .assert_all_match(";spin;", "^replay;_start;.*;main;spin;");
    let seconds = scratch.json()["duration_us"].as_f64().unwrap() / 1e6;
    let cpus = scratch.groups(&[AGENT_DIR, "--by", "cpu"]);
    let is_at_rate = |(_, samples): &(String, u64)| (*samples as f64 - 500.0 * seconds).abs() < 2.0;
    assert!(
        cpus.len() == 4 && cpus.iter().all(is_at_rate),
        "{cpus:?} in {seconds} s"
    );
}

#[test]
fn bad_settings_are_rejected_early_without_echoing_passwords() {
    let scratch = Scratch::new();
    scratch.write("headers", "\nBearer hunter2\n");
    for (arguments, cause) in [
        ("--label env", "KEY=VALUE"),
        ("--label __name__=x", "begins with a letter"),
        ("--label a=1 --label a=2", "twice"),
        ("--max-size lots", "such as 500M"),
        ("--every 1ms", "at least 50ms"),
        (
            "--push https://me:hunter2@127.0.0.1:1",
            "pyroscope=URL or otlp=URL",
        ),
        (
            "--push otlp=https://me:hunter2@127.0.0.1:1",
            "--push-headers",
        ),
        ("--push otlp=127.0.0.1:1", "http://"),
        (
            "--push otlp=http://127.0.0.1:1 --push-headers headers",
            "line 2 of headers",
        ),
    ] {
        let line = format!("agent --dir {AGENT_DIR} {arguments} -- true");
        let message = scratch.fail(&words(&line));
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
        assert!(!scratch.path(AGENT_DIR).exists());
    }
}
