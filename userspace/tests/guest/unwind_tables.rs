//! Tests in-kernel unwinding with the unwind tables that `record` uploads.
//! A `SyncedApp` blocks before each page fault until the test resumes it (`support/sync.rs`).

use regex_lite::Regex;

use crate::support::recording::{CAPTURE, wait_until};
use crate::support::sync::{FAULTS, SyncedApp};
use crate::support::{Scratch, succeed};

#[test]
fn huge_and_sigaltstack_stacks_are_truncated_until_tables_are_uploaded() {
    let scratch = Scratch::with_app("large_stacks");
    let huge = "^app;_start;.*;main;(huge;){32}spin;$";
    let signal = "^app;_start;.*;main;interrupted;.*;handler;spin;$";
    let truncated = concat!(
        r"^app;\[truncated\].*;spin;$|",
        r"^app;(libc\.so[^;]+;)?(__restore_rt;|__kernel_rt_sigreturn;)?handler;spin;$|",
        // On arm64, libc has frame records, so the frame-pointer chain reaches a little further.
        r"^app;interrupted;raise;libc\.so[^;]+;__kernel_rt_sigreturn;handler;spin;$",
    );
    for (mode, complete) in [("huge", huge), ("signal", signal)] {
        let app = SyncedApp::start_blocked(scratch.command("./app").arg(mode));
        let pid = app.process.pid();
        let stacks = scratch.attach(app, &["-p", &pid]);
        // A truncated stack causes only the tables for its own frames to be uploaded, so the next
        // stack may still be truncated at an outer frame.
        let n_truncated = stacks.count(truncated);
        assert!((1..=2).contains(&n_truncated), "{stacks}");
        stacks.assert_count(complete, FAULTS - n_truncated);
    }
}

#[test]
fn waits_below_a_megabyte_frame_are_complete_from_the_first_sample() {
    let scratch = Scratch::with_app("large_stacks");
    // "naps" sleeps 200 times for 1 ms, below a 1 MB frame.
    succeed(&mut scratch.recorder(&["-e", "off-cpu", "./app", "naps"]));
    // Until tables are uploaded, a large stack is copied in two halves; the outer one has `main`.
    (scratch.stacks(&[])).assert_all_match(";nap;", "^app;_start;.*;main;huge_frame_naps;nap;");
}

#[test]
fn stack_copying_can_be_forced_and_the_method_is_reported() {
    let scratch = Scratch::with_app("known_stacks-nofp");
    // Only the first of the ten samples is taken before its tables are uploaded.
    for (unwind, in_kernel) in [("auto", 0.9), ("copy", 0.0)] {
        let mut app =
            SyncedApp::start_blocked(scratch.command("./app").arg("sort").env("FAULTS", "11"));
        let mut recorder = scratch.start_recording(&["--unwind", unwind, "-p", &app.process.pid()]);
        app.resume_when_idle(FAULTS, &recorder);
        recorder.terminate();
        (scratch.stacks(&[]))
            .assert_fault_samples("^app;_start;.*;main;sort;.*;compare_ints;spin;");
        assert_eq!(scratch.json()["unwound_in_kernel"], in_kernel);
        let is_reported = scratch
            .run(&["report", CAPTURE])
            .contains("unwound in the kernel");
        assert_eq!(is_reported, unwind == "auto");
    }
}

#[test]
fn a_program_rewritten_in_place_never_uses_its_stale_table() {
    let scratch = Scratch::new();
    scratch.install("known_stacks", "fp");
    scratch.install("known_stacks-nofp", "nofp");
    // Keep the inode, size and mtime, but change the code.
    scratch.shell("truncate -s 1M fp nofp; cp fp app");
    let line = "for build in fp nofp fp nofp; do \
        cat $build >app; touch -d 2020-01-01 app; ./app recurse 5; done";
    let stacks = scratch.record(&["sh", "-c", line]);
    stacks.assert_count("^app;_start;.*;main;(recurse;){5}spin;$", 2 * FAULTS);
    // The overwritten program loses its symbols but keeps its frames.
    let unsymbolized = Regex::new(r"^app;app[^;]+;([^;]*libc[^;]+;)+(app\+[^;]+;){7}$").unwrap();
    let is_spin =
        |(stack, weight): &(String, u64)| unsymbolized.is_match(stack) && *weight == 2 * FAULTS;
    assert!(stacks.0.iter().any(is_spin), "{stacks}");
}

#[test]
fn a_filesystem_can_be_unmounted_soon_after_its_last_program_has_ended() {
    let scratch = Scratch::with_app("known_stacks-nofp");
    scratch.shell("mkdir mounted; mount -t tmpfs none mounted; cp app mounted");
    let mut recorder = scratch.start_recording(&["-a"]);
    SyncedApp::start(scratch.command("mounted/app").arg("spin")).resume_to_end(&recorder.pid());
    let mut umount = scratch.sh("umount mounted");
    wait_until(|| umount.output().unwrap().status.success());
    recorder.terminate();
    (scratch.stacks(&[])).assert_fault_samples("^app;_start;.*;main;spin;");
}

#[test]
fn kernel_and_user_space_unwind_real_programs_identically() {
    let scratch = Scratch::new();
    let python = "import json, re\nfor n in range(5): \
        re.findall(r'\\d+', json.dumps(sorted(({'a': str(i * 7919 % 1009)} for i in range(2000)), key=str)))";
    let sql = "create table t as select value, hex(value * 40503 % 9973) as code \
        from generate_series(1, 10000); create index i on t(code); select count(distinct code) from t;";
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/known_stacks.c");
    let programs: [&[&str]; 3] = [
        &["/usr/bin/python3", "-c", python],
        &["sqlite3", ":memory:", sql],
        &["gcc", "-O2", "-S", source],
    ];
    let agreed = Regex::new(r"both unwound [1-9]\d* samples, and disagree on 0\b").unwrap();
    for program in programs {
        let flags = ["-q", "--unwind", "both", "-F", "2000", "--"];
        succeed(&mut scratch.recorder(&[&flags[..], program].concat()));
        let notes = scratch.notes();
        assert!(agreed.is_match(&notes), "{}: {notes}", program[0]);
    }
}

#[test]
fn recording_to_dev_stdout_preserves_the_symlink() {
    let scratch = Scratch::new();
    scratch.shell("sysprof-rs record -qo /dev/stdout -- true >capture; test -L /dev/stdout");
    assert_eq!(scratch.json()["target"], "true");
}
