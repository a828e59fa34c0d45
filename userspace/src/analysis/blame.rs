//! Finds the thread that held up a wait, by following its wakers back along the critical path.
//!
//! ```text
//! holder  --------read--------|
//! first     ....lock..........|--|
//! second      ..lock.............|--     woken by `first`, but held up by `holder`
//! ```
//!
//! Going back from the wake-up, the time belongs to the waker. If the waker had itself been waiting
//! for a lock, or in the same way, the time before that belongs to its own waker, and so on.

use std::cmp::Reverse;
use std::ops::Range;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::waits::{Task, Wait, merged_waits, task};
use super::{Filter, Measure, Selection, WaitCalls};
use crate::profile::{FunctionId, Profile, Sample, StackId, ThreadId, Wakeup};

/// The thread with the largest part of a wait's critical path.
#[derive(Clone, Debug)]
pub struct Blame {
    pub thread: ThreadId,
    /// Its part of the wait, in microseconds.
    pub duration: u64,
    /// What it did for most of that time, outermost first. If it has no samples there, the stack
    /// at which it woke the next thread.
    pub functions: Vec<FunctionId>,
}

/// Every thread's waits and CPU samples in timestamp order, whatever the filters select.
pub struct WakerGraph<'a> {
    selection: &'a Selection<'a>,
    waits: FxHashMap<Task<'a>, Vec<Wait>>,
    /// Each sample has the microseconds that it represents.
    running: FxHashMap<Task<'a>, Vec<(&'a Sample, u64)>>,
}

/// A part of the critical path. It ends in `wake`.
struct Segment {
    thread: ThreadId,
    time: Range<u64>,
    wake: Wakeup,
}

impl<'a> WakerGraph<'a> {
    pub fn new(selection: &'a Selection<'a>) -> Self {
        let profile = selection.profile;
        let mut graph = Self {
            selection,
            waits: FxHashMap::default(),
            running: FxHashMap::default(),
        };
        if profile.wakeups.is_empty() {
            return graph;
        }
        let filter = Filter {
            event: Some(selection.measure.name.to_string()),
            ..Filter::default()
        };
        for wait in Selection::new(profile, &filter)
            .iter()
            .flat_map(merged_waits)
        {
            graph
                .waits
                .entry(task(profile, wait.thread))
                .or_default()
                .push(wait);
        }
        let wall = Measure::wall(&profile.info);
        for sample in profile.samples.iter().filter(|it| !selection.is_wait(it)) {
            if let Some(time) = wall.as_ref().and_then(|it| it.weigh(sample)) {
                let samples = graph
                    .running
                    .entry(task(profile, sample.thread))
                    .or_default();
                samples.push((sample, time));
            }
        }
        // A thread that changes its comm has several `ThreadId`s.
        (graph.waits.values_mut()).for_each(|waits| waits.sort_by_key(|it| it.start));
        (graph.running.values_mut()).for_each(|samples| samples.sort_by_key(|it| it.0.time));
        graph
    }

    /// Returns `None` unless a thread ended the wait.
    pub fn held_by(&self, wait: &Wait) -> Option<Blame> {
        let task = |it: &Segment| task(self.selection.profile, it.thread);
        let by_thread = self.critical_path(wait).into_iter().into_group_map_by(task);
        let duration = |segments: &[Segment]| -> u64 {
            let lengths = segments.iter().map(|it| it.time.end - it.time.start);
            lengths.sum()
        };
        let (task, segments) = by_thread.iter().max_by_key(|it| (duration(it.1), it.0))?;
        let mut stacks: FxHashMap<StackId, u64> = FxHashMap::default();
        for Segment { time, .. } in segments {
            for wait in self.waits_in(*task, time) {
                let overlap = (wait.end().min(time.end)).saturating_sub(wait.start.max(time.start));
                // Preemption only delays whatever the thread was doing.
                let weight = if wait.is_preempted {
                    overlap.min(1)
                } else {
                    overlap
                };
                *stacks.entry(wait.stack).or_default() += weight;
            }
            let samples = self.running.get(task).map_or(&[][..], Vec::as_slice);
            let first = samples.partition_point(|it| it.0.time < time.start);
            for (sample, weight) in samples[first..]
                .iter()
                .take_while(|it| it.0.time < time.end)
            {
                let sum = stacks.entry(sample.stack).or_default();
                *sum = sum.saturating_add(*weight);
            }
        }
        if stacks.is_empty() {
            stacks.insert(segments[0].wake.stack, 1);
        }
        let paths = (stacks.into_iter()).map(|(it, weight)| (self.selection.functions(it), weight));
        Some(Blame {
            thread: segments[0].thread,
            duration: duration(segments),
            functions: majority_path(self.selection.profile, paths.collect()),
        })
    }

    /// Returns the segments latest first.
    fn critical_path(&self, wait: &Wait) -> Vec<Segment> {
        let profile = self.selection.profile;
        let mut calls = WaitCalls::new(profile);
        let own_call = calls.of(wait.stack);
        let mut segments = Vec::new();
        let mut next = wait.wake.filter(|_| !own_call.is_go_scheduler);
        while let Some(wake) = next.filter(|it| it.time > wait.start)
            && let Some(thread) = wake.waker
        {
            let mut only_passes_on = |earlier: &&Wait| {
                let by_thread = |it: Wakeup| it.waker.is_some() && it.time < wake.time;
                earlier.wake.is_some_and(by_thread) && {
                    let call = calls.of(earlier.stack);
                    call.is_futex || call.kernel_path == own_call.kernel_path
                }
            };
            let earlier = self.waits_in(task(profile, thread), &(wait.start..wake.time));
            next = (earlier.iter().rfind(&mut only_passes_on)).and_then(|it| it.wake);
            let start = next.map_or(0, |it| it.time).max(wait.start);
            // The time range may end before the wait does.
            let time = start..wake.time.min(wait.end());
            if !time.is_empty() {
                segments.push(Segment { thread, time, wake });
            }
        }
        segments
    }

    fn waits_in(&self, task: Task<'a>, time: &Range<u64>) -> &[Wait] {
        let waits = self.waits.get(&task).map_or(&[][..], Vec::as_slice);
        let first = waits.partition_point(|it| it.end() <= time.start);
        let count = waits[first..].partition_point(|it| it.start < time.end);
        &waits[first..first + count]
    }
}

/// Returns the longest call path that has at least half of the weight, or else the heaviest root.
fn majority_path(profile: &Profile, mut paths: Vec<(Vec<FunctionId>, u64)>) -> Vec<FunctionId> {
    let total: u128 = paths.iter().map(|it| u128::from(it.1)).sum();
    let mut path = Vec::new();
    loop {
        let callees = (paths.iter()).filter_map(|it| Some((*it.0.get(path.len())?, it.1.into())));
        let callees = callees.into_grouping_map().sum().into_iter();
        let name = |id: FunctionId| (&profile.functions[id].name, id);
        match callees.max_by_key(|&(id, weight): &(_, u128)| (weight, Reverse(name(id)))) {
            Some((callee, weight)) if 2 * weight >= total || path.is_empty() => {
                paths.retain(|it| it.0.get(path.len()) == Some(&callee));
                path.push(callee);
            }
            _ => return path,
        }
    }
}
