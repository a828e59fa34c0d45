//! Tests the `record` command's exit status, signal handling, output file and messages.
//! A synced program (`SyncedApp`, `run_synced`) blocks before each page fault until resumed.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::sync::{SyncedApp, wait_for_idle};
use crate::support::tmux::Terminal;
use crate::support::{BINARY, Scratch, stderr, stdout, succeed, words};

const NOBODY: u32 = 65534;

fn files(scratch: &Scratch) -> String {
    stdout(scratch.command("ls").arg("-A")).replace('\n', " ")
}

/// Builds an unprivileged shell command, in which `./tool` is `sysprof-rs`.
pub fn unprivileged(scratch: &Scratch, line: &str) -> Command {
    fs::set_permissions(scratch.path("."), fs::Permissions::from_mode(0o777)).unwrap();
    succeed(scratch.command("cp").args([BINARY, "tool"]));
    let mut command = scratch.command("sh");
    if nix::unistd::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.args(["-c", line]);
    command
}

#[test]
fn it_prints_the_backend_hottest_functions_and_next_steps() {
    let scratch = Scratch::with_app("known_stacks");
    let text = stderr(&mut scratch.sysprof(&["record", "--", "./app", "spin"]));
    for part in [
        "recording with the ",
        "to profile.sysprof",
        "spin",
        "Next: sysprof-rs report profile.sysprof",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(stderr(&mut scratch.sysprof(&["record", "-q", "true"])), "");
    assert_eq!(files(&scratch), "app profile.old.sysprof profile.sysprof ");
    assert_eq!(
        scratch.path("profile.sysprof").metadata().unwrap().mode() & 0o777,
        0o600
    );
}

#[test]
fn the_commands_exit_status_is_propagated() {
    let scratch = Scratch::new();
    let status = |line: &str| {
        scratch
            .recorder(&["-q", "--", "sh", "-c", line])
            .status()
            .unwrap()
            .code()
    };
    assert_eq!(status("exit 7"), Some(7));
    assert_eq!(status("kill -KILL $$"), Some(137));
}

#[test]
fn a_failed_start_leaves_the_old_capture_and_nothing_else() {
    let scratch = Scratch::new();
    scratch.write(CAPTURE, "old");
    for (arguments, status, message) in [
        (&["--", "./absent"][..], 127, "cannot run ./absent"),
        (&["--", "./capture"], 126, "Permission denied"),
        (&["-p", "4194305"], 1, "there is no process 4194305"),
        (&["-C", "9999", "true"], 1, "there is no CPU 9999"),
        (&["--cgroup", "absent"], 1, "not a cgroup v2 directory"),
        (&["-F", "2000000", "true"], 1, "lower -F"),
        (&["-e", "cycle", "true"], 2, "no such event"),
    ] {
        let output = scratch.recorder(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments:?}");
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(message),
            "{output:?}"
        );
        assert_eq!(fs::read(scratch.path(CAPTURE)).unwrap(), b"old");
        assert_eq!(files(&scratch), "capture ");
    }
    let message = scratch.fail(&["record", "-o", "absent/file", "--", "touch", "ran"]);
    assert!(message.contains("cannot create a file in") && !scratch.path("ran").exists());
}

#[test]
fn the_highest_rate_is_accepted_despite_the_random_period_shift() {
    let scratch = Scratch::new();
    for _ in 0..12 {
        assert_eq!(
            stderr(&mut scratch.recorder(&["-q", "-F100000", "true"])),
            ""
        );
    }
}

#[test]
fn sigterm_reaches_the_command_and_leaves_a_complete_file() {
    let scratch = Scratch::with_app("known_stacks");
    let mut recorder = Running::ready(&mut scratch.recorder(&["-q", "--", "./app", "forever"]));
    scratch.wait_for_sample(";spin;");
    recorder.signal(Signal::SIGTERM);
    assert_eq!(recorder.0.wait().unwrap().code(), Some(128 + 15));
    assert_eq!(stderr(&mut scratch.sysprof(&["report", CAPTURE])), "");
}

#[test]
fn on_a_terminal_there_is_a_status_line_and_ctrl_c_ends_it() {
    let scratch = Scratch::with_app("known_stacks");
    let terminal = Terminal::run(
        &scratch,
        "$S record -b perf -o capture ./app forever; echo status $?",
    );
    terminal.wait_for(" samples, 0 lost]");
    terminal.press(&["C-c"]);
    let screen = terminal.wait_for("Next: ");
    assert!(!screen.contains("lost]"), "{screen}");
    assert_eq!(stderr(&mut scratch.sysprof(&["report", CAPTURE])), "");
}

#[test]
fn after_sigkill_the_capture_opens_with_symbols_and_a_warning() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let recorder = Running::start(&mut scratch.recorder(&["-q", "-p", &app.pid()]));
    scratch.wait_for_sample(";spin;");
    drop(recorder);
    scratch
        .stacks(&[])
        .assert_all_match(";spin;", "^app;_start;.*;main;spin;");
    let warning = stderr(&mut scratch.sysprof(&["report", CAPTURE]));
    assert!(
        warning.contains("warning: The capture is truncated"),
        "{warning}"
    );
}

#[test]
fn running_out_of_space_fails_and_leaves_a_readable_capture() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let line = format!(
        "ulimit -f 16; exec \"$0\" record -b perf -o capture -p {}",
        app.pid()
    );
    let output = scratch.sh(&line).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("cannot write capture: File too large")
    );
    scratch
        .stacks(&[])
        .assert_all_match(";spin;", ";main;spin;");
    assert!(
        scratch
            .fail(&["record", "-o", "/dev/full", "true"])
            .contains("No space left")
    );
}

#[test]
fn a_duration_ends_a_command_and_a_delay_leaves_out_its_start() {
    let scratch = Scratch::with_app("known_stacks");
    succeed(&mut scratch.recorder(&["-d", "0.2", "--", "./app", "forever"]));
    assert!(scratch.json()["duration_us"].as_u64() >= Some(200_000));
    succeed(&mut scratch.recorder(&["--delay", "1h", "--", "./app", "spin"]));
    assert_eq!(scratch.json()["samples"], 0);
}

#[test]
fn a_recording_ends_with_its_target_and_a_command_beside_it_is_not_sampled() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let stacks = scratch.record(&["-p", &app.pid(), "--", "./app", "recurse", "1"]);
    stacks.assert_never(";recurse;");
    fs::remove_file(scratch.path(CAPTURE)).unwrap();
    let mut recorder = Running::start(&mut scratch.recorder(&["-q", "-p", &app.pid()]));
    wait_until(|| scratch.path(CAPTURE).exists());
    app.signal(Signal::SIGKILL);
    assert!(recorder.0.wait().unwrap().success());
}

#[test]
fn the_flight_recorder_keeps_the_newest_samples_and_every_snapshot() {
    let scratch = Scratch::with_app("known_stacks");
    let line = "./app recurse 1; sleep 0.6; exec ./app forever";
    let mut recorder =
        Running::ready(&mut scratch.recorder(&["-q", "--last", "0.5", "--", "sh", "-c", line]));
    assert!(!scratch.path(CAPTURE).exists());
    let name = |snapshot: u32| match snapshot {
        0 => CAPTURE.into(),
        _ => format!("{CAPTURE}.{snapshot}.sysprof"),
    };
    // SIGUSR1 requests a snapshot of the last 0.5 s. Repeat until a snapshot contains the second
    // program; by then the first has aged out.
    let mut snapshots = 0;
    wait_until(|| {
        recorder.signal(Signal::SIGUSR1);
        wait_until(|| scratch.path(name(snapshots)).exists());
        snapshots += 1;
        scratch
            .run(&["report", &name(snapshots - 1), "-ffolded"])
            .contains(";main;spin")
    });
    recorder.signal(Signal::SIGTERM);
    recorder.0.wait().unwrap();
    assert!((0..=snapshots).all(|snapshot| scratch.path(name(snapshot)).exists()));
    assert_eq!(
        files(&scratch).matches(CAPTURE).count() as u32,
        snapshots + 1
    );
    fs::rename(scratch.path(name(snapshots - 1)), scratch.path(CAPTURE)).unwrap();
    let stacks = scratch.stacks(&[]);
    stacks.assert_all_match(";spin;", ";main;spin;");
    stacks.assert_never(";recurse;");
    assert_eq!(scratch.json()["duration_us"], 500_000);
}

#[test]
fn the_extension_selects_the_format() {
    let scratch = Scratch::with_app("known_stacks");
    scratch.run(&["record", "-o", "x.svg", "--", "./app", "spin"]);
    let svg = scratch.read("x.svg");
    assert!(svg.contains("<svg") && svg.contains("<title>spin"));
}

#[test]
fn several_events_are_recorded_together_and_counted_exactly() {
    let scratch = Scratch::with_app("waits");
    // Pin the program, since each CPU's counter counts towards the period separately.
    let cpu = nix::sched::sched_getcpu().unwrap().to_string();
    let mut taskset = scratch.command("taskset");
    // "fresh" faults in this many new anonymous pages, in one burst.
    let mut app = SyncedApp::start_blocked(taskset.args(["-c", &cpu, "./app", "fresh", "1000"]));
    let flags = words("-qecpu -epage-faults -c10 --stack-size=4k -p");
    let mut recorder = Running::start(scratch.recorder(&flags).arg(app.process.pid()));
    wait_for_idle(&recorder.pid());
    app.resume(1);
    recorder.terminate();
    (scratch.stacks(&["-e", "page-faults"])).assert_count(";main;touch;$", 1000);
    assert_eq!(
        scratch.json()["events"],
        serde_json::json!(["cpu", "page-faults"])
    );
}

#[test]
fn an_unprivileged_user_gets_complete_stacks_with_zero_memlock() {
    let scratch = Scratch::with_app("known_stacks");
    let line = "ulimit -l 0; exec ./tool record -qo capture -e page-faults -c 1 ./app sort";
    scratch.run_synced(&mut unprivileged(&scratch, line));
    (scratch.stacks(&[])).assert_fault_samples("^app;_start;.*;main;sort;.*;compare_ints;spin;");
    assert_eq!(scratch.json()["backend"], "perf");
}

#[test]
fn under_sudo_the_capture_belongs_to_the_caller() {
    let scratch = Scratch::new();
    let caller = [("SUDO_UID", "1234"), ("SUDO_GID", "567")];
    succeed(scratch.recorder(&["true"]).envs(caller));
    let file = scratch.path(CAPTURE).metadata().unwrap();
    let own_ids = (
        nix::unistd::geteuid().as_raw(),
        nix::unistd::getegid().as_raw(),
    );
    let owner = if own_ids.0 == 0 { (1234, 567) } else { own_ids };
    assert_eq!(
        ((file.uid(), file.gid()), file.mode() & 0o777),
        (owner, 0o600)
    );
}

#[test]
fn more_programs_than_the_descriptor_limit_are_symbolized_in_every_mode() {
    let scratch = Scratch::with_app("known_stacks");
    // Each copy is deleted after it runs, so its symbols can come only from an open descriptor.
    let programs = "for n in $(seq 150); do cp app app$n; ./app$n spin; rm app$n; done";
    for flags in [
        "-o out.sysprof",
        "-o out.folded",
        "--last 1h -o out.sysprof",
    ] {
        let record = "record -qb perf -e page-faults -c 1 --unwind fp";
        let line = format!("ulimit -n 128; exec \"$0\" {record} {flags} -- sh -c \"$1\"");
        scratch.run_synced(scratch.sh(&line).arg(programs).env("FAULTS", "1"));
        fs::rename(
            scratch.path(flags.rsplit(' ').next().unwrap()),
            scratch.path(CAPTURE),
        )
        .unwrap();
        scratch
            .stacks(&[])
            .assert_count(r"^app\d+;.*;main;spin;$", 150);
    }
}
