//! Python's frames, as the module walks them.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::python::{check_chains, pythons};
use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{Scratch, succeed};

const SPIN: &str = r"spin \(shapes\.py\)_\[p\]";

fn with_shapes() -> Scratch {
    let scratch = Scratch::new();
    scratch.install_script("shapes.py");
    scratch
}

#[test]
fn short_calls_come_out_in_their_ratio_and_in_no_impossible_stack() {
    for python in pythons() {
        check_chains(&python, &[]);
    }
}

#[test]
fn each_kind_of_frame_is_under_its_callers() {
    for python in pythons() {
        eprintln!("{}", python.path);
        let scratch = with_shapes();
        let arguments = ["--", &python.path, "-S", "shapes.py"];
        let all = scratch.record_until(60, r";produce \(", |_| scratch.recorder(&arguments));
        let stacks = all.in_python();
        // 3.10 keeps no qualified names.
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
            // The arm64 guest has no hardware access flag: see the limits in docs/stacks.md.
            if calls == "in_child" && cfg!(target_arch = "aarch64") {
                continue;
            }
            let innermost = calls.rsplit(';').next().unwrap();
            let whole = format!("^<module>;main;{calls};spin;$");
            stacks.assert_always(&format!("{innermost};spin;"), &whole);
        }
        stacks.assert_never("call_odd;made_evn|call_evn;made_odd");
        stacks.assert_always(
            "in_thread;spin",
            r"_bootstrap_inner;(Thread\.)?run;in_thread;spin;$",
        );
        all.assert_always(
            &format!("descend.*{SPIN}"),
            r"^[^;]*;\[truncated\];.*descend",
        );
        // `sorted` is C, and so has a call of the eval loop on either side.
        let through_c =
            r";_start;.*;main \(shapes.py\)_\[p\];[^(]+;_PyEval_EvalFrameDefault;key \(";
        all.assert_always(r";key \(", through_c);

        let report = |flags: &[&str]| scratch.run(&[&["report", CAPTURE], flags].concat());
        assert!(!report(&[]).contains("_PyEval_"));
        assert!(report(&["--interpreter"]).contains("_PyEval_"));
        let lines = report(&["-f", "lines", "--function", "^spin"]);
        let hot = lines.lines().find(|line| line.contains("# the hot line"));
        assert!(
            hot.is_some_and(|line| line.contains("shapes.py:13")),
            "{lines}"
        );
    }
}

#[test]
fn a_wait_and_a_read_from_disk_have_the_function_that_asked() {
    let scratch = Scratch::new();
    let script = "import time\n\
                  def load(): open('disk/file', 'rb').read()\n\
                  def nap(): time.sleep(0.1)\n\
                  time.sleep(1); nap(); load()";
    fs::write(scratch.path("reader.py"), script).unwrap();
    let shell = "mkfs.ext2 -qF /dev/vda 64M && mkdir disk && mount /dev/vda disk && \
                 head -c 1M /dev/zero >disk/file && umount disk && mount /dev/vda disk && \
                 exec \"$0\" record -b module -e disk,off-cpu -o capture -- /usr/bin/python3 -S reader.py";
    let arguments = ["--mount", "sh", "-c", shell, crate::support::BINARY];
    succeed(scratch.command("unshare").args(arguments));
    let waits = scratch.stacks(&["-e", "off-cpu"]);
    let napping = r"nap \(reader\.py\)_\[p\];.*\[sleeping\]";
    assert!(waits.count(napping) > 0, "{waits}");
    let stacks = scratch.stacks(&["-e", "disk"]);
    let of_file = stacks.count("/file;$");
    assert!(of_file > 0, "{stacks}");
    assert_eq!(
        stacks.count(r"load \(reader\.py\)_\[p\];.*/file;$"),
        of_file,
        "{stacks}"
    );
}

#[test]
fn a_running_interpreter_of_any_name_in_a_container_has_its_frames() {
    let scratch = with_shapes();
    let shell = "mkdir own && mount -t tmpfs none own && cp /usr/bin/python3 own/app && \
                 PYTHONHOME=/usr exec own/app -S shapes.py forever";
    let mut command = scratch.command("unshare");
    command.args(["--mount", "--pid", "--kill-child", "sh", "-c", shell]);
    let _running = Running::ready(command.env("WORK", "1"));
    for target in [&["-p", "app"][..], &["-a"]] {
        scratch.record_until(50, &format!("^app;.*{SPIN}"), |work| {
            scratch.recorder(&[target, &["-d", work]].concat())
        });
    }
    let stacks = scratch.record_until(50, "_PyEval_", |work| {
        scratch.recorder(&["--runtimes", "off", "-p", "app", "-d", work])
    });
    stacks.assert_never(r"_\[p\]");
    assert!(scratch.notes().contains("--runtimes off"));
}

#[test]
fn names_outlive_a_killed_script_and_a_killed_recorder() {
    let scratch = with_shapes();
    let mut command = scratch.command("/usr/bin/python3");
    let script = Running::ready(
        command
            .args(["-S", "shapes.py", "forever"])
            .env("WORK", "1"),
    );
    let recorder = Running::start(&mut scratch.recorder(&["-q", "-p", &script.pid()]));
    let size = || fs::metadata(scratch.path(CAPTURE)).map_or(0, |file| file.len());
    // The first blocks may be from before the interpreter was recognised.
    for _ in 0..6 {
        let before = size();
        wait_until(|| size() > before);
    }
    recorder.signal(Signal::SIGKILL);
    drop(recorder);
    drop(script);
    fs::remove_file(scratch.path("shapes.py")).unwrap();
    assert!(scratch.stacks(&[]).count(SPIN) > 0);
}
