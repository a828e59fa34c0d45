//! Tests `bench`. Unit tests cover its statistics, so nothing here depends on a verdict that the
//! machine's speed could change.

use serde_json::Value;

use crate::support::Scratch;

fn bench(scratch: &Scratch, arguments: &[&str]) -> (Option<i32>, String, String) {
    let output = scratch
        .sysprof(&["bench"])
        .args(arguments)
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), stdout, stderr)
}

#[test]
fn runs_are_warmed_up_and_paired_and_too_few_decide_nothing() {
    let scratch = Scratch::new();
    let commands = ["echo a >>log; echo noise", "echo b >>log"];
    let (status, json, progress) = bench(
        &scratch,
        &[&commands[..], &["--max-runs=3", "--json"]].concat(),
    );
    assert_eq!(status, Some(3), "{progress}");
    assert!(progress.contains("run 2 of at most 3"), "{progress}");
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["verdict"], "undecided");
    assert_eq!(json["b"]["runs"].as_array().unwrap().len(), 3);
    let log = scratch.read("log");
    assert_eq!(log.lines().count(), 8);
    assert!(
        log.as_bytes().chunks(4).all(|pair| pair[0] != pair[2]),
        "{log}"
    );
}

#[test]
fn the_exit_status_is_the_verdict_even_if_the_output_is_closed() {
    let scratch = Scratch::with_app("known_stacks");
    assert_eq!(
        bench(&scratch, &["true", "true", "--fail-slower=1e9"]).0,
        Some(0)
    );
    // B spins until it has used 0.1 s of CPU time, and A uses next to none.
    let line = "(WORK=0.1 $0 bench true './app spin' || echo $? >status) | true; cat status";
    assert_eq!(scratch.shell(line), "1\n");
}

#[test]
fn a_slower_command_gets_its_function_and_a_page() {
    let scratch = Scratch::with_app("known_stacks");
    let (status, text, _) = bench(&scratch, &["true", "./app spin", "-o", "page.html"]);
    assert_eq!(status, Some(1), "{text}");
    assert!(
        text.starts_with("B is slower than A by more than 5%"),
        "{text}"
    );
    assert!(
        text.split_once("Slower: ").unwrap().1.contains(" spin "),
        "{text}"
    );
    assert!(scratch.read("page.html").starts_with("<!"));
}

#[test]
fn a_failure_names_the_command_and_shows_its_errors() {
    let scratch = Scratch::new();
    for (arguments, expected) in [
        (&["true", "echo oops >&2; exit 7"][..], "exit status: 7"),
        (&["true", "echo oo''ps >&2; exit 7"], "oops"),
        (&["mkdir once", "true"], "command A (`mkdir once`) failed"),
        (&["true", "no-such-program"], "cannot run no-such-program"),
        (&["true", " "], "command B is empty"),
        (
            &["false", "true", "-o", "missing/page.html"],
            "cannot write",
        ),
    ] {
        let (status, text, message) = bench(&scratch, arguments);
        assert_eq!((status, &*text), (Some(2), ""), "{message}");
        assert!(message.contains(expected), "{message}");
    }
}
