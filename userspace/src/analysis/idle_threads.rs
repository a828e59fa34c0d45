//! Finds the threads that did nothing for the whole time, such as those of a pool without work.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::waits::{Task, Wait, task};
use super::{Selection, WaitCalls, WakerGraph};
use crate::profile::ThreadId;

/// Besides its sleep, an idle thread may start up and exit: for up to this part of that sleep,
/// and this many microseconds.
const MAX_ACTIVE_ONE_IN: u64 = 50;
const MAX_ACTIVE_US: u64 = 50_000;
/// If all other threads add up to less than this part of the time, the idle ones are all there is.
const MIN_OTHERS_ONE_IN: u64 = 20;

#[derive(Default)]
struct Activity<'a> {
    first: Option<u64>,
    last: u64,
    /// CPU time and sleeps.
    total: u64,
    preempted: u64,
    longest: Option<&'a Wait>,
    /// The total of the sleeps that may have a timeout, and how many of those a thread ended.
    timed: u64,
    n_woken: usize,
}

/// Returns the idle threads, or none if there are no other threads, as in a hung process.
pub fn idle_threads<'a>(
    selection: &Selection<'a>,
    waits: &[Wait],
    graph: &WakerGraph,
) -> FxHashSet<Task<'a>> {
    let profile = selection.profile;
    let task = |thread: ThreadId| task(profile, thread);
    let range = selection.time_range();
    let length = range.end - range.start;
    let mut threads: FxHashMap<Task, Activity> = FxHashMap::default();
    for (sample, weight) in selection.samples() {
        let thread = threads.entry(task(sample.thread)).or_default();
        let start = selection.start(sample);
        let end = start.saturating_add(if selection.is_wait(sample) { weight } else { 0 });
        thread.first = Some(thread.first.map_or(start, |it| it.min(start)));
        thread.last = thread.last.max(end);
        thread.total += weight;
    }
    let mut calls = WaitCalls::new(profile);
    for wait in waits {
        let thread = threads.entry(task(wait.thread)).or_default();
        if !wait.is_preempted && calls.of(wait.stack).is_timed {
            thread.timed += wait.length;
            thread.n_woken += usize::from(wait.wake.is_some_and(|it| it.waker.is_some()));
        }
        if wait.is_preempted {
            thread.preempted += wait.length;
        } else if thread.longest.is_none_or(|it| it.length < wait.length) {
            thread.longest = Some(wait);
        }
    }
    // Without CPU samples, the time between two waits shows that a thread ran.
    let busy = |it: &Activity| (it.last - it.first.unwrap_or(0)).max(it.total) - it.preempted;
    let is_idle = |thread: &Activity, sleep: &Wait| {
        // A pool's threads may wake on a timeout, and go back to sleep, until they are told to exit.
        let timed_out = if thread.n_woken <= 1 { thread.timed } else { 0 };
        let asleep = sleep.length.max(timed_out);
        asleep >= length / 2
            && busy(thread) - asleep <= (asleep / MAX_ACTIVE_ONE_IN).min(MAX_ACTIVE_US)
    };
    let sleeps = (threads.values()).filter_map(|it| it.longest.filter(|sleep| is_idle(it, sleep)));
    let (for_locks, others): (Vec<_>, Vec<_>) = sleeps.partition(|it| calls.of(it.stack).is_lock);
    let mut idle: FxHashSet<Task> = others.iter().map(|it| task(it.thread)).collect();
    // A thread that waits for a lock has work to do, and so has the lock's holder. But in a
    // pool that shares its queue through a mutex, one thread waits for work and the rest for it.
    let own_function = |wait: &Wait| {
        let functions = selection.functions(wait.stack).into_iter();
        functions
            .rev()
            .find(|it| selection.ownership().is_own[it.index()])
    };
    let pools = others.iter().filter(|it| calls.of(it.stack).is_condition);
    let pools: FxHashSet<_> = pools.filter_map(|it| own_function(it)).collect();
    let (queued, stalled): (Vec<_>, Vec<_>) = (for_locks.into_iter())
        .partition(|it| own_function(it).is_some_and(|it| pools.contains(&it)));
    idle.extend(queued.iter().map(|it| task(it.thread)));
    let mut asleep = idle.clone();
    asleep.extend(stalled.iter().map(|it| task(it.thread)));
    // Following every waiter of a convoy takes quadratic time, and the first has the same holder.
    let first = (stalled
        .into_iter()
        .sorted_by_key(|it| (it.end(), it.thread)))
    .unique_by(|it| it.stack);
    for holder in first.filter_map(|it| graph.held_by(it)) {
        idle.remove(&task(holder.thread));
        asleep.remove(&task(holder.thread));
    }
    let others = threads.iter().filter(|(id, _)| !asleep.contains(id));
    let others = others.map(|(_, it)| it.total).sum::<u64>();
    if others < length / MIN_OTHERS_ONE_IN {
        idle.clear();
    }
    idle
}
