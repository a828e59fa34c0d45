//! Tests how `record` configures a session (one open of the kernel module's device), and how it
//! falls back if the module does not support a feature.
//! `run_synced` makes the program wait for an idle recorder before each page fault.

use crate::support::recording::Running;
use crate::support::{Scratch, succeed};

/// Per-thread timers would never fire for these threads.
#[test]
fn threads_shorter_than_a_period_are_sampled() {
    let scratch = Scratch::with_app("short_and_long");
    let mut recorder = scratch.recorder(&["-q", "-F", "10", "./app", "0.002"]);
    let mut recorder = Running::start(recorder.env("WORK", "inf"));
    scratch.wait_for_sample(";in_short_threads;");
    recorder.signal(nix::sys::signal::Signal::SIGTERM);
    recorder.0.wait().unwrap();
}

#[test]
fn record_falls_back_to_perf_or_stack_copies_if_the_module_is_older() {
    let scratch = Scratch::with_app("known_stacks-nofp");
    let dir = env!("CARGO_MANIFEST_DIR");
    let mut compiler = scratch.command("cc");
    compiler.args(["-shared", "-fPIC", "-o", "older_module.so"]);
    compiler.arg(format!("-I{dir}/../shared-abi/include"));
    succeed(compiler.arg(format!("{dir}/tests/guest/older_module.c")));
    for (module, backend) in [("released", "perf"), ("without-unwinder", "module")] {
        let mut command = scratch.fault_recorder(&["-b", "auto", "./app", "spin"]);
        command.env("LD_PRELOAD", scratch.path("older_module.so"));
        scratch.run_synced(command.env("MODULE", module));
        (scratch.stacks(&[])).assert_fault_samples("^app;_start;.*;main;spin;");
        assert_eq!(scratch.json()["backend"], backend);
    }
    // The 0.1.0 module ("released") fails with E2BIG for the default unwinder, and with EINVAL for
    // `fp`. A current module's EINVAL for an event must not be blamed on its version.
    for (module, options, succeeds, message) in [
        (
            "released",
            ["-bauto", "--unwind=auto"],
            true,
            "should be reloaded",
        ),
        (
            "released",
            ["-bmodule", "--unwind=fp"],
            false,
            "should be reloaded",
        ),
        (
            "clocks-only",
            ["-bmodule", "-epage-faults"],
            false,
            "Invalid argument",
        ),
    ] {
        let mut command = scratch.sysprof(&["record", options[0], options[1], "true"]);
        command.env("LD_PRELOAD", scratch.path("older_module.so"));
        let output = command.env("MODULE", module).output().unwrap();
        let text = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() == succeeds && text.contains(message),
            "{text}"
        );
    }
}
