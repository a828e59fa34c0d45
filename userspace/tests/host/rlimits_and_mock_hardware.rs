//! Tests recording under resource limits and on hardware mocked by `programs/machine.c`, an
//! `LD_PRELOAD` shim that `FAKE_*` variables configure. Needs CPUs 0 and 1, and user namespaces.

use std::fs;
use std::io::{BufRead, Write};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::sync::SyncedApp;
use crate::support::{BINARY, Scratch, failure, succeed};

/// A command that takes exactly 1,000 page faults in [`TOUCH`]. At a period of 100, all its samples
/// fit in the smallest ring, however late the recorder drains it.
const FAULTER: [&str; 3] = ["./faulter", "once", "1000"];
/// Matches the stack of `faulter`'s page faults.
const TOUCH: &str = "^faulter;_start;.*;main;touch_all;touch;$";
const FAULT_FLAGS: [&str; 2] = ["-epage-faults", "-c100"];
/// Makes the CPU clock tick once per 100 page faults, so [`FAULTER`] yields ten `cpu` samples.
const CLOCK: (&str, &str) = ("FAKE_CLOCK", "100");

fn scratch() -> Scratch {
    let scratch = Scratch::with_app("hard_to_sample");
    scratch.install("faulter", "faulter");
    scratch
}

/// Builds a real recorder with the shim preloaded, given the shim's variables and fake files.
fn fake_recorder(
    scratch: &Scratch,
    variables: &[(&str, &str)],
    files: &[(&str, &str)],
    arguments: &[&str],
) -> Command {
    let mut command = scratch.recorder(arguments);
    scratch.fake_machine(&mut command, files);
    command.envs(variables.iter().copied());
    command
}

/// Records with one of `machine.c`'s variables set, and no fake files.
fn record_with(scratch: &Scratch, variable: (&str, &str), arguments: &[&str]) {
    succeed(&mut fake_recorder(scratch, &[variable], &[], arguments));
}

/// Records [`FAULTER`] with a [`fake_recorder`], and returns the weight of [`TOUCH`].
fn touch_weight(
    scratch: &Scratch,
    variables: &[(&str, &str)],
    files: &[(&str, &str)],
    options: &[&str],
) -> u64 {
    let arguments = [options, &FAULTER].concat();
    succeed(&mut fake_recorder(scratch, variables, files, &arguments));
    scratch.stacks(&[]).count(TOUCH)
}

#[track_caller]
fn assert_noted(scratch: &Scratch, part: &str) {
    let notes = scratch.notes();
    assert!(notes.contains(part), "{notes}");
}

#[test]
fn the_cpu_event_uses_the_clock_even_if_cycles_are_available() {
    let scratch = scratch();
    assert_eq!(touch_weight(&scratch, &[CLOCK], &[], &[]), 10);
    assert_eq!(scratch.json()["events"], serde_json::json!(["cpu"]));
}

#[test]
fn cycles_are_weighted_by_their_period() {
    let scratch = scratch();
    let fixed = touch_weight(&scratch, &[], &[], &["-ecycles", "-c100"]);
    assert_eq!(fixed, 1000);

    let at_a_rate = ["-ecycles", "--unwind=fp", "./faulter", "once", "100"];
    record_with(&scratch, ("FAKE_PERIOD", "7"), &at_a_rate);
    assert_eq!(scratch.stacks(&[]).count(";touch;$"), 700);
    let report = scratch.json();
    let [samples, weight] = ["samples", "weight"].map(|key| report[key].as_u64().unwrap());
    assert_eq!(weight, 7 * samples);
    assert_eq!(report["unit"], "events");
}

#[test]
fn cycles_fall_back_to_the_clock_with_a_note() {
    let scratch = scratch();
    let variables = [CLOCK, ("FAKE_NO_CYCLES", "1")];
    let options = ["-ecycles", "-c1000000"];
    assert_eq!(touch_weight(&scratch, &variables, &[], &options), 10);
    assert_eq!(scratch.json()["events"], serde_json::json!(["cpu"]));
    assert_noted(&scratch, "no cycle counter");
}

#[test]
fn cycles_exclude_guests_only_where_the_pmu_is_mediated() {
    let excludes_guests = |variables: &[_], module: &str, is_mediated| {
        let scratch = scratch();
        let path = |module| format!("sys/module/{module}/parameters/enable_mediated_pmu");
        let [intel, amd, chosen] = ["kvm_intel", "kvm_amd", module].map(path);
        let files = [(&*intel, "N\n"), (&amd, "N\n"), (&chosen, is_mediated)];
        let weight = touch_weight(&scratch, variables, &files, &["-ecycles", "-c100"]);
        assert_eq!(weight, 1000);
        assert_eq!(scratch.json()["events"], serde_json::json!(["cycles"]));
        scratch.notes().contains("leave out KVM guests")
    };
    assert!(!excludes_guests(&[], "kvm_intel", "N\n"));
    for module in ["kvm_intel", "kvm_amd"] {
        assert!(excludes_guests(&[("FAKE_VM", "starting")], module, "Y\n"));
    }
    // If sysfs does not show that the PMU is mediated, the error from `perf_event_open` does.
    assert!(excludes_guests(&[("FAKE_VM", "running")], "kvm_intel", ""));
}

/// A spurious `PERF_RECORD_MISC_MMAP_BUILD_ID` must not break symbolization or unwinding.
#[test]
fn a_stray_mmap2_build_id_flag_keeps_symbols_and_callers() {
    let variables = [("FAKE_BUILD_IDS", "1")];
    assert_eq!(
        touch_weight(&scratch(), &variables, &[], &FAULT_FLAGS),
        1000
    );
}

#[test]
fn the_rate_is_clamped_to_the_kernels_limit() {
    let scratch = scratch();
    let limit = ("FAKE_MAX_RATE", "437");
    // "halves" spends half of its CPU time in a page-faulting loop, and half spinning.
    record_with(&scratch, limit, &["-ecpu,cycles", "./app", "halves"]);
    assert_noted(&scratch, "437 Hz and not 1000");
    assert!(scratch.json()["period_ns"].as_u64().unwrap() >= 1_000_000_000 / 437);
}

#[test]
fn multiplexing_is_reported_only_if_it_happened() {
    let scratch = scratch();
    let arguments = ["-ecycles", "./app", "threads", "100"];
    succeed(&mut fake_recorder(&scratch, &[], &[], &arguments));
    assert!(!scratch.notes().contains("multiplexed"));
    record_with(&scratch, ("FAKE_MULTIPLEX", "1"), &arguments);
    assert_noted(&scratch, "cycles was multiplexed: it had a counter for 50%");
}

#[test]
fn hybrid_cpus_count_on_both_pmus_or_get_a_note() {
    let scratch = scratch();
    let files = [
        ("sys/bus/event_source/devices/cpu_core/cpus", "0\n"),
        ("sys/bus/event_source/devices/cpu_core/type", "4\n"),
        ("sys/bus/event_source/devices/cpu_atom/cpus", "1\n"),
        ("sys/bus/event_source/devices/cpu_atom/type", "10\n"),
    ];
    let options = ["-ecycles", "-c100", "taskset", "-c", "1"];
    // CPU 1 counts cycles only for this PMU type. 10 is `cpu_atom`'s; 99 matches no PMU.
    let record = |pmu| touch_weight(&scratch, &[("FAKE_CPU1_PMU", pmu)], &files, &options);
    assert_eq!(record("10"), 1000);
    assert!(!scratch.notes().contains("cannot count"));
    assert_eq!(record("99"), 0);
    assert_noted(
        &scratch,
        "cpu_atom cores of this processor cannot count cycles",
    );
}

#[test]
fn drops_with_free_ring_space_are_not_counted_as_overruns() {
    let scratch = scratch();
    record_with(&scratch, ("FAKE_DROPS", "7"), &["-C0", "true"]);
    let report = scratch.json();
    assert_eq!(report["losses"]["overrun"], 0);
    assert_eq!(report["losses"]["dropped"], 7);
    assert_eq!(report["lost"], 7);
    assert_noted(&scratch, "although the ring had room");
}

/// Each CPU's count of dropped samples is read every 1,000 samples.
#[test]
fn a_cpus_drops_are_read_after_a_thousand_samples() {
    let scratch = scratch();
    let mut faulter = scratch.command("./faulter");
    let faulter = Running::ready(faulter.args(["serve", "1000"]).stdin(Stdio::piped()));
    let mut agent = scratch.agent(&format!("-F 1000 --unwind fp -p {}", faulter.pid()));
    agent.env("LD_PRELOAD", crate::program("machine.so"));
    // One `cpu` sample per page fault, and 7 drops reported by each counter.
    let mut agent = Running::start(agent.envs([("FAKE_CLOCK", "1"), ("FAKE_DROPS", "7")]));
    scratch.wait_for_captures(1);
    faulter.0.stdin.as_ref().unwrap().write_all(b"t").unwrap();
    wait_until(|| scratch.metric("lost_samples_total") != 0.0);
    assert_eq!(scratch.metric("lost_samples_total"), 7.0);
    agent.terminate();
}

#[test]
fn rings_and_stack_copies_shrink_or_fail_on_low_memory() {
    let scratch = scratch();
    let cpus = ("sys/devices/system/cpu/present", "0\n");
    let little = [cpus, ("proc/meminfo", "MemAvailable: 3000 kB\n")];
    succeed(&mut fake_recorder(&scratch, &[], &little, &["true"]));
    assert_noted(&scratch, "Only 2 MB of memory is available");
    assert_noted(&scratch, "16 kB of stack instead of 64 kB");
    let none = [cpus, ("proc/meminfo", "MemAvailable: 100 kB\n")];
    let message = failure(&mut fake_recorder(&scratch, &[], &none, &["touch", "ran"]));
    assert!(message.contains("too little memory"), "{message}");
    assert!(!scratch.path("ran").exists());
}

#[test]
fn a_time_namespace_changes_nothing() {
    let scratch = scratch();
    for offset in ["--monotonic=1000", "--monotonic=-10"] {
        let mut command = scratch.command("unshare");
        command.args(["-UrT", offset, "--fork", BINARY]);
        command.args(["record", "-b", "perf", "-o", CAPTURE]);
        succeed(command.args(FAULT_FLAGS).args(FAULTER));
        assert_eq!(scratch.stacks(&[]).count(TOUCH), 1000);
        let early = scratch.stacks(&["--time", "0..0.000001"]);
        assert_eq!(early.total(), 0, "{early}");
    }
}

#[test]
fn descriptor_exhaustion_is_reported() {
    let scratch = scratch();
    let mut outcomes = Vec::new();
    for limit in (14..40).step_by(2) {
        let line = format!("ulimit -n {limit}; exec \"$0\" record -b perf -o {CAPTURE} \"$@\"");
        let output = scratch
            .sh(&line)
            .args(FAULT_FLAGS)
            .args(FAULTER)
            .output()
            .unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        let is_reported = message.contains("out of file descriptors");
        let is_complete = || scratch.stacks(&[]).count(TOUCH) == 1000;
        assert!(
            is_reported || output.status.success() && is_complete(),
            "{limit}: {message}"
        );
        outcomes.push(is_reported);
    }
    assert!(outcomes[0], "{outcomes:?}");

    scratch.install("lifetimes", "threads");
    let mut threads = scratch.command("./threads");
    // The program starts 20 threads, then stays blocked.
    let threads = SyncedApp::start_blocked(threads.args(["threads", "20"]));
    let line = format!(
        "ulimit -n 40; exec \"$0\" record -b perf -p {}",
        threads.process.pid()
    );
    let message = failure(&mut scratch.sh(&line));
    assert!(message.contains("out of file descriptors"), "{message}");
}

#[test]
fn a_process_whose_exit_record_was_lost_is_released() {
    let scratch = scratch();
    // In "vanish", a child with JIT code waits for EOF, overflows the side-band ring, and exits.
    let mut app = Running::ready(scratch.command("./app").arg("vanish").stdin(Stdio::piped()));
    let mut recorder =
        Running::start(&mut scratch.recorder(&["-q", "--children", "-p", &app.pid()]));
    // The recorder keeps a perf map's directory open while it tracks the process's JIT code.
    let has_dir_open = |recorder: &Running| {
        let files = fs::read_dir(format!("/proc/{}/fd", recorder.pid())).unwrap();
        let mut paths = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        paths.any(|path| path.as_os_str() == "/tmp")
    };
    wait_until(|| scratch.path(CAPTURE).exists() && has_dir_open(&recorder));
    recorder.signal(Signal::SIGSTOP);
    drop(app.0.stdin.take());
    let mut output = std::io::BufReader::new(app.0.stdout.as_mut().unwrap());
    output.read_line(&mut String::new()).unwrap();
    recorder.signal(Signal::SIGCONT);
    wait_until(|| !has_dir_open(&recorder));
    recorder.signal(Signal::SIGINT);
    assert!(recorder.0.wait().unwrap().success());
    assert!(scratch.json()["losses"]["side_band"].as_u64() > Some(0));
}

#[test]
fn the_error_under_seccomp_does_not_blame_the_sysctl() {
    let scratch = Scratch::new();
    let filtered = || scratch.command(crate::program("deny_perf"));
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
fn an_unmounted_tracefs_is_reported() {
    let scratch = Scratch::new();
    let line = "mount -t tmpfs none /sys/kernel; exec \"$0\" record -e sched:sched_switch true";
    let mut command = scratch.command("unshare");
    let output = command
        .args(["-Urm", "sh", "-ec", line, BINARY])
        .output()
        .unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{message}");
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
