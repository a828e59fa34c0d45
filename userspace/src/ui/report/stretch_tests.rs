//! Tests `--by time` on a built night of an agent, at 20 Hz.

use chrono::FixedOffset;
use insta::assert_snapshot;
use serde_json::{Value, json};

use super::timeline_tests::{CPU, OFF_CPU, Recording, SECOND, by};
use super::*;
use crate::profile::{ALL_PROCESSES, Name, Process, Thread};

const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;

/// Eight hours from 22:13:20 UTC. `web` keeps a quarter of a CPU busy but for an idle hour, has a
/// storm of 13 s, and exits after seven hours. Half an hour was not recorded.
fn night() -> Recording {
    let mut it = Recording::new();
    let info = &mut it.0.profile.info;
    let gap = 2 * HOUR..2 * HOUR + 30 * MINUTE;
    info.events.truncate(1);
    info.events[0].period_ns = Some(50_000_000);
    (info.target, info.duration) = (Name::new(ALL_PROCESSES), 8 * HOUR);
    info.gaps = Some(vec![gap.clone()]);
    let process_id = Some(it.0.process(Process {
        end: Some(7 * HOUR),
        ..Process::default()
    }));
    let web = it.0.thread(Thread {
        process: Name::new("web"),
        process_id,
        ..Thread::default()
    });
    for time in (0..7 * HOUR).step_by(SECOND as usize) {
        if !gap.contains(&time) && !(3 * HOUR..4 * HOUR).contains(&time) {
            it.add(web, CPU, time, 5, "main;serve");
        }
        if (5 * HOUR..5 * HOUR + 13 * SECOND).contains(&time) {
            it.add(web, CPU, time, 35, "main;rebuild_index");
        }
    }
    it
}

fn by_time() -> Options {
    Options {
        local_time: |time| time.with_timezone(&FixedOffset::east_opt(19_800).unwrap()),
        ..by(GroupBy::Time)
    }
}

fn groups(it: &Recording, filter: Filter) -> Vec<Value> {
    serde_json::from_value(it.json(filter, by_time())["groups"].take()).unwrap()
}

fn states(it: &Recording, filter: Filter) -> Vec<Value> {
    let states = groups(it, filter)
        .into_iter()
        .map(|mut it| it["state"].take());
    states.filter(|it| !it.is_null()).collect()
}

fn web() -> Filter {
    Filter {
        processes: vec!["web".into()],
        ..Filter::default()
    }
}

#[test]
fn a_spike_of_seconds_stands_out_of_a_night() {
    let night = night();
    assert_snapshot!(night.text(web(), by_time()));
    let groups = groups(&night, web());
    let spikes: Vec<_> = groups.iter().filter(|it| it["spike"] == true).collect();
    let storm = json!({
        "name": "2023-11-15T08:43:20+05:30", "start_us": 5 * HOUR, "end_us": 5 * HOUR + 13 * SECOND,
        "weight": 520, "samples": 520, "cpus": 2.0, "hottest": "rebuild_index", "spike": true,
    });
    assert_eq!(spikes, [&storm]);
    assert!(
        groups
            .windows(2)
            .all(|it| it[0]["end_us"] == it[1]["start_us"])
    );
    let weight: u64 = groups.iter().map(|it| it["weight"].as_u64().unwrap()).sum();
    assert_eq!(night.json(web(), by_time())["weight"], weight);
}

#[test]
fn an_empty_stretch_claims_only_what_is_known() {
    let mut night = night();
    assert_eq!(states(&night, web()), ["not_recorded", "idle", "gone"]);
    // The machine outlives its processes.
    assert_eq!(
        states(&night, Filter::default()),
        ["not_recorded", "idle", "idle"]
    );
    let focused = Filter {
        focus: Regex::new("serve").ok(),
        ..web()
    };
    assert_eq!(
        states(&night, focused),
        ["not_recorded", "no_match", "gone"]
    );
    // It may have exited in the gap.
    night.0.profile.processes[0].end = None;
    night.0.profile.samples.retain(|it| it.time < 2 * HOUR);
    assert_eq!(states(&night, web()), ["not_recorded", "idle_or_gone"]);
}

#[test]
fn a_wait_is_divided_among_its_stretches_and_keeps_no_cpu_busy() {
    let mut it = Recording::new();
    let thread = it.thread(1, "server");
    it.add(thread, CPU, 0, 500, "main;start");
    it.add(
        thread,
        OFF_CPU,
        SECOND / 2,
        2 * SECOND,
        "main;nap;[sleeping]",
    );
    let options = Options {
        limit: Some(3),
        ..by_time()
    };
    let report = it.json(Filter::default(), options);
    let row = |it: &Value| {
        (
            it["weight"].as_u64().unwrap(),
            it["cpus"].as_f64().unwrap() > 0.0,
        )
    };
    let rows: Vec<_> = report["groups"]
        .as_array()
        .unwrap()
        .iter()
        .map(row)
        .collect();
    assert_eq!(
        rows[rows.len() - 2..],
        [(SECOND, false), (SECOND / 2, false)]
    );
    assert_eq!(rows.iter().map(|it| it.0).sum::<u64>(), 2_500_000);
}
