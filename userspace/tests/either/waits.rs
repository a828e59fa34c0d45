//! Threads that wait.

use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{Scratch, succeed};

fn scratch() -> Option<Scratch> {
    if !nix::unistd::geteuid().is_root() {
        eprintln!("skipped: off-cpu needs access to the kernel");
        return None;
    }
    let scratch = Scratch::new();
    scratch.install("brief", "app");
    Some(scratch)
}

/// The state and the number of context switches of each thread.
fn states(app: &Running) -> Vec<String> {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", app.pid())).unwrap();
    let state = |task: std::io::Result<std::fs::DirEntry>| {
        let status = std::fs::read_to_string(task.unwrap().path().join("status")).unwrap();
        let is_wanted = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
        status.lines().filter(is_wanted).collect()
    };
    tasks.map(state).collect()
}

#[test]
fn a_hung_process_shows_where_each_thread_is_stuck_and_is_left_alone() {
    let Some(scratch) = scratch() else { return };
    let app = Running::ready(scratch.command("./app").arg("hang"));
    wait_until(|| states(&app).iter().all(|state| state.contains("sleeping")));
    let before = states(&app);
    succeed(&mut scratch.recorder(&["-e", "off-cpu", "-p", &app.pid(), "-d", "1"]));
    assert_eq!(states(&app), before);
    let stacks = scratch.stacks(&[]);
    let duration = scratch.json()["duration_us"].as_u64().unwrap();
    for (caller, call) in [
        (";_start;.*;main;stuck_in_read", "read"),
        (";stuck_on_lock", "futex"),
        (";stuck_in_sleep", "nanosleep"),
    ] {
        let waited = stacks.count(&format!(r"{caller};.*{call}\w*_\[k\];.*\[sleeping\];$"));
        assert!(
            waited > duration / 2 && waited <= duration,
            "{caller}:\n{stacks}"
        );
    }

    let output = succeed(&mut scratch.recorder(&["-p", &app.pid(), "-d", "0.2"]));
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(message.contains("-e off-cpu"), "{message}");
}

#[test]
fn threads_that_take_turns_have_no_more_wall_time_than_there_was() {
    let Some(scratch) = scratch() else { return };
    succeed(&mut scratch.recorder(&["-e", "wall", "--unwind", "fp", "./app", "ping-pong"]));
    let report = scratch.json();
    let [wall, duration] = ["weight", "duration_us"].map(|key| report[key].as_u64().unwrap());
    assert_eq!(report["event"], "wall");
    assert!(wall <= 2 * duration, "{wall} in {duration}");
}

#[test]
fn a_wait_for_a_lock_has_the_stack_that_let_go_of_it() {
    let Some(scratch) = scratch() else { return };
    succeed(&mut scratch.recorder(&["-e", "off-cpu", "./app", "hold"]));
    let text = scratch.run(&["report", CAPTURE, "-f", "waits", "--json"]);
    let report: serde_json::Value = serde_json::from_str(&text).unwrap();
    let mut places = report["waits"].as_array().unwrap().iter();
    let place = places.find(|place| place["stack"].to_string().contains("stuck_on_lock"));
    let waker = &place.unwrap()["longest"]["waker"];
    assert!(waker["stack"].to_string().contains("hold_lock"), "{text}");
    assert_eq!(waker["thread"]["pid"], waker["thread"]["tid"]);
}
