//! Tests importing other tools' profiles, mostly ones freshly recorded with `perf record`. In shell
//! lines, `$0` is `sysprof-rs`. A `.syscap` is GNOME Sysprof's format.

use std::fs;

use serde_json::Value;

use crate::fixtures::with_app;
use crate::report::json;
use crate::support::{self, BINARY, Scratch, words};

fn record(options: &str) -> Scratch {
    let scratch = with_app();
    scratch.shell(&format!("perf record -q -F 1000 {options} ./app >stream"));
    scratch
}

/// Sums `key` over all functions of this name: the program and ld.so each have a `_start`.
fn weight(report: &Value, function: &str, key: &str) -> u64 {
    let rows = report["functions"].as_array().unwrap().iter();
    let rows = rows.filter(|row| row["name"] == function);
    let sum = rows
        .map(|row| row[key].as_u64().unwrap())
        .reduce(|a, b| a + b);
    sum.unwrap_or_else(|| panic!("no {function} in {report:#}"))
}

/// Checks the total sample count and the hot functions' counts against `perf report`.
fn assert_matches_perf_report(scratch: &Scratch, file: &str) -> Value {
    let from_perf = scratch.shell(&format!(
        "perf report -i {file} -q --no-children -g none -F sample,sym"
    ));
    let rows: Vec<(u64, &str)> = (from_perf.lines().map(str::split_whitespace))
        .filter_map(|mut words| Some((words.next()?.parse().ok()?, words.nth(1)?)))
        .collect();
    let imported = json(scratch, &[file]);
    assert_eq!(
        imported["samples"],
        rows.iter().map(|row| row.0).sum::<u64>()
    );
    for function in ["hot", "warm"] {
        assert!(
            rows.contains(&(weight(&imported, function, "self"), function)),
            "{from_perf}\n{imported:#}"
        );
    }
    assert_eq!(imported["functions"][0]["name"], "hot");
    imported
}

#[test]
fn callchains_match_perf_report() {
    for (options, file) in [("", "perf.data"), ("-z", "perf.data"), ("-o -", "stream")] {
        let scratch = record(&format!("-e cpu-clock:u -g {options}"));
        let report = assert_matches_perf_report(&scratch, file);
        assert!(
            weight(&report, "main", "total") > weight(&report, "hot", "self"),
            "{options}"
        );
        let piped = scratch.shell(&format!("cat {file} | $0 report - --format json"));
        assert_eq!(serde_json::from_str::<Value>(&piped).unwrap(), report);
    }
}

#[test]
fn stack_copies_are_unwound() {
    let scratch = record("-e cpu-clock:u --call-graph dwarf -z");
    let report = assert_matches_perf_report(&scratch, "perf.data");
    // libc has no frame pointers, so only CFI can reach `_start` and complete a stack.
    assert!(weight(&report, "_start", "total") > weight(&report, "hot", "self"));
    assert!(report["whole_stacks"].as_f64().unwrap() > 0.95);
}

#[test]
fn a_recording_without_stacks_gets_a_note() {
    let report = assert_matches_perf_report(&record("-e cpu-clock:u"), "perf.data");
    assert!(report["notes"].to_string().contains("no call stacks"));
}

#[test]
fn the_first_event_is_shown_and_the_others_can_be_picked() {
    let scratch = record("-e cpu-clock:u -e page-faults/period=1/u -g");
    let counted = scratch.shell("perf script -F event");
    for (pick, event) in [
        (&[][..], "cpu-clock"),
        (&["-e", "page-faults"], "page-faults"),
    ] {
        let report = json(&scratch, &[&["perf.data"], pick].concat());
        assert_eq!(report["samples"], counted.matches(event).count(), "{event}");
    }
    assert!(
        scratch
            .run(&["report", "perf.data"])
            .contains("Other events, for -e: page-faults")
    );
}

#[test]
fn a_rebuilt_program_is_symbolized_only_from_the_build_id_cache() {
    let scratch = record("-e cpu-clock:u -g");
    fs::remove_file(scratch.path("app")).unwrap();
    fs::copy(BINARY, scratch.path("app")).unwrap();
    assert!(scratch.shell("$0 report perf.data -n 1").contains(" hot "));
    let text = scratch.shell("rm -r .debug; $0 report perf.data");
    assert!(
        text.contains("app, which has changed since it ran") && text.contains("app+0x"),
        "{text}"
    );
}

#[test]
fn time_ranges_partition_the_samples() {
    let scratch = record("-e cpu-clock:u -g");
    let count = |range| {
        json(&scratch, &["perf.data", "--time", range])["samples"]
            .as_u64()
            .unwrap()
    };
    let (early, late) = (count("..100ms"), count("100ms.."));
    assert!(
        (1..=101).contains(&early) && early + late == count("0.."),
        "{early} {late}"
    );
}

#[test]
fn perf_script_text_matches_its_perf_data() {
    let scratch = record("-e cpu-clock:u -g");
    let binary = json(&scratch, &["perf.data"]);
    for options in [
        "",
        "--header -F +pid --ns --show-mmap-events --show-task-events",
    ] {
        scratch.shell(&format!("perf script {options} >text"));
        let text = json(&scratch, &["text"]);
        for key in ["samples", "period_ns"] {
            assert_eq!(text[key], binary[key], "{key} with `{options}`");
        }
        for function in ["hot", "warm"] {
            assert_eq!(
                weight(&text, function, "self"),
                weight(&binary, function, "self")
            );
        }
    }
}

#[test]
fn annotation_of_an_inlined_loop_matches_perf_annotate() {
    let scratch = Scratch::new();
    scratch.shell(r#"c++ -O2 -g -o app "$SOURCES/inlined_loop.cpp""#);
    scratch.shell(
        "perf record -q -F 1000 -e cpu-clock:u --call-graph dwarf,1024 -o perf.data ./app 0.3",
    );
    let from_perf = scratch.shell("perf annotate -i perf.data --stdio --no-source -n -d app");
    // perf prints `   57 :   12f4:   mov %rdx,%rax` for each instruction of the hottest function.
    let counts = |line: &str| {
        let mut fields = line.split(':').map(str::trim);
        let count: u64 = fields.next()?.parse().ok()?;
        Some((u64::from_str_radix(fields.next()?, 16).ok()?, count))
    };
    let hottest = from_perf.split("Source code & Disassembly").nth(1).unwrap();
    let mut from_perf: Vec<_> = hottest.lines().filter_map(counts).collect();
    from_perf.retain(|&(_, count)| count > 0);

    let annotate = |function: &str| {
        let line = format!("report perf.data -f annotate --json --function {function}");
        let report = scratch.run_json(&words(&line));
        let instructions = report["annotations"][0]["instructions"].as_array();
        instructions.unwrap().clone()
    };
    let instructions = annotate("geo::digest");
    let count = |it: &Value| {
        let address = it["address"].as_str()?.strip_prefix("0x")?;
        Some((u64::from_str_radix(address, 16).ok()?, it["self"].as_u64()?))
    };
    let mut imported: Vec<_> = instructions.iter().filter_map(count).collect();
    imported.retain(|&(_, count)| count > 0);
    assert!(!imported.is_empty());
    assert_eq!(imported, from_perf);
    let division = instructions
        .iter()
        .find(|it| it["text"].as_str().unwrap().starts_with("div"));
    assert_eq!(division.unwrap()["source"], "    return a % b;");
    assert!(
        division.unwrap()["inlined"]
            .to_string()
            .contains("remainder_of")
    );

    let calls = annotate("main");
    let heaviest = calls.iter().max_by_key(|it| it["total"].as_u64()).unwrap();
    assert!(
        heaviest["target"]
            .as_str()
            .unwrap()
            .contains("geo::digest<"),
        "{heaviest}"
    );
    assert!(calls.iter().any(|it| it["target"] == "clock@plt"));
}

#[test]
fn any_input_may_be_compressed_and_several_are_merged() {
    let scratch = crate::fixtures::scratch();
    scratch.run(&["export", "in.folded", "-o", "in.syscap"]);
    scratch.run(&["export", "in.folded", "-o", "in.pprof"]);
    let plain = |file| scratch.run(&["report", file, "--format", "folded"]);
    for file in ["in.folded", "in.syscap", "in.pprof"] {
        let bytes = fs::read(scratch.path(file)).unwrap();
        scratch.write("zstd", zstd::encode_all(&bytes[..], 1).unwrap());
        scratch.shell(&format!("gzip <{file} >gzip; xz -0 <{file} >xz"));
        for packed in ["gzip", "zstd", "xz"] {
            assert_eq!(plain(packed), plain(file), "{file} in {packed}");
        }
    }
    let merged = json(&scratch, &["in.folded", "in.pprof", "xz"]);
    assert_eq!(merged["samples"], 3000);

    scratch.shell("gzip <in.folded | head -c 60 >short");
    assert!(scratch.fail(&["report", "short"]).contains("inside gzip"));
    let line = format!("#{}\n", "x".repeat(1 << 20));
    let frame = zstd::encode_all(line.as_bytes(), 1).unwrap();
    scratch.write("bomb", frame.repeat(1000));
    assert!(scratch.fail(&["report", "bomb"]).contains("per byte of"));
}

#[test]
fn a_go_runtime_profile_matches_pprof() {
    const PROGRAM: &str = r#"package main
import ("os"; "runtime/pprof")
var sum int
//go:noinline
func spin() { for i := 0; i < 400000000; i++ { sum += i } }
func main() { pprof.StartCPUProfile(os.Stdout); spin(); pprof.StopCPUProfile() }
"#;
    let scratch = Scratch::new();
    scratch.write("main.go", PROGRAM);
    let output = support::succeed(scratch.command("go").args(["run", "main.go"]));
    scratch.write("cpu.pprof", output.stdout);
    let imported = json(&scratch, &["cpu.pprof"]);
    assert_eq!(imported["period_ns"], 10_000_000);
    assert!(weight(&imported, "main.spin", "total") > 0);
    assert!(
        imported["whole_stacks"].as_f64().unwrap() > 0.9,
        "{imported:#}"
    );
    for (name, self_weight, total) in crate::export::pprof_top(&scratch, "cpu.pprof", "ms") {
        let name = name.trim_end_matches(" (inline)");
        assert_eq!(
            [self_weight, total],
            ["self", "total"].map(|key| 10 * weight(&imported, name, key))
        );
    }
}

#[test]
fn a_program_without_build_id_is_not_symbolized_from_a_later_build() {
    let scratch = record("-e cpu-clock:u --no-buildid");
    assert!(scratch.shell("$0 report perf.data -n 1").contains(" hot "));
    let text = scratch.shell("touch -d tomorrow app; $0 report perf.data");
    assert!(
        text.contains("app, which has changed since it ran"),
        "{text}"
    );
}

#[test]
fn an_unsupported_format_is_identified_even_when_compressed() {
    let scratch = Scratch::new();
    scratch.write("in", "version: 1\nevents: Ir\nfn=main\n16 20\n");
    scratch.shell("gzip -k in; echo Dear reader, >letter");
    for (file, name) in [
        ("in", "callgrind"),
        ("in.gz", "callgrind"),
        ("letter", "does not look like"),
    ] {
        let message = scratch.fail(&["report", file]);
        assert!(message.contains(name), "{message}");
    }
}
