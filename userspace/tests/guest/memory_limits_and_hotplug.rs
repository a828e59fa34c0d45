//! Tests recording under memory limits, across cgroup re-creation and CPU hotplug, and when idle.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;
use regex_lite::Regex;

use crate::record::BACKENDS;
use crate::support::agent::AGENT_DIR;
use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{BINARY, Scratch, succeed};

/// Matches the stack of `faulter`'s page faults.
const TOUCH: &str = "^faulter;_start;.*;main;touch_all;touch;$";
const JOIN_CGROUP: &str = "echo $$ >tree/group/cgroup.procs";
const CPU_1: &str = "/sys/devices/system/cpu/cpu1";

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.install("faulter", "faulter");
    scratch
}

/// Creates a scratch directory with `faulter` and the cgroup `tree/group` (memory controller on).
fn with_cgroup() -> Scratch {
    let scratch = scratch();
    scratch.shell(
        "mkdir tree; mount -t cgroup2 none tree; echo +memory >tree/cgroup.subtree_control
         mkdir tree/group",
    );
    scratch.with_cleanup("rmdir tree/group; umount tree")
}

/// A `faulter serve PAGES [STACK_KB]` process. It sleeps between requests: `t` to touch the pages,
/// `s` to spin.
struct Faulter(Running);

impl Faulter {
    fn start(scratch: &Scratch, arguments: &[&str]) -> Self {
        let mut command = scratch.command("./faulter");
        command.arg("serve").args(arguments).stdin(Stdio::piped());
        let faulter = Self(Running::ready(&mut command));
        faulter.wait_until_blocked();
        faulter
    }

    fn wait_until_blocked(&self) {
        wait_until(|| is_blocked_in(&self.0, "faulter", "pipe"));
    }

    fn send(&mut self, request: u8) {
        let child = &mut self.0.0;
        child.stdin.as_ref().unwrap().write_all(&[request]).unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        self.wait_until_blocked();
    }

    fn touch(&mut self) {
        self.send(b't');
    }

    fn move_to_cpu(&self, scratch: &Scratch, cpu: u32) {
        scratch.shell(&format!("taskset -pc {cpu} {}", self.0.pid()));
    }

    fn join_cgroup(&self, scratch: &Scratch) {
        scratch.write("tree/group/cgroup.procs", self.0.pid());
    }
}

/// Returns whether a thread with comm `thread` has a wchan containing `function`.
fn is_blocked_in(process: &Running, thread: &str, function: &str) -> bool {
    let mut tasks = fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap();
    tasks.any(|task| {
        let task = task.unwrap().path();
        let text = |name| fs::read_to_string(task.join(name)).unwrap_or_default();
        text("comm").trim_end() == thread && text("wchan").contains(function)
    })
}

/// Builds a shell command that runs `prelude` and then execs `record`.
fn recorder_after(scratch: &Scratch, prelude: &str, options: &str) -> Command {
    let line = format!(r#"{prelude}; exec "$0" record -q -o {CAPTURE} {options}"#);
    scratch.sh(&line)
}

/// Starts the recorder and waits until it is sampling.
fn start(recorder: &mut Command) -> Running {
    let recorder = Running::start(recorder);
    wait_until(|| is_polling(&recorder));
    recorder
}

fn is_polling(recorder: &Running) -> bool {
    is_blocked_in(recorder, "sysprof-drain", "poll")
}

fn pause(recorder: &Running) {
    recorder.signal(Signal::SIGSTOP);
    wait_until(|| is_blocked_in(recorder, "sysprof-drain", "signal"));
}

fn ring_bytes(recorder: &mut Command) -> u64 {
    let mut recorder = start(recorder);
    let maps = fs::read_to_string(format!("/proc/{}/maps", recorder.pid())).unwrap();
    recorder.terminate();
    let is_ring = |line: &&str| line.contains("perf_event") || line.contains("sysprof-trace");
    let size = |line: &str| {
        let mut ends = line.split(['-', ' ']);
        let mut end = || u64::from_str_radix(ends.next().unwrap(), 16).unwrap();
        end().abs_diff(end())
    };
    maps.lines().filter(is_ring).map(size).sum()
}

#[test]
fn rings_shrink_with_system_memory_but_not_with_the_cgroup_limit() {
    const LIMIT: u64 = 24 << 20;
    let scratch = &with_cgroup();
    let faulter = Faulter::start(scratch, &["1"]);
    scratch.write("tree/group/memory.max", LIMIT.to_string());
    for (backend, stack) in [("module", "--stack-size 256k --unwind copy"), ("perf", "")] {
        let options = format!("-b {backend} {stack} -C 0,1 -p {}", faulter.0.pid());
        let wanted = ring_bytes(&mut recorder_after(scratch, ":", &options));
        assert!(wanted > LIMIT, "{backend}: {wanted}");
        let in_cgroup = ring_bytes(&mut recorder_after(scratch, JOIN_CGROUP, &options));
        assert_eq!(in_cgroup, wanted, "{backend}");

        let mut on_small_machine = recorder_after(scratch, ":", &options);
        let meminfo = format!("MemAvailable: {} kB\n", LIMIT >> 10);
        // An `LD_PRELOAD` shim substitutes this file.
        scratch.fake_machine(&mut on_small_machine, &[("proc/meminfo", &meminfo)]);
        let bytes = ring_bytes(&mut on_small_machine);
        assert!((1..=LIMIT / 4).contains(&bytes), "{backend}: {bytes}");
    }
}

/// Two rings under a tight limit simulate hundreds of rings under the `MemoryMax` of the agent's
/// systemd unit.
#[test]
fn full_rings_larger_than_the_cgroup_limit_are_drained() {
    let scratch = &with_cgroup();
    let mut faulter = Faulter::start(scratch, &["300", "300"]);
    scratch.shell("echo 24M >tree/group/memory.max");
    for backend in [
        "-b module --stack-size 256k --unwind copy",
        "-b perf --stack-size 64k",
    ] {
        let options = format!("{backend} -e page-faults -c 1 -p {}", faulter.0.pid());
        let mut recorder = start(&mut recorder_after(scratch, JOIN_CGROUP, &options));
        pause(&recorder);
        for cpu in [0, 1] {
            faulter.move_to_cpu(scratch, cpu);
            faulter.touch();
        }
        recorder.signal(Signal::SIGCONT);
        recorder.terminate();
        let report = scratch.json();
        assert_eq!(report["losses"]["dropped"], 0, "{backend}");
        let lost = report["lost"].as_u64().unwrap();
        let kept = scratch.stacks(&[]).count(";touch;$");
        assert_eq!(kept + lost, 600, "{backend}");
        assert_ne!(kept, 0, "{backend}");
    }
}

/// Asserts that the reported coverage (the share of the target's CPU time that samples represent)
/// equals the sampled time, including losses, divided by `cpu_ns`.
#[track_caller]
fn assert_coverage(scratch: &Scratch, cpu_ns: u64) {
    let report = scratch.json();
    let [samples, lost, period] =
        ["samples", "lost", "period_ns"].map(|key| report[key].as_u64().unwrap());
    assert_ne!(samples, 0, "{report}");
    let covered = report["coverage"].as_f64().unwrap() * cpu_ns as f64;
    let expected = ((samples + lost) * period).min(cpu_ns);
    assert_eq!(covered.round() as u64, expected, "{report}");
}

#[test]
fn a_recreated_cgroup_is_followed() {
    let scratch = &with_cgroup();
    for backend in BACKENDS {
        let options = format!("-b {backend} -e cpu,page-faults -F 100 -c 1 --cgroup tree/group");
        let mut recorder = start(&mut recorder_after(scratch, ":", &options));
        scratch.shell("rmdir tree/group; mkdir tree/group");
        // The recorder opens the new cgroup directory and moves its counters before polling again.
        let id = |path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        let group = id(scratch.path("tree/group"));
        wait_until(|| {
            let mut files = fs::read_dir(format!("/proc/{}/fd", recorder.pid())).unwrap();
            files.any(|file| id(file.unwrap().path()) == group)
        });
        wait_until(|| is_polling(&recorder));

        let mut faulter = Faulter::start(scratch, &["50"]);
        faulter.join_cgroup(scratch);
        faulter.touch();
        faulter.send(b's');
        recorder.terminate();
        let faults = scratch.stacks(&["-e", "page-faults"]);
        assert_eq!([faults.count(TOUCH), faults.total()], [50; 2], "{backend}");
        assert!(scratch.notes().contains("recreated"), "{backend}");
        let usage = scratch.shell("sed -n 's/^usage_usec //p' tree/group/cpu.stat");
        assert_coverage(scratch, usage.trim().parse::<u64>().unwrap() * 1000);
    }
}

#[test]
fn system_wide_recording_reports_coverage() {
    let scratch = scratch();
    // In 10 ms ticks: user, nice, system, idle, iowait, irq, softirq and steal.
    let files = [
        (
            "proc/stat",
            "cpu  1 1 1 1 1 1 1 1 0 0\ncpu0 1 1 1 1 1 1 1 1 0 0\n",
        ),
        (
            "later",
            "cpu  50001 20001 15001 7 7 10001 5001 7 0 0\ncpu0 9 9 9 9 9 9 9 9 0 0\n",
        ),
    ];
    for backend in BACKENDS {
        let mut recorder = recorder_after(&scratch, ":", &format!("-b {backend} -F 100 -a"));
        scratch.fake_machine(&mut recorder, &files);
        let mut recorder = start(&mut recorder);
        Faulter::start(&scratch, &["1"]).send(b's');
        fs::rename(scratch.path("root/later"), scratch.path("root/proc/stat")).unwrap();
        recorder.terminate();
        assert_coverage(&scratch, 1000 * 1_000_000_000);
    }
}

/// Runs the script `hotplug` while the recorder (set up by `prelude`) is suspended, so that the
/// recorder never sees CPU 1 offline. The recorder then rescans `/proc`. The test slows that rescan
/// until more samples have arrived than a ring holds, and asserts that none is lost.
fn assert_hotplug_is_followed(prelude: &str, hotplug: &str) {
    const PROCESSES: u64 = 12;
    let scratch = &with_cgroup();
    // The kernel module restarts sampling on an onlined CPU asynchronously, and the test cannot
    // observe when. So that backend's page faults are taken on CPU 0.
    for (backend, cpu) in [("module", 0), ("perf", 1)] {
        let mut faulter = Faulter::start(scratch, &["32"]);
        faulter.join_cgroup(scratch);
        let options = format!("-b {backend} -e page-faults -c 1 --cgroup tree/group");
        let inner = recorder_after(scratch, prelude, &options);
        let mut recorder = scratch.command("unshare");
        recorder.args(["-m", "sh"]).args(inner.get_args());
        scratch.fake_machine(&mut recorder, &[]);
        let mut recorder = start(recorder.env("FAKE_SLOW_PROC", backend));
        pause(&recorder);
        scratch.shell(&format!("cd {CPU_1}; {hotplug}"));
        faulter.move_to_cpu(scratch, cpu);
        let listener = UnixListener::bind(scratch.path(backend)).unwrap();
        listener.set_nonblocking(true).unwrap();
        recorder.signal(Signal::SIGCONT);
        for _ in 0..PROCESSES {
            let mut connection = None;
            wait_until(|| {
                connection = listener.accept().ok();
                connection.is_some()
            });
            faulter.touch();
            // Outlast one step of the rescan, so that the recorder drains its rings in between.
            std::thread::sleep(Duration::from_millis(3));
        }
        drop(listener);
        recorder.terminate();
        let stacks = scratch.stacks(&[]);
        let counts = [stacks.count(TOUCH), stacks.total()];
        assert_eq!(counts, [PROCESSES * 32; 2], "{backend}:\n{stacks}");
        assert_eq!(scratch.json()["lost"], 0, "{backend}");
    }
}

#[test]
fn cpu_hotplug_is_followed_without_sysfs_or_overruns() {
    assert_hotplug_is_followed(
        "mount -t tmpfs none /sys/devices/system/cpu",
        "echo 0 >online; echo 1 >online",
    );
}

/// Makes the offlining fail at the `smpboot/threads` state. By then the kernel has detached the
/// CPU's counters, and it sends no uevent.
#[test]
fn an_aborted_cpu_offline_is_followed() {
    assert_hotplug_is_followed(
        ":",
        "sed -n 's|: smpboot/threads:online||p' ../hotplug/states | tr -d ' ' >hotplug/fail
         if echo 0 >online; then echo 1 >online; exit 1; fi 2>/dev/null",
    );
}

/// An ftrace instance that records queued function-call IPIs.
const IPI_TRACER: &str = "tracing/instances/ipis";

/// Clears the trace and restricts it to the current and future threads of `process`.
fn trace_ipis_from(scratch: &Scratch, process: &Running) {
    scratch.shell(&format!(
        "cd {IPI_TRACER}; echo 1 >options/event-fork; ls /proc/{}/task >set_event_pid
         echo csd:csd_queue_cpu >set_event; echo >trace",
        process.pid()
    ));
}

/// Returns the IPIs sent to CPU 1, except the scheduler's, which any wake-up causes, and those
/// sent from interrupt context, which are unrelated to the interrupted thread.
fn traced_ipis(scratch: &Scratch) -> Vec<String> {
    let trace = scratch.read(&format!("{IPI_TRACER}/trace"));
    let unrelated = r"func=(sched_ttwu_pending|nohz_csd_func|__hrtick_start)|\d\] ..[shH]";
    let unrelated = Regex::new(unrelated).unwrap();
    let calls = trace
        .lines()
        .filter(|line| line.contains(" cpu=1 ") && !unrelated.is_match(line));
    calls.map(String::from).collect()
}

#[test]
fn the_agent_sends_an_idle_cpu_no_ipis() {
    for backend in BACKENDS {
        let scratch = &Scratch::new().with_cleanup(&format!("rmdir {IPI_TRACER}; umount tracing"));
        scratch.shell("mkdir tracing; mount -t tracefs none tracing");
        fs::create_dir(scratch.path(IPI_TRACER)).unwrap();
        let mut agent = scratch.command("taskset");
        agent.args(["1", BINARY, "agent", "--dir", AGENT_DIR, "--every", "0.5"]);
        let mut agent = Running::start(agent.args(["-b", backend]).stderr(Stdio::null()));
        scratch.wait_for_captures(1);
        trace_ipis_from(scratch, &agent);
        // The agent's least frequent periodic task, CPU time accounting, runs once per second.
        std::thread::sleep(Duration::from_secs(1));
        scratch.wait_for_captures(2);
        assert_eq!(traced_ipis(scratch), [""; 0], "{backend}");
        // Positive control: stopping the counters does send IPIs.
        agent.terminate();
        assert_ne!(traced_ipis(scratch), [""; 0], "{backend}");
    }
}

/// Only a timer can sample softirqs (they take no page faults), so this waits for five samples.
#[test]
fn softirqs_on_an_idle_cpu_are_shown_but_idle_time_is_not() {
    for backend in BACKENDS {
        let scratch = Scratch::with_app("hard_to_sample");
        let _app = Running::start(scratch.command("./app").arg("deferred").env("WORK", "600"));
        let mut agent = Running::start(&mut scratch.agent(&format!("-b {backend} --every 1")));
        wait_until(|| {
            scratch.wait_for_captures(1);
            let stacks = scratch.stacks(&[]);
            stacks.count(r"^swapper;.*;handle_softirqs_\[k\];") >= 5
        });
        agent.terminate();
        let stacks = scratch.stacks(&[]);
        let work = r"^swapper;.*(softirq|sysvec|common_interrupt)";
        assert_eq!(
            stacks.count("^swapper;"),
            stacks.count(work),
            "{backend}:\n{stacks}"
        );
    }
}

/// The mlock allowance is per user, so this cannot run concurrently with other tests.
#[test]
fn user_namespace_root_respects_the_memlock_limit() {
    let scratch = scratch();
    let options = "-b perf -e page-faults -c 100 ./faulter once 1000";
    let recorder = recorder_after(&scratch, "ulimit -l 0", options);
    let mut unshare = scratch.command("unshare");
    succeed(unshare.args(["-Ur", "sh"]).args(recorder.get_args()));
    assert_eq!(scratch.stacks(&[]).count(TOUCH), 1000);
}
