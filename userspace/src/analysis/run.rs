//! One recording in a comparison, with the time that is not attributed to any function.

use rustc_hash::FxHashMap;

use super::{CallTree, Grouping, Kind, Selection, WALL};
use crate::profile::ThreadId;

#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// Its functions are identified by name alone, since nothing else is stable between two builds.
    pub call_tree: &'a CallTree,
    pub unattributed: UnattributedTime,
}

/// The time of a run that is missing from its call tree. Times are in microseconds.
#[derive(Clone, Copy, Default)]
pub struct UnattributedTime {
    /// The ratio of lost samples to recorded samples.
    pub lost_ratio: f64,
    /// CPU time as the kernel accounts it, minus sampled and lost time. Sampling error can make it
    /// negative. `None` if the kernel's CPU time was not recorded, or if a filter excluded samples.
    pub unsampled: Option<f64>,
    /// Time spent preempted, if off-CPU time was recorded. It is excluded from the call tree.
    pub preempted: Option<f64>,
    /// An upper bound on the time that threads slept waiting for a preempted thread.
    pub max_blocked_on_preempted: f64,
    /// The factor that scales the call tree to another duration, if rates are compared.
    pub time_scale: Option<f64>,
}

impl UnattributedTime {
    /// Returns the call tree without preemptions, and the time that is missing from it.
    pub fn of(selection: &Selection) -> (CallTree, Self) {
        let profile = selection.profile;
        let (measure, usage) = (&selection.measure, &profile.info.usage);
        let recorded: f64 = profile.samples.iter().map(|it| f64::from(it.count)).sum();
        let selected: u64 = selection.samples().map(|(_, weight)| weight).sum();
        let is_accounted = usage.cpu_ns > 0
            && measure.has_cpu_time()
            && selection.filter().cpu_mode.is_none()
            && selected == selection.unfiltered_weight();
        let call_tree = CallTree::new(&selection.without_preemption(), Grouping::Name);
        let has_waits = [WALL, "off-cpu"].contains(&&*measure.name);
        let unattributed = Self {
            lost_ratio: profile.info.losses.samples() as f64 / recorded.max(1.0),
            unsampled: is_accounted.then(|| (usage.cpu_ns as f64 - usage.sampled_ns as f64) / 1e3),
            preempted: has_waits.then(|| selected.saturating_sub(call_tree.total_weight()) as f64),
            max_blocked_on_preempted: if has_waits {
                max_blocked_on_preempted(selection)
            } else {
                0.0
            },
            time_scale: None,
        };
        (call_tree, unattributed)
    }

    /// Scales the run as if it had lasted `factor` times as long.
    pub fn scale(&mut self, factor: f64) {
        self.time_scale = Some(factor);
        self.unsampled = self.unsampled.map(|it| it * factor);
        self.preempted = self.preempted.map(|it| it * factor);
        self.max_blocked_on_preempted *= factor;
    }
}

/// Sums, over all threads, the lesser of a thread's sleep time and the time that the other threads
/// spent preempted. Timer sleeps are ignored, since they wait for no thread.
fn max_blocked_on_preempted(selection: &Selection) -> f64 {
    let profile = selection.profile;
    let mut threads: FxHashMap<ThreadId, (f64, f64)> = FxHashMap::default();
    for (sample, weight) in selection.samples().filter(|(it, _)| selection.is_wait(it)) {
        let locations = profile.walk(sample.stack);
        let frames = locations.flat_map(|id| &profile.locations[id].frames);
        let mut functions = frames.map(|frame| &profile.functions[frame.function]);
        let (sleeping, preempted) = threads.entry(sample.thread).or_default();
        let leaf_kind = functions.next().map(|it| Kind::of(profile, it));
        if leaf_kind == Some(Kind::Preempted) {
            *preempted += weight as f64;
        } else if !functions.any(|it| it.name.contains("nanosleep")) {
            *sleeping += weight as f64;
        }
    }
    let all: f64 = threads.values().map(|(_, preempted)| preempted).sum();
    let bound = |(sleeping, preempted): &(f64, f64)| sleeping.min(all - preempted);
    threads.values().map(bound).sum()
}
