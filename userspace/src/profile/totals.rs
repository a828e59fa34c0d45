//! Merges samples that differ in nothing but their time.

use rustc_hash::FxHashMap;

use super::Sample;

/// Takes memory by the number of distinct stacks, however long a recording is.
#[derive(Default)]
pub struct Totals {
    pub samples: Vec<Sample>,
    /// By stack, counting from the empty one: the place of its first total, counting from 1. Most
    /// stacks have no other.
    first: Vec<u32>,
    others: FxHashMap<(u32, u64), u32>,
}

/// All that sets a sample apart but its stack and its time.
#[inline]
fn context(sample: &Sample) -> u64 {
    // Samples of no weight only carry bytes, and are not counted with the others.
    let kind = (sample.end as u64) << 1 | u64::from(sample.weight == 0);
    u64::from(sample.thread) << 32
        | u64::from(sample.cpu) << 16
        | u64::from(sample.event) << 8
        | kind
}

impl Totals {
    #[inline]
    pub fn add(&mut self, sample: &Sample) {
        let stack = sample.stack.wrapping_add(1) as usize;
        if stack >= self.first.len() {
            self.first.resize((stack + 1).next_multiple_of(4096), 0);
        }
        let mut place = &mut self.first[stack];
        let total = self.samples.get((*place as usize).wrapping_sub(1));
        if total.is_some_and(|total| context(total) != context(sample)) {
            place = self
                .others
                .entry((sample.stack, context(sample)))
                .or_default();
        }
        if let Some(total) = self.samples.get_mut((*place as usize).wrapping_sub(1))
            && let Some(count) = total.count.checked_add(sample.count)
        {
            total.count = count;
            total.weight = total.weight.saturating_add(sample.weight);
            total.bytes = total.bytes.saturating_add(sample.bytes);
        } else {
            self.samples.push(Sample { time: 0, ..*sample });
            *place = self.samples.len() as u32;
        }
    }
}
