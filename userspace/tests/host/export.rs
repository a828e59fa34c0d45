//! Tests `export` by loading each format in the tool that it is meant for.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use serde_json::Value;

use crate::fixtures::{self, COSTS, STACKS};
use crate::report::json;
use crate::support::{self, Scratch, words};

const HELPERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host/readers");

fn exported(name: &str) -> Scratch {
    let scratch = fixtures::scratch();
    scratch.run(&["export", "in.folded", "-o", name]);
    scratch
}

/// Returns (function, self, total) from `pprof -top`, in `unit`.
pub fn pprof_top(scratch: &Scratch, file: &str, unit: &str) -> Vec<(String, u64, u64)> {
    let mut pprof = scratch.command("go");
    pprof.args(words("tool pprof -top -nodefraction=0 -unit"));
    let table = support::stdout(pprof.args([unit, file]));
    let row = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let number = |index: usize| words[index].trim_end_matches(unit).parse().unwrap();
        (words[5..].join(" "), number(0), number(3))
    };
    let rows = table.lines().skip_while(|line| !line.contains("flat%"));
    rows.skip(1).map(row).collect()
}

#[test]
fn pprof_sees_the_same_totals() {
    fixtures::assert_costs(pprof_top(&exported("out.pprof"), "out.pprof", "minimum"));
}

/// Returns the directory where `scripts/setup` installs tools that Debian does not package.
pub fn tools_dir() -> PathBuf {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home.join(".cache")));
    let cache = variable("SYSPROF_CACHE").or(caches.map(|caches| caches.join("sysprof-rs")));
    cache.unwrap().join("tools")
}

#[test]
fn gprof2dot_sees_the_same_shares() {
    let scratch = exported("out.xml");
    let mut gprof2dot = scratch.command("python3");
    gprof2dot.arg(tools_dir().join("gprof2dot.py"));
    let graph = support::stdout(gprof2dot.args(["-f", "sysprof", "-n0", "-e0", "out.xml"]));
    // gprof2dot draws only functions with self time.
    let drawn = COSTS.iter().filter(|(_, self_weight, _)| *self_weight > 0);
    assert_eq!(graph.matches("label=").count(), drawn.clone().count());
    for &(name, self_weight, total) in drawn {
        let name = name.replace('\\', r"\\").replace('"', r#"\""#);
        let [self_weight, total] = [self_weight, total].map(|count| count as f64 / 10.0);
        let label = format!(r#"label="{name}\n{total:.2}%\n({self_weight:.2}%)""#);
        assert!(graph.contains(&label), "{label} is not in {graph}");
    }
}

#[test]
fn libsysprof_sees_the_same_stacks() {
    let scratch = exported("out.syscap");
    let compile = r#"cc "$1/syscap.c" -o syscap $(pkg-config --cflags --libs sysprof-4)"#;
    support::succeed(scratch.sh(compile).arg(HELPERS));
    scratch.shell("./syscap out.syscap >printed");
    let folded = scratch.run(&["report", "printed", "--format", "folded"]);
    assert_eq!(folded, STACKS.replace("_[i]", ""));
}

#[test]
fn the_flame_graph_has_a_sample_count_and_a_legend() {
    let graph = exported("out.svg").read("out.svg");
    for text in [
        ">1000 samples, 0 samples lost.",
        "</tspan> user",
        "</tspan> kernel",
    ] {
        assert!(graph.contains(text), "{text}");
    }
}

#[test]
fn chromium_zooms_and_searches_the_flame_graph() {
    let scratch = exported("out.svg");
    fs::copy(format!("{HELPERS}/flame.html"), scratch.path("flame.html")).unwrap();
    let mut chromium = scratch.command("chromium");
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--user-data-dir=browser",
        "--allow-file-access-from-files",
        "--virtual-time-budget=5000",
        "--dump-dom",
    ]);
    chromium.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    let page = support::stdout(chromium.arg(scratch.path("flame.html")));
    for line in [
        "box=all (1,000 samples, 100%)",
        "box=render (600 samples, 60.00%)",
        "box=&lt;script&gt;alert(1)&lt;/script&gt; (30 samples, 3.00%)",
        "box=café &amp; \"x\" (40 samples, 4.00%)",
        "rootIsOnTop=true",
        "scripts=0\nwhole=20\nzoomed=50\nunzoomed=20\nsearch=Matched: 15.0%",
    ] {
        assert!(page.contains(line), "{line} is not in {page}");
    }
}

/// Returns the function list that the Firefox Profiler's CLI computes for `file`.
fn firefox_functions(scratch: &Scratch, file: &str) -> Value {
    let profiler = |arguments: &[&str]| {
        let mut command = scratch.command(tools_dir().join("node_modules/.bin/profiler-cli"));
        command.args(arguments).args(["--session", "test"]);
        command.env("PROFILER_CLI_SESSION_DIR", scratch.path("session"));
        command
            .output()
            .expect("`make setup` installs the tests' tools")
    };
    // `load` times out after 0.5 s, but the server that it spawned still starts.
    let (loaded, deadline) = (profiler(&["load", file]), Instant::now() + support::TIMEOUT);
    let list = || profiler(&["thread", "functions", "--include-idle", "--json"]);
    let mut tries = std::iter::repeat_with(list).take_while(|_| Instant::now() < deadline);
    let listed = tries.find(|output| output.status.success());
    profiler(&["stop"]);
    serde_json::from_slice(&listed.unwrap_or_else(|| panic!("{loaded:?}")).stdout).unwrap()
}

#[test]
fn the_firefox_profiler_sees_the_same_totals() {
    let listed = firefox_functions(&exported("out.json.gz"), "out.json.gz");
    let keys = ["selfSamples", "totalSamples"];
    fixtures::assert_costs(fixtures::parse_costs(&listed["functions"], keys));
}

#[test]
#[ignore = "it needs root"]
fn waits_are_exported_as_time() {
    let scratch = fixtures::with_app();
    scratch.run(&words("record -b perf -e cpu,off-cpu -o in -- ./app 0.1"));
    let nap_report = json(&scratch, &["in", "--function", "nap"]);
    assert_eq!(
        (&nap_report["event"], &nap_report["unit"]),
        (&"wall".into(), &"microseconds".into())
    );
    let napped = nap_report["functions"][0]["total"].as_u64().unwrap();
    assert!(napped > 0, "{nap_report:#}");
    for name in ["out.pprof", "out.json", "out.svg"] {
        scratch.run(&["export", "in", "-o", name]);
    }

    let rows = pprof_top(&scratch, "out.pprof", "us");
    assert!(
        rows.iter()
            .any(|(name, _, total)| (&**name, *total) == ("nap", napped)),
        "{rows:?}"
    );
    let listed = firefox_functions(&scratch, "out.json");
    assert_eq!(listed["weightType"], "tracing-ms");
    let mut rows = listed["functions"].as_array().unwrap().iter();
    let milliseconds = rows.find(|row| row["name"] == "nap").unwrap()["totalSamples"].as_f64();
    assert_eq!((milliseconds.unwrap() * 1e3).round() as u64, napped);
    let graph = scratch.read("out.svg");
    assert!(graph.contains(&format!("nap ({},{:03} µs", napped / 1000, napped % 1000)));
}

#[test]
fn classic_xml_reads_back() {
    let folded = exported("out.xml").run(&["report", "out.xml", "--format", "folded"]);
    assert_eq!(folded, STACKS.replace("_[i]", "").replace("_[k]", ""));
}

#[test]
fn a_failed_export_changes_no_file() {
    let scratch = exported("out.svg");
    let contents = || ["in.folded", "out.svg"].map(|name| fs::read(scratch.path(name)).unwrap());
    let before = contents();
    for (arguments, reason) in [
        (&["-o", "out.png"][..], "--format"),
        (&["-o", "./in.folded"], "is the profile being read"),
        (
            &["-o", "out.svg", "--focus", "nothing"],
            "none pass the filters",
        ),
        (&["-o", "nowhere/out.svg"], "cannot create a file in"),
    ] {
        let message = scratch.fail(&[&["export", "in.folded"], arguments].concat());
        assert!(message.contains(reason), "{message}");
    }
    assert_eq!(contents(), before);
}

#[test]
fn the_extension_is_case_insensitive() {
    let scratch = fixtures::scratch();
    scratch.run(&["export", "in.folded", "-o", "OUT.JSON.GZ"]);
    let bytes = fs::read(scratch.path("OUT.JSON.GZ")).unwrap();
    assert_eq!(bytes[..2], [0x1f, 0x8b]);
}
