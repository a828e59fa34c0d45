//! One recording of a comparison, and the time in it that no function's samples stand for.

use rustc_hash::FxHashMap;

use super::{Calls, Grouping, Kind, Selection, WALL};
use crate::profile::ThreadId;

#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// Grouped by name, since two builds may differ in all else.
    pub calls: &'a Calls,
    pub account: Account,
}

/// Times are in microseconds.
#[derive(Clone, Copy, Default)]
pub struct Account {
    /// The samples that were lost, as a fraction of those that were kept.
    pub lost: f64,
    /// The kernel's count of CPU time, less what samples and losses stand for; below 0 by chance.
    /// `None` without that count, or if a filter has left out samples.
    pub unsampled: Option<f64>,
    /// The time for which threads were preempted, if waits are measured. It is not in the calls.
    pub preempted: Option<f64>,
    /// The most sleep that this can have caused, in threads that waited for a preempted one.
    pub induced_sleep: f64,
}

impl Account {
    /// With the calls that go with it.
    pub fn of(selection: &Selection) -> (Calls, Self) {
        let profile = selection.profile;
        let (measure, usage) = (&selection.measure, &profile.info.usage);
        let kept: f64 = profile.samples.iter().map(|it| f64::from(it.count)).sum();
        let selected: u64 = selection.samples().map(|(_, weight)| weight).sum();
        let is_accounted = usage.cpu_ns > 0
            && (measure.period_ns.is_some() || &*measure.name == WALL)
            && selection.filter().space.is_none()
            && selected == selection.unfiltered_weight();
        let calls = Calls::new(&selection.without_preemption(), Grouping::Name);
        let has_waits = [WALL, "off-cpu"].contains(&&*measure.name);
        let account = Self {
            lost: profile.info.losses.samples() as f64 / kept.max(1.0),
            unsampled: is_accounted.then(|| (usage.cpu_ns as f64 - usage.sampled_ns as f64) / 1e3),
            preempted: has_waits.then(|| selected.saturating_sub(calls.weight()) as f64),
            induced_sleep: if has_waits {
                induced_sleep(selection)
            } else {
                0.0
            },
        };
        (calls, account)
    }
}

/// Each thread may have slept for as long as the others were preempted, unless it waited for a timer.
fn induced_sleep(selection: &Selection) -> f64 {
    let profile = selection.profile;
    let mut threads: FxHashMap<ThreadId, (f64, f64)> = FxHashMap::default();
    for (sample, weight) in selection.samples().filter(|(it, _)| selection.is_wait(it)) {
        let frames = profile
            .walk(sample.stack)
            .flat_map(|id| &profile.locations[id].frames);
        let mut functions = frames.map(|frame| &profile.functions[frame.function]);
        let (sleeping, preempted) = threads.entry(sample.thread).or_default();
        if functions
            .next()
            .is_some_and(|it| Kind::of(profile, it) == Kind::Preempted)
        {
            *preempted += weight as f64;
        } else if !functions.any(|it| it.name.contains("nanosleep")) {
            *sleeping += weight as f64;
        }
    }
    let all: f64 = threads.values().map(|(_, preempted)| preempted).sum();
    threads
        .values()
        .map(|(sleeping, preempted)| sleeping.min(all - preempted))
        .sum()
}
