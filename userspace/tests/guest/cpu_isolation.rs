//! Tests that `-C` does not disturb the other CPUs, yet still receives their mmap records.

use std::fs;

use nix::sys::signal::Signal;

use crate::record::BACKENDS;
use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{BINARY, Scratch, succeed};

/// ftrace entries for perf's hrtimer callback and for the IPI that reads a counter.
const DISTURBANCES: [&str; 2] = ["function=perf_swevent_hrtimer", "func=__perf_event_read"];

/// Creates a scratch directory with `app` and an ftrace instance for hrtimers and IPIs on CPU 1.
fn with_tracer() -> Scratch {
    let scratch = Scratch::with_app("known_stacks");
    scratch.shell(
        "mkdir tracing; mount -t tracefs none tracing; mkdir tracing/instances/isolation
         cd tracing/instances/isolation; echo 2 >tracing_cpumask
         echo timer:hrtimer_start csd:csd_function_entry >set_event",
    );
    scratch.with_cleanup("rmdir tracing/instances/isolation; umount tracing")
}

/// Records, and returns which of [`DISTURBANCES`] occurred on CPU 1.
fn disturbances(scratch: &Scratch, arguments: &[&str]) -> [bool; 2] {
    const TRACE: &str = "tracing/instances/isolation/trace";
    scratch.write(TRACE, "");
    // Pin the recorder to CPU 0: on CPU 1 it would read that CPU's counters without an IPI.
    let mut recorder = scratch.command("taskset");
    recorder.args(["1", BINARY, "record", "-o", CAPTURE, "-F100", "-d0.7"]);
    succeed(recorder.args(arguments));
    let trace = scratch.read(TRACE);
    DISTURBANCES.map(|name| trace.contains(name))
}

fn spin_on_cpu_1(scratch: &Scratch) -> Running {
    Running::ready(scratch.command("taskset").args(["2", "./app", "forever"]))
}

#[test]
fn a_cpu_that_is_not_sampled_gets_no_timer_and_is_not_polled() {
    let scratch = with_tracer();
    let app = spin_on_cpu_1(&scratch);
    let pid = app.pid();
    for backend in BACKENDS {
        for target in [&["-a"][..], &["-p", &pid], &["-t", &pid]] {
            let arguments = [&["-b", backend, "-C0"], target].concat();
            let seen = disturbances(&scratch, &arguments);
            assert_eq!(seen, [false; 2], "{arguments:?}");
        }
    }
    // Positive control: the trace does show the timer when CPU 1 is sampled.
    assert_eq!(disturbances(&scratch, &["-a"]), [true, false]);
}

#[test]
fn mmaps_on_an_unsampled_cpu_are_seen_after_hotplug() {
    let scratch = Scratch::with_app("known_stacks");
    for backend in BACKENDS {
        let _ = fs::remove_file(scratch.path(CAPTURE));
        let mut recorder =
            Running::start(&mut scratch.recorder(&["-q", "-b", backend, "-a", "-C0"]));
        wait_until(|| scratch.path(CAPTURE).exists());
        // Stop the recorder so that it never sees the CPU offline.
        recorder.suspend();
        scratch.shell("cd /sys/devices/system/cpu/cpu1; echo 0 >online; echo 1 >online");
        recorder.signal(Signal::SIGCONT);
        let app = spin_on_cpu_1(&scratch);
        scratch.shell(&format!("taskset -p 1 {}", app.pid()));
        scratch.wait_for_sample(";spin;");
        recorder.signal(Signal::SIGINT);
        assert!(recorder.0.wait().unwrap().success());
        let stacks = scratch.stacks(&[]);
        stacks.assert_all_match(";spin;", "^app;_start;.*;main;spin;");
    }
}
