//! Finds the threads that did nothing for the whole time, such as those of a pool without work.

use rustc_hash::{FxHashMap, FxHashSet};

use super::waits::Wait;
use super::{Selection, WakerGraph};
use crate::profile::ThreadId;

/// Besides its one long sleep, an idle thread may start up and exit: for up to this part of that
/// sleep, and this many microseconds.
const MAX_ACTIVE_ONE_IN: u64 = 50;
const MAX_ACTIVE_US: u64 = 50_000;
/// If all other threads add up to less than this part of the time, the idle ones are all there is.
const MIN_OTHERS_ONE_IN: u64 = 20;
/// Parts of the names of the functions in which glibc, musl and Rust wait for a lock.
const LOCKS: [&str; 7] = [
    "mutex_lock",
    "mutex_timedlock",
    "pthread_rwlock",
    "lock_contended",
    "read_contended",
    "write_contended",
    "lock_slow",
];

#[derive(Default)]
struct Activity<'a> {
    first: Option<u64>,
    last: u64,
    /// CPU time and sleeps.
    total: u64,
    preempted: u64,
    longest: Option<&'a Wait>,
}

/// Returns the idle threads' tids, or none if there are no other threads, as in a hung process.
pub fn idle_threads(selection: &Selection, waits: &[Wait], graph: &WakerGraph) -> FxHashSet<u32> {
    let profile = selection.profile;
    let tid = |thread: ThreadId| profile.threads[thread].tid;
    let range = selection.time_range();
    let length = range.end - range.start;
    let mut threads: FxHashMap<u32, Activity> = FxHashMap::default();
    for (sample, weight) in selection.samples() {
        let thread = threads.entry(tid(sample.thread)).or_default();
        let start = selection.start(sample);
        let end = start.saturating_add(if selection.is_wait(sample) { weight } else { 0 });
        thread.first = Some(thread.first.map_or(start, |it| it.min(start)));
        thread.last = thread.last.max(end);
        thread.total += weight;
    }
    for wait in waits {
        let thread = threads.entry(tid(wait.thread)).or_default();
        if wait.is_preempted {
            thread.preempted += wait.length;
        } else if thread.longest.is_none_or(|it| it.length < wait.length) {
            thread.longest = Some(wait);
        }
    }
    // Without CPU samples, the time between two waits shows that a thread ran.
    let busy = |it: &Activity| (it.last - it.first.unwrap_or(0)).max(it.total) - it.preempted;
    let is_idle = |thread: &Activity, sleep: &Wait| {
        sleep.length >= length / 2
            && busy(thread) - sleep.length <= (sleep.length / MAX_ACTIVE_ONE_IN).min(MAX_ACTIVE_US)
    };
    let sleeps = (threads.values()).filter_map(|it| it.longest.filter(|sleep| is_idle(it, sleep)));
    let (for_locks, others): (Vec<_>, Vec<_>) =
        sleeps.partition(|it| it.end() < range.end && graph.calls(it.stack, &LOCKS));
    let mut idle: FxHashSet<u32> = others.iter().map(|it| tid(it.thread)).collect();
    // A thread that got a lock in the end had work to do, and so had the lock's holder. But in a
    // pool that shares its queue through a mutex, one thread waits for work and the rest for it.
    let own_function = |wait: &Wait| {
        let functions = selection.functions(wait.stack).into_iter();
        functions
            .rev()
            .find(|it| selection.ownership().is_own[it.index()])
    };
    let pools = others
        .iter()
        .filter(|it| graph.calls(it.stack, &["futex", "cond_wait"]));
    let pools: FxHashSet<_> = pools.filter_map(|it| own_function(it)).collect();
    for wait in for_locks {
        if own_function(wait).is_some_and(|it| pools.contains(&it)) {
            idle.insert(tid(wait.thread));
        } else if let Some(holder) = graph.held_by(wait) {
            idle.remove(&tid(holder.thread));
        }
    }
    let others = threads.iter().filter(|(id, _)| !idle.contains(id));
    let others = others.map(|(_, it)| it.total).sum::<u64>();
    if others < length / MIN_OTHERS_ONE_IN {
        idle.clear();
    }
    idle
}
