//! Tests the kernel module's unwinding of Python interpreter frames. The workload `shapes.py`
//! exercises each kind of Python frame.
//! A synced program (`SyncedApp`, `run_synced`) blocks before each page fault until resumed.

use std::fs;

use crate::support::python::{check_chains, pythons};
use crate::support::recording::{CAPTURE, Running, Stacks};
use crate::support::sync::{EVERY_FAULT, FAULTS, SyncedApp};
use crate::support::{BINARY, Scratch};

const SPIN: &str = r"spin \(shapes\.py\)_\[p\]";
/// Matches the kernel frames of the page faults that `shapes.py` takes on purpose.
const IN_READV: &str = r"vfs_readv_\[k\];.*";

fn with_shapes() -> Scratch {
    let scratch = Scratch::new();
    scratch.install_script("shapes.py");
    scratch
}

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
        "1", "chrt", "-f", "1", BINARY, "record", "-qo", CAPTURE, "-bmodule",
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
        let lines = report(&["-f", "lines", "--function", "^spin"]);
        let hot = lines.lines().find(|line| line.contains("# the hot line"));
        assert!(
            hot.is_some_and(|line| line.contains("shapes.py:14")),
            "{lines}"
        );
    }
}

#[test]
fn waits_and_disk_reads_have_python_frames() {
    let scratch = Scratch::new();
    let script = "import os, time\n\
                  def load(): open('disk/file', 'rb').read()\n\
                  def nap(): time.sleep(0.1)\n\
                  os.write(0, b'.'); os.read(0, 1); nap(); load()";
    scratch.write("reader.py", script);
    let shell = "mkfs.ext2 -qF /dev/vda 64M && mkdir disk && mount /dev/vda disk && \
                 head -c 1M /dev/zero >disk/file && umount disk && mount /dev/vda disk && \
                 exec \"$0\" record -qb module -e disk,off-cpu -o capture -- /usr/bin/python3 -S reader.py";
    let arguments = ["--mount", "sh", "-c", shell, BINARY];
    scratch.run_synced(scratch.command("unshare").args(arguments));
    let waits = scratch.stacks(&["-e", "off-cpu"]);
    let napping = r"nap \(reader\.py\)_\[p\];.*\[sleeping\]";
    assert!(waits.count(napping) > 0, "{waits}");
    let stacks = scratch.stacks(&["-e", "disk"]);
    let file_reads = stacks.count("/file;$");
    assert!(file_reads > 0, "{stacks}");
    assert_eq!(
        stacks.count(r"load \(reader\.py\)_\[p\];.*/file;$"),
        file_reads,
        "{stacks}"
    );
}

#[test]
fn a_renamed_interpreter_in_a_container_has_python_frames() {
    let scratch = with_shapes();
    let shell = "mkdir -p own && mount -t tmpfs none own && cp /usr/bin/python3 own/app && \
                 PYTHONHOME=/usr exec own/app -S shapes.py";
    let mut command = scratch.command("unshare");
    command.args(["--mount", "--pid", "--kill-child", "sh", "-c", shell]);
    let mut script = SyncedApp::start_blocked(command.env("FAULTS", "100"));
    script.resume(1);
    let mut record = |arguments: &[&str]| {
        let mut recorder = scratch.start_recording(arguments);
        script.resume_when_idle(FAULTS, &recorder);
        recorder.terminate();
        scratch.stacks(&[])
    };
    for target in [&["-p", "app"][..], &["-a"]] {
        record(target).assert_fault_samples(&format!("^app;.*{SPIN};.*{IN_READV}"));
    }
    let stacks = record(&["--runtimes", "off", "-p", "app"]);
    stacks.assert_fault_samples(&format!(";_PyEval_.*{IN_READV}"));
    stacks.assert_never(r"_\[p\]");
    assert!(scratch.notes().contains("--runtimes off"));
}

#[test]
fn symbols_survive_killing_the_script_and_the_recorder() {
    let scratch = with_shapes();
    let mut script = SyncedApp::start_blocked(
        scratch
            .command("/usr/bin/python3")
            .args(["-S", "shapes.py"]),
    );
    let recorder = scratch.start_recording(&["-p", &script.process.pid()]);
    script.resume_when_idle(2, &recorder);
    scratch.wait_for_sample(IN_READV);
    drop((recorder, script));
    fs::remove_file(scratch.path("shapes.py")).unwrap();
    (scratch.stacks(&[])).assert_count(&format!("{SPIN};.*{IN_READV}"), 1);
}
