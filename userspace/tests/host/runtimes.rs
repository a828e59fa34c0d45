//! Tests that on the perf backend the report first advises a flag for Node or the JVM, and
//! that the flag yields symbols.

use std::fs;

use crate::support::recording::CAPTURE;
use crate::support::{Scratch, succeed};

/// Returns the command suggested by the report's first note, split into words.
fn advised_command(scratch: &Scratch) -> Vec<String> {
    let notes = scratch.notes();
    let first = notes.lines().next().unwrap();
    let (_, rest) = first.split_once("run `").expect(&notes);
    let (command, _) = rest.split_once('`').unwrap();
    command.split(' ').map(String::from).collect()
}

pub fn remove_perf_map(scratch: &Scratch) -> bool {
    let report = scratch.run_json(&["report", CAPTURE, "--by", "process", "--json"]);
    fs::remove_file(format!("/tmp/perf-{}.map", report["groups"][0]["pid"])).is_ok()
}

/// Records `program` without and then with the advised flags. Only the latter may match `pattern`.
fn follow_advice(scratch: &Scratch, program: &[&str], pattern: &str) {
    let record = |command: &[&str]| {
        succeed(scratch.recorder(command).env("WORK", "0.5"));
        scratch.stacks(&[])
    };
    record(program).assert_never(pattern);
    assert!(!remove_perf_map(scratch));
    let advised = advised_command(scratch);
    let words = advised
        .iter()
        .map(|it| &**it)
        .chain(program[1..].iter().copied());
    let command: Vec<&str> = words.collect();
    let stacks = record(&command);
    assert!(stacks.count(pattern) > 0, "{stacks}");
    assert!(!scratch.notes().contains("run `"));
    assert!(remove_perf_map(scratch), "the perf map must be kept");
}

#[test]
fn the_advised_node_flags_symbolize_its_functions() {
    let scratch = Scratch::new();
    scratch.install_script("app.js");
    follow_advice(
        &scratch,
        &["node", "app.js"],
        r"outer [^;]*app\.js[^;]*;[^;]*inner ",
    );
}

#[test]
fn the_advised_jvm_flags_symbolize_its_methods() {
    let scratch = Scratch::new();
    scratch.install_script("App.java");
    succeed(scratch.command("javac").arg("App.java"));
    // Without `-XX:-Inline`, the JVM soon inlines all the methods into one.
    let program = ["java", "-Xbatch", "-XX:-Inline", "App"];
    follow_advice(&scratch, &program, r"App\.outer\(\)_\[j\];[^;]*App\.inner");
}
