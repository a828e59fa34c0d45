//! Python, Node and the JVM with perf.

use std::fs;
use std::path::Path;

use crate::support::python::{check_chains, pythons};
use crate::support::recording::{CAPTURE, Running};
use crate::support::{Scratch, succeed};

/// Without it, the JVM soon makes one function of them all.
const NO_INLINING: &str = "-XX:-Inline";
const IN_JAVA: &str = r"App\.outer\(\)_\[j\];[^;]*App\.inner";

/// Whether the busiest process has left a perf map.
fn has_left_a_map(scratch: &Scratch) -> bool {
    let report = scratch.run(&["report", CAPTURE, "--by", "process", "--json"]);
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let pid = report["groups"][0]["pid"].as_u64().unwrap();
    Path::new(&format!("/tmp/perf-{pid}.map")).exists()
}

#[test]
fn python_has_its_functions_from_3_12_on_and_advice_before() {
    for python in pythons() {
        if python.minor >= 12 {
            let scratch = check_chains(&python);
            assert!(scratch.notes().contains("trampolines"));
            assert!(!has_left_a_map(&scratch));
            continue;
        }
        let scratch = Scratch::new();
        let script = "import os\nfor _ in range(int(float(os.environ['WORK']) * 3e7)): pass";
        let stacks = scratch.record(&["--", &python.path, "-Sc", script]);
        stacks.assert_never(r"_\[p\]");
        let notes = scratch.notes();
        assert!(
            notes.contains("need the module") && notes.contains("3.12"),
            "{notes}"
        );
    }
}

#[test]
fn only_python_gets_its_variable_and_only_unless_runtimes_are_off() {
    let scratch = Scratch::new();
    let script = "import os; print(os.environ.get('PYTHONPERFSUPPORT'))";
    let printed = |arguments: &[&str]| succeed(&mut scratch.recorder(arguments)).stdout;
    let python = ["/usr/bin/python3", "-Sc", script];
    assert_eq!(printed(&python), b"1\n");
    assert_eq!(
        printed(&[&["--runtimes", "off"], &python[..]].concat()),
        b"None\n"
    );
    assert_eq!(printed(&["sh", "-c", "echo $PYTHONPERFSUPPORT"]), b"\n");
}

#[test]
fn node_shows_its_functions_under_their_callers_and_leaves_nothing_behind() {
    let scratch = Scratch::new();
    scratch.install_script("app.js");
    scratch.record_until(100, r"outer [^;]*app\.js[^;]*;[^;]*inner ", |_| {
        scratch.recorder(&["node", "app.js"])
    });
    assert!(!has_left_a_map(&scratch));
    let mut quiet = scratch.recorder(&["-q", "node", "app.js", "--x"]);
    let output = succeed(quiet.env("WORK", "0"));
    assert_eq!(output.stdout, b"done --x\n");
    assert_eq!(output.stderr, b"");
    let names = fs::read_dir(scratch.path("")).unwrap();
    let mut names = names.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    assert!(!names.any(|name| name.ends_with(".log")));

    let stacks = scratch.record(&["--runtimes", "off", "node", "app.js"]);
    stacks.assert_never("app.js");
    assert!(scratch.notes().contains("--perf-basic-prof"));
}

#[test]
fn a_jvm_shows_its_methods_whether_it_is_started_or_running() {
    let scratch = Scratch::new();
    scratch.install_script("App.java");
    succeed(scratch.command("javac").arg("App.java"));
    scratch.record_until(100, IN_JAVA, |_| {
        scratch.recorder(&["java", NO_INLINING, "App"])
    });
    assert!(!has_left_a_map(&scratch));
    let output = succeed(scratch.recorder(&["-q", "java", "App"]).env("WORK", "0"));
    assert_eq!(output.stdout, b"ready\n");
    assert_eq!(output.stderr, b"");

    let mut command = scratch.command("java");
    command.args([NO_INLINING, "-XX:+PreserveFramePointer", "App"]);
    let running = Running::ready(command.env("WORK", "1e6"));
    scratch.record_until(50, IN_JAVA, |work| {
        scratch.recorder(&["-p", &running.pid(), "-d", work])
    });
    assert!(!Path::new(&format!("/tmp/perf-{}.map", running.pid())).exists());
}
