//! Tests the `report` command. `INSTA_UPDATE=always cargo test` rewrites the snapshots.

use std::fs;
use std::process::Stdio;

use serde_json::Value;

use crate::fixtures::{self, STACKS};
use crate::support::{self, Scratch, words};

pub fn json(scratch: &Scratch, arguments: &[&str]) -> Value {
    scratch.run_json(&[&["report", "--format", "json"], arguments].concat())
}

#[test]
fn each_text_format_is_as_expected() {
    let scratch = fixtures::scratch();
    for format in ["tree", "flat", "callers"] {
        let text = scratch.run(&["report", "in.folded", "--format", format]);
        insta::assert_snapshot!(format, text);
    }
}

#[test]
fn folded_output_is_the_escaped_input() {
    let folded = fixtures::scratch().run(&["report", "in.folded", "--format", "folded"]);
    assert_eq!(folded, STACKS);
}

#[test]
fn json_has_every_function() {
    let report = json(&fixtures::scratch(), &["in.folded"]);
    assert_eq!(
        (&report["samples"], &report["lost"]),
        (&1000.into(), &0.into())
    );
    fixtures::assert_costs(fixtures::parse_costs(
        &report["functions"],
        ["self", "total"],
    ));
}

#[test]
fn filters_pick_their_samples() {
    let scratch = fixtures::scratch();
    for (filter, samples, hottest) in [
        (&["--focus", "^parse$"][..], 300, "lex"),
        (&["--ignore", "render"], 400, "lex"),
        (&["--hide", "paint|measure"], 1000, "render"),
        (&["--kernel"], 100, "ksys_read"),
        (&["--user"], 900, "paint"),
        (&["--process", "app"], 1000, "paint"),
    ] {
        let report = json(&scratch, &[&["in.folded"], filter].concat());
        assert_eq!(report["samples"], samples, "{filter:?}");
        assert_eq!(report["functions"][0]["name"], hottest, "{filter:?}");
    }
    let nothing = scratch.run(&["report", "in.folded", "--process", "other"]);
    assert!(nothing.contains("No samples pass the filters."));
}

#[test]
fn lines_come_with_their_source() {
    let scratch = fixtures::with_app();
    scratch.run(&["record", "-b", "perf", "-o", "in", "--", "./app", "0.1"]);
    let text = scratch.run(&["report", "in", "--format", "lines", "--function", "hot"]);
    let is_hot_line =
        |line: &str| line.contains("three_to_one.c:") && line.contains("void hot(void)");
    assert!(text.lines().any(is_hot_line), "{text}");
}

#[test]
fn source_that_was_edited_after_the_build_is_not_shown() {
    let scratch = Scratch::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/three_to_one.c");
    let text = fs::read_to_string(source).unwrap();
    scratch.write("app.c", &text);
    scratch.shell("cc -O1 -g -o app app.c");
    scratch.run(&["record", "-b", "perf", "--", "./app", "0.1"]);
    // Without a file argument, `report` reads the capture just recorded.
    let report = |format| scratch.run(&["report", "--format", format, "--function", "hot"]);
    assert!(report("annotate").contains("void hot(void)"));
    scratch.write("app.c", "// a new line\n".repeat(50) + &text);
    for text in ["lines", "annotate"].map(report) {
        assert!(
            text.contains("app.c has changed since app was built"),
            "{text}"
        );
        assert!(
            text.contains("app.c:") && !text.contains("a new line"),
            "{text}"
        );
    }
    scratch.shell("cc -O2 -g -o app app.c");
    assert!(report("annotate").contains("app has changed since it ran"));
}

#[test]
fn long_names_are_shortened_to_fit_and_stay_distinct() {
    const STRING: &str =
        "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";
    let compare = format!("{STRING}::compare({STRING} const&) const");
    let find = |key: &str| format!("app::Index<{key}, std::less<{key}> >::find({key} const&)");
    let stacks = format!(
        "main;{};{compare}_[i] 60\nmain;{} 40\n",
        find(STRING),
        find("int")
    );
    let scratch = Scratch::new();
    scratch.write("in", stacks);
    for columns in [80, 120] {
        for format in ["tree", "flat", "callers"] {
            let mut command = scratch.sysprof(&["report", "in", "--format", format]);
            let text = support::stdout(command.env("COLUMNS", columns.to_string()));
            assert!(
                text.lines().all(|it| it.chars().count() <= columns),
                "{text}"
            );
            for name in [
                "std::string::compare",
                "find(std::string const&)",
                "find(int const&)",
            ] {
                assert!(text.contains(name), "{text}");
            }
        }
    }
    assert!(
        scratch
            .run(&["report", "in", "--full-names"])
            .contains(&compare)
    );
    assert!(
        scratch
            .run(&["export", "in", "-f", "svg", "-o", "-"])
            .contains("<title>std::string::compare (")
    );
    for option in ["--function", "--focus"] {
        let report = json(&scratch, &["in", option, "std::string::compare"]);
        assert_eq!(report["functions"][0]["name"], *compare);
    }
    let without_inlining = json(&scratch, &["in", "--no-inline"]);
    assert_eq!(without_inlining["functions"][0]["name"], *find(STRING));
}

#[test]
fn callers_go_to_any_depth() {
    let arguments = words("report in.folded -f callers --function alloc --depth all");
    insta::assert_snapshot!(fixtures::scratch().run(&arguments));
}

#[test]
fn a_wide_and_deep_profile_fits_two_screens() {
    let scratch = Scratch::new();
    let line = |n: u32| {
        let frames: Vec<_> = (0..60)
            .map(|depth| format!("f{depth}_{}", n % (depth + 1)))
            .collect();
        format!("{} {}\n", frames.join(";"), 1 + n % 7)
    };
    scratch.write("in", (0..2000).map(line).collect::<String>());
    assert!((20..=80).contains(&scratch.run(&["report", "in"]).lines().count()));
}

#[test]
fn standard_input_is_read() {
    let scratch = fixtures::scratch();
    let mut command = scratch.sysprof(&["report", "-", "--format", "folded"]);
    command.stdin(fs::File::open(scratch.path("in.folded")).unwrap());
    assert_eq!(support::stdout(&mut command), STACKS);
}

#[test]
fn a_closed_pipe_is_quiet() {
    let scratch = fixtures::scratch();
    for format in ["tree", "folded", "json"] {
        let (read_end, write_end) = std::io::pipe().unwrap();
        drop(read_end);
        let mut command = scratch.sysprof(&["report", "in.folded", "--format", format]);
        let output = support::succeed(command.stdout(write_end).stderr(Stdio::piped()));
        assert_eq!(output.stderr, b"");
    }
}

#[test]
fn endless_input_is_rejected_in_bounded_memory_and_time() {
    for (input, reason) in [
        ("yes f | tr -d '\\n'", "limit of 64 MiB"),
        (
            "yes 'f;' | head -n 99999 | tr -d '\\n'; echo f 1",
            "limit of 16384 frames",
        ),
        ("echo '<profile>'; yes '<a>'", "nest too deeply"),
        ("echo '<profile><size>'; yes", "limit of 16 MiB"),
        ("echo '<profile><size>'; yes '&amp;'", "limit of 16 MiB"),
        ("cat /dev/zero", "it is not a"),
        (
            "echo 'a 1 cycles:'; yes '\t1 f (/a)'",
            "limit of 16384 frames",
        ),
        (
            "printf '\\12\\2\\10\\1'; yes \"$(printf '\\22\\1')\"",
            "limit of 128 MiB",
        ),
    ] {
        let line = format!("ulimit -v 500000; ulimit -t 30; ({input}) | \"$0\" report -");
        let output = Scratch::new()
            .command("sh")
            .args(["-c", &line, support::BINARY])
            .output()
            .unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && message.contains(reason),
            "{input}: {message}"
        );
    }
}

#[test]
fn invalid_input_is_rejected_with_the_reason() {
    let scratch = fixtures::scratch();
    scratch.write("empty", "");
    scratch.write("prose", "Dear reader,\n");
    for (arguments, reason) in [
        (&["missing"][..], "No such file"),
        (&["."], "directory"),
        (&[], "no profile.sysprof here"),
        (&["in.folded", "--format", "waits"], "record with -e wall"),
        (&["in.folded", "--by", "cpu", "-f", "folded"], "--by makes"),
        (&["empty"], "empty"),
        (&["prose"], "line 1"),
        (&[support::BINARY], "a program, not a profile"),
        (&["in.folded", "-e", "cycles"], "it has: samples"),
        (&["in.folded", "--time", "1..2"], "no times"),
        (
            &["in.folded", "--function", "nothing"],
            "no sampled function",
        ),
    ] {
        let message = scratch.fail(&[&["report"], arguments].concat());
        assert!(message.contains(reason), "{message}");
    }
}
