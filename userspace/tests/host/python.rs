//! Tests what is particular to Python's frames with perf: the holder threads, and the advice when
//! they cannot read.

use std::fs;

use crate::runtimes::remove_perf_map;
use crate::support::python::{check_chains, pythons};
use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{Scratch, succeed};

const UNKNOWN: &str = r"_PyEval_EvalFrameDefault;\[unknown Python frames\];";

/// Starts Python spinning on CPU 0.
fn spinning(scratch: &Scratch) -> Running {
    let script = "def spin():\n  while True: sum(range(99))\nprint('ready', flush=True); spin()";
    Running::ready(
        scratch
            .command("taskset")
            .args(["1", "/usr/bin/python3", "-Sc", script]),
    )
}

fn holders(recorder: &Running) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", recorder.pid())).unwrap();
    let names = threads.filter_map(|it| fs::read_to_string(it.ok()?.path().join("comm")).ok());
    let is_holding = |name: &String| name.contains("-hold") || name.contains("-relay");
    let mut names: Vec<_> = names.filter(is_holding).collect();
    names.sort();
    names
}

#[test]
fn only_a_cpu_that_runs_python_gets_a_holder() {
    let (scratch, native) = Scratch::spinning("known_stacks");
    let recorder = Running::start(&mut scratch.recorder(&["-qp", &native.pid()]));
    scratch.wait_for_sample(";spin;");
    assert!(holders(&recorder).is_empty());

    let scratch = Scratch::new();
    let python = spinning(&scratch);
    let recorder = Running::start(&mut scratch.recorder(&["-qp", &python.pid()]));
    scratch.wait_for_sample(r";spin \(<string>\)_\[p\];");
    assert_eq!(holders(&recorder), ["sysprof-hold0\n", "sysprof-relay\n"]);
}

#[test]
fn top_and_the_agent_show_python_functions() {
    let scratch = Scratch::new();
    let python = spinning(&scratch);
    scratch.top_table(&["-b", "perf", "-p", &python.pid()], "spin");
    let _agent = Running::start(&mut scratch.agent(&format!("-p {}", python.pid())));
    scratch.wait_for_captures(1);
    scratch.wait_for_sample(r";spin \(<string>\)_\[p\];");
}

#[test]
fn an_unread_sample_is_marked_and_its_cause_is_named_first() {
    const YAMA: &str = "proc/sys/kernel/yama/ptrace_scope";
    for (fake, ptrace_scope, cause) in [
        ("FAKE_NO_READS", "1", "Yama"),
        ("FAKE_NO_READS", "0", "may not read the process's memory"),
        ("FAKE_CPUSET", "1", "cpuset"),
        ("FAKE_OLD_SCHED", "1", "Before Linux 6.12"),
    ] {
        let scratch = Scratch::new();
        let python = spinning(&scratch);
        let mut recorder = scratch.recorder(&["-qp", &python.pid()]);
        scratch.fake_machine(recorder.env(fake, "1"), &[(YAMA, ptrace_scope)]);
        let mut recorder = Running::start(&mut recorder);
        // Enough for the samples before the holder's start not to matter.
        wait_until(|| scratch.path(CAPTURE).exists() && scratch.stacks(&[]).count(UNKNOWN) > 1000);
        recorder.terminate();
        let notes = scratch.notes();
        let first = notes.lines().next().unwrap();
        assert!(
            first.contains("[unknown Python frames]") && first.contains(cause),
            "{notes}"
        );
        let stacks = scratch.stacks(&[]);
        stacks.assert_all_match(
            "_PyEval_EvalFrameDefault",
            &format!(r";_start;.*({UNKNOWN}|_\[p\])"),
        );
    }
}

#[test]
fn a_stripped_interpreter_needs_no_debug_package() {
    let scratch = Scratch::new();
    scratch.install_script("chains.py");
    succeed(
        scratch
            .recorder(&["/usr/bin/python3", "-S", "chains.py"])
            .env("WORK", "1"),
    );
    let notes = scratch.notes();
    assert!(!notes.contains("taken in python"), "{notes}");
}

/// Needs an interpreter of 3.12 or later in `SYSPROF_PYTHONS`.
#[test]
fn python_with_perf_trampolines_shows_each_function_once() {
    let with_trampolines: Vec<_> = pythons().into_iter().filter(|it| it.minor >= 12).collect();
    if with_trampolines.is_empty() {
        eprintln!("not run: no interpreter in SYSPROF_PYTHONS is 3.12 or later");
    }
    for python in with_trampolines {
        let scratch = check_chains(&python, &["-X", "perf"]);
        let report = scratch.json();
        let functions = report["functions"].as_array().unwrap().iter();
        assert_eq!(
            functions
                .filter(|it| it["name"] == "a2 (chains.py)")
                .count(),
            1
        );
        assert!(remove_perf_map(&scratch));
    }
}

/// Release 0.1 wrote the capture and the directory with the kernel module, and reported these weights.
#[test]
fn python_frames_and_waits_in_format_1_read_as_they_did() {
    let dir = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/captures/python-0.1");
    for (input, weights) in [
        ("wall.sysprof", [1_199_385, 1_133_783, 599_877, 100_511]),
        ("agent", [740_685, 720_720, 600_133, 100_969]),
    ] {
        let scratch = Scratch::new();
        succeed(
            scratch
                .command("cp")
                .args(["-r", &format!("{dir}/{input}"), CAPTURE]),
        );
        let stacks = scratch.stacks(&[]);
        let patterns = ["", r"_\[p\]", r";nap \(app", r";spin \(app"];
        assert_eq!(patterns.map(|it| stacks.count(it)), weights);
        let waits = scratch.run(&["report", CAPTURE, "-f", "waits"]);
        assert!(
            waits.contains("<module> (app.py) → nap (app.py)"),
            "{waits}"
        );
        let lines = scratch.run(&["report", CAPTURE, "-f", "lines", "--function", "^nap"]);
        assert!(lines.contains("app.py:2"), "{lines}");
    }
}
