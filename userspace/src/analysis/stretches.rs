//! Implements `--by time`: divides a selection into consecutive stretches of time.
//!
//! The stretches have one round length, except that a spike or a gap in the recording gets its own,
//! and empty stretches are joined. So a spike of seconds shows even in a day.

use std::cmp::Reverse;
use std::ops::Range;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::Selection;
use super::absence::{Absence, Lifetimes};
use super::spikes::spikes;
use crate::profile::{FunctionId, StackId};

const MS: u64 = 1000;
const SECOND: u64 = 1000 * MS;
const HOUR: u64 = 3600 * SECOND;
/// The round lengths, as a unit and its multiples.
const STEPS: [(u64, &[u64]); 4] = [
    (MS, &[1, 2, 5, 10, 20, 50, 100, 200, 500]),
    (SECOND, &[1, 2, 5, 10, 15, 30]),
    (60 * SECOND, &[1, 2, 5, 10, 15, 30]),
    (HOUR, &[1, 2, 3, 6, 12]),
];
/// Spikes are searched for in at most this many buckets, each of at least this many periods.
const MAX_BUCKETS: u64 = 1 << 20;
const MIN_BUCKET_PERIODS: u64 = 16;
/// Only this many of the longest gaps get their own stretch, and as many process lifetimes.
const MAX_EDGES: usize = 8;
/// A spike of more than this many stretches is divided as usual.
const MAX_SPIKE_STEPS: u64 = 4;

#[derive(Clone, Debug, Default)]
pub struct Stretch {
    /// Microseconds since the recording began.
    pub time: Range<u64>,
    pub weight: u64,
    pub samples: u64,
    /// The mean number of busy CPUs, if a clock was sampled.
    pub cpus: Option<f64>,
    /// The function with the highest self weight.
    pub hottest: Option<FunctionId>,
    pub is_spike: bool,
    /// Set if there are no samples.
    pub absence: Option<Absence>,
}

pub struct Stretches {
    pub all: Vec<Stretch>,
    pub largest_spike: Option<Range<u64>>,
}

/// The multiples of `step` on a clock that showed `origin` when the recording began.
#[derive(Clone, Copy)]
struct Grid {
    step: u64,
    origin: u64,
}

impl Grid {
    fn new(min_step: u64, origin: u64) -> Self {
        let mut steps = STEPS
            .iter()
            .flat_map(|(unit, all)| all.iter().map(move |it| it * unit));
        let days = || min_step.checked_next_multiple_of(24 * HOUR);
        let step = steps
            .find(|&it| it >= min_step)
            .or_else(days)
            .unwrap_or(min_step);
        let origin = origin % step;
        Self { step, origin }
    }

    fn index(self, time: u64) -> u64 {
        time.saturating_add(self.origin) / self.step
    }

    fn time(self, index: u64) -> u64 {
        index.saturating_mul(self.step).saturating_sub(self.origin)
    }

    fn floor(self, time: u64) -> u64 {
        self.time(self.index(time))
    }
}

/// Returns about `count` stretches, or fewer. `clock` is the local time in microseconds at the
/// recording's start, if the stretches are to be aligned to that.
pub fn stretches(selection: &Selection, count: usize, clock: Option<u64>) -> Stretches {
    let info = &selection.profile.info;
    let range = selection.time_range();
    let length = range.end - range.start;
    let finest = finest_step(selection, clock.is_some());
    let fine = Grid::new(finest, clock.unwrap_or(0));
    let coarse = Grid::new(finest.max(length / count.max(1) as u64), clock.unwrap_or(0));

    let spikes = find_spikes(selection, fine);
    let leaves_no_sliver = |time: &u64| time.saturating_add(fine.step) <= range.end;
    let splits_spike = |&time: &u64| {
        (spikes.iter()).any(|it| {
            it.contains(&time) && it.end - it.start <= coarse.step.saturating_mul(MAX_SPIKE_STEPS)
        })
    };
    let grid = (coarse.index(range.start)..=coarse.index(range.end)).map(|it| coarse.time(it));
    let gaps = longest(info.gaps.as_deref().unwrap_or_default());
    let edges = (grid.filter(|it| !splits_spike(it)))
        .chain(spikes.iter().flat_map(|it| [it.start, it.end]))
        .chain(gaps.flat_map(|it| [fine.floor(it.start + fine.step - 1), fine.floor(it.end)]));
    let mut all = between(&range, edges.filter(leaves_no_sliver));
    add_samples(selection, &mut all);

    let lifetimes = Lifetimes::new(selection);
    let edges: Vec<u64> = longest(&lifetimes.certain)
        .flat_map(|it| [it.start, it.end])
        .map(|it| fine.floor(it.saturating_add(fine.step / 2)))
        .collect();
    let explain = |mut stretch: Stretch| {
        if stretch.weight > 0 {
            stretch.is_spike = spikes.iter().any(|it| it.contains(&stretch.time.start));
            return vec![stretch];
        }
        let mut parts = between(
            &stretch.time,
            edges.iter().copied().filter(leaves_no_sliver),
        );
        for part in &mut parts {
            // The edges are rounded, so judge a part by its middle.
            let middle = part.time.start.midpoint(part.time.end);
            let inner = (part.time.start + fine.step / 2).min(middle)
                ..part.time.end.saturating_sub(fine.step / 2).max(middle + 1);
            part.absence = Some(lifetimes.absence(&inner));
            part.cpus = stretch
                .cpus
                .filter(|_| part.absence != Some(Absence::NotRecorded));
        }
        parts
    };
    let mut all: Vec<Stretch> = all.into_iter().flat_map(explain).collect();
    all.dedup_by(|next, kept| {
        let is_alike = next.absence.is_some() && next.absence == kept.absence;
        if is_alike {
            kept.time.end = next.time.end;
        }
        is_alike
    });
    Stretches {
        all,
        largest_spike: spikes.into_iter().next(),
    }
}

fn finest_step(selection: &Selection, has_clock: bool) -> u64 {
    let range = selection.time_range();
    let events = &selection.profile.info.events;
    let period = events.iter().find_map(|it| it.period_ns);
    (period.map_or(MS, |it| it / 1000))
        .saturating_mul(MIN_BUCKET_PERIODS)
        .max((range.end - range.start) / MAX_BUCKETS)
        .max(if has_clock { SECOND } else { 0 })
}

/// Returns the spikes of recordings that were merged by wall-clock time, largest first.
pub fn spikes_by_clock(selection: &Selection) -> Vec<Range<u64>> {
    let info = &selection.profile.info;
    let grid = Grid::new(finest_step(selection, true), info.start_time());
    (info.gaps.as_ref()).map_or_else(Vec::new, |_| find_spikes(selection, grid))
}

fn longest(ranges: &[Range<u64>]) -> impl Iterator<Item = &Range<u64>> {
    (ranges.iter()).k_largest_by_key(MAX_EDGES, |it| it.end.saturating_sub(it.start))
}

/// Divides `range` at those of `edges` that are inside it.
fn between(range: &Range<u64>, edges: impl Iterator<Item = u64>) -> Vec<Stretch> {
    let edges = edges.filter(|it| range.contains(it));
    let edges = edges.chain([range.start, range.end]).sorted().dedup();
    let stretch = |(start, end)| Stretch {
        time: start..end,
        ..Stretch::default()
    };
    edges.tuple_windows().map(stretch).collect()
}

fn find_spikes(selection: &Selection, grid: Grid) -> Vec<Range<u64>> {
    let range = selection.time_range();
    let (first, last) = (
        grid.index(range.start),
        grid.index(range.end.saturating_sub(1)),
    );
    let time_of = |indices: Range<usize>| {
        let [start, end] = [indices.start, indices.end].map(|it| grid.time(first + it as u64));
        start.max(range.start)..end.min(range.end)
    };
    let info = &selection.profile.info;
    let is_recorded = |index: usize| info.recorded_time(time_of(index..index + 1)) > 0;
    let indices = 0..=last.saturating_sub(first) as usize;
    let mut buckets: Vec<_> = indices.map(|it| is_recorded(it).then_some(0.0)).collect();
    let (mut weights, mut samples) = (0.0, 0.0);
    for (sample, weight) in selection.samples().filter(|it| !selection.is_wait(it.0)) {
        let index = grid.index(sample.time).saturating_sub(first) as usize;
        if let Some(Some(sum)) = buckets.get_mut(index) {
            *sum += weight as f64;
        }
        weights += weight as f64;
        samples += selection.count(sample) as f64;
    }
    let found = spikes(&buckets, weights / f64::max(samples, 1.0));
    found.into_iter().map(time_of).collect()
}

fn add_samples(selection: &Selection, stretches: &mut [Stretch]) {
    let info = &selection.profile.info;
    let Some(last) = stretches.len().checked_sub(1) else {
        return;
    };
    let mut stacks: FxHashMap<(usize, StackId), u64> = FxHashMap::default();
    let mut cpu_ns = vec![0.0; stretches.len()];
    for (sample, mut weight) in selection.samples() {
        let start = selection.start(sample);
        // A timestamp may be slightly past the end of the recording.
        let mut index = stretches[..last].partition_point(|it| it.time.end <= start);
        let samples = &mut stretches[index].samples;
        *samples = samples.saturating_add(selection.count(sample));
        let period_ns = info.events[usize::from(sample.event)].period_ns;
        cpu_ns[index] += sample.weight as f64 * period_ns.unwrap_or(0) as f64;
        while weight > 0 {
            let Stretch { time, .. } = &stretches[index];
            let part = match selection.is_wait(sample) && index < last {
                true => weight.min(time.end - time.start.max(start)),
                false => weight,
            };
            stretches[index].weight += part;
            *stacks.entry((index, sample.stack)).or_default() += part;
            weight -= part;
            index += 1;
        }
    }
    let mut functions = vec![FxHashMap::<FunctionId, u64>::default(); stretches.len()];
    for ((index, stack), weight) in stacks {
        if let Some((_, frame)) = selection.self_frame(stack) {
            *functions[index].entry(frame.function).or_default() += weight;
        }
    }
    for ((stretch, functions), cpu_ns) in stretches.iter_mut().zip(functions).zip(cpu_ns) {
        let hottest = (functions.into_iter()).max_by_key(|&(id, weight)| (weight, Reverse(id)));
        stretch.hottest = hottest.map(|(id, _)| id);
        let recorded = info.recorded_time(stretch.time.clone()).max(1);
        stretch.cpus = (selection.measure.has_cpu_time()).then(|| cpu_ns / 1e3 / recorded as f64);
    }
}
