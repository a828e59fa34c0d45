//! Tests Python's frames. `shapes.py` exercises each kind of frame, and blocks before each of its
//! page faults until the test resumes it. With perf, only root's reads are certain to succeed.

use std::fs;

use crate::support::python::{IN_READV, SPIN, check_chains, pythons, with_shapes};
use crate::support::recording::{CAPTURE, Running, Stacks};
use crate::support::sync::{EVERY_FAULT, SyncedApp, wait_for_idle, wait_until_asleep};
use crate::support::{BINARY, Scratch};

#[test]
fn short_calls_yield_no_impossible_stacks() {
    for python in pythons() {
        check_chains(&python, &[]);
    }
}

/// Records `shapes.py`, with the recorder on the same CPU at real-time priority so that no sample
/// is lost. The page faults of a fork are not synchronised with the recorder, and a lost sample
/// could carry the only copy of a function's name.
fn record_shapes(scratch: &Scratch, python: &str) -> Stacks {
    let mut command = scratch.command("taskset");
    command.args(["1", python, "-S", "shapes.py"]);
    let mut script = SyncedApp::start_blocked(&mut command);
    let mut command = scratch.command("taskset");
    command.args([
        "1",
        "chrt",
        "-f",
        "1",
        BINARY,
        "record",
        "-qo",
        CAPTURE,
        "-b",
        crate::BACKEND,
    ]);
    let mut recorder = Running::start(
        command
            .args(EVERY_FAULT)
            .args(["-p", &script.process.pid()]),
    );
    script.resume_to_end(&recorder.pid());
    recorder.terminate();
    scratch.stacks(&["--focus", "vfs_readv"])
}

#[test]
#[ignore = "it needs root"]
fn each_kind_of_frame_has_its_callers() {
    for python in pythons() {
        eprintln!("{}", python.path);
        let scratch = with_shapes();
        let all = record_shapes(&scratch, &python.path);
        let stacks = all.in_python();
        // Python 3.10 has no qualified names in code objects.
        let class = if python.minor >= 11 { r"Shape\." } else { "" };
        for calls in [
            "key",
            "produce",
            "outer;inner",
            &format!("{class}__init__"),
            &format!("{class}größe"),
            "in_child",
            "reuse;call_odd;made_odd",
            "reuse;call_evn;made_evn",
        ] {
            // The arm64 test VM has no hardware access flag: see the limits in docs/stacks.md.
            if calls == "in_child" && cfg!(target_arch = "aarch64") {
                continue;
            }
            stacks.assert_fault_samples(&format!("^<module>;main;{calls};spin;"));
        }
        stacks.assert_fault_samples(r"_bootstrap_inner;(Thread\.)?run;in_thread;spin;");
        all.assert_fault_samples(&format!(r"^[^;]*;\[truncated\];.*descend.*{SPIN}.*"));
        // `sorted` is written in C, so it has an eval loop frame on each side.
        all.assert_fault_samples(
            r";_start;.*;main \(shapes.py\)_\[p\];[^(]+;_PyEval_EvalFrameDefault;key \(.*",
        );

        let report = |flags: &[&str]| scratch.run(&[&["report", CAPTURE], flags].concat());
        assert!(!report(&[]).contains("_PyEval_"));
        assert!(report(&["--interpreter"]).contains("_PyEval_"));
        let code = report(&["-f", "annotate", "--function", "^spin"]);
        assert!(
            code.contains("A Python function has no machine code"),
            "{code}"
        );
        let lines = report(&["-f", "lines", "--function", "^spin"]);
        let hot = lines.lines().find(|line| line.contains("# the hot line"));
        assert!(
            hot.is_some_and(|line| line.contains("shapes.py:14")),
            "{lines}"
        );
    }
}

#[test]
#[ignore = "it needs root"]
fn a_tail_calling_or_embedded_interpreter_has_its_frames() {
    // The first program holds `PyCode_Type` itself, and the second has musl's `struct pthread`.
    for program in ["interpreter-embedded", "interpreter-musl"] {
        let scratch = Scratch::with_app(program);
        for library in ["libinterpreter.so", "_greenlet.so"] {
            scratch.install(library, library);
        }
        let stacks = scratch.record(&["taskset", "1", "./app"]);
        let call = |name| format!(r"_PyEval_EvalFrameDefault;{name} \(app\.py\)_\[p\]");
        let [outer, inner, task] = ["outer", "inner", "task"].map(call);
        stacks.assert_fault_samples(&format!(
            ";main;{outer};call_back;_PyEval_Vector;{inner};spin;"
        ));
        if program == "interpreter-embedded" {
            // The greenlet's frames belong to the inner call, though it is near the leaf.
            stacks.assert_fault_samples(&format!(r";main;[^(]*;run_greenlet;{task};spin;"));
        }
    }
}

#[test]
#[ignore = "it needs root"]
fn a_wait_is_titled_by_the_programs_function_even_if_it_began_before_the_attach() {
    for python in pythons() {
        let scratch = Scratch::new();
        let script = "import os, threading, time\n\
                      def hang(): threading.Event().wait()\n\
                      def nap(): time.sleep(900)\n\
                      threading.Thread(target=hang).start()\n\
                      os.write(0, b'.'); os.read(0, 1); nap()";
        scratch.write("app.py", script);
        let mut script =
            SyncedApp::start_blocked(scratch.command(&python.path).args(["-S", "app.py"]));
        wait_until_asleep(&script.process.pid());
        let mut recorder =
            Running::start(&mut scratch.recorder(&["-qe", "off-cpu", "-p", &script.process.pid()]));
        wait_for_idle(&recorder.pid());
        script.answer();
        wait_until_asleep(&script.process.pid());
        wait_for_idle(&recorder.pid());
        recorder.terminate();
        let waits = scratch.run(&[
            "report",
            CAPTURE,
            "-f",
            "waits",
            "--function",
            "^(hang|nap) ",
        ]);
        let class = if python.minor >= 11 { "Condition." } else { "" };
        for title in [
            format!(". hang (app.py) → {class}wait (threading.py):"),
            ". <module> (app.py) → nap (app.py):".into(),
        ] {
            assert!(waits.contains(&title), "{}: {waits}", python.path);
        }
    }
}

#[test]
#[ignore = "it needs root"]
fn symbols_survive_killing_the_script_and_the_recorder() {
    let scratch = with_shapes();
    let mut script = SyncedApp::start_blocked(scratch.command("taskset").args([
        "1",
        "/usr/bin/python3",
        "-S",
        "shapes.py",
    ]));
    let recorder = scratch.start_recording(&["-p", &script.process.pid()]);
    script.resume_when_idle(4, &recorder);
    let in_key = format!(r"key \(shapes.*{SPIN};.*{IN_READV}");
    scratch.wait_for_sample(&in_key);
    drop((recorder, script));
    fs::remove_file(scratch.path("shapes.py")).unwrap();
    (scratch.stacks(&[])).assert_count(&in_key, 1);
}
