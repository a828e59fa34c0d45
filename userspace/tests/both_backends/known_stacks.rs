//! Tests that the call graphs of `known_stacks.c` yield complete stacks and exact weights. The
//! workloads take a fixed number of page faults, each of which is sampled.

use crate::support::recording::Stacks;
use crate::support::sync::FAULTS;
use crate::support::{Scratch, succeed};

fn record(build: &str, flags: &[&str], mode: &[&str]) -> Stacks {
    let scratch = Scratch::with_app(build);
    scratch.record(&[flags, &["--", "./app"], mode].concat())
}

/// Matches the frames from the entry point to `main`.
const START: &str = "^app;_start;([^;]+;){1,3}main;";

#[test]
fn weights_are_exact_with_cfi_and_with_frame_pointers() {
    for unwind in ["auto", "fp"] {
        let stacks = record("known_stacks", &["--unwind", unwind], &["shares"]);
        for (path, tenths) in [("most;six", 6), ("rest;three", 3), ("rest;one", 1)] {
            stacks.assert_count(&format!(";main;{path};$"), tenths * FAULTS);
        }
    }
}

/// A timer can interrupt at any instruction, including in a prologue or the vDSO.
#[test]
fn every_timer_sample_has_correct_callers() {
    let scratch = Scratch::with_app("known_stacks-nofp");
    // "shares" divides its work 6:3:1 among the functions `six`, `three` and `one`.
    succeed(&mut scratch.recorder(&["./app", "shares"]));
    let expected = format!("{START}(most;six|rest;three|rest;one);");
    scratch
        .stacks(&[])
        .assert_all_match(";(six|three|one);", &expected);
}

#[test]
fn every_linker_gives_the_same_stack() {
    for build in ["lld", "mold", "lld-nopie", "mold-nopie", "static"] {
        let stacks = record(&format!("known_stacks-{build}"), &[], &["recurse", "2"]);
        stacks.assert_fault_samples(&format!("{START}recurse;recurse;spin;"));
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_program_unwinds_with_cfi_and_with_frame_pointers() {
    let stacks = record("known_stacks-32", &[], &["sort"]);
    stacks.assert_fault_samples(&format!("{START}sort;([^;]+;)+compare_ints;spin;"));
    record("known_stacks-32", &["--unwind", "fp"], &["recurse", "2"])
        .assert_fault_samples(";main;recurse;recurse;spin;");
}

#[test]
fn a_stack_without_frame_pointers_is_complete_through_libc() {
    let stacks = record("known_stacks-nofp", &[], &["sort"]);
    stacks.assert_fault_samples(&format!("{START}sort;([^;]+;)+compare_ints;spin;"));
}

#[test]
fn a_stack_of_400_frames_is_complete() {
    let stacks = record("known_stacks-nofp", &[], &["recurse", "400"]);
    stacks.assert_fault_samples(&format!("{START}(recurse;){{400}}spin;"));
}

#[test]
fn a_too_deep_stack_keeps_its_inner_frames_and_is_marked_truncated() {
    let max_fp_depth = if crate::BACKEND == "perf" { 126 } else { 511 };
    for (unwind, kept) in [("auto", 511), ("fp", max_fp_depth)] {
        let stacks = record("known_stacks", &["--unwind", unwind], &["recurse", "5000"]);
        stacks.assert_fault_samples(&format!(r"^app;\[truncated\];(recurse;){{{kept}}}spin;"));
    }
}

#[test]
fn a_large_frame_is_unwound_by_stack_copy_or_frame_pointer_or_marked_truncated() {
    let small = ["--unwind", "copy", "--stack-size", "4k"];
    record("known_stacks-nofp", &[], &["large"])
        .assert_fault_samples(&format!("{START}large;spin;"));
    record("known_stacks", &small, &["large"]).assert_fault_samples(";main;large;spin;");
    // On arm64, GCC saves the return address below the large array.
    let last = if cfg!(target_arch = "aarch64") {
        "main;large"
    } else {
        "large"
    };
    record("known_stacks-nofp", &small, &["large"])
        .assert_fault_samples(&format!(r"^app;\[truncated\];{last};spin;"));
}

#[test]
fn a_signal_handler_unwinds_into_the_interrupted_function() {
    for build in crate::support::with_32_bit("known_stacks-nofp", "known_stacks-32") {
        let stacks = record(build, &[], &["signal"]);
        stacks.assert_fault_samples(&format!("{START}interrupted;[^;]+;handler;spin;"));
    }
}

#[test]
fn each_linkers_plt_stub_is_symbolized_and_unwound() {
    for build in ["stub-bfd", "stub-lld", "stub-mold"] {
        record(build, &[], &[]).assert_fault_samples(&format!("{START}call_stub;getpgrp@plt;"));
    }
}

#[test]
fn the_vdso_is_symbolized_and_unwound() {
    let expected = format!("{START}read_clock;clock_gettime;(__vdso_|__kernel_)?clock_gettime;");
    record("known_stacks-nofp", &[], &["vdso"]).assert_fault_samples(&expected);
}

#[test]
fn inlined_functions_are_frames() {
    let stacks = record("known_stacks-debug", &[], &["inline"]);
    stacks.assert_fault_samples(r";main;outer;middle_\[i\];inner_\[i\];");
    stacks.assert_fault_samples(r";main;outer;middle_\[i\];spin;");
}
