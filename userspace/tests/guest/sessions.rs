//! Tests how `record` configures a module session, and its fallback for unsupported features.

use crate::support::recording::Running;
use crate::support::{Scratch, succeed};

/// Per-thread timers would never fire for these threads.
#[test]
fn threads_shorter_than_a_period_are_sampled() {
    let scratch = Scratch::with_app("short_and_long");
    let mut recorder = scratch.recorder(&["-q", "-F", "10", "./app", "0.002"]);
    let mut reader = Running::start(recorder.env("WORK", "inf"));
    scratch.wait_for_sample(";in_short_threads;");
    reader.signal(nix::sys::signal::Signal::SIGTERM);
    reader.0.wait().unwrap();
}

#[test]
fn an_older_module_gives_way_to_perf_and_one_without_an_unwinder_to_stack_copies() {
    let scratch = Scratch::with_app("shapes-bare");
    let dir = env!("CARGO_MANIFEST_DIR");
    let mut compiler = scratch.command("cc");
    compiler.args(["-shared", "-fPIC", "-o", "older_module.so"]);
    compiler.arg(format!("-I{dir}/../shared-abi/include"));
    succeed(compiler.arg(format!("{dir}/tests/guest/older_module.c")));
    for (module, backend) in [("released", "perf"), ("without-unwinder", "module")] {
        let mut command = scratch.fault_recorder(&["-b", "auto", "./app", "spin"]);
        command.env("LD_PRELOAD", scratch.path("older_module.so"));
        scratch.run_gated(command.env("MODULE", module));
        (scratch.stacks(&[])).assert_faults("^app;_start;.*;main;spin;");
        assert_eq!(scratch.json()["backend"], backend);
    }
    for backend in ["auto", "module"] {
        let mut command = scratch.sysprof(&["record", "-b", backend, "true"]);
        command.env("LD_PRELOAD", scratch.path("older_module.so"));
        let output = command.env("MODULE", "released").output().unwrap();
        assert_eq!(output.status.success(), backend == "auto");
        assert!(String::from_utf8_lossy(&output.stderr).contains("should be reloaded"));
    }
    // An event that the current module rejects is not blamed on its age.
    let period = (1u64 << 49).to_string();
    let error = scratch.fail(&["record", "-bmodule", "-epage-faults", "-c", &period, "true"]);
    assert!(error.contains("Invalid argument"), "{error}");
}
