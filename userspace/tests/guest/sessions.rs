//! Tests how `record` configures a module session, and its fallback for unsupported features.

use crate::support::recording::Running;
use crate::support::{Scratch, succeed};

/// Per-thread timers would never fire for these threads.
#[test]
fn threads_shorter_than_a_period_are_sampled() {
    let scratch = Scratch::new();
    scratch.install("short_and_long", "app");
    let mut recorder = scratch.recorder(&["-q", "-F", "10", "./app", "0.002"]);
    let mut reader = Running::start(recorder.env("WORK", "inf"));
    scratch.wait_for_sample(";in_short_threads;");
    reader.signal(nix::sys::signal::Signal::SIGTERM);
    reader.0.wait().unwrap();
}

#[test]
fn stacks_are_copied_if_the_module_is_older_or_has_no_unwinder() {
    let scratch = Scratch::new();
    scratch.install("shapes-bare", "app");
    let folder = env!("CARGO_MANIFEST_DIR");
    let mut compiler = scratch.command("cc");
    compiler.args(["-shared", "-fPIC", "-o", "older_module.so"]);
    compiler.arg(format!("-I{folder}/../shared-abi/include"));
    succeed(compiler.arg(format!("{folder}/tests/guest/older_module.c")));
    for module in ["released", "without-unwinder"] {
        let mut command = scratch.fault_recorder(&["./app", "spin"]);
        command.env("LD_PRELOAD", scratch.path("older_module.so"));
        scratch.run_gated(command.env("MODULE", module));
        (scratch.stacks(&[])).assert_faults("^app;_start;.*;main;spin;");
    }
}
