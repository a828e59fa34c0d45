//! Collects the HTML report's samples from all events, and downsamples them if there are too many.

use rustc_hash::FxHashMap;

use crate::analysis::{Selection, merged_waits};
use crate::profile::{Profile, Sample, ThreadId, Wakeup};

/// At these limits a browser renders the report in about two seconds. Documented in docs/page.md.
pub const LIMITS: Limits = Limits {
    rows: 1_000_000,
    stacks: 2_000_000,
};

#[derive(Clone, Copy)]
pub struct Limits {
    rows: usize,
    /// Counted in stack tree nodes.
    stacks: usize,
}

/// One row of the report's sample table: a sample, or an entire wait (off-CPU interval). A profile
/// stores a long wait as several samples (fragments), and adjacent ones are merged here.
#[derive(Clone, Copy)]
pub struct Row {
    pub sample: Sample,
    pub wake: Option<Wakeup>,
    /// Whether this is a later fragment of the thread's previous wait, after a gap.
    pub continues: bool,
    /// The number of original rows that this row represents: 1 unless downsampled.
    pub multiplicity: u32,
}

/// Returns the rows of `events` (one selection per event), sorted by timestamp.
pub fn collect(events: &[&Selection]) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::new();
    for selection in events {
        let waits = merged_waits(selection).into_iter();
        let wakes: FxHashMap<_, _> = waits
            .filter_map(|wait| Some(((wait.thread, wait.start), wait.wake?)))
            .collect();
        let mut last_waits: FxHashMap<ThreadId, usize> = FxHashMap::default();
        for (sample, weight) in selection.samples() {
            let sample = Sample {
                time: selection.start(sample),
                weight,
                ..*sample
            };
            let (mut wake, mut continues) = (None, false);
            if selection.is_wait(&sample) {
                if weight == 0 && sample.bytes == 0 {
                    continue;
                }
                if let Some(&last) = last_waits.get(&sample.thread) {
                    let last = &mut rows[last].sample;
                    continues = sample.count == 0 && sample.stack == last.stack;
                    if continues && sample.time == last.time.saturating_add(last.weight) {
                        last.weight += weight;
                        last.bytes = last.bytes.saturating_add(sample.bytes);
                        continue;
                    }
                }
                last_waits.insert(sample.thread, rows.len());
                wake = wakes.get(&(sample.thread, sample.time)).copied();
            }
            rows.push(Row {
                sample,
                wake,
                continues,
                multiplicity: 1,
            });
        }
    }
    rows.sort_by_key(|row| row.sample.time);
    rows
}

/// Returns, per stack, whether it is a row's stack or a prefix of one.
pub fn used_stacks(profile: &Profile, rows: &[Row]) -> Vec<bool> {
    let mut used = vec![false; profile.stacks.len()];
    let of_wakers = rows.iter().filter_map(|row| Some(row.wake?.stack));
    for mut stack in rows.iter().map(|row| row.sample.stack).chain(of_wakers) {
        while let Some(is_used @ false) = used.get_mut(stack.index()) {
            *is_used = true;
            stack = profile.stacks[stack].parent;
        }
    }
    used
}

/// Downsamples the rows to fit `limits`. Returns the downsampling factor.
pub fn downsample_to_fit(profile: &Profile, rows: &mut Vec<Row>, limits: Limits) -> u32 {
    let fits = |rows: &[Row]| {
        let stacks = || used_stacks(profile, rows).iter().filter(|&&it| it).count();
        rows.len() <= limits.rows && stacks() <= limits.stacks
    };
    if fits(rows) {
        return 1;
    }
    let mut factor = rows.len().div_ceil(limits.rows).max(2);
    loop {
        let downsampled = downsample(rows, factor);
        // Every thread keeps a row, so with very many threads the limit may be unreachable.
        if fits(&downsampled) || factor >= rows.len() {
            *rows = downsampled;
            return factor as u32;
        }
        factor += factor.div_ceil(2);
    }
}

/// Keeps one of every `factor` consecutive rows per thread and event. The heaviest rows of each
/// event are exempt, so that an unusually long wait is neither dropped nor scaled up.
fn downsample(rows: &[Row], factor: usize) -> Vec<Row> {
    /// About one in this many of the kept rows may be exempt for being heavy.
    const HEAVY_ONE_IN: usize = 8;
    let mut weights: FxHashMap<u8, Vec<u64>> = FxHashMap::default();
    for Row { sample, .. } in rows {
        weights.entry(sample.event).or_default().push(sample.weight);
    }
    let heavy_above = |(event, mut weights): (u8, Vec<u64>)| {
        let rank = weights.len() - 1 - weights.len() / factor / HEAVY_ONE_IN;
        (event, *weights.select_nth_unstable(rank).1)
    };
    let heavy_above: FxHashMap<u8, u64> = weights.into_iter().map(heavy_above).collect();

    // Taking every n-th row could alias with a loop. The fixed seed keeps output reproducible.
    let mut random = fastrand::Rng::with_seed(1);
    let mut kept: Vec<Row> = Vec::new();
    let mut open_groups: FxHashMap<(ThreadId, u8), usize> = FxHashMap::default();
    for row in rows {
        let Sample { thread, event, .. } = row.sample;
        if row.sample.weight > heavy_above[&event] {
            kept.push(*row);
        } else if let Some(&index) = open_groups.get(&(thread, event))
            && (kept[index].multiplicity as usize) < factor
        {
            // Reservoir sampling with a reservoir of one.
            let multiplicity = kept[index].multiplicity + 1;
            if random.u32(..multiplicity) == 0 {
                kept[index] = *row;
            }
            kept[index].multiplicity = multiplicity;
        } else {
            open_groups.insert((thread, event), kept.len());
            kept.push(*row);
        }
    }
    // A fragment's predecessor may be gone.
    kept.iter_mut().for_each(|row| row.continues = false);
    kept.sort_by_key(|row| row.sample.time);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Filter;
    use crate::formats::folded;
    use crate::profile::StackId;

    #[test]
    fn downsampling_preserves_totals_shares_and_stalls() {
        let mut profile = folded::read(&b"a 1\nb 1\nstall 5000\n"[..]).unwrap();
        let [a, b, stall] = profile.samples[..].try_into().unwrap();
        // `b` is periodic, so taking every n-th sample would miss or overcount it.
        let sample = |time| Sample {
            time,
            ..if time % 4 == 0 { b } else { a }
        };
        profile.samples = (0..40_000).map(sample).chain([stall]).collect();
        let selection = Selection::new(&profile, &Filter::default()).unwrap();
        let mut rows = collect(&[&selection]);
        assert_eq!(downsample_to_fit(&profile, &mut rows, LIMITS), 1);

        let limits = Limits {
            rows: 11_000,
            ..LIMITS
        };
        assert_eq!(downsample_to_fit(&profile, &mut rows, limits), 4);
        assert!(rows.len() <= limits.rows);
        let weight = |stack: StackId| -> u64 {
            let rows = rows.iter().filter(|row| row.sample.stack == stack);
            rows.map(|row| row.sample.weight * u64::from(row.multiplicity))
                .sum()
        };
        assert_eq!(weight(stall.stack), 5000);
        assert_eq!(weight(a.stack) + weight(b.stack), 40_000);
        assert!(weight(b.stack).abs_diff(10_000) < 500);
    }

    #[test]
    fn the_stack_limit_also_triggers_downsampling() {
        let text: String = (0..1000).map(|it| format!("f{it};g;h 1\n")).collect();
        let profile = folded::read(text.as_bytes()).unwrap();
        let selection = Selection::new(&profile, &Filter::default()).unwrap();
        let mut rows = collect(&[&selection]);
        let limits = Limits {
            stacks: 600,
            ..LIMITS
        };
        downsample_to_fit(&profile, &mut rows, limits);
        assert!(rows.len() <= 200);
        assert_eq!(rows.iter().map(|row| row.multiplicity).sum::<u32>(), 1000);
    }
}
