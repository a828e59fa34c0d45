//! Tests process command lines and lifetimes, and selecting a process by name.
//! A `SyncedApp` blocks before each page fault until the test resumes it (`support/sync.rs`).

use serde_json::Value;

use crate::support::Scratch;
use crate::support::recording::CAPTURE;
use crate::support::sync::SyncedApp;

fn processes(scratch: &Scratch) -> Vec<Value> {
    let mut report = scratch.run_json(&["report", CAPTURE, "--by", "process", "-f", "json"]);
    serde_json::from_value(report["groups"].take()).unwrap()
}

fn by_command_line<'a>(processes: &'a [Value], line: &str) -> &'a Value {
    let found = processes.iter().find(|it| it["command_line"] == line);
    found.unwrap_or_else(|| panic!("no `{line}` in {processes:#?}"))
}

#[test]
fn each_program_that_ran_has_its_own_command_line_and_times() {
    let scratch = Scratch::with_app("lifetimes");
    scratch.install("known_stacks", "next");
    scratch.record(&["sh", "-c", "./app exec ./next spin one; ./next spin two; :"]);
    let processes = processes(&scratch);
    let [first, second, third] = [
        "./app exec ./next spin one",
        "./next spin one",
        "./next spin two",
    ]
    .map(|line| by_command_line(&processes, line));
    assert_eq!(first["pid"], second["pid"]);
    assert_eq!(first["end_us"], second["start_us"]);
    assert_eq!(second["parent"], third["parent"]);
    let time = |process: &Value, key: &str| process[key].as_u64().unwrap();
    assert!(time(first, "start_us") < time(first, "end_us"));
    assert!(time(second, "end_us") <= time(third, "start_us"));
    assert!(time(third, "start_us") < time(third, "end_us"));
}

#[test]
fn a_process_is_found_by_its_name_and_its_command_line_can_be_left_out() {
    let scratch = Scratch::new();
    // Longer than a comm can be, and unique among the tests.
    let name = format!("a-long-name-of-{}", std::process::id());
    scratch.install("known_stacks", &name);
    let mut command = scratch.command(format!("./{name}"));
    let mut app = SyncedApp::start_blocked(command.args(["spin", "secret"]));
    let pid = app.process.pid();
    let mut recorder = scratch.start_recording(&["-p", &name]);
    let message = scratch.fail(&["record", "-p", &format!("{name}0")]);
    assert!(message.contains("no running process"), "{message}");
    app.resume(1);
    recorder.terminate();
    let all = processes(&scratch);
    let process = by_command_line(&all, &format!("./{name} spin secret"));
    assert_eq!(process["pid"].to_string(), pid);
    assert_eq!(process["parent"], std::process::id());
    assert!(process["start_us"].is_null() && process["end_us"].is_null());
    drop(app);

    scratch.record(&["--no-command-lines", &format!("./{name}"), "spin", "secret"]);
    let text = scratch.run(&["report", CAPTURE, "--by", "process", "-f", "json"]);
    assert!(
        text.contains("end_us") && !text.contains("secret"),
        "{text}"
    );
}
