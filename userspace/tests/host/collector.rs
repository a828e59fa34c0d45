//! Tests the library's `Collector` API.

use sysprof_rs::{Backend, Collector, Settings, Target};

use crate::support::Scratch;
use crate::support::recording::{CAPTURE, Running, wait_until};

#[test]
fn it_counts_only_while_started_and_reset_discards_older_samples() {
    let scratch = Scratch::new();
    scratch.install("known_stacks", "old");
    scratch.install("known_stacks", "new");
    let [old, new] =
        ["./old", "./new"].map(|name| Running::ready(scratch.command(name).arg("forever")));
    let target = Target::Processes(vec![old.0.id(), new.0.id()]);
    let mut collector = Collector::new(Settings::new(target).backend(Backend::Perf).rate(500));
    assert!(collector.save(scratch.path(CAPTURE)).is_err());

    collector.start().unwrap();
    wait_until(|| collector.sample_count() >= 20);
    collector.stop();
    let count = collector.sample_count();
    old.wait_for_cpu_time(0.05);
    collector.save(scratch.path(CAPTURE)).unwrap();
    assert_eq!(scratch.stacks(&[]).total(), count);

    collector.start().unwrap();
    wait_until(|| collector.sample_count() >= count + 20);
    // The last samples of `old` are still in the ring at the reset.
    drop(old);
    collector.reset();
    wait_until(|| collector.sample_count() >= 20);
    collector.stop();
    collector.save(scratch.path(CAPTURE)).unwrap();
    let stacks = scratch.stacks(&[]);
    assert_eq!(stacks.count("^new;"), collector.sample_count());
    stacks.assert_never("^old;");
    stacks.assert_all_match(";spin;", ";main;spin;");
}
