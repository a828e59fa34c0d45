//! Tests symbolization from debug links, split DWARF, debuginfod, perf maps and damaged files. The
//! programs cause a known number of page faults, and each one is sampled.

use std::fs;

use crate::support::recording::{CAPTURE, Stacks};
use crate::support::{BINARY, Scratch, TIMEOUT, succeed, words};

const INLINED: &str = r";main;outer;middle_\[i\];inner_\[i\];";
const STRIP: &str = "objcopy --only-keep-debug app app.debug; strip app";

/// Runs `script` in a new scratch directory. In it, `build FLAG..` compiles `app` with `-g`.
fn prepare(script: &str) -> Scratch {
    let scratch = Scratch::new();
    let build = r#"gcc -O2 -g "$@" -c "$SOURCES/known_stacks.c" -o app.o; gcc "$@" app.o -o app"#;
    scratch.shell(&format!("build() {{ {build}; }}\n{script}"));
    scratch
}

fn record(scratch: &Scratch) -> Stacks {
    scratch.record(&["--", "./app", "inline"])
}

#[track_caller]
fn assert_symbolized(script: &str) {
    record(&prepare(script)).assert_fault_samples(INLINED);
}

#[track_caller]
fn assert_unsymbolized(stacks: &Stacks) {
    stacks.assert_never(";(main|outer|spin);");
    // The faults are in `outer` (which inlines `inner`) and in its callee `spin`.
    let function = r"app\+0x[0-9a-f]+00;";
    stacks.assert_fault_samples(&format!(r"main;app\+0x[0-9a-f]+;{function}"));
    stacks.assert_fault_samples(&format!(r"main;app\+0x[0-9a-f]+;{function}{function}"));
}

#[test]
fn a_debuglink_is_followed_and_checked_by_build_id_or_checksum() {
    let link = format!("{STRIP}; objcopy --add-gnu-debuglink=app.debug app");
    assert_symbolized(&format!("build; {link}"));
    assert_symbolized(&format!(
        "build -Wl,--build-id=none; {link}; mkdir .debug; mv app.debug .debug"
    ));
    for flag in ["", "-Wl,--build-id=none"] {
        let stale =
            format!("build {flag}; {link}; mv app kept; build -O1 {flag}; {STRIP}; mv kept app");
        assert_unsymbolized(&record(&prepare(&stale)));
    }
}

#[test]
fn compressed_sections_are_read() {
    for format in ["zlib", "zlib-gnu", "zstd"] {
        assert_symbolized(&format!(
            "build; objcopy --compress-debug-sections={format} app"
        ));
    }
}

#[test]
fn split_dwarf_is_read_from_dwo_and_dwp_files() {
    assert_symbolized("build -gsplit-dwarf");
    assert_symbolized("build -gsplit-dwarf -gdwarf-4; llvm-dwp-19 -e app -o app.dwp; rm app.dwo");
}

#[test]
fn a_dwz_supplementary_file_is_found() {
    assert_symbolized("build; cp app twin; dwz -m shared -r app twin");
}

#[test]
fn mini_debug_info_gives_symbols() {
    let script = "build; objcopy --only-keep-debug app mini; strip -g mini; xz mini; strip app
        objcopy --add-section .gnu_debugdata=mini.xz app";
    record(&prepare(script)).assert_fault_samples(";main;outer;spin;");
}

#[test]
fn a_capture_is_resymbolized_from_a_debug_file_alone() {
    let scratch = prepare(&format!("build -Wl,--build-id=0x123456; {STRIP}"));
    assert_unsymbolized(&record(&scratch));
    scratch.shell("rm app; mkdir -p d/.build-id/12; mv app.debug d/.build-id/12/3456.debug");
    scratch
        .stacks(&["--debug-dir", "d"])
        .assert_fault_samples(INLINED);
    let lines = scratch.run(&words(
        "report capture --debug-dir d -f lines --function spin",
    ));
    assert!(lines.contains("void spin(void) { WORK(); }"), "{lines}");
}

#[test]
fn functions_that_the_linker_discarded_give_no_frames_and_no_lines() {
    let scratch = Scratch::with_app("discarded");
    let stacks = scratch.record(&["--", "./app", "spin"]);
    stacks.assert_never(";dead");
    stacks.assert_fault_samples(";main;spin;");
    let lines = scratch.run(&["report", CAPTURE, "-flines", "--function", "spin"]);
    assert!(!lines.contains("discarded.c"), "{lines}");
}

#[test]
fn lines_below_min_percent_are_not_reported_missing() {
    let scratch = prepare("build");
    record(&scratch);
    let line = "report capture -flines --focus=outer --function=outer --min-percent 90";
    let lines = scratch.run(&words(line));
    assert!(
        lines.contains("outer") && !lines.contains("No source lines"),
        "{lines}"
    );
}

#[test]
fn debuginfod_is_queried_and_its_response_cached() {
    let scratch = prepare(&format!(
        "build; {STRIP}; mkdir served; mv app.debug served"
    ));
    assert_unsymbolized(&record(&scratch));
    // debuginfod listens on all interfaces, so run it in a network namespace with only loopback.
    let script = r#"busybox ip link set lo up
        export DEBUGINFOD_URLS=http://127.0.0.1:8002/ no_proxy=127.0.0.1 DEBUGINFOD_CACHE_PATH=$PWD/cache
        report() { "$0" report capture; }
        report >before
        DEBUGINFOD_URLS= debuginfod -F -d:memory: -p 8002 served 2>/dev/null &
        # It answers "not found" until it has scanned its directory.
        until rm -rf cache; report | grep -q inner; do sleep 0.05; done
        kill -KILL $!; wait
        report >after"#;
    let mut command = scratch.command("timeout");
    command.arg(TIMEOUT.as_secs().to_string());
    succeed(command.args(["unshare", "-Urn", "sh", "-ec", script, BINARY]));
    let report = |name| scratch.read(name);
    assert!(report("before").contains("did not answer"));
    assert!(report("after").contains("inner"));
}

#[test]
fn damaged_dwarf_falls_back_to_the_symbol_table() {
    let script =
        "build; head -c 3000 /bin/sh >noise; objcopy --update-section .debug_info=noise app";
    record(&prepare(script)).assert_fault_samples(";main;outer;spin;");
}

#[test]
fn truncated_section_headers_still_unwind_and_are_reported() {
    let scratch = prepare("build; truncate -s -100 app");
    let stacks = record(&scratch);
    assert_unsymbolized(&stacks);
    assert!(
        scratch
            .run(&["report", CAPTURE])
            .contains("taken in app, which is damaged")
    );
}

#[test]
fn a_program_overwritten_in_place_does_not_get_the_new_symbols() {
    let scratch = prepare("build -Dspin=wrong; mv app update; build; mv app original");
    let line = "cp original app; ./app spin; cp update app";
    let stacks = scratch.record(&["--", "sh", "-c", line]);
    stacks.assert_never("wrong");
    assert!(
        scratch
            .run(&["report", CAPTURE])
            .contains("has changed since it ran")
    );
}

#[test]
fn javascript_is_symbolized_and_unwound() {
    let scratch = Scratch::new();
    // The accesses are far enough apart to fault even with huge pages.
    let script = "const fs = require('fs'), GAP = 4 << 20, { FAULTS } = process.env;
        const memory = new Uint8Array((+FAULTS + 2) * GAP);
        function leaf(at) { memory[at] = 1 }
        function caller() {
            for (let i = 1; i <= FAULTS; i++) { fs.writeSync(0, '.'); fs.readSync(0, Buffer.alloc(1)); leaf(i * GAP) }
        }
        %PrepareFunctionForOptimization(leaf); leaf(0); %OptimizeFunctionOnNextCall(leaf); leaf(0);
        caller(); fs.writeFileSync('pid', '' + process.pid)";
    let flags = [
        "--perf-basic-prof",
        "--interpreted-frames-native-stack",
        "--allow-natives-syntax",
    ];
    let stacks = scratch.record(&[&["node"], &flags[..], &["-e", script]].concat());
    let pid = scratch.read("pid");
    fs::remove_file(format!("/tmp/perf-{pid}.map")).unwrap();
    stacks.assert_fault_samples(r"^node;_start;.*caller [^;]*_\[j\];[^;]*\*'?leaf [^;]*_\[j\];");
}

#[test]
fn icf_functions_list_all_symbols_and_cold_parts_join_their_function() {
    let scratch = prepare(
        r#"gcc -O2 -g -ffunction-sections -fuse-ld=lld -Wl,--icf=all "$SOURCES/others/icf.c" -o app
        nm app | grep -q insert_row.cold"#,
    );
    let stacks = scratch.record(&["./app"]);
    stacks.assert_fault_samples(";verify;encrypt_block or checksum_block;");
    stacks.assert_fault_samples(";main;insert_row;");
    stacks.assert_never(r";verify;\w+_block;|\.cold");
}
