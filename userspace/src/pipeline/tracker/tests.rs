//! Tests the tracking of processes and threads across fork, exec and exit.

use super::*;
use crate::code::address::Address;
use crate::pipeline::event::Backing;

type TestTracker = Tracker<u32>;

fn with_process(pid: u32) -> (TestTracker, CodeCache) {
    let mut cache = CodeCache::default();
    let mut tracker = TestTracker::default();
    tracker.exec(0, pid, Name::new("app"), &mut cache);
    let mapping = Mapping {
        range: 0x1000..0x2000,
        offset: 0,
        backing: Backing::Anonymous,
    };
    tracker.map(pid, pid, &mapping, &mut cache);
    (tracker, cache)
}

fn state(tracker: &mut TestTracker, pid: u32, tid: u32) -> (String, bool) {
    let process = tracker.get_or_add(pid, tid).0;
    let is_mapped = process.address_space.find(Address(0x1800)).is_some();
    (process.name.to_string(), is_mapped)
}

#[test]
fn fork_inherits_and_exec_resets_only_the_child() {
    let (mut tracker, mut cache) = with_process(1);
    tracker.fork(2, 2, (1, 1), &mut cache);
    assert_eq!(state(&mut tracker, 2, 2), ("app".into(), true));
    tracker.exec(1, 2, Name::new("new"), &mut cache);
    assert_eq!(state(&mut tracker, 2, 2), ("new".into(), false));
    assert_eq!(state(&mut tracker, 1, 1), ("app".into(), true));
}

#[test]
fn a_reused_pid_starts_with_fresh_state() {
    let (mut tracker, mut cache) = with_process(1);
    tracker.get_or_add(1, 1).1.cached = 7;
    tracker.exit(1, 1);
    tracker.set_comm(9, 9, Name::new("other"));
    tracker.fork(1, 1, (9, 9), &mut cache);
    assert_eq!(state(&mut tracker, 1, 1), ("other".into(), false));
    assert_eq!(tracker.get_or_add(1, 1).1.cached, 0);
}

#[test]
fn a_process_is_removed_only_after_its_last_thread_exits() {
    let (mut tracker, mut cache) = with_process(1);
    tracker.fork(1, 2, (1, 1), &mut cache);
    tracker.set_comm(1, 2, Name::new("worker"));
    tracker.exit(1, 1);
    tracker.sweep(2 * EXIT_GRACE_NS, &mut cache);
    tracker.unmap_exited(&mut cache);
    assert_eq!(state(&mut tracker, 1, 2), ("app".into(), true));
    tracker.exit(2 * EXIT_GRACE_NS, 2);
    tracker.unmap_exited(&mut cache);
    assert_eq!(state(&mut tracker, 1, 2), ("app".into(), false));
    tracker.sweep(4 * EXIT_GRACE_NS, &mut cache);
    assert!(tracker.processes.is_empty() && tracker.threads.is_empty());
}

#[test]
fn exec_from_a_second_thread_leaves_no_thread_behind() {
    let (mut tracker, mut cache) = with_process(1);
    tracker.fork(1, 2, (1, 1), &mut cache);
    tracker.exit(1, 1);
    tracker.exec(2, 1, Name::new("new"), &mut cache);
    tracker.sweep(2 * EXIT_GRACE_NS, &mut cache);
    assert_eq!(tracker.threads.keys().collect::<Vec<_>>(), [&1]);
}
