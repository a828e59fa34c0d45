//! Tests that unwinding finds the real callers, and no false ones, with unusual or missing CFI. The
//! programs cause a known number of page faults, and each one is sampled.
//! A `SyncedApp` blocks before each page fault until the test resumes it (`support/sync.rs`).

use crate::support::recording::{CAPTURE, Stacks};
use crate::support::sync::SyncedApp;
use crate::support::{Scratch, succeed};

fn record(build: &str, mode: &str) -> Stacks {
    Scratch::with_app(build).record(&["./app", mode])
}

/// Asserts that the report counts every stack containing `function` as complete.
#[track_caller]
fn assert_complete(scratch: &Scratch, function: &str) {
    let report = scratch.run_json(&["report", CAPTURE, "--json", "--focus", function]);
    assert_eq!(report["whole_stacks"], 1.0, "{report}");
}

/// Matches the frames from the entry point to `main`.
const START: &str = "^app;_start;([^;]+;){1,3}main;";

#[test]
fn the_cfa_may_be_based_on_any_register() {
    let stacks = record("callers-nofp", "registers");
    stacks.assert_fault_samples(&format!("{START}in_registers;in_r11;"));
    if cfg!(target_arch = "x86_64") {
        stacks.assert_fault_samples(&format!("{START}in_registers;in_r12;reuses_r12;"));
    }
}

#[test]
#[ignore = "it needs root"]
fn a_wait_in_vfork_keeps_its_callers() {
    let scratch = Scratch::with_app("callers-nofp");
    succeed(&mut scratch.recorder(&["-e", "off-cpu", "--", "./app", "vfork"]));
    let expected = format!("{START}spawn;[^;]*vfork;");
    (scratch.stacks(&[])).assert_all_match("^app;([^;]*[^];];)*[^;]*vfork;", &expected);
}

#[test]
fn cfi_may_be_in_debug_frame_only() {
    // Heuristic unwinding would not accept this indirect call, so only CFI can find the caller.
    record("callers-debug-frame", "stale")
        .assert_fault_samples(&format!("{START}by_pointer;unused_locals;"));
}

#[test]
fn code_without_cfi_gets_no_stale_callers() {
    record("callers-nocfi", "direct").assert_fault_samples(&format!("{START}middle;spin;"));
    record("callers-nocfi", "stale")
        .assert_fault_samples("^app;(((.*;)?main;)?by_pointer;)?unused_locals;");
}

#[test]
fn musl_stacks_are_complete_without_cfi() {
    for build in ["callers-musl", "callers-musl-static"] {
        for (mode, outer) in [("direct", "main;middle"), ("thread", "in_thread;middle")] {
            let scratch = Scratch::with_app(build);
            let stacks = scratch.record(&["./app", mode]);
            // On arm64, musl's entry point jumps to `main`'s caller, whose return address is 0.
            if cfg!(target_arch = "aarch64") && mode == "direct" {
                stacks.assert_fault_samples(&format!("^app;[^;]+;{outer};spin;"));
                continue;
            }
            stacks.assert_fault_samples(&format!("^app;[^;]+;[^;]+;{outer};spin;"));
            assert_complete(&scratch, "^spin$");
        }
    }
}

#[test]
fn the_signal_trampoline_is_symbolized_and_unwound_without_cfi() {
    for build in ["callers-nofp", "callers-musl-static"] {
        record(build, "signal").assert_fault_samples(
            ";main;interrupted;([^;]+;)+(__restore(_rt)?|__kernel_rt_sigreturn);handler;spin;",
        );
    }
}

#[test]
fn frameless_trampolines_are_unwound_and_symbolized_by_jitdump() {
    for build in ["callers", "callers-nofp"] {
        let expected = format!(r"{START}script_outer_\[j\];evaluate;script_inner_\[j\];spin;");
        record(build, "trampolines").assert_fault_samples(&expected);
    }
}

#[test]
fn text_remapped_to_anonymous_memory_keeps_its_symbols() {
    let (scratch, expected) = (Scratch::with_app("callers-nofp"), format!("{START}moved;"));
    scratch
        .record(&["./app", "moved"])
        .assert_fault_samples(&expected);
    let app = SyncedApp::start_blocked(scratch.command(scratch.path("app")).arg("moved"));
    let pid = app.process.pid();
    scratch
        .attach(app, &["-p", &pid])
        .assert_fault_samples(&expected);
}

#[test]
fn an_embedded_elf_file_is_symbolized_and_unwound() {
    for outer in ["/dev/null", "app"] {
        let scratch = Scratch::with_app("callers-nofp");
        scratch.install("payload.so", "payload");
        let pack = format!(
            "cat {outer} >bundle; truncate -s 256K bundle; cat payload >>bundle; rm payload"
        );
        scratch.shell(&pack);
        let stacks = scratch.record(&["./app", "embedded", "bundle", "262144"]);
        stacks.assert_fault_samples(&format!("{START}run_embedded;payload_entry;payload_leaf;"));
    }
}

#[test]
fn a_library_without_section_headers_uses_dynamic_symbols() {
    let scratch = Scratch::with_app("callers-nofp");
    scratch.install("payload-headerless.so", "payload");
    let stacks = scratch.record(&["./app", "embedded", "payload", "0"]);
    stacks.assert_fault_samples(&format!("{START}run_embedded;payload_entry;payload_leaf;"));
}

#[test]
fn stripped_go_has_symbols_inlining_and_complete_cgo_stacks() {
    let scratch = Scratch::with_app("gopher");
    let stacks = scratch.record(&["./app"]);
    let work = r"^app;runtime\.goexit;runtime\.main;main\.main;main\.work;";
    stacks.assert_fault_samples(&format!(r"{work}main\.inlined_\[i\];main\.leaf;"));
    let in_c = r"runtime\.asmcgocall;[^;]+;app\+0x[0-9a-f]+;";
    if cfg!(target_arch = "aarch64") && crate::BACKEND == "perf" {
        // On arm64, Go's stack switch replaces the frame pointer. Only the kernel module can unwind
        // across it.
        return assert!(
            stacks.count(&format!("^app;{in_c}$")) >= crate::support::sync::FAULTS,
            "{stacks}"
        );
    }
    stacks.assert_fault_samples(&format!(
        r"{work}main\._Cfunc_c_leaf;runtime\.cgocall;{in_c}"
    ));
    assert_complete(&scratch, "leaf$");
}

#[test]
fn same_named_inlined_cpp_functions_stay_distinct() {
    for build in ["scopes", "scopes-lto"] {
        let stacks = record(build, "");
        for name in [
            r"\(anonymous namespace\)::Parser::run",
            r"\(anonymous namespace\)::Printer::run",
            r"step\[line 10\]",
            r"step\[line 11\]",
            r"all\(\)::\{lambda#1\}::operator\(\)",
            r"all\(\)::\{lambda#2\}::operator\(\)",
        ] {
            stacks.assert_fault_samples(&format!(r"{START}all\(\);{name}_\[i\];"));
        }
    }
}
