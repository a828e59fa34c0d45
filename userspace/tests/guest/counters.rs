//! Overflows of a hardware counter, which the lab kernel takes as NMIs.

use regex_lite::Regex;

use crate::support::Scratch;
use crate::support::recording::{CAPTURE, Stacks};

/// The emulated counter has a cycle a nanosecond.
const CYCLES_A_SAMPLE: u64 = 1_000_000;
const BACKENDS: [&str; 2] = ["module", "perf"];

fn record(scratch: &Scratch, flags: &[&str], mode: &str, least: u64, pattern: &str) -> Stacks {
    let command = |_: &str| scratch.recorder(&[flags, &["--", "./app", mode]].concat());
    scratch.record_until(least, pattern, command)
}

#[test]
fn cycles_and_the_clock_give_the_same_shares() {
    let scratch = Scratch::new();
    scratch.install("shapes-bare", "app");
    for backend in BACKENDS {
        let [clock, cycles] = [("cpu", 1), ("cycles", CYCLES_A_SAMPLE)].map(|(event, weight)| {
            let flags = ["-b", backend, "-e", event];
            let stacks = record(
                &scratch,
                &flags,
                "shares",
                4000 * weight,
                ";(six|three|one);",
            );
            let share = |path| {
                let whole = stacks.count(&format!("^app;_start;.*;main;{path};"));
                100.0 * whole as f64 / stacks.count(";(six|three|one);") as f64
            };
            ["most;six", "rest;three", "rest;one"].map(share)
        });
        println!("{backend}: {clock:.1?} by the clock, {cycles:.1?} by cycles");
        // Four standard deviations of a difference, at 4,000 samples each.
        for ((clock, cycles), truth) in clock.into_iter().zip(cycles).zip([60.0, 30.0, 10.0]) {
            assert!((clock - cycles).abs() < 4.5 && (cycles - truth).abs() < 7.0);
        }
    }
}

/// A timer's handler runs with interrupts off, and so does the switch of tasks.
#[test]
fn cycles_are_sampled_where_interrupts_are_off_and_a_clock_cannot_be() {
    const MASKED: &str = r";hrtimer_interrupt_\[k\];";
    let scratch = Scratch::new();
    scratch.install("shapes-bare", "app");
    for backend in BACKENDS {
        let flags = ["-b", backend, "-e", "cycles", "-c", "300007"];
        let stacks = record(
            &scratch,
            &flags,
            "timers",
            30 * 300_007,
            &format!(";await_timers;.*{MASKED}"),
        );
        let whole = format!(r"^app;_start;.*;main;await_timers;.*el0t_64_irq_\[k\].*{MASKED}");
        assert!(
            stacks.count(&whole) * 10 > stacks.count(MASKED) * 8,
            "{stacks}"
        );
        let by_clock = record(&scratch, &["-b", backend], "timers", 3000, "");
        by_clock.assert_never(MASKED);
    }
}

#[test]
fn a_sample_that_interrupts_another_is_counted_as_nested() {
    let scratch = Scratch::new();
    scratch.install("shapes-bare", "app");
    let mut command = scratch.recorder(&["-e", "cycles", "-e", "cpu", "-F", "2000"]);
    command
        .args(["--", "./app", "dive", "400"])
        .env("WORK", "5");
    crate::support::succeed(&mut command);
    let report = scratch.run(&["report", CAPTURE]);
    let nested = Regex::new(r"[1-9][0-9,]*\s+inside\s+another\s+sample").unwrap();
    let found = nested.find(&report).unwrap_or_else(|| panic!("{report}"));
    println!("{}", found.as_str());
}
