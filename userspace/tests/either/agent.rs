//! The agent's cuts: that they add up, and that their names follow the code.

use std::fs;

use crate::support::recording::{Running, wait_until};
use crate::support::{Scratch, succeed};

#[test]
fn the_cuts_hold_every_event_once() {
    let scratch = Scratch::new();
    scratch.install("churn", "app");
    let arguments = "--every 0.05 -e page-faults -c 1 --unwind fp -- ./app touch 2000";
    succeed(&mut scratch.agent(arguments));
    assert!(scratch.cuts().len() >= 2, "{}", scratch.log());
    let stacks = scratch.stacks(&[]);
    assert_eq!(scratch.metric("lost_samples_total"), 0.0);
    assert_eq!(stacks.total() as f64, scratch.metric("samples_total"));
    // The function may fault in its own code too, which is at another line.
    assert!(
        (2000..=2002).contains(&stacks.count(";touch;$")),
        "{stacks}"
    );
}

#[test]
fn generated_code_at_a_reused_address_gets_its_new_name() {
    let scratch = Scratch::new();
    scratch.install("churn", "app");
    let app = Running::ready(scratch.command("./app").arg("reuse"));
    let mut agent = Running::start(&mut scratch.agent(&format!("-p {}", app.pid())));
    scratch.wait_for_more("samples_total", 30);
    fs::write(scratch.path("again"), "").unwrap();
    let map = format!("/tmp/perf-{}.map", app.pid());
    wait_until(|| fs::read_to_string(&map).unwrap().contains("made_2"));
    scratch.wait_for_more("cuts_total", 2);
    scratch.wait_for_more("samples_total", 30);
    agent.end();
    fs::remove_file(map).unwrap();
    let stacks = scratch.stacks(&[]);
    for name in [";made_1_", ";made_2_"] {
        assert!(stacks.count(name) >= 15, "{name}:\n{stacks}");
    }
}
