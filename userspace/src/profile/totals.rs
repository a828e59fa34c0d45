//! Aggregates samples that differ only in timestamp.

use rustc_hash::FxHashMap;

use super::{Sample, StackId};

/// Aggregated samples. Memory use grows with the number of distinct stacks, not with duration.
#[derive(Default)]
pub struct Totals {
    pub samples: Vec<Sample>,
    /// For each stack, by [`StackId::one_based`], the 1-based index in `samples` of its first total.
    /// Most stacks have only one.
    first_totals: Vec<u32>,
    /// The 1-based indices of all further totals, by stack and [`key`].
    other_totals: FxHashMap<(StackId, (u64, bool)), u32>,
}

/// Returns the aggregation key, apart from the stack.
#[inline]
fn key(sample: &Sample) -> (u64, bool) {
    // Zero-weight samples only carry bytes, and must not be counted with the others.
    (sample.packed_fields(), sample.weight == 0)
}

/// Adds `sample` to `total`. Returns false if the count would overflow.
#[inline(always)]
fn merge(total: &mut Sample, sample: &Sample) -> bool {
    let Some(count) = total.count.checked_add(sample.count) else {
        return false;
    };
    total.count = count;
    total.weight = total.weight.saturating_add(sample.weight);
    total.bytes = total.bytes.saturating_add(sample.bytes);
    true
}

impl Totals {
    #[inline(always)]
    pub fn add(&mut self, sample: &Sample) {
        let index = self.first_totals.get(sample.stack.one_based() as usize);
        let total = index.and_then(|&index| self.samples.get_mut((index as usize).wrapping_sub(1)));
        if !total.is_some_and(|total| key(total) == key(sample) && merge(total, sample)) {
            self.add_other(sample);
        }
    }

    /// Drains `samples` into the totals, ignoring the CPU to avoid one total per CPU and stack.
    pub fn add_ignoring_cpu(&mut self, samples: &mut Vec<Sample>) {
        for sample in samples.drain(..) {
            self.add(&Sample { cpu: 0, ..sample });
        }
    }

    pub fn prepend_to(mut self, samples: &mut Vec<Sample>) {
        self.samples.append(samples);
        *samples = self.samples;
    }

    #[inline(never)]
    fn add_other(&mut self, sample: &Sample) {
        let stack = sample.stack.one_based() as usize;
        if stack >= self.first_totals.len() {
            self.first_totals
                .resize((stack + 1).next_multiple_of(4096), 0);
        }
        let mut index = &mut self.first_totals[stack];
        let total = self.samples.get((*index as usize).wrapping_sub(1));
        if total.is_some_and(|total| key(total) != key(sample)) {
            index = self
                .other_totals
                .entry((sample.stack, key(sample)))
                .or_default();
        }
        let total = self.samples.get_mut((*index as usize).wrapping_sub(1));
        if !total.is_some_and(|total| merge(total, sample)) {
            self.samples.push(Sample { time: 0, ..*sample });
            *index = self.samples.len() as u32;
        }
    }
}
