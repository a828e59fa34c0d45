//! Tests `diff`, which compares profiles and separates changes from noise.

use crate::support::recording::CAPTURE;
use crate::support::{Scratch, words};

/// Writes three profiles. `again` is `before` plus noise. `slow` has twice the samples, with five
/// percentage points moved from `paint` to `lex`.
fn with_profiles() -> Scratch {
    let scratch = Scratch::new();
    for (name, [lex, alloc, paint]) in [
        ("before", [2000, 3000, 5000]),
        ("again", [2040, 2930, 5030]),
        ("slow", [5000, 6000, 9000]),
    ] {
        let text = format!("main;load;lex {lex}\nmain;load;alloc {alloc}\nmain;paint {paint}\n");
        scratch.write(name, text);
    }
    scratch
}

#[test]
fn noise_is_not_reported_as_change() {
    let text = with_profiles().run(&["diff", "before", "again", "--fail-above", "0"]);
    assert!(text.contains("No function changed by more than noise explains."));
}

#[test]
fn a_change_is_shown_in_points() {
    insta::assert_snapshot!(with_profiles().run(&["diff", "before", "slow", "--shares"]));
}

#[test]
fn only_a_rise_above_the_limit_fails() {
    let scratch = with_profiles();
    let message = scratch.fail(&["diff", "before", "slow", "--fail-above", "3"]);
    assert!(message.contains("lex rose by 5.0 points"), "{message}");
    scratch.run(&["diff", "before", "slow", "--fail-above", "6"]);
}

#[test]
fn the_flame_graph_shows_the_change() {
    let scratch = with_profiles();
    let graph = |options: &[&str]| {
        scratch.run(&[&["diff", "before", "slow", "-o", "out.svg"], options].concat());
        scratch.read("out.svg")
    };
    let in_time = graph(&[]);
    for text in [
        "Samples +100%",
        "lex [+150%] (5,000 samples",
        "</tspan> within noise",
    ] {
        assert!(in_time.contains(text), "{text}");
    }
    let in_shares = graph(&["--shares"]);
    for title in ["lex [+25%] (5,000", "paint [-10%] (9,000", "alloc (6,000"] {
        assert!(in_shares.contains(title), "{title}");
    }
}

/// Writes `perf script` text with the given milliseconds in `parse` and `paint`.
fn write_timed_profile(scratch: &Scratch, name: &str, period_us: u64, [parse, paint]: [u64; 2]) {
    let samples = |function: &str, milliseconds: u64| {
        let sample =
            format!("app 7 {period_us}000 cpu-clock:\n\t1 {function} (/a)\n\t2 main (/a)\n\n");
        sample.repeat((milliseconds * 1000 / period_us) as usize)
    };
    let parse = samples(
        "doc::Reader<char, std::allocator<char> >::parse(char const*, bool)",
        parse,
    );
    scratch.write(name, parse + &samples("paint", paint));
}

#[test]
fn half_the_time_is_an_improvement_whatever_the_rates() {
    let scratch = Scratch::new();
    write_timed_profile(&scratch, "old", 1000, [823, 400]);
    write_timed_profile(&scratch, "new", 250, [245, 405]);
    let mut command = scratch.sysprof(&["diff", "old", "new", "--fail-slower", "5"]);
    let text = crate::support::stdout(command.env("COLUMNS", "80"));
    assert!(
        text.lines().all(|line| line.chars().count() <= 80),
        "{text}"
    );
    insta::assert_snapshot!(text);
    let message = scratch.fail(&["diff", "new", "old", "--fail-slower", "5"]);
    assert!(message.contains("CPU time rose by 88.2%"), "{message}");
    // `--fail-above` looks only at shares, and the share of `paint` rose.
    scratch.fail(&["diff", "old", "new", "--fail-above", "5"]);
    let json = scratch.run_json(&["diff", "old", "new", "--format", "json"]);
    assert_eq!(json["time"]["change"], -573_000.0);
}

#[test]
fn variance_between_runs_of_one_side_is_noise() {
    let scratch = Scratch::new();
    for (name, load) in [
        ("a1", 9000),
        ("a2", 11500),
        ("a3", 9500),
        ("b1", 11000),
        ("b2", 9200),
        ("b3", 11700),
    ] {
        scratch.write(name, format!("main;load {load}\nmain;sum 5000"));
    }
    scratch.fail(&["diff", "a1", "b1", "--fail-slower", "2"]);
    let text = scratch.run(&words("diff a1 a2 a3 --vs b1 b2 b3 --fail-slower 2"));
    assert!(
        text.contains("within noise") && text.contains("No function changed"),
        "{text}"
    );
    assert!(scratch.fail(&["diff", "a1", "a2", "b1"]).contains("--vs"));
}

#[test]
fn lost_samples_do_not_make_a_run_faster() {
    let scratch = Scratch::new();
    write_timed_profile(&scratch, "old", 1000, [1000, 0]);
    let lossy = scratch.read("old") + "app 7 PERF_RECORD_LOST lost 500\n";
    scratch.write("new", lossy);
    assert!(
        scratch
            .fail(&["diff", "old", "new", "--fail-slower", "5"])
            .contains("50.0%")
    );
}

#[test]
fn a_root_frame_in_only_one_format_is_not_a_change() {
    let scratch = Scratch::new();
    scratch.write("short", "main;work 1000");
    scratch.write("long", "app;main;work 1000");
    scratch.run(&["diff", "short", "long", "--fail-above", "0"]);
    scratch.install("known_stacks", "app");
    scratch.record(&["--", "./app", "spin"]);
    let folded = scratch.run(&["report", CAPTURE, "--format", "folded"]);
    scratch.write("folded", folded);
    scratch.run(&["diff", CAPTURE, "folded", "--fail-above", "0"]);
}

#[test]
fn a_small_significant_change_is_not_called_noise() {
    let scratch = Scratch::new();
    scratch.write("old", "main;a 500000\nmain;b 500000");
    scratch.write("new", "main;a 509000\nmain;b 491000");
    let text = scratch.run(&["diff", "old", "new", "--shares"]);
    assert!(
        text.contains("Every change beyond noise is under 1 point"),
        "{text}"
    );
}

#[test]
fn kernel_time_counts_even_if_it_cannot_be_sampled() {
    let scratch = Scratch::new();
    // Both runs spin for 0.3 s. The second then spends 1.2 s in the kernel, reading random bytes.
    let script = "import os, sys, time\n\
        def until(seconds, work):\n  while time.process_time() < seconds: work()\n\
        until(0.3, lambda: sum(range(99999))); until(float(sys.argv[1]), lambda: os.urandom(1 << 20))";
    scratch.write("job.py", script);
    let line =
        "for time in 0.3 1.5; do ./tool record -qo run$time /usr/bin/python3 job.py $time; done";
    crate::support::succeed(&mut crate::record::unprivileged(&scratch, line));
    let message = scratch.fail(&["diff", "run0.3", "run1.5", "--fail-slower", "200"]);
    assert!(message.contains("CPU time rose by"), "{message}");
}
