//! Tests that the agent's captures (one per interval) add up and have current JIT symbols.

use std::fs;

use crate::support::Scratch;
use crate::support::recording::Running;

#[test]
fn the_captures_contain_every_sample_once() {
    let scratch = Scratch::with_app("known_stacks");
    // `run_synced` delays each fault until the agent is idle, spreading them over several captures.
    let mut agent = scratch.agent("--every 0.05 -e page-faults -c 1 --unwind fp -- ./app spin");
    scratch.run_synced(agent.env("FAULTS", "100"));
    assert!(scratch.agent_captures().len() >= 2, "{}", scratch.log());
    let stacks = scratch.stacks(&[]);
    assert_eq!(stacks.total() as f64, scratch.metric("samples_total"));
    stacks.assert_count(";main;spin;$", 100);
}

#[test]
fn jit_code_at_a_reused_address_gets_its_new_symbol() {
    let scratch = Scratch::with_app("churn");
    // "reuse" runs JIT code at one address, and renames it once the file `again` exists.
    let app = Running::ready(scratch.command("./app").arg("reuse"));
    let mut agent = Running::start(&mut scratch.agent(&format!("-p {}", app.pid())));
    scratch.wait_for_captures(1);
    scratch.wait_for_sample(";jit_fn_1_");
    scratch.write("again", "");
    scratch.wait_for_sample(";jit_fn_2_");
    agent.terminate();
    fs::remove_file(format!("/tmp/perf-{}.map", app.pid())).unwrap();
}
