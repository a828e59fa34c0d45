//! `coverage` agrees with the scheduler's account, and the report says why a profile falls short.

use crate::support::recording::{CAPTURE, Running};
use crate::support::{Scratch, stdout, succeed};

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.install("brief", "app");
    scratch
}

fn coverage(scratch: &Scratch) -> f64 {
    let report = scratch.json();
    report["coverage"]
        .as_f64()
        .unwrap_or_else(|| panic!("{report}"))
}

#[test]
fn it_is_the_share_of_the_commands_cpu_time_that_was_sampled() {
    let scratch = scratch();
    for mode in [&["halves"][..], &["children", "200"], &["threads", "1500"]] {
        let printed = stdout(scratch.recorder(&["./app"]).args(mode));
        let cpu_ns = 1e9 * printed.trim().parse::<f64>().unwrap();
        let report = scratch.json();
        let figure = |key: &str| report[key].as_f64().unwrap();
        let share = (figure("samples") + figure("lost")) * figure("period_ns") / cpu_ns;
        // The time that a virtual machine's host takes away is in our account, and not in this one.
        let error = coverage(&scratch) - share.min(1.0);
        assert!((-0.2..0.03).contains(&error), "{mode:?}: {share} {report}");
    }
}

#[test]
fn short_threads_are_named_as_the_cause() {
    let scratch = scratch();
    // At this rate a thread would have to run for 50 times as long to be sampled.
    succeed(&mut scratch.recorder(&["-F100", "./app", "threads", "2500"]));
    assert!(coverage(&scratch) < 0.7);
    let text = scratch.run(&["report", CAPTURE]);
    for part in ["% coverage.", "It started 2,500 threads", "with the module"] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn what_happened_during_the_delay_does_not_count() {
    let scratch = scratch();
    succeed(&mut scratch.recorder(&["--delay", "0.7", "./app", "late", "0.4"]));
    assert!(coverage(&scratch) > 0.75);
    assert!(!scratch.notes().contains("It started"));
}

#[test]
fn an_attach_counts_only_its_own_threads_and_cpus() {
    let scratch = Scratch::new();
    scratch.install("lives", "app");
    let app = Running::ready(scratch.command("./app").args(["threads", "3"]));
    app.let_work(0.3);
    let tasks = std::fs::read_dir(format!("/proc/{}/task", app.pid())).unwrap();
    let tid = tasks.last().unwrap().unwrap().file_name();
    let pid = app.pid();
    for target in [
        &["-p", &pid][..],
        &["-t", tid.to_str().unwrap()],
        &["-p", &pid, "-C", "0"],
    ] {
        let command = |work: &str| scratch.recorder(&[target, &["-d", work]].concat());
        scratch.record_until(100, "", command);
        assert!(coverage(&scratch) > 0.7, "{target:?}: {}", scratch.json());
    }
}

#[test]
fn time_in_the_kernel_is_named_where_a_user_may_not_sample_it() {
    let scratch = Scratch::new();
    let line = "exec ./tool record -o capture dd if=/dev/zero of=/dev/null bs=1M count=20000";
    succeed(&mut crate::record::unprivileged(&scratch, line));
    let notes = scratch.notes();
    if !notes.contains("Time in the kernel is left out") {
        return eprintln!("skipped: here any user may sample the kernel");
    }
    assert!(coverage(&scratch) < 0.3);
    assert!(notes.contains("It spends time in the kernel"), "{notes}");
    assert!(!notes.contains("timer came late"), "{notes}");
}

#[test]
fn there_is_no_figure_without_a_clock() {
    let scratch = scratch();
    succeed(&mut scratch.recorder(&["-epage-faults", "./app", "threads", "200"]));
    assert!(scratch.json()["coverage"].is_null());
}

#[test]
fn the_busy_children_of_an_idle_parent_are_pointed_out_and_can_be_included() {
    let scratch = scratch();
    let parent = Running::ready(scratch.command("./app").arg("parent"));
    let output = succeed(&mut scratch.recorder(&["-p", &parent.pid(), "-d", "1"]));
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(message.contains("add --children"), "{message}");
    let command = |work: &str| scratch.recorder(&["-p", &parent.pid(), "--children", "-d", work]);
    scratch.record_until(20, ";main;steadily;", command);
    assert!(!scratch.notes().contains("--children"));
}

#[test]
fn a_storm_of_mappings_does_not_wake_the_reader_for_each() {
    let scratch = scratch();
    // Each wake-up is one of these. Those of other tests are counted too, but are few.
    let interrupts = || {
        let table = std::fs::read_to_string("/proc/interrupts").unwrap();
        let line = table.lines().find(|line| line.contains("IRQ work"))?;
        let counts = line
            .split_whitespace()
            .filter_map(|it| it.parse::<u64>().ok());
        Some(counts.sum::<u64>())
    };
    let Some(before) = interrupts() else {
        return eprintln!("skipped: this machine does not count the interrupts that wake readers");
    };
    succeed(&mut scratch.recorder(&["./app", "maps", "100000"]));
    let count = interrupts().unwrap() - before;
    assert!(count < 50_000, "{count} interrupts");
}

#[test]
fn the_teardown_of_processes_is_in_the_account_though_no_counter_sees_it() {
    let scratch = scratch();
    succeed(&mut scratch.recorder(&["./app", "teardown", "80"]));
    let notes = scratch.notes();
    assert!(
        notes.contains("went to the teardown of processes"),
        "{notes}"
    );
}

#[test]
fn a_signal_handlers_own_stack_is_named_as_the_cause_of_a_cut() {
    let scratch = Scratch::new();
    scratch.install("far_stacks", "app");
    scratch.record(&["./app", "signal"]);
    let notes = scratch.notes();
    assert!(
        notes.contains("sigaltstack") && !notes.contains("build it"),
        "{notes}"
    );
}
