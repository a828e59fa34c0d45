//! Aggregates a selection by thread and stack, for formats without timestamps.

use rustc_hash::FxHashMap;

use crate::analysis::Selection;
use crate::profile::{StackId, ThreadId};

/// The totals of all samples with one thread and stack. `bytes` counts bytes read from disk.
#[derive(Clone, Copy)]
pub struct Sum {
    pub thread: ThreadId,
    pub stack: StackId,
    pub count: u64,
    pub weight: u64,
    pub bytes: u64,
}

pub fn sums(selection: &Selection) -> Vec<Sum> {
    let mut sums = add_up(selection.samples().map(|(sample, weight)| Sum {
        thread: sample.thread,
        stack: sample.stack,
        count: selection.count(sample),
        weight,
        bytes: sample.bytes,
    }));
    sums.sort_unstable_by_key(|sum| (sum.thread, sum.stack));
    sums
}

/// Adds up the sums that have the same thread and stack. The result is unsorted.
pub fn add_up(sums: impl IntoIterator<Item = Sum>) -> Vec<Sum> {
    let mut totals = FxHashMap::default();
    for sum in sums {
        let add = |total: &mut Sum| {
            total.count = total.count.saturating_add(sum.count);
            total.weight = total.weight.saturating_add(sum.weight);
            total.bytes = total.bytes.saturating_add(sum.bytes);
        };
        let key = (sum.thread, sum.stack);
        totals.entry(key).and_modify(add).or_insert(sum);
    }
    totals.into_values().collect()
}

pub fn saturating_i64(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
