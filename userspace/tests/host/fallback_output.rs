//! Tests that `record` saves elsewhere if its output fails, and that no partial files are left.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::support::recording::CAPTURE;
use crate::support::{Scratch, failure, stdout};

fn scratch() -> Scratch {
    let scratch = Scratch::with_app("known_stacks");
    for dir in ["out", "tmp"] {
        fs::create_dir(scratch.path(dir)).unwrap();
    }
    scratch
}

fn record(scratch: &Scratch, output: &str, line: &str) -> Command {
    let mut command =
        scratch.sysprof(&["record", "-q", "-b", "perf", "-o", output, "sh", "-c", line]);
    command.env("TMPDIR", scratch.path("tmp"));
    command
}

/// Asserts that `command` fails and saves to `expected` instead. Returns that file's folded stacks.
#[track_caller]
fn assert_saved_instead(scratch: &Scratch, command: &mut Command, expected: &str) -> String {
    let message = failure(command);
    assert!(
        message.ends_with(&format!("{expected} instead\n")),
        "{message}"
    );
    let report = scratch
        .sysprof(&["report", expected, "-f", "folded"])
        .output()
        .unwrap();
    assert_eq!(report.stderr, b"", "the file must be complete");
    String::from_utf8(report.stdout).unwrap()
}

#[test]
fn a_recording_survives_removal_of_its_directory() {
    for (output, fallback) in [("out/x", "x.1.sysprof"), ("out/x.folded", "x.1.folded")] {
        let scratch = scratch();
        let mut command = record(&scratch, output, "./app spin; rm -r out");
        assert!(assert_saved_instead(&scratch, &mut command, fallback).contains(";main;spin"));
    }
}

#[test]
fn a_capture_that_the_command_deletes_is_written_again() {
    let scratch = scratch();
    let line = "./app spin; until rm capture 2>/dev/null; do sleep 0.1; done";
    assert!(record(&scratch, CAPTURE, line).status().unwrap().success());
    assert!(scratch.stacks(&[]).count(";main;spin;") > 0);
}

#[test]
fn a_full_disk_falls_back_to_tmpdir() {
    // 1,500 bytes hold the capture's header, but not its samples and symbols.
    for (output, free_bytes, fallback) in [
        ("out/x", "1500", "tmp/x.1.sysprof"),
        ("x.folded", "9", "tmp/x.1.folded"),
    ] {
        let scratch = scratch();
        fs::remove_dir(scratch.path("tmp")).unwrap();
        let elsewhere = Scratch::new();
        std::os::unix::fs::symlink(elsewhere.path(""), scratch.path("tmp")).unwrap();
        let mut command = record(&scratch, output, "./app spin; ./app recurse 1");
        command.env("LD_PRELOAD", crate::program("bad_disk.so"));
        command
            .env("FULL_DIR", scratch.path(""))
            .env("FREE_BYTES", free_bytes);
        let report = assert_saved_instead(&scratch, &mut command, fallback);
        assert!(
            report.contains(";main;spin") && report.contains(";recurse"),
            "{report}"
        );
    }
}

#[test]
fn a_killed_export_leaves_no_temporary_file() {
    let scratch = Scratch::new();
    scratch.write("in", "main 1\n");
    for arguments in [
        &["export", "in", "-o", "out.svg"][..],
        &["diff", "in", "in", "-o", "out.svg"],
    ] {
        // A file opened with O_TMPFILE vanishes even on SIGKILL. Without it, only a signal handler
        // can remove the temporary file.
        for (signal, has_tmpfile) in [(libc::SIGKILL, true), (libc::SIGTERM, false)] {
            let mut command = scratch.sysprof(arguments);
            command.env("LD_PRELOAD", crate::program("bad_disk.so"));
            command.envs((!has_tmpfile).then_some(("NO_TMPFILE", "1")));
            let status = command.env("SIGNAL", signal.to_string()).status().unwrap();
            assert_eq!(status.signal(), Some(signal));
            assert_eq!(stdout(scratch.command("ls").arg("-A")), "in\n");
        }
    }
}

#[test]
fn a_closed_standard_error_changes_no_status() {
    let scratch = Scratch::new();
    scratch.write("in", "main 1\n");
    scratch.write("more", "main 2\n");
    for (arguments, status) in [
        (&["report", "absent"][..], 1),
        (&["diff", "in", "more", "--fail-slower", "5"], 0),
        (&["record", "-b", "perf", "./absent"], 127),
        (&["record", "-b", "perf", "sh", "-c", "exit 7"], 7),
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        let output = scratch.sysprof(arguments).stderr(closed).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments:?}");
    }
}

#[test]
fn a_pipe_that_is_closed_from_the_start_is_a_failure() {
    let scratch = scratch();
    let (_, closed) = std::io::pipe().unwrap();
    failure(record(&scratch, "/proc/self/fd/1", "touch ran").stdout(closed));
    assert!(!scratch.path("ran").exists());
}
