//! `diff`.

use std::fs;

use crate::support::Scratch;
use crate::support::recording::CAPTURE;

/// `slow` is `before` at twice the samples, with five points moved from `paint` to `lex`.
fn runs() -> Scratch {
    let scratch = Scratch::new();
    for (name, [lex, alloc, paint]) in [
        ("before", [2000, 3000, 5000]),
        ("again", [2040, 2930, 5030]),
        ("slow", [5000, 6000, 9000]),
    ] {
        let text = format!("main;load;lex {lex}\nmain;load;alloc {alloc}\nmain;paint {paint}\n");
        fs::write(scratch.path(name), text).unwrap();
    }
    scratch
}

#[test]
fn noise_is_set_apart() {
    let text = runs().run(&["diff", "before", "again", "--fail-above", "0"]);
    assert!(text.contains("No function changed by more than sampling noise explains."));
}

#[test]
fn a_change_is_shown_in_points() {
    insta::assert_snapshot!(runs().run(&["diff", "before", "slow"]));
}

#[test]
fn only_a_rise_above_the_limit_fails() {
    let scratch = runs();
    let message = scratch.fail(&["diff", "before", "slow", "--fail-above", "3"]);
    assert!(message.contains("lex rose by 5.0 points"), "{message}");
    scratch.run(&["diff", "before", "slow", "--fail-above", "6"]);
}

#[test]
fn the_flame_graph_shows_the_change() {
    let scratch = runs();
    scratch.run(&["diff", "before", "slow", "-o", "out.svg"]);
    let graph = fs::read_to_string(scratch.path("out.svg")).unwrap();
    for title in [
        "lex (5,000 samples, 25.00%; +5.00%)",
        "paint (9,000 samples, 45.00%; -5.00%)",
    ] {
        assert!(graph.contains(title), "{title}");
    }
}

#[test]
fn a_root_that_one_format_has_and_another_lacks_is_no_change() {
    let scratch = Scratch::new();
    fs::write(scratch.path("short"), "main;work 1000").unwrap();
    fs::write(scratch.path("long"), "app;main;work 1000").unwrap();
    scratch.run(&["diff", "short", "long", "--fail-above", "0"]);
    scratch.install("shapes", "app");
    scratch.record(&["--", "./app", "spin"]);
    let folded = scratch.run(&["report", CAPTURE, "--format", "folded"]);
    fs::write(scratch.path("folded"), folded).unwrap();
    scratch.run(&["diff", CAPTURE, "folded", "--fail-above", "0"]);
}

#[test]
fn a_change_beyond_noise_is_not_called_noise_for_being_small() {
    let scratch = Scratch::new();
    fs::write(scratch.path("old"), "main;a 500000\nmain;b 500000").unwrap();
    fs::write(scratch.path("new"), "main;a 509000\nmain;b 491000").unwrap();
    let text = scratch.run(&["diff", "old", "new"]);
    assert!(
        text.contains("Every change beyond noise is under 1 point"),
        "{text}"
    );
}
