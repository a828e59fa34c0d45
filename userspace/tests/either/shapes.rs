//! Stacks are whole, and shares are right.

use crate::support::Scratch;
use crate::support::recording::Stacks;

/// Records a build of `shapes.c`, as the process `app`.
fn record(build: &str, flags: &[&str], mode: &[&str]) -> Stacks {
    let scratch = Scratch::new();
    scratch.install(build, "app");
    scratch.record(&[flags, &["--", "./app"], mode].concat())
}

/// The frames from the program's entry to `main`.
const START: &str = "^app;_start;([^;]+;){1,3}main;";

#[test]
fn shares_are_measured_by_frame_pointers_alone() {
    let scratch = Scratch::new();
    scratch.install("shapes", "app");
    let command = |_: &str| scratch.recorder(&["--unwind", "fp", "--", "./app", "shares"]);
    let stacks = scratch.record_until(1500, ";(six|three|one);", command);
    let parts =
        ["most;six", "rest;three", "rest;one"].map(|it| stacks.count(&format!(";main;{it};")));
    let all: u64 = parts.iter().sum();
    assert!(
        all * 100 > stacks.count(";(six|three|one);") * 98,
        "{stacks}"
    );
    for (part, percent) in parts.into_iter().zip([60, 30, 10]) {
        assert!((part * 100 / all).abs_diff(percent) <= 7, "{stacks}");
    }
}

#[test]
fn work_that_repeats_at_the_sampling_period_is_seen_in_all_its_phases() {
    let scratch = Scratch::new();
    scratch.install("shapes", "app");
    let command = |_: &str| scratch.recorder(&["-F", "500", "--", "./app", "periodic"]);
    let stacks = scratch.record_until(600, ";(fifth|others);", command);
    let percent = stacks.count(";fifth;") * 100 / stacks.count(";(fifth|others);");
    assert!((8..=32).contains(&percent), "{stacks}");
}

#[test]
fn every_linker_gives_the_same_stack() {
    for build in ["lld", "mold", "lld-fixed", "mold-fixed", "static"] {
        let stacks = record(&format!("shapes-{build}"), &[], &["dive", "2"]);
        stacks.assert_always(";spin;", &format!("{START}dive;dive;spin;"));
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_program_is_unwound_both_ways() {
    let stacks = record("shapes-32", &[], &["sort"]);
    stacks.assert_always(";spin;", &format!("{START}sort;([^;]+;)+order;spin;"));
    let stacks = record("shapes-32", &["--unwind", "fp"], &["dive", "2"]);
    stacks.assert_always(";spin;$", ";main;dive;dive;spin;$");
}

#[test]
fn a_stack_with_no_frame_pointers_is_whole_through_libc() {
    let stacks = record("shapes-bare", &[], &["sort"]);
    stacks.assert_always(";spin;", &format!("{START}sort;([^;]+;)+order;spin;"));
}

#[test]
fn a_stack_of_400_frames_is_whole() {
    let stacks = record("shapes-bare", &[], &["dive", "400"]);
    stacks.assert_always(";spin;", &format!("{START}(dive;){{400}}spin;"));
}

#[test]
fn a_stack_past_the_limit_keeps_its_inner_frames_and_is_marked() {
    let stacks = record("shapes", &[], &["dive", "5000"]);
    stacks.assert_always(";spin;$", r"^app;\[truncated\];(dive;){511}spin;$");
    let most = if crate::BACKEND == "perf" { 126 } else { 511 };
    let stacks = record("shapes", &["--unwind", "fp"], &["dive", "5000"]);
    stacks.assert_always(
        ";spin;$",
        &format!(r"^app;\[truncated\];(dive;){{{most}}}spin;$"),
    );
}

#[test]
fn a_large_frame_is_crossed_by_the_copy_or_by_the_chain_or_else_is_marked() {
    let small = ["--unwind", "copy", "--stack-size", "4k"];
    record("shapes-bare", &[], &["large"]).assert_always(";spin;", &format!("{START}large;spin;"));
    record("shapes", &small, &["large"]).assert_always(";spin;$", ";main;large;spin;$");
    // On arm64, GCC puts the return address below the large array.
    let last = if cfg!(target_arch = "aarch64") {
        "main;large"
    } else {
        "large"
    };
    record("shapes-bare", &small, &["large"])
        .assert_always(";spin;", &format!(r"^app;\[truncated\];{last};spin;"));
}

#[test]
fn a_signal_handler_is_under_what_it_interrupted() {
    for build in crate::support::with_32_bit("shapes-bare", "shapes-32") {
        let stacks = record(build, &[], &["signal"]);
        stacks.assert_always(";spin;", &format!("{START}interrupted;[^;]+;handler;spin;"));
    }
}

#[test]
fn each_linkers_stub_is_named_and_keeps_its_callers() {
    for build in ["stub-bfd", "stub-lld", "stub-mold"] {
        let stacks = record(build, &[], &[]);
        stacks.assert_always(";getpgrp@plt;", &format!("{START}call_stub;getpgrp@plt;"));
    }
}

#[test]
fn the_vdso_is_named_and_keeps_its_callers() {
    let scratch = Scratch::new();
    scratch.install("shapes-bare", "app");
    let inside = ";clock_gettime;[^;]*clock_gettime;";
    let stacks = scratch.record_until(100, inside, |_| scratch.recorder(&["./app", "vdso"]));
    let whole = ";ask_time;(seconds;)?clock_gettime;(__vdso_|__kernel_)?clock_gettime;";
    stacks.assert_always(inside, whole);
}

#[test]
fn inlined_functions_are_frames() {
    let stacks = record("shapes-debug", &[], &["inline"]);
    stacks.assert_always(";inner", r";main;outer;middle_\[i\];inner_\[i\];");
    stacks.assert_always(";spin;", r";main;outer;middle_\[i\];spin;");
}
