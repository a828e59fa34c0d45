//! Recording on machines unlike this one, and within limits. `programs/machine.c` stands in for them.

use std::fs;
use std::io::BufRead;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{BINARY, Scratch, succeed};

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.install("brief", "app");
    scratch
}

/// A recorder on a machine with these variables of `machine.c`, and these files.
fn on_machine(
    scratch: &Scratch,
    variables: &[(&str, &str)],
    files: &[(&str, &str)],
    arguments: &[&str],
) -> Command {
    for (name, text) in files {
        let path = scratch.path("root").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let mut command = scratch.recorder(arguments);
    command
        .env("LD_PRELOAD", crate::program("machine.so"))
        .env("FAKE_ROOT", scratch.path("root"))
        .envs(variables.iter().copied());
    command
}

#[track_caller]
fn assert_noted(scratch: &Scratch, part: &str) {
    let notes = scratch.notes();
    assert!(notes.contains(part), "{notes}");
}

fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn cpu_is_counted_by_the_clock_where_there_are_cycles_too() {
    let scratch = scratch();
    let command = |_: &str| on_machine(&scratch, &[], &[], &["./app", "halves"]);
    let stacks = scratch.record_until(400, ";main;", command);
    let share = stacks.count(";faulting;") as f64 / stacks.count(";main;") as f64;
    assert!((0.4..0.6).contains(&share), "{stacks}");
}

#[test]
fn cycles_are_weighed_by_their_period() {
    let scratch = Scratch::new();
    scratch.install("waits", "app");
    let arguments = ["-ecycles", "--unwind=fp", "./app", "fresh", "100000"];
    succeed(&mut on_machine(&scratch, &[], &[], &arguments));
    let report = scratch.json();
    let [samples, weight] = ["samples", "weight"].map(|key| report[key].as_u64().unwrap());
    // The last period is unfinished, and the kernel may have made it long.
    assert!(weight > 2 * samples && weight < 150_000, "{report}");
    assert_eq!(report["unit"], "events");
}

#[test]
fn cycles_fall_back_to_the_clock_with_a_note() {
    let scratch = scratch();
    let arguments = ["-ecycles", "-c1000000", "./app", "halves"];
    let command = |_: &str| on_machine(&scratch, &[("FAKE_NO_CYCLES", "1")], &[], &arguments);
    scratch.record_until(20, ";steadily;", command);
    assert_eq!(scratch.json()["events"], serde_json::json!(["cpu"]));
    assert_noted(&scratch, "no counter of cycles");
}

#[test]
fn the_rate_is_clamped_to_the_kernels_limit() {
    let scratch = scratch();
    let limit = [("FAKE_MAX_RATE", "437")];
    succeed(&mut on_machine(
        &scratch,
        &limit,
        &[],
        &["-ecpu,cycles", "./app", "halves"],
    ));
    assert_noted(&scratch, "437 Hz and not 1000");
    assert!(scratch.json()["period_ns"].as_u64().unwrap() >= 1_000_000_000 / 437);
}

#[test]
fn multiplexing_is_told_only_where_it_happened() {
    let scratch = scratch();
    let arguments = ["-ecycles", "./app", "threads", "100"];
    succeed(&mut on_machine(&scratch, &[], &[], &arguments));
    assert!(!scratch.notes().contains("multiplexed"));
    let crowded = [("FAKE_CROWDED", "1")];
    succeed(&mut on_machine(&scratch, &crowded, &[], &arguments));
    assert_noted(&scratch, "cycles was multiplexed: it had a counter for 50%");
}

#[test]
fn a_hybrid_processor_counts_on_both_kinds_of_core_or_says_that_it_cannot() {
    if !Command::new("taskset")
        .args(["-c", "1", "true"])
        .status()
        .is_ok_and(|status| status.success())
    {
        return eprintln!("skipped: it needs CPU 1");
    }
    let scratch = scratch();
    let files = [
        ("sys/bus/event_source/devices/cpu_core/cpus", "0\n"),
        ("sys/bus/event_source/devices/cpu_core/type", "4\n"),
        ("sys/bus/event_source/devices/cpu_atom/cpus", "1\n"),
        ("sys/bus/event_source/devices/cpu_atom/type", "10\n"),
    ];
    let arguments = ["-ecycles", "-c10", "taskset", "-c", "1", "./app", "halves"];
    let record = |little| {
        let variables = [("FAKE_LITTLE", little), ("WORK", "0.05")];
        succeed(&mut on_machine(&scratch, &variables, &files, &arguments));
        scratch.stacks(&[]).count(";faulting;")
    };
    assert!(record("10") > 0);
    assert!(!scratch.notes().contains("cannot count"));
    assert_eq!(record("99"), 0);
    assert_noted(
        &scratch,
        "cpu_atom cores of this processor cannot count cycles",
    );
}

#[test]
fn samples_dropped_from_a_ring_with_room_are_not_put_down_to_a_full_one() {
    let scratch = scratch();
    succeed(&mut on_machine(
        &scratch,
        &[("FAKE_DROPS", "7")],
        &[],
        &["true"],
    ));
    let report = scratch.json();
    assert_eq!(report["losses"]["overrun"], 0);
    assert!(report["losses"]["dropped"].as_u64() >= Some(7));
    assert_eq!(report["lost"], report["losses"]["dropped"]);
    assert_noted(&scratch, "although the ring had room");
}

#[test]
fn rings_and_stack_copies_shrink_with_the_memory_or_are_refused() {
    let scratch = scratch();
    let cpus = ("sys/devices/system/cpu/present", "0\n");
    let little = [cpus, ("proc/meminfo", "MemAvailable: 3000 kB\n")];
    succeed(&mut on_machine(&scratch, &[], &little, &["true"]));
    assert_noted(&scratch, "Only 2 MB of memory is available");
    assert_noted(&scratch, "16 kB of stack in place of 64 kB");
    let none = [cpus, ("proc/meminfo", "MemAvailable: 100 kB\n")];
    let message = failure(&mut on_machine(&scratch, &[], &none, &["touch", "ran"]));
    assert!(message.contains("too little memory"), "{message}");
    assert!(!scratch.path("ran").exists());
}

/// `record` of `./app halves` through `unshare`, unless this machine allows no such namespaces.
fn unshared(scratch: &Scratch, options: &[&str]) -> Option<Command> {
    let mut trial = scratch.command("unshare");
    if !trial.args(options).arg("true").status().unwrap().success() {
        eprintln!("skipped: `unshare {}` is refused", options.join(" "));
        return None;
    }
    let mut command = scratch.command("unshare");
    command.args(options).arg(BINARY);
    command.args(["record", "-b", "perf", "-o", CAPTURE, "./app", "halves"]);
    Some(command)
}

#[test]
fn a_time_namespace_changes_nothing() {
    let scratch = scratch();
    for offset in ["--monotonic=1000", "--monotonic=-10"] {
        let Some(mut command) = unshared(&scratch, &["-UrT", offset, "--fork"]) else {
            return;
        };
        succeed(&mut command);
        assert!(scratch.stacks(&[]).count(";main;steadily;") >= 20);
        let early = scratch.stacks(&["--time", "0..0.000001"]);
        assert_eq!(early.total(), 0, "{early}");
    }
}

#[test]
fn running_out_of_descriptors_is_said_as_that() {
    let scratch = scratch();
    let mut outcomes = Vec::new();
    for limit in (14..40).step_by(2) {
        let line =
            format!("ulimit -n {limit}; exec \"$0\" record -b perf -o {CAPTURE} ./app halves");
        let mut command = scratch.command("sh");
        let command = command.args(["-c", &line, BINARY]).env("WORK", "0.03");
        let output = command.output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        let is_said = message.contains("out of file descriptors");
        let is_whole = || scratch.stacks(&[]).count(";_start;.*;main;steadily;") > 0;
        assert!(
            is_said || output.status.success() && is_whole(),
            "{limit}: {message}"
        );
        outcomes.push(is_said);
    }
    assert!(outcomes[0], "{outcomes:?}");

    scratch.install("lives", "threads");
    let mut threads = scratch.command("./threads");
    let threads = Running::ready(threads.args(["threads", "20"]));
    threads.signal(Signal::SIGSTOP);
    let line = format!(
        "ulimit -n 40; exec \"$0\" record -b perf -p {}",
        threads.pid()
    );
    let message = failure(scratch.command("sh").args(["-c", &line, BINARY]));
    assert!(message.contains("out of file descriptors"), "{message}");
}

#[test]
fn a_process_whose_exit_was_lost_is_let_go_of() {
    let scratch = scratch();
    let mut app = Running::ready(scratch.command("./app").arg("vanish").stdin(Stdio::piped()));
    let mut reader = Running::start(&mut scratch.recorder(&["-q", "--children", "-p", &app.pid()]));
    // The folder of a process's perf map is held open for as long as its generated code is known.
    let holds_folder = |reader: &Running| {
        let files = fs::read_dir(format!("/proc/{}/fd", reader.pid())).unwrap();
        let mut paths = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        paths.any(|path| path.as_os_str() == "/tmp")
    };
    wait_until(|| scratch.path(CAPTURE).exists() && holds_folder(&reader));
    reader.signal(Signal::SIGSTOP);
    drop(app.0.stdin.take());
    let mut output = std::io::BufReader::new(app.0.stdout.as_mut().unwrap());
    output.read_line(&mut String::new()).unwrap();
    reader.signal(Signal::SIGCONT);
    wait_until(|| !holds_folder(&reader));
    reader.signal(Signal::SIGINT);
    assert!(reader.0.wait().unwrap().success());
    assert!(scratch.json()["losses"]["side_band"].as_u64() > Some(0));
}

#[test]
fn a_seccomp_filter_is_named_and_the_sysctl_is_not() {
    let scratch = Scratch::new();
    let filtered = || scratch.command(crate::program("filtered"));
    let message = failure(filtered().args([BINARY, "record", "-b", "perf", "true"]));
    let doctor = filtered().args([BINARY, "doctor"]).output().unwrap();
    for text in [message, String::from_utf8(doctor.stdout).unwrap()] {
        assert!(
            text.contains("seccomp") && !text.contains("paranoid"),
            "{text}"
        );
    }
}

#[test]
fn a_tracefs_that_is_not_mounted_is_named() {
    let scratch = Scratch::new();
    let line = "mount -t tmpfs none /sys/kernel; exec \"$0\" record -e sched:sched_switch true";
    let mut command = scratch.command("unshare");
    let output = command
        .args(["-Urm", "sh", "-ec", line, BINARY])
        .output()
        .unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    if output.status.code() != Some(2) {
        return eprintln!("skipped: it needs a mount namespace: {message}");
    }
    let has_tracefs = fs::read_to_string("/proc/filesystems")
        .unwrap()
        .contains("tracefs");
    let cause = if has_tracefs {
        "mount -t tracefs"
    } else {
        "no tracefs"
    };
    assert!(message.contains(cause), "{message}");
}
