//! Tests the HTML report. The scripts in `browser/` drive it, and compare it with `report`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::export::tools_dir;
use crate::fixtures::{self, STACKS};
use crate::support::{self, BINARY, stderr, words};

const DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host/browser");

/// Runs the tests of all scripts in one browser.
fn drive(browser: &str) {
    let scratch = fixtures::scratch();
    let source = format!("{DIR}/indexer.cc");
    let flags = ["-O1", "-g", "-pthread", "-o", "indexer", &source];
    support::succeed(scratch.command("c++").args(flags));
    let after = STACKS.replace("paint 300", "paint 900");
    scratch.write("after.folded", after);
    scratch.write("one.folded", "main 1\n");

    let run = |line| stderr(&mut scratch.sysprof(&words(line)));
    run("record -b perf -e wall -o wall.sysprof -- ./indexer 300 pool");
    assert!(run("record -b perf -o recorded.html -- ./indexer 50").contains("in a browser"));
    assert!(run("export wall.sysprof --command-lines -o wall.html").contains("--no-source"));
    let part = "export wall.sysprof --time 0.1..0.4 --hide ^std:: --user --no-source -o part.html";
    assert_eq!(run(part), "");
    run("export in.folded -o names.html");
    run("export in.folded --focus nothing -o empty.html");
    run("export one.folded -f html -o one.html");
    run("diff in.folded after.folded -o change.html");

    let mut node = scratch.command("node");
    node.arg(format!("{DIR}/all.mjs"));
    node.env("SYSPROF_BROWSER", browser);
    // The scripts run this binary to get the expected numbers.
    node.env("SYSPROF_READER", BINARY);
    node.env("SYSPROF_TOOLS", tools_dir());
    let output = node.output().expect("`make setup` installs Node");
    let text = [output.stdout, output.stderr].concat();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&text)
    );
}

#[test]
#[ignore = "it needs root"]
fn the_page_works_in_chromium() {
    drive("chromium");
}

#[test]
#[ignore = "it needs root"]
fn the_page_works_in_firefox() {
    drive("firefox-esr");
}

#[test]
fn view_opens_a_private_html_file_in_the_browser() {
    let scratch = fixtures::scratch();
    let mut view = scratch.sysprof(&["view", "--browser", "in.folded"]);
    view.env("PATH", scratch.path(""))
        .env("TMPDIR", scratch.path(""));
    let failure = view.output().unwrap();
    assert!(String::from_utf8_lossy(&failure.stderr).contains("open that file in a browser"));
    assert!(!failure.status.success());

    // Use a symlink: executing a freshly written script can fail with ETXTBSY.
    std::os::unix::fs::symlink("/bin/echo", scratch.path("xdg-open")).unwrap();
    let opened = support::stdout(&mut view);
    let opened = opened.trim_end();
    assert!(
        fs::read_to_string(opened)
            .unwrap()
            .starts_with("<!doctype html>")
    );
    assert_eq!(
        fs::metadata(opened).unwrap().permissions().mode() & 0o077,
        0
    );
}
