//! Tests that decompression bombs and deep recursion are handled within a memory limit.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::encoding::{bytes, uint64};
use serde_json::Value;

use crate::support::Scratch;

const MAX_MEGABYTES: u64 = 400;

/// Runs `sysprof-rs` under heap and file size rlimits; exceeding either is fatal. The CPU rlimit
/// only stops hangs. Returns stderr, as `Err` on exit status 1.
fn run_limited(scratch: &Scratch, arguments: &str) -> Result<String, String> {
    let kilobytes = MAX_MEGABYTES << 10;
    let caps = format!("ulimit -d {kilobytes}; ulimit -f {kilobytes}; ulimit -t 60");
    let line = format!("{caps}; exec \"$0\" {arguments} >printed");
    let output = scratch.sh(&line).output().unwrap();
    let messages = String::from_utf8(output.stderr).unwrap();
    match output.status.code() {
        Some(0) => Ok(messages),
        Some(1) => Err(messages),
        _ => panic!("{arguments}: {}: {messages}", output.status),
    }
}

/// Creates a scratch directory with `content` gzipped as `in`.
fn with_input(content: impl AsRef<[u8]>) -> Scratch {
    let scratch = Scratch::new();
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content.as_ref()).unwrap();
    scratch.write("in", encoder.finish().unwrap());
    scratch
}

#[track_caller]
fn assert_rejected(scratch: &Scratch, arguments: &str, limit: &str) {
    let message = run_limited(scratch, arguments).unwrap_err();
    assert!(
        message.contains(limit) && message.contains("SYSPROF_TRUST_INPUT=1"),
        "{message}"
    );
}

fn weight(scratch: &Scratch, file: &str) -> u64 {
    run_limited(scratch, &format!("report {file} -f json")).unwrap();
    let report: Value = serde_json::from_str(&scratch.read("printed")).unwrap();
    report["weight"].as_u64().unwrap()
}

fn megabytes(scratch: &Scratch, file: &str) -> u64 {
    fs::metadata(scratch.path(file)).unwrap().len() >> 20
}

/// Generates folded stacks of 8,000 frames with no common prefix.
fn deep_stacks(count: usize) -> String {
    let callees = ";f".repeat(8000);
    (0..count)
        .map(|it| format!("root{it}{callees} 1\n"))
        .collect()
}

/// Encodes a pprof profile from (name, inline depth) pairs. Function `n` (1-based) has location
/// `n`.
fn pprof(functions: &[(String, usize)], stacks: impl Iterator<Item = Vec<u64>>) -> Vec<u8> {
    let numbers = |fields: &[u64]| {
        let mut message = Vec::new();
        (1..)
            .zip(fields)
            .for_each(|(tag, it)| uint64::encode(tag, it, &mut message));
        message
    };
    let mut profile = Vec::new();
    bytes::encode(1, &numbers(&[1]), &mut profile);
    let mut strings = vec![Vec::new(), b"samples".to_vec()];
    for (id, (name, frames)) in (1..).zip(functions) {
        bytes::encode(5, &numbers(&[id, id + 1]), &mut profile);
        strings.push(name.clone().into_bytes());
        let mut location = numbers(&[id]);
        bytes::encode_repeated(4, &vec![numbers(&[id]); *frames], &mut location);
        bytes::encode(4, &location, &mut profile);
    }
    for stack in stacks {
        let mut sample = Vec::new();
        uint64::encode_packed(1, &stack, &mut sample);
        uint64::encode(2, &1, &mut sample);
        bytes::encode(2, &sample, &mut profile);
    }
    bytes::encode_repeated(6, &strings, &mut profile);
    profile
}

/// Returns one function with an inline depth of `frames`, then `count` ordinary ones.
fn functions(name: String, frames: usize, count: u64) -> Vec<(String, usize)> {
    let plain = (0..count).map(|it| (format!("f{it}"), 1));
    std::iter::once((name, frames)).chain(plain).collect()
}

/// Encodes `count` leaves, each under 16,000 frames with a 4,000-byte name. Unused functions pad
/// the compressed file to about 7 kB.
fn long_names(count: u64) -> Vec<u8> {
    let stack = |leaf| [vec![leaf + 2], vec![1; 16_000]].concat();
    pprof(&functions("x".repeat(4000), 1, 800), (0..count).map(stack))
}

#[test]
fn input_that_expands_past_a_limit_is_rejected_with_the_override() {
    let inlined = pprof(
        &functions("f".into(), 16_000, 5000),
        (0..5000).map(|root| vec![1, root + 2]),
    );
    let every_depth = pprof(
        &functions("f".into(), 100, 0),
        (1..1000).map(|it| vec![1; it]),
    );
    let wide = pprof(
        &functions("f".into(), 1, 0),
        (0..2000).map(|_| vec![1; 16_000]),
    );
    for (content, limit) in [
        (deep_stacks(400).into_bytes(), "call tree nodes"),
        (inlined, "call tree nodes"),
        (long_names(60), "bytes of names in its distinct stacks"),
        (every_depth, "frames in its distinct stacks"),
        (wide, "bytes to decode in memory"),
        (b"\n".repeat(30_000_000), "lines, frames and tags"),
        (b"a 1 cycles:\n".repeat(1_500_000), "samples and records"),
    ] {
        assert_rejected(&with_input(content), "report in", limit);
    }
}

#[test]
fn a_trusted_file_is_read_past_the_limits() {
    let scratch = with_input(deep_stacks(200));
    assert_rejected(&scratch, "report - <in", "call tree nodes");
    let mut report = scratch.sysprof(&["report", "in", "-f", "json"]);
    let printed = crate::support::stdout(report.env("SYSPROF_TRUST_INPUT", "1"));
    assert_eq!(
        serde_json::from_str::<Value>(&printed).unwrap()["weight"],
        200
    );
}

#[test]
fn millions_of_blank_lines_and_comments_are_skipped() {
    let scratch = with_input("\n#\n".repeat(3_000_000) + "a;b 7\n");
    assert_eq!(weight(&scratch, "in"), 7);
}

#[test]
fn deep_stacks_go_through_every_output() {
    let scratch = with_input(deep_stacks(100));
    for format in ["tree", "flat", "callers", "lines", "annotate", "folded"] {
        run_limited(&scratch, &format!("report in -f {format}")).unwrap();
    }
    for extension in [
        "html", "svg", "json", "otlp", "pprof", "syscap", "xml", "folded",
    ] {
        run_limited(&scratch, &format!("export in -o out.{extension}")).unwrap();
    }
    for extension in ["pprof", "syscap", "xml", "folded"] {
        assert_eq!(
            weight(&scratch, &format!("out.{extension}")),
            100,
            "{extension}"
        );
    }
    for extension in ["txt", "json", "svg", "html"] {
        run_limited(&scratch, &format!("diff in in -o out.{extension}")).unwrap();
        assert!(megabytes(&scratch, &format!("out.{extension}")) < 10);
    }
}

#[test]
fn long_names_limit_the_flame_graph_and_fail_folded_output() {
    let scratch = with_input(long_names(5));
    let warning = run_limited(&scratch, "export in -o out.svg").unwrap();
    assert!(warning.contains("of up to 100% are left out"), "{warning}");
    assert!(megabytes(&scratch, "out.svg") < 20);
    for arguments in ["export in -o out.folded", "report in -f folded"] {
        assert_rejected(&scratch, arguments, "bytes of output");
    }
}

#[test]
fn a_heavy_stack_is_scaled_down_and_not_repeated() {
    let scratch = with_input("f;".repeat(1000) + "g 1000000000\n");
    let warning = run_limited(&scratch, "export in -o out.syscap").unwrap();
    let (_, scale) = warning.split_once("represents ").unwrap();
    let scale: u64 = scale.split(' ').next().unwrap().parse().unwrap();
    assert!((weight(&scratch, "out.syscap") * scale).abs_diff(1_000_000_000) <= scale);
    assert!(megabytes(&scratch, "out.syscap") < 100);
}

#[test]
fn recursion_gives_bounded_flame_graphs_that_report_omissions() {
    // Like five seconds of a recursive tree walk: 5,000 distinct stacks, 200 frames deep.
    let mut random = fastrand::Rng::with_seed(1);
    let mut stack = || {
        let calls = (0..100).map(|_| [";walk;left", ";walk;right"][random.usize(..2)]);
        format!("main{} 1\n", calls.collect::<String>())
    };
    let scratch = with_input((0..5000).map(|_| stack()).collect::<String>());
    let warning = run_limited(&scratch, "export in -o out.svg").unwrap();
    assert!(warning.contains("--focus"), "{warning}");
    run_limited(&scratch, "diff in in -o diff.svg").unwrap();
    for file in ["out.svg", "diff.svg"] {
        let graph = scratch.read(file);
        assert!(graph.len() < 10 << 20 && graph.contains("boxes of up to 0.02% are left out"));
        assert!(graph.contains("<title>main (5,000 samples, 100.00%)"));
    }
    run_limited(&scratch, "diff in in -o diff.html").unwrap();
    assert!(megabytes(&scratch, "diff.html") < 10);
}
