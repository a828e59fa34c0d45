//! Aggregates a selection by thread and stack, for formats without timestamps.

use rustc_hash::FxHashMap;

use crate::analysis::Selection;
use crate::profile::{StackId, ThreadId};

#[derive(Clone, Copy)]
pub struct Sum {
    pub thread: ThreadId,
    pub stack: StackId,
    pub count: u64,
    pub weight: u64,
    pub bytes: u64,
}

/// Returns the sums, sorted by thread and then by stack.
pub fn sums(selection: &Selection) -> Vec<Sum> {
    let mut sums = FxHashMap::default();
    for (sample, weight) in selection.samples() {
        let (thread, stack) = (sample.thread, sample.stack);
        let sum = sums.entry((thread, stack)).or_insert(Sum {
            thread,
            stack,
            count: 0,
            weight: 0,
            bytes: 0,
        });
        sum.count = sum.count.saturating_add(selection.count(sample));
        sum.weight = sum.weight.saturating_add(weight);
        sum.bytes = sum.bytes.saturating_add(sample.bytes);
    }
    let mut sums: Vec<Sum> = sums.into_values().collect();
    sums.sort_unstable_by_key(|sum| (sum.thread, sum.stack));
    sums
}

pub fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
