//! Callers are found where tables are odd or missing, and none is ever made up.

use crate::support::recording::{Running, Stacks};
use crate::support::{Scratch, succeed};

/// Records a test program as the process `app`. Also gives the share of whole stacks.
fn record(build: &str, mode: &[&str]) -> (Stacks, f64) {
    let scratch = Scratch::new();
    scratch.install(build, "app");
    let stacks = scratch.record(&[&["--", "./app"], mode].concat());
    (stacks, scratch.json()["whole_stacks"].as_f64().unwrap())
}

const START: &str = "^app;_start;([^;]+;){1,3}main;";

/// Every stack with `part` matches `whole`: not one may stray.
#[track_caller]
fn assert_all(stacks: &Stacks, part: &str, whole: &str) {
    let all = stacks.count(part);
    assert!(
        all >= 10 && stacks.count(whole) == all,
        "{whole}:\n{stacks}"
    );
}

#[test]
fn a_frame_may_be_found_through_any_register() {
    let (stacks, _) = record("callers-bare", &["registers"]);
    assert_all(&stacks, ";in_r11;", &format!("{START}in_registers;in_r11;"));
    if cfg!(target_arch = "x86_64") {
        let through_r12 = format!("{START}in_registers;in_r12;reuses_r12;");
        assert_all(&stacks, ";reuses_r12;", &through_r12);
    }
}

#[test]
fn a_wait_in_vfork_keeps_its_callers() {
    let scratch = Scratch::new();
    scratch.install("callers-bare", "app");
    succeed(&mut scratch.recorder(&["-e", "off-cpu", "--", "./app", "vfork"]));
    let whole = format!("{START}spawn;[^;]*vfork;");
    assert_all(
        &scratch.stacks(&[]),
        "^app;([^;]*[^];];)*[^;]*vfork;",
        &whole,
    );
}

#[test]
fn rows_may_be_in_debug_frame_alone() {
    // The call through a pointer is one that no guess would be trusted for.
    let (stacks, _) = record("callers-debug-frame", &["stale"]);
    assert_all(&stacks, ";roomy;", &format!("{START}by_pointer;roomy;"));
}

#[test]
fn code_with_no_rows_has_its_true_callers_and_no_stale_one() {
    let (stacks, _) = record("callers-rowless", &["direct"]);
    assert_all(&stacks, ";spin;$", &format!("{START}middle;spin;$"));
    let (stacks, _) = record("callers-rowless", &["stale"]);
    assert_all(
        &stacks,
        ";roomy;$",
        "^app;((.*;)?main;)?(by_pointer;)?roomy;$",
    );
    stacks.assert_never(";(stale|main);roomy;");
}

#[test]
fn musl_has_no_rows_and_yet_whole_stacks() {
    for build in ["callers-musl", "callers-musl-static"] {
        for (mode, outer) in [("direct", "main;middle"), ("thread", "in_thread;middle")] {
            let (stacks, whole) = record(build, &[mode]);
            // On arm64 musl jumps from its entry to the caller of `main`, whose return address is 0.
            if cfg!(target_arch = "aarch64") && mode == "direct" {
                assert_all(&stacks, ";spin;$", &format!("^app;[^;]+;{outer};spin;$"));
                continue;
            }
            assert_all(
                &stacks,
                ";spin;$",
                &format!("^app;[^;]+;[^;]+;{outer};spin;$"),
            );
            assert!(whole > 0.8, "{build} {mode}: {whole}\n{stacks}");
        }
    }
}

#[test]
fn the_signal_trampoline_has_its_name_and_is_crossed_without_rows() {
    for build in ["callers-bare", "callers-musl-static"] {
        let (stacks, _) = record(build, &["signal"]);
        let whole =
            ";main;interrupted;([^;]+;)+(__restore(_rt)?|__kernel_rt_sigreturn);handler;spin;$";
        assert_all(&stacks, ";spin;$", whole);
    }
}

#[test]
fn frameless_trampolines_are_crossed_and_named_by_a_jitdump() {
    for build in ["callers", "callers-bare"] {
        let (stacks, _) = record(build, &["trampolines"]);
        let whole = format!(r"{START}script_outer_\[j\];evaluate;script_inner_\[j\];spin;$");
        assert_all(&stacks, ";spin;$", &whole);
    }
}

#[test]
fn text_that_is_moved_to_anonymous_memory_stays_the_programs() {
    let whole = format!("{START}moved;");
    assert_all(&record("callers-bare", &["moved"]).0, ";moved;", &whole);
    let scratch = Scratch::new();
    scratch.install("callers-bare", "app");
    let app = Running::ready(scratch.command(scratch.path("app")).arg("moved-ready"));
    assert_all(&scratch.attach("-p", &app.pid(), 30), ";moved;", &whole);
}

#[test]
fn an_elf_file_inside_another_file_has_names_and_callers() {
    for outer in ["/dev/null", "app"] {
        let scratch = Scratch::new();
        scratch.install("callers-bare", "app");
        scratch.install("payload.so", "payload");
        let pack = format!(
            "cat {outer} >bundle; truncate -s 256K bundle; cat payload >>bundle; rm payload"
        );
        succeed(scratch.command("sh").args(["-ec", &pack]));
        let stacks = scratch.record(&["--", "./app", "embedded", "bundle", "262144"]);
        let whole = format!("{START}run_embedded;payload_entry;payload_leaf;");
        assert_all(&stacks, ";payload_leaf;", &whole);
    }
}

#[test]
fn a_library_with_no_section_headers_has_its_exported_names() {
    let scratch = Scratch::new();
    scratch.install("callers-bare", "app");
    scratch.install("payload-headerless.so", "payload");
    let stacks = scratch.record(&["--", "./app", "embedded", "payload", "0"]);
    let whole = format!("{START}run_embedded;payload_entry;payload_leaf;");
    assert_all(&stacks, ";payload_leaf;", &whole);
}

#[test]
fn a_stripped_go_program_has_names_inlining_and_whole_stacks_through_cgo() {
    let scratch = Scratch::new();
    scratch.install("gopher", "app");
    // Under emulation the runtime's start alone gives a hundred samples. On arm64 the stacks in C
    // are also cut until the module has the program's table, which takes a few hundred more.
    let awaits_table = cfg!(target_arch = "aarch64") && crate::BACKEND == "module";
    let least = if awaits_table { 1000 } else { 40 };
    let stacks = scratch.record_until(least, r";main\.leaf;$", |_| scratch.recorder(&["./app"]));
    let whole = scratch.json()["whole_stacks"].as_f64().unwrap();
    let work = r"^app;runtime\.goexit;runtime\.main;main\.main;main\.work;";
    assert_all(
        &stacks,
        r";main\.leaf;$",
        &format!(r"{work}main\.inlined_\[i\];main\.leaf;$"),
    );
    let into_c = r"main\._Cfunc_c_leaf;runtime\.cgocall;runtime\.asmcgocall;";
    if cfg!(target_arch = "aarch64") && crate::BACKEND == "perf" {
        // There Go replaces the frame pointer as it switches stacks, and only the module can go back.
        let cut = r"^app;runtime\.asmcgocall;";
        assert!(stacks.count(cut) >= 10, "{stacks}");
        return;
    }
    assert!(stacks.count(&format!("{work}{into_c}")) >= 10, "{stacks}");
    stacks.assert_never(r"_Cfunc_c_leaf;runtime\.asmcgocall;");
    assert!(whole > 0.8, "{whole}\n{stacks}");
}

#[test]
fn inlined_cpp_functions_of_one_name_stay_apart() {
    for build in ["scopes", "scopes-lto"] {
        let scratch = Scratch::new();
        scratch.install(build, "app");
        let stacks = scratch.record_until(300, ";all", |_| scratch.recorder(&["--", "./app"]));
        for name in [
            r"\(anonymous namespace\)::Parser::run",
            r"\(anonymous namespace\)::Printer::run",
            r"step\[line 10\]",
            r"step\[line 11\]",
            r"all\(\)::\{lambda#1\}::operator\(\)",
            r"all\(\)::\{lambda#2\}::operator\(\)",
        ] {
            assert!(
                stacks.count(&format!(r";all\(\);{name}_\[i\];")) > 0,
                "{name}:\n{stacks}"
            );
        }
    }
}
