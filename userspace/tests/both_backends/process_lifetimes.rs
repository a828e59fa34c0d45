//! Tests that samples get the comm and symbols valid at their timestamp, across fork, exec,
//! dlclose, file replacement and exit.
//! A synced program (`SyncedApp`, `run_synced`) blocks before each page fault until resumed.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use nix::sys::signal::Signal;

use crate::support::Scratch;
use crate::support::recording::CAPTURE;
use crate::support::sync::{FAULTS, SyncedApp};

fn scratch() -> Scratch {
    let scratch = Scratch::with_app("lifetimes");
    scratch.install("known_stacks", "other");
    scratch
}

#[test]
fn a_forked_child_inherits_comm_and_mappings() {
    let stacks = scratch().record(&["./app", "fork"]);
    stacks.assert_fault_samples("^app;_start;.*;main;before;");
    stacks.assert_fault_samples("^app;_start;.*;main;after;");
}

#[test]
fn after_exec_the_same_addresses_belong_to_the_new_program() {
    let stacks = scratch().record(&["setarch", "-R", "./app", "exec", "./other", "spin"]);
    stacks.assert_fault_samples("^app;_start;.*;main;before;");
    stacks.assert_fault_samples("^other;_start;.*;main;spin;");
    stacks.assert_never("^app;.*;spin;|^other;.*;before;");
}

#[test]
fn processes_that_exit_before_their_samples_are_read_are_symbolized() {
    // Each round waits until the recorder is idle, then keeps it stopped while `other` runs. With
    // small stack copies, all of one process's samples fit in a ring.
    let line = "for n in 1 2 3; do printf . >&0; head -c1 >/dev/null
        kill -STOP $PPID; ./other spin </dev/null; kill -CONT $PPID; done";
    let stacks = scratch().record(&["--stack-size", "8k", "sh", "-c", line]);
    stacks.assert_count("^other;_start;.*;main;spin;$", 3 * FAULTS);
}

#[test]
fn libraries_loaded_at_the_same_address_get_their_own_samples() {
    let scratch = scratch();
    scratch.install("plugin-first.so", "a.so");
    scratch.install("plugin-second.so", "b.so");
    let stacks = scratch.record(&["./app", "plugins", "./a.so", "./b.so"]);
    stacks.assert_fault_samples(";main;call_plugin;entry;in_first;");
    stacks.assert_fault_samples(";main;call_plugin;entry;in_second;");
}

#[test]
fn a_stripped_function_does_not_get_an_adjacent_symbol() {
    let scratch = scratch();
    scratch.install("plugin-stripped.so", "a.so");
    let stacks = scratch.record(&["./app", "plugins", "./a.so", "./a.so"]);
    stacks.assert_count(r";call_plugin;entry;a\.so\+0x[0-9a-f]+00;$", 2 * FAULTS);
    let report = scratch.run(&["report", CAPTURE]);
    assert!(
        report.contains("taken in a.so, which is stripped: install"),
        "{report}"
    );
}

/// Matches a thread's two outermost frames, with or without libc's debug file.
const THREAD_START: &str =
    r"(([^;]*clone[^;]*|thread_start);start_thread|libc\.so[^;]+;libc\.so[^;]+)";

#[test]
fn a_thread_outlives_the_main_one() {
    let stacks = scratch().record(&["./app", "orphan"]);
    stacks.assert_fault_samples(&format!("^app;{THREAD_START};in_thread;"));
}

#[test]
fn attach_samples_all_existing_threads_or_only_the_given_tid() {
    let expected = &format!("^app;{THREAD_START};under_lock;");
    let scratch = scratch();
    let start = || {
        let app = SyncedApp::start_blocked(scratch.command("./app").args(["threads", "3"]));
        let pid = app.process.pid();
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let tids = tasks.map(|task| task.unwrap().file_name().into_string().unwrap());
        let tids: Vec<_> = tids.filter(|tid| *tid != pid).collect();
        (app, pid, <[_; 3]>::try_from(tids).unwrap())
    };
    let (app, pid, tids) = start();
    scratch.attach(app, &["-p", &pid]);
    for tid in &tids {
        scratch
            .stacks(&["--thread", tid])
            .assert_fault_samples(expected);
    }
    let (app, _, [tid, ..]) = start();
    let stacks = scratch.attach(app, &["-t", &tid]);
    stacks.assert_fault_samples(expected);
    assert_eq!(scratch.stacks(&["--thread", &tid]).total(), stacks.total());
}

#[test]
fn an_odd_comm_is_escaped_and_a_renamed_thread_stays_in_its_process() {
    let scratch = scratch();
    let stacks = scratch.record(&["./app", "names"]);
    stacks.assert_fault_samples(r"^a:b\\x0a\\x1b\[m\) \\xc3;.*;main;after;");
    (scratch.stacks(&["--thread", "helper"])).assert_fault_samples("^app;.*;renamed;");
}

#[test]
fn an_odd_path_works_for_launch_and_attach() {
    let (scratch, path) = (Scratch::new(), OsStr::from_bytes(b"./my \xff\n/a (copy)"));
    fs::create_dir(scratch.path(path).parent().unwrap()).unwrap();
    scratch.install("known_stacks", path);
    let expected = r"^a \(copy\);_start;.*;main;spin;";
    scratch.run_synced(scratch.fault_recorder(&[]).arg(path).arg("spin"));
    scratch.stacks(&[]).assert_fault_samples(expected);
    let app = SyncedApp::start_blocked(scratch.command(path).arg("spin"));
    let pid = app.process.pid();
    scratch
        .attach(app, &["-p", &pid])
        .assert_fault_samples(expected);
}

#[test]
fn a_program_replaced_before_attach_keeps_its_symbols() {
    let scratch = scratch();
    let app = SyncedApp::start_blocked(scratch.command("./other").arg("spin"));
    let pid = app.process.pid();
    fs::rename(scratch.path("app"), scratch.path("other")).unwrap();
    (scratch.attach(app, &["-p", &pid])).assert_fault_samples("^other;_start;.*;main;spin;");
}

#[test]
fn a_program_deleted_while_recording_keeps_its_symbols() {
    let stacks = scratch().record(&["sh", "-c", "cp other gone; ./gone spin; rm gone"]);
    stacks.assert_fault_samples("^gone;_start;.*;main;spin;");
}

#[test]
fn a_program_in_a_memfd_is_symbolized() {
    let stacks = scratch().record(&["./app", "memfd", "./other", "spin"]);
    stacks.assert_fault_samples(";_start;.*;main;spin;");
}

#[test]
fn jit_code_gets_all_candidates_from_a_perf_map_written_at_exit() {
    let scratch = scratch();
    let stacks = scratch.record(&["sh", "-c", "./app jit >map"]);
    fs::remove_file(scratch.read("map").trim()).unwrap();
    stacks.assert_fault_samples(
        r"^app;_start;.*;main;run_jit_code;JS:made:here a\.js:1 or outdated_\[j\];",
    );
}

#[test]
fn a_stopped_recorder_reports_its_exact_losses() {
    // Overflows the ring. The program is pinned to one CPU, so all samples go to one ring.
    const BURST: u64 = 400;
    let scratch = scratch();
    let cpu = nix::sched::sched_getcpu().unwrap().to_string();
    let mut command = scratch.command("taskset");
    command.args(["-c", &cpu, "./other", "spin"]);
    let mut app = SyncedApp::start_blocked(command.env("FAULTS", "1000"));
    let mut recorder = scratch.start_recording(&["-p", &app.process.pid()]);
    recorder.suspend();
    app.resume(BURST);
    recorder.signal(Signal::SIGCONT);
    // Before Linux 6.0, perf reports lost samples only when it writes the next record.
    app.resume_when_idle(1, &recorder);
    recorder.terminate();
    let report = scratch.json();
    let [samples, lost] = ["samples", "lost"].map(|key| report[key].as_u64().unwrap());
    assert!(lost > 0, "{report}");
    assert_eq!(samples + lost, BURST + 1);
    (scratch.stacks(&[])).assert_count("^other;_start;.*;main;spin;$", samples);
    let report = scratch.run(&["report", CAPTURE]);
    assert!(report.contains("to a full ring"), "{report}");
}
