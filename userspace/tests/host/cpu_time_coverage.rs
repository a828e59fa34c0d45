//! Tests the CPU time accounting behind coverage (the share of the target's CPU time that samples
//! represent). The assertions hold at any speed and load; unit tests cover the report's advice.
//! A `SyncedApp` blocks before each page fault until the test resumes it (`support/sync.rs`).

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::sync::SyncedApp;
use crate::support::{Scratch, stdout, succeed};

/// Parses the capture's last info block, as specified in docs/capture.md.
fn info(scratch: &Scratch) -> Value {
    let bytes = fs::read(scratch.path(CAPTURE)).unwrap();
    let mut rest = &bytes[12..];
    let mut info = &[][..];
    while let Some((header, body)) = rest.split_first_chunk::<13>() {
        let size = u32::from_le_bytes(header[1..5].try_into().unwrap()) as usize;
        // Kind 1 is an info block.
        if header[0] == 1 {
            info = &body[..size];
        }
        rest = &body[size..];
    }
    serde_json::from_slice(&zstd::decode_all(info).unwrap()).unwrap()
}

/// Returns a `usage` counter. The capture omits `usage` if all counters are 0.
fn usage(scratch: &Scratch, key: &str) -> u64 {
    info(scratch)["usage"][key].as_u64().unwrap_or(0)
}

#[test]
fn accounting_covers_a_commands_cpu_time_threads_and_samples() {
    let scratch = Scratch::with_app("hard_to_sample");
    // "halves" runs two loops in one thread; "teardown" forks children that only exit.
    // (mode, threads started, maximum running at once)
    for (mode, started, at_once) in [
        (&["halves"][..], 0, 1),
        (&["children", "40"], 40, 2),
        (&["threads", "200"], 200, 3),
        (&["teardown", "10"], 10, 2),
    ] {
        let mut recorder = scratch.recorder(&["./app"]);
        let began = Instant::now();
        let printed = stdout(recorder.args(mode).env("WORK", "0.03"));
        // Steal time can make the accounted time exceed the scheduler's.
        let max_ns = at_once * began.elapsed().as_nanos() as u64;
        let min_ns: u64 = printed.trim().parse().unwrap();
        let cpu_ns = usage(&scratch, "cpu_ns");
        assert!(
            (min_ns..=max_ns).contains(&cpu_ns),
            "{mode:?}: {cpu_ns} is not in {min_ns}..={max_ns}"
        );
        assert_eq!(usage(&scratch, "threads_started"), started);
        assert_eq!(info(&scratch)["setup"]["clock_per_thread"], true);
        let report = scratch.json();
        let field = |key: &str| report[key].as_u64().unwrap();
        let sampled_ns = (field("samples") + field("lost")) * field("period_ns");
        assert_eq!(usage(&scratch, "sampled_ns"), sampled_ns, "{mode:?}");
    }
}

#[test]
fn a_command_that_exits_during_the_delay_has_no_accounting() {
    let scratch = Scratch::with_app("hard_to_sample");
    succeed(&mut scratch.recorder(&["--delay", "3600", "./app", "threads", "200"]));
    assert_eq!(info(&scratch)["usage"], Value::Null);
    assert_eq!(scratch.json()["samples"], 0);
}

#[test]
fn there_is_no_coverage_without_a_clock_event() {
    let scratch = Scratch::with_app("hard_to_sample");
    succeed(&mut scratch.recorder(&["-epage-faults", "./app", "threads", "200"]));
    assert!(scratch.json()["coverage"].is_null());
}

/// A `hard_to_sample.c` process that burns CPU time only on request.
struct OnDemand(Running);

impl OnDemand {
    fn start(command: &mut Command) -> Self {
        let command = command.env("WORK", "0.03").stdin(Stdio::piped());
        Self(Running::ready(command))
    }

    /// Requests one unit of work and returns its CPU time in ns.
    fn work(&mut self) -> u64 {
        let child = &mut self.0.0;
        child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        lines.next().unwrap().unwrap().parse().unwrap()
    }

    /// Records one unit of work and returns its CPU time in ns.
    fn record(&mut self, scratch: &Scratch, target: &[&str]) -> u64 {
        let mut recorder = Running::start(scratch.recorder(target).stderr(Stdio::piped()));
        let mut lines = BufReader::new(recorder.0.stderr.take().unwrap()).lines();
        let banner = lines.next().unwrap().unwrap();
        assert!(banner.contains("recording with"), "{banner}");
        let cpu_ns = self.work();
        recorder.signal(Signal::SIGINT);
        let summary: Vec<_> = lines.collect();
        assert!(recorder.0.wait().unwrap().success(), "{summary:?}");
        cpu_ns
    }

    /// Waits until all threads sleep, and returns their TIDs.
    fn sleeping_threads(&self) -> Vec<String> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.0.pid())).unwrap();
        let asleep = |task: std::io::Result<fs::DirEntry>| {
            let task = task.unwrap();
            // Unlike the state in `stat`, `syscall` changes only once the thread is dequeued.
            let call = || fs::read_to_string(task.path().join("syscall")).unwrap();
            let number = |line: String| line.split(' ').next().unwrap().parse().ok();
            let waits = [libc::SYS_read, libc::SYS_clock_nanosleep];
            wait_until(|| number(call()).is_some_and(|it| waits.contains(&it)));
            task.file_name().into_string().unwrap()
        };
        tasks.map(asleep).collect()
    }
}

#[test]
fn attach_accounts_only_the_target_threads_and_cpus_from_the_start() {
    let scratch = Scratch::with_app("hard_to_sample");
    let cpu = nix::sched::sched_getcpu().unwrap();
    let [cpu, other_cpu] = [cpu, usize::from(cpu == 0)].map(|it| it.to_string());
    let mut command = scratch.command("taskset");
    let mut app = OnDemand::start(command.args(["-c", &cpu, "./app", "on-demand"]));
    app.work();
    let [pid, sleeper] = &app.sleeping_threads()[..] else {
        panic!("expected two threads");
    };
    succeed(&mut scratch.recorder(&["-p", pid, "-d", "0.01"]));
    assert_eq!(usage(&scratch, "cpu_ns"), 0);
    for target in [&["-t", sleeper][..], &["-p", pid, "-C", &other_cpu]] {
        app.record(&scratch, target);
        assert_eq!(usage(&scratch, "cpu_ns"), 0, "{target:?}");
    }
    let worked = app.record(&scratch, &["-p", pid]);
    assert!(usage(&scratch, "cpu_ns") >= worked, "{}", info(&scratch));
    // These targets are accounted by a perf counter, which misses part of each context switch.
    for target in [&["-t", pid][..], &["-p", pid, "-C", &cpu]] {
        app.record(&scratch, target);
        assert!(usage(&scratch, "cpu_ns") > 0, "{target:?}");
    }
}

#[test]
fn busy_children_of_an_idle_parent_are_reported_and_can_be_included() {
    let scratch = Scratch::with_app("hard_to_sample");
    let mut app = OnDemand::start(scratch.command("./app").arg("parent"));
    let pid = app.0.pid();
    let worked = app.record(&scratch, &["-p", &pid]);
    assert!(usage(&scratch, "children_ns") >= worked);
    assert!(scratch.notes().contains("add --children"));
    let worked = app.record(&scratch, &["-p", &pid, "--children"]);
    assert!(usage(&scratch, "cpu_ns") >= worked);
    assert!(scratch.stacks(&[]).count(";spin_steadily;") > 0);
    assert!(!scratch.notes().contains("--children"));
}

#[test]
fn kernel_time_is_accounted_even_if_it_cannot_be_sampled() {
    let scratch = Scratch::with_app("hard_to_sample");
    let line = format!("exec ./tool record -b perf -o {CAPTURE} ./app kernel");
    succeed(&mut crate::record::unprivileged(&scratch, &line));
    let paranoid = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap();
    let user_only = paranoid.trim().parse::<i32>().unwrap() >= 2;
    assert_eq!(info(&scratch)["setup"]["user_only"], user_only);
    let is_noted = scratch.notes().contains("Time in the kernel is left out");
    assert_eq!(is_noted, user_only);
    // The program spends 50 ms in the kernel, one tick of which may precede the recording.
    assert!(usage(&scratch, "kernel_ns") >= 40_000_000);
}

#[test]
fn an_mmap_storm_does_not_wake_the_recorder_per_mapping() {
    let scratch = Scratch::with_app("hard_to_sample");
    let line = "count() { cat /proc/$PPID/task/*/status | awk '/^voluntary/ { n += $2 } END { print n }'; }
        before=$(count); began=$(date +%s%N)
        ./app maps 100000 >/dev/null
        echo $(($(count) - before)) $((($(date +%s%N) - began) / 1000000))";
    let printed = stdout(&mut scratch.recorder(&["sh", "-c", line]));
    let numbers = printed.split_whitespace().map(|it| it.parse().unwrap());
    let [wake_ups, milliseconds]: [u64; 2] = numbers.collect::<Vec<_>>().try_into().unwrap();
    // The thread that drains the rings wakes every 2 ms, once more after finding them empty, and
    // whenever a quarter of a ring has filled. The pipeline thread wakes every 128 mappings.
    assert!(
        wake_ups < 2000 + 2 * milliseconds,
        "{wake_ups} in {milliseconds} ms"
    );
}

#[test]
fn only_the_actual_cause_of_truncation_is_reported() {
    let causes = [
        ("signal", "sigaltstack"),
        ("sparse", "not resident"),
        ("huge", "larger than the stack copy"),
    ];
    let scratch = Scratch::with_app("large_stacks");
    for (mode, _) in causes {
        let app = SyncedApp::start_blocked(scratch.command("./app").arg(mode));
        let pid = app.process.pid();
        scratch.attach(app, &["-p", &pid]);
        let notes = scratch.notes();
        for (cause_mode, cause) in causes {
            assert_eq!(notes.contains(cause), cause_mode == mode, "{mode}: {notes}");
        }
        assert!(!notes.contains("build it with -f"), "{mode}: {notes}");
    }
}
