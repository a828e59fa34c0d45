//! Tests `-e wall` and `-e off-cpu` for a user who may not sample the kernel.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::recording::{Running, wait_until};
use crate::support::{Scratch, stdout};

fn recorder(scratch: &Scratch, arguments: &[&str]) -> Command {
    let mut recorder = scratch.recorder(arguments);
    scratch.fake_machine(recorder.env("FAKE_NO_KERNEL", "1"), &[]);
    recorder
}

/// Returns the file `name` of each of a process's threads.
fn per_thread(pid: &str, name: &str) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    tasks
        .map(|it| fs::read_to_string(it.unwrap().path().join(name)).unwrap())
        .collect()
}

/// Records until every thread of the command is blocked, and then for a few more drains.
fn record_until_blocked(scratch: &Scratch, command: &str) {
    let line = format!("echo $$ >pid; exec {command}");
    let mut recorder = Running::ready(&mut recorder(scratch, &["-qe", "wall", "sh", "-c", &line]));
    let pid = scratch.read("pid");
    let in_syscall = |state: &String| state.starts_with(|first: char| first.is_ascii_digit());
    wait_until(|| per_thread(pid.trim(), "syscall").iter().all(in_syscall));
    let drains = || -> u64 {
        let threads = per_thread(&recorder.pid(), "status");
        let drain = threads
            .iter()
            .find(|it| it.contains("sysprof-drain"))
            .unwrap();
        let count = drain.split_once("\nvoluntary_ctxt_switches:").unwrap().1;
        count.split_whitespace().next().unwrap().parse().unwrap()
    };
    let enough = drains() + 100;
    wait_until(|| drains() >= enough);
    recorder.signal(Signal::SIGTERM);
    recorder.0.wait().unwrap();
}

#[test]
fn a_sleeping_thread_gets_its_stack() {
    let scratch = Scratch::with_app("hard_to_sample");
    record_until_blocked(&scratch, "./app hang");
    let stacks = scratch.stacks(&["-e", "off-cpu"]);
    for function in [
        ";_start;.*;main;stuck_in_read",
        ";stuck_on_lock",
        ";stuck_in_sleep",
    ] {
        assert!(
            stacks.count(&format!(r"{function};.*\[sleeping\];$")) > 0,
            "{stacks}"
        );
    }
    stacks.assert_never(r"_\[k\]");
    assert!(
        scratch
            .notes()
            .contains("who held up a thread, record as root")
    );
}

#[test]
fn a_sleeping_python_thread_gets_its_frames() {
    let scratch = Scratch::new();
    // The interpreter must have been found before the wait is read.
    let script = "import os, time\ndef nap(): print('ready', flush=True); time.sleep(600)\n\
        names = lambda t: [open(f'{t}/{it}/comm').read() for it in os.listdir(t)]\n\
        while 'sysprof-relay\\n' not in names(f'/proc/{os.getppid()}/task'): pass\nnap()";
    scratch.write("nap.py", script);
    record_until_blocked(&scratch, "/usr/bin/python3 -S nap.py");
    let stacks = scratch.stacks(&["-e", "off-cpu"]);
    assert!(
        stacks.count(r";nap \(nap.py\)_\[p\];.*\[sleeping\];$") > 0,
        "{stacks}"
    );
}

#[test]
fn a_wait_that_ends_unread_is_timed_and_marked() {
    let scratch = Scratch::with_app("waits");
    // The program prints a lower bound for each of its two waits, then an upper bound for each.
    let line = "kill -STOP $PPID; until grep -q stopped /proc/$PPID/status; do :; done
        ./app block; kill -CONT $PPID";
    let bounds = stdout(&mut recorder(
        &scratch,
        &["-e", "off-cpu", "sh", "-c", line],
    ));
    let bounds: Vec<u64> = bounds
        .split_whitespace()
        .map(|it| it.parse().unwrap())
        .collect();
    let stacks = scratch.stacks(&["-p", "app"]);
    stacks.assert_count(r"^app;\[stack not read\];", stacks.total());
    let report = scratch.run_json(&["report", "capture", "-papp", "--by=thread", "--json"]);
    let mut threads = report["groups"].as_array().unwrap().iter();
    let waiter = threads.find(|it| it["tid"] != it["pid"]).unwrap()["tid"].to_string();
    let slept = scratch.stacks(&["-t", &waiter]).count(r"\[sleeping\]");
    let range = bounds[0] + bounds[1]..=bounds[2] + bounds[3];
    assert!(range.contains(&slept), "{slept}, {bounds:?}");
    assert!(scratch.notes().contains("is under [stack not read]"));
}
