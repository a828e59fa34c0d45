//! Where threads block: how often, for how long, and who woke them.
//!
//! A *place* is a stack of functions that ends in a sleep. Preemption can strike anywhere and says
//! nothing about the code, so all of it is one place.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Kind, Selection};
use crate::profile::{FunctionId, Profile, StackId, ThreadId, Wake};

/// The longest wait of a place stands out if it is this many times the median, and this long. Of
/// fewer waits than this, the median says nothing.
const OUTLIER_RATIO: u64 = 20;
const OUTLIER_US: u64 = 1000;
const OUTLIER_COUNT: u64 = 5;

#[derive(Clone, Debug)]
pub struct Wait {
    /// Microseconds since the recording began, and how many it lasted, within the time range.
    pub start: u64,
    pub length: u64,
    pub thread: ThreadId,
    pub stack: StackId,
    pub wake: Option<Wake>,
}

/// The waits of one place that one stack ended.
#[derive(Clone, Debug)]
pub struct Waker {
    /// The thread that ended the longest of them; `None` for an interrupt.
    pub thread: Option<ThreadId>,
    /// How many other threads ended some of them, from the same stack.
    pub other_threads: usize,
    /// Outermost first.
    pub functions: Vec<FunctionId>,
    pub count: u64,
    pub total: u64,
    pub longest: u64,
}

#[derive(Clone, Debug)]
pub struct WaitPlace {
    pub preempted: bool,
    /// Outermost first; for preemption, those of the longest wait.
    pub functions: Vec<FunctionId>,
    pub count: u64,
    pub total: u64,
    pub median: u64,
    pub longest: Wait,
    /// By the time that was spent waiting for each, largest first.
    pub wakers: Vec<Waker>,
}

impl WaitPlace {
    /// Whether its longest wait is a stall among many that are far shorter.
    pub fn has_outlier(&self) -> bool {
        let least = self.median.saturating_mul(OUTLIER_RATIO).max(OUTLIER_US);
        self.count >= OUTLIER_COUNT && self.longest.length >= least
    }
}

/// The places of the selected waits, by their total, largest first. The samples must have their times.
pub fn wait_places(selection: &Selection) -> Vec<WaitPlace> {
    let mut paths = Paths::new(selection);
    let mut places: FxHashMap<Option<usize>, Vec<Wait>> = FxHashMap::default();
    for wait in whole_waits(selection) {
        let is_asleep = !is_preempted(selection.profile, wait.stack);
        let place = is_asleep.then(|| paths.number(wait.stack));
        places.entry(place).or_default().push(wait);
    }
    let mut places: Vec<WaitPlace> = (places.into_iter())
        .map(|(place, waits)| sum_up(place.is_none(), waits, &mut paths))
        .collect();
    places.sort_by_key(|it| (Reverse(it.total), it.longest.start, it.longest.thread));
    places
}

fn sum_up(preempted: bool, mut waits: Vec<Wait>, paths: &mut Paths) -> WaitPlace {
    waits.sort_unstable_by_key(|wait| (Reverse(wait.length), wait.start));
    let mut wakers: FxHashMap<(bool, usize), Waker> = FxHashMap::default();
    let mut others = FxHashSet::default();
    for wait in &waits {
        let Some(wake) = wait.wake else { continue };
        let key = (wake.waker.is_some(), paths.number(wake.stack));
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
    wakers.sort_by(|a, b| (b.total, &a.functions).cmp(&(a.total, &b.functions)));
    WaitPlace {
        preempted,
        functions: paths.selection.functions(waits[0].stack),
        count: waits.len() as u64,
        total: waits.iter().map(|wait| wait.length).sum(),
        median: waits[waits.len() / 2].length,
        longest: waits.swap_remove(0),
        wakers,
    }
}

/// The selected waits, each with its pieces joined and with the wake that ended it.
pub fn whole_waits(selection: &Selection) -> Vec<Wait> {
    let profile = selection.profile;
    let mut pieces: Vec<_> = selection.samples().collect();
    pieces.retain(|&(sample, weight)| weight > 0 && selection.is_wait(sample));
    pieces.sort_by_key(|(sample, _)| (sample.thread, sample.time));
    // With each wait goes its true end, which the time range may have cut off.
    let mut waits: Vec<(Wait, u64)> = Vec::new();
    for (sample, length) in pieces {
        let end = sample.time.saturating_add(sample.weight);
        match waits.last_mut() {
            Some((wait, last_end))
                if sample.count == 0
                    && wait.thread == sample.thread
                    && wait.stack == sample.stack =>
            {
                wait.length += length;
                *last_end = end;
            }
            _ => {
                let wait = Wait {
                    start: selection.start(sample),
                    length,
                    thread: sample.thread,
                    stack: sample.stack,
                    wake: None,
                };
                waits.push((wait, end));
            }
        }
    }
    let mut wakes: Vec<&Wake> = profile.wakes.iter().collect();
    wakes.sort_by_key(|wake| (wake.woken_tid, wake.time));
    let with_wake = |(wait, end): (Wait, u64)| {
        let tid = profile.threads[wait.thread].tid;
        // A wait's start and length are each rounded, so its end may be a microsecond early.
        let latest = (tid, end.saturating_add(1));
        let after = wakes.partition_point(|wake| (wake.woken_tid, wake.time) <= latest);
        let wake = after.checked_sub(1).map(|last| *wakes[last]);
        let is_its_own = |wake: &Wake| wake.woken_tid == tid && wake.time >= wait.start;
        Wait {
            wake: wake.filter(|wake| is_its_own(wake) && !is_preempted(profile, wait.stack)),
            ..wait
        }
    };
    waits.into_iter().map(with_wake).collect()
}

fn is_preempted(profile: &Profile, stack: StackId) -> bool {
    let last = profile.walk(stack).next();
    let frame = last.and_then(|location| profile.locations[location].frames.last());
    frame.is_some_and(|it| Kind::of(profile, &profile.functions[it.function]) == Kind::Preempted)
}

/// Numbers stacks so that those of the same functions share a number, whatever their addresses.
struct Paths<'a> {
    selection: &'a Selection<'a>,
    by_stack: FxHashMap<StackId, usize>,
    by_functions: FxHashMap<Vec<FunctionId>, usize>,
}

impl<'a> Paths<'a> {
    fn new(selection: &'a Selection<'a>) -> Self {
        Self {
            selection,
            by_stack: FxHashMap::default(),
            by_functions: FxHashMap::default(),
        }
    }

    fn number(&mut self, stack: StackId) -> usize {
        *self.by_stack.entry(stack).or_insert_with(|| {
            let next = self.by_functions.len();
            let functions = self.selection.functions(stack);
            *self.by_functions.entry(functions).or_insert(next)
        })
    }
}
