//! Tests sampling on hardware counter overflows, which the test VM's kernel delivers as NMIs.

use regex_lite::Regex;

use crate::record::BACKENDS;
use crate::support::recording::{CAPTURE, Running};
use crate::support::{Scratch, succeed, words};

#[test]
fn every_cycles_sample_has_correct_callers() {
    let scratch = Scratch::with_app("known_stacks-nofp");
    for backend in BACKENDS {
        // "shares" divides its work 6:3:1 among the functions `six`, `three` and `one`.
        succeed(&mut scratch.recorder(&["-b", backend, "-e", "cycles", "./app", "shares"]));
        let expected = "^app;_start;.*;main;(most;six|rest;three|rest;one);";
        scratch
            .stacks(&[])
            .assert_all_match(";(six|three|one);", expected);
    }
}

/// hrtimer callbacks and context switches run with IRQs disabled.
#[test]
fn cycles_sample_irqs_off_code_but_a_timer_does_not() {
    const IRQS_OFF: &str = r";hrtimer_interrupt_\[k\];";
    for backend in BACKENDS {
        let scratch = Scratch::with_app("known_stacks-nofp");
        let app = Running::ready(scratch.command("./app").arg("timers").env("WORK", "inf"));
        let flags = format!("record -o {CAPTURE} -qb {backend} -e cycles -c 300007");
        let mut recorder = Running::start(scratch.sysprof(&words(&flags)).args(["-p", &app.pid()]));
        let filter = format!(";await_timers;.*{IRQS_OFF}");
        scratch.wait_for_sample(&filter);
        recorder.terminate();
        (scratch.stacks(&[])).assert_all_match(&filter, &format!("^app;_start;.*;main{filter}"));
        succeed(&mut scratch.recorder(&["-b", backend, "-p", &app.pid(), "-d", "2"]));
        scratch.stacks(&[]).assert_never(IRQS_OFF);
    }
}

#[test]
fn a_sample_that_interrupts_another_is_counted_as_nested() {
    let scratch = Scratch::with_app("known_stacks-nofp");
    let mut command = scratch.recorder(&["-e", "cycles", "-e", "cpu", "-F", "2000"]);
    command
        .args(["--", "./app", "recurse", "400"])
        .env("WORK", "5");
    succeed(&mut command);
    let report = scratch.run(&["report", CAPTURE]);
    let nested = Regex::new(r"[1-9][0-9,]*\s+because\s+the\s+CPU\s+was\s+already").unwrap();
    let found = nested.find(&report).unwrap_or_else(|| panic!("{report}"));
    println!("{}", found.as_str());
}
