//! Tests wall-clock profiling, and the recording of waits (intervals that a thread is off-CPU).

use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{Scratch, stderr, stdout, succeed};

/// Returns each thread's current system call and context switch counts.
fn states(app: &Running) -> Vec<String> {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", app.pid())).unwrap();
    let state = |task: std::io::Result<std::fs::DirEntry>| {
        let task = task.unwrap().path();
        let read = |name| std::fs::read_to_string(task.join(name)).unwrap();
        read("syscall") + read("status").split_once("voluntary").unwrap().1
    };
    tasks.map(state).collect()
}

#[test]
#[ignore = "it needs root"]
fn a_hung_process_shows_each_blocked_stack_without_being_woken() {
    let scratch = Scratch::with_app("hard_to_sample");
    let app = Running::ready(scratch.command("./app").arg("hang"));
    wait_until(|| {
        let in_syscall = |state: &String| state.starts_with(|first: char| first.is_ascii_digit());
        states(&app).iter().all(in_syscall)
    });
    let before = states(&app);
    succeed(&mut scratch.recorder(&["-e", "off-cpu", "-p", &app.pid(), "-d", "0.3"]));
    assert_eq!(states(&app), before);
    let stacks = scratch.stacks(&[]);
    let duration = scratch.json()["duration_us"].as_u64().unwrap();
    for (caller, call) in [
        (";_start;.*;main;stuck_in_read", "read"),
        (";stuck_on_lock", "futex"),
        (";stuck_in_sleep", "nanosleep"),
    ] {
        let waits = format!(r"{caller};.*{call}\w*_\[k\];.*\[sleeping\];$");
        // A wait already in progress is counted from when /proc was read.
        assert!(
            (300_000..=duration).contains(&stacks.count(&waits)),
            "{caller}:\n{stacks}"
        );
    }

    let message = stderr(&mut scratch.recorder(&["-p", &app.pid(), "-d", "0.2"]));
    assert!(
        message.contains("100.0% idle") && message.contains("-e wall"),
        "{message}"
    );
}

#[test]
#[ignore = "it needs root"]
fn wall_time_of_alternating_threads_is_bounded_by_elapsed_time() {
    let scratch = Scratch::with_app("hard_to_sample");
    // In "ping-pong", two threads on one CPU wake each other through pipes.
    succeed(&mut scratch.recorder(&["-e", "wall", "--unwind", "fp", "./app", "ping-pong"]));
    let report = scratch.json();
    let [wall, duration] = ["weight", "duration_us"].map(|key| report[key].as_u64().unwrap());
    assert_eq!(report["event"], "wall");
    assert!(wall <= 2 * duration, "{wall} in {duration}");
}

#[test]
#[ignore = "it needs root"]
fn a_wait_has_its_duration_and_its_wakers_stack() {
    let scratch = Scratch::with_app("waits");
    // The program prints a lower bound for each of its two waits, then an upper bound for each.
    let bounds = stdout(&mut scratch.recorder(&["-ecpu", "-eoff-cpu", "./app", "block"]));
    let bounds: Vec<u64> = bounds
        .split_whitespace()
        .map(|it| it.parse().unwrap())
        .collect();
    let stacks = scratch.stacks(&["-e", "off-cpu"]);
    for (index, function) in ["long_sleep", "contend"].into_iter().enumerate() {
        let slept = stacks.count(&format!(
            r";waiter;{function};.*schedule_\[k\];\[sleeping\];$"
        ));
        assert!(
            (bounds[index]..=bounds[index + 2]).contains(&slept),
            "{function}: {bounds:?}\n{stacks}"
        );
    }
    assert_eq!(scratch.json()["event"], "wall");

    let report = scratch.run_json(&["report", CAPTURE, "-f", "waits", "--json"]);
    // The report has one entry per wait site (the stack at which a thread blocked).
    let mut sites = report["waits"].as_array().unwrap().iter();
    let site = sites.find(|site| site["stack"].to_string().contains("contend"));
    let waker = &site.unwrap()["longest"]["waker"];
    assert!(waker["stack"].to_string().contains("hold_lock"), "{report}");
    assert_eq!(waker["thread"]["pid"], waker["thread"]["tid"]);
    let held_by = &site.unwrap()["longest"]["held_by"];
    assert_eq!(held_by["thread"], waker["thread"]);
    assert!(
        held_by["stack"].to_string().contains("hold_lock"),
        "{report}"
    );
}
