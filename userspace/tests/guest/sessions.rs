//! What `record` asks of the module, and what it does with a module that cannot give it.

use crate::support::{Scratch, succeed};

#[test]
fn threads_shorter_than_a_period_get_their_share() {
    let scratch = Scratch::new();
    scratch.install("short_and_long", "app");
    let command = |_: &str| scratch.recorder(&["-F", "250", "./app", "0.0008"]);
    let stacks = scratch.record_until(200, ";in_(short_threads|long_thread)", command);
    let short = stacks.count(";in_short_threads") as f64;
    let share = short / (short + stacks.count(";in_long_thread") as f64);
    // Clocks of the threads' own would give 0. The margin is wide because an emulator on a busy host
    // delivers timers late, and new threads also meet more softirqs than the long one.
    assert!((0.3..0.8).contains(&share), "{share}:\n{stacks}");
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
        let command = |_: &str| {
            let mut command = scratch.recorder(&["-b", "module", "./app", "spin"]);
            command.env("LD_PRELOAD", scratch.path("older_module.so"));
            command.env("MODULE", module);
            command
        };
        let stacks = scratch.record_until(50, ";spin;", command);
        stacks.assert_always(";spin;", "^app;_start;.*;main;spin;");
    }
}
