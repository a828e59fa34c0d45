//! Groups waits (off-CPU intervals) by wait site, with their counts, durations and wakers.
//!
//! A *wait site* is a call stack that ends in a sleep. Preemption can happen anywhere and is not
//! caused by the code, so all preemptions share one site.

use std::cmp::Reverse;

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::wait_call::calls;
use super::{Kind, Selection};
use crate::profile::{FunctionId, Profile, StackId, ThreadId, Wakeup};

/// A site's longest wait is a *stall* if it is at least this many times the median.
const STALL_RATIO: u64 = 20;
/// The minimum duration of a stall, in microseconds.
const MIN_STALL_US: u64 = 1000;
/// With fewer waits than this, a site's median is not meaningful and no stall is reported.
const MIN_WAITS_FOR_STALL: u64 = 5;
/// The kernel functions that wake a thread in order to kill it, which says nothing about its wait.
const KILLS: [&str; 4] = [
    "zap_other_threads",
    "zap_process",
    "kill_something_info",
    "sys_kill",
];

/// A thread, whatever its comm: its host and its tid.
pub type Task<'a> = (&'a str, u32);

pub fn task(profile: &Profile, thread: ThreadId) -> Task<'_> {
    let thread = &profile.threads[thread];
    (profile.labels_of(thread).host, thread.tid)
}

#[derive(Clone, Debug)]
pub struct Wait {
    /// Microseconds since the recording began. `start` and `length` are clipped to the time range.
    pub start: u64,
    pub length: u64,
    pub thread: ThreadId,
    pub stack: StackId,
    pub is_preempted: bool,
    pub wake: Option<Wakeup>,
}

impl Wait {
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.length)
    }
}

/// Statistics of those waits at one site that were woken from the same stack.
#[derive(Clone, Debug)]
pub struct Waker {
    /// The thread that ended the longest of them, or `None` for an IRQ.
    pub thread: Option<ThreadId>,
    /// The number of distinct waking threads besides `thread`.
    pub other_threads: usize,
    /// Outermost first.
    pub functions: Vec<FunctionId>,
    pub count: u64,
    pub total: u64,
    pub longest: u64,
}

#[derive(Clone, Debug)]
pub struct WaitSite {
    pub preempted: bool,
    /// How many idle threads wait here. The other threads at the same stack form another site.
    pub idle_threads: usize,
    /// Outermost first. For preemption, the stack of the longest wait.
    pub functions: Vec<FunctionId>,
    pub count: u64,
    pub total: u64,
    pub median: u64,
    pub longest: Wait,
    /// Sorted by total wait time, descending.
    pub wakers: Vec<Waker>,
}

impl WaitSite {
    pub fn has_stall(&self) -> bool {
        let threshold = self.median.saturating_mul(STALL_RATIO).max(MIN_STALL_US);
        self.count >= MIN_WAITS_FOR_STALL && self.longest.length >= threshold
    }
}

/// Returns the sites of `waits` by descending total, except that those of `idle` threads come last.
pub fn wait_sites(
    selection: &Selection,
    waits: Vec<Wait>,
    idle: &FxHashSet<Task>,
) -> Vec<WaitSite> {
    let mut paths = PathInterner {
        selection,
        by_stack: FxHashMap::default(),
        by_functions: IndexSet::default(),
    };
    let task = |wait: &Wait| task(selection.profile, wait.thread);
    let mut sites: FxHashMap<(Option<usize>, bool), Vec<Wait>> = FxHashMap::default();
    for wait in waits {
        let path = (!wait.is_preempted).then(|| paths.intern(wait.stack));
        let is_idle = !idle.is_empty() && idle.contains(&task(&wait));
        sites.entry((path, is_idle)).or_default().push(wait);
    }
    let site = |((_, is_idle), waits): ((_, bool), Vec<Wait>)| WaitSite {
        idle_threads: waits.iter().filter(|_| is_idle).map(task).unique().count(),
        ..summarize(waits, &mut paths)
    };
    let mut sites: Vec<WaitSite> = sites.into_iter().map(site).collect();
    sites.sort_by_key(|it| {
        let Wait { start, thread, .. } = it.longest;
        (it.idle_threads > 0, Reverse(it.total), start, thread)
    });
    sites
}

fn summarize(mut waits: Vec<Wait>, paths: &mut PathInterner) -> WaitSite {
    waits.sort_unstable_by_key(|wait| (Reverse(wait.length), wait.start, wait.thread));
    let mut wakers: IndexMap<(bool, usize), Waker, FxBuildHasher> = IndexMap::default();
    let mut others = FxHashSet::default();
    for wait in &waits {
        let Some(wake) = wait.wake else { continue };
        let key = (wake.waker.is_some(), paths.intern(wake.stack));
        let waker = wakers.entry(key).or_insert_with(|| Waker {
            thread: wake.waker,
            other_threads: 0,
            functions: paths.selection.functions(wake.stack),
            count: 0,
            total: 0,
            longest: wait.length,
        });
        if wake.waker != waker.thread && others.insert((key, wake.waker)) {
            waker.other_threads += 1;
        }
        waker.count += 1;
        waker.total += wait.length;
    }
    let mut wakers: Vec<Waker> = wakers.into_values().collect();
    wakers.sort_by_key(|it| Reverse(it.total));
    WaitSite {
        preempted: waits[0].is_preempted,
        idle_threads: 0,
        functions: paths.selection.functions(waits[0].stack),
        count: waits.len() as u64,
        total: waits.iter().map(|wait| wait.length).sum(),
        median: waits[waits.len() / 2].length,
        longest: waits.swap_remove(0),
        wakers,
    }
}

/// Returns the selected waits, each with its wake-up. A long wait is stored as several samples
/// (fragments), which are merged here.
pub fn merged_waits(selection: &Selection) -> Vec<Wait> {
    let profile = selection.profile;
    // The wake-up follows the last fragment, which may be outside the time range.
    let unclipped = selection.without_time_range();
    let range = selection.filter().time.clone().unwrap_or(0..u64::MAX);
    let mut fragments: Vec<_> = unclipped.samples().collect();
    fragments.retain(|&(sample, weight)| weight > 0 && selection.is_wait(sample));
    fragments.sort_by_key(|(sample, _)| (sample.thread, sample.time));
    // Each wait, with its unclipped end.
    let mut waits: Vec<(Wait, u64)> = Vec::new();
    for (sample, weight) in fragments {
        let end = sample.time.saturating_add(sample.weight);
        let inside = profile.info.clip(sample, &range);
        let length = inside.map_or(0, |it| it.weight.min(weight));
        match waits.last_mut() {
            Some((wait, last_end))
                if sample.count == 0
                    && wait.thread == sample.thread
                    && wait.stack == sample.stack =>
            {
                if wait.length == 0 {
                    wait.start = selection.start(sample);
                }
                wait.length += length;
                *last_end = end;
            }
            _ => {
                let wait = Wait {
                    start: selection.start(sample),
                    length,
                    thread: sample.thread,
                    stack: sample.stack,
                    is_preempted: is_preempted(profile, sample.stack),
                    wake: None,
                };
                waits.push((wait, end));
            }
        }
    }
    waits.retain(|(wait, _)| wait.length > 0);
    let mut is_kill = FxHashMap::default();
    let mut wakes: Vec<&Wakeup> = profile.wakeups.iter().collect();
    wakes.retain(|it| {
        !*is_kill
            .entry(it.stack)
            .or_insert_with(|| calls(profile, it.stack, &KILLS))
    });
    wakes.sort_by_key(|wake| (wake.wakee_tid, wake.time));
    let with_wake = |(wait, end): (Wait, u64)| {
        let (host, tid) = task(profile, wait.thread);
        // Start and length are rounded separately, so the end may be 1 µs before the wake-up.
        let latest = (tid, end.saturating_add(1));
        let after = wakes.partition_point(|wake| (wake.wakee_tid, wake.time) <= latest);
        let wake = after.checked_sub(1).map(|last| *wakes[last]);
        let ends_wait = |wake: &Wakeup| {
            wake.wakee_tid == tid
                && wake.time >= wait.start
                && wake.waker.is_none_or(|it| task(profile, it).0 == host)
        };
        Wait {
            wake: wake.filter(|wake| ends_wait(wake) && !wait.is_preempted),
            ..wait
        }
    };
    waits.into_iter().map(with_wake).collect()
}

pub fn is_preempted(profile: &Profile, stack: StackId) -> bool {
    let last = profile.walk(stack).next();
    let frame = last.and_then(|location| profile.locations[location].frames.last());
    frame.is_some_and(|it| Kind::of(profile, &profile.functions[it.function]) == Kind::Preempted)
}

/// Assigns one id to all stacks with the same sequence of functions, ignoring addresses.
struct PathInterner<'a> {
    selection: &'a Selection<'a>,
    by_stack: FxHashMap<StackId, usize>,
    by_functions: IndexSet<Vec<FunctionId>, FxBuildHasher>,
}

impl PathInterner<'_> {
    fn intern(&mut self, stack: StackId) -> usize {
        *self.by_stack.entry(stack).or_insert_with(|| {
            let functions = self.selection.functions(stack);
            self.by_functions.insert_full(functions).0
        })
    }
}
