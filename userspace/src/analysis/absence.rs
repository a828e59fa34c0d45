//! Tells why a stretch of time has no samples.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Filter, Selection};
use crate::profile::{ProcessId, ThreadId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Absence {
    Idle,
    /// None of the selected processes that have samples was running.
    Gone,
    IdleOrGone,
    NotRecorded,
    /// A filter on stacks or CPUs may have dropped the samples.
    NoMatch,
}

/// When the selected processes were running. Each list is sorted and disjoint.
pub struct Lifetimes<'a> {
    selection: &'a Selection<'a>,
    pub certain: Vec<Range<u64>>,
    possible: Vec<Range<u64>>,
}

impl<'a> Lifetimes<'a> {
    pub fn new(selection: &'a Selection<'a>) -> Self {
        let profile = selection.profile;
        let (mut certain, mut possible) = (Vec::new(), Vec::new());
        let mut sampled: FxHashMap<Option<ProcessId>, Range<u64>> = FxHashMap::default();
        for sample in (profile.samples.iter()).filter(|it| selection.has_thread(it.thread)) {
            let span = sampled.entry(profile.threads[sample.thread].process_id);
            let span = span.or_insert(sample.time..sample.time);
            *span = span.start.min(sample.time)..span.end.max(sample.time);
        }
        let gaps = profile.info.gaps.as_ref();
        for (id, span) in sampled {
            let process = id.map(|id| &profile.processes[id]);
            let (start, end) = process.map_or((None, None), |it| (it.start, it.end));
            possible.push(start.unwrap_or(0)..end.unwrap_or(u64::MAX));
            // A thread's start and exit are not recorded.
            if process.is_none() || !selection.filter().threads.is_empty() {
                certain.push(span);
                continue;
            }
            // A cut lacks the start of a process that it does not sample, and nothing is known of
            // an exit in a gap.
            let first = gaps.map_or(0, |_| span.start);
            let next_gap = gaps.and_then(|gaps| gaps.iter().find(|it| it.start >= span.end));
            let last = next_gap.map_or(u64::MAX, |it| it.start);
            certain.push(start.unwrap_or(first)..end.unwrap_or(last));
        }
        if !can_end(selection) {
            certain.push(0..u64::MAX);
        }
        Self {
            selection,
            certain: union(certain),
            possible: union(possible),
        }
    }

    pub fn absence(&self, time: &Range<u64>) -> Absence {
        let filter = self.selection.filter();
        let overlaps = |it: &Range<u64>| it.start < time.end && time.start < it.end;
        // The edges of a gap are rounded, so a sliver of the stretch may have been recorded.
        let recorded = self.selection.profile.info.recorded_time(time.clone());
        if recorded < (time.end - time.start).div_ceil(2) {
            Absence::NotRecorded
        } else if !self.certain.iter().chain(&self.possible).any(overlaps) {
            Absence::Gone
        } else if drops_stacks(filter) {
            Absence::NoMatch
        } else if self.certain.iter().any(overlaps) {
            Absence::Idle
        } else {
            Absence::IdleOrGone
        }
    }
}

fn drops_stacks(filter: &Filter) -> bool {
    filter.focus.is_some()
        || filter.ignore.is_some()
        || filter.cpu_mode.is_some()
        || !filter.cpus.is_empty()
}

/// Returns whether the selection can end before the recording. A machine or a command cannot, even
/// if none of its sampled processes is left.
fn can_end(selection: &Selection) -> bool {
    let profile = selection.profile;
    let target = &profile.info.target;
    let is_sampled = |pid: &str| profile.processes.iter().any(|it| pid.parse() == Ok(it.pid));
    let mut threads = (0..profile.threads.len()).map(ThreadId::new);
    !threads.all(|it| selection.has_thread(it))
        || !selection.filter().processes.is_empty()
        || target.starts_with("cgroup ")
        || (target.strip_prefix("pid ")).is_some_and(|pids| pids.split(',').all(is_sampled))
}

fn union(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|it| it.start);
    ranges.dedup_by(|next, kept| {
        let overlaps = next.start <= kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    ranges
}
