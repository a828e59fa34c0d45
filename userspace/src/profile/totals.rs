//! Merges samples that differ in nothing but their time.

use rustc_hash::FxHashMap;

use super::Sample;

/// Takes memory by the number of distinct stacks, however long a recording is.
#[derive(Default)]
pub struct Totals {
    pub samples: Vec<Sample>,
    index: FxHashMap<(u64, u32), u32>,
}

impl Totals {
    #[inline]
    pub fn add(&mut self, sample: &Sample) {
        // Samples of no weight only carry bytes, and are not counted with the others.
        let kind = (sample.end as u32) << 1 | u32::from(sample.weight == 0);
        let key = (
            u64::from(sample.stack) << 32 | u64::from(sample.thread),
            u32::from(sample.cpu) << 16 | u32::from(sample.event) << 8 | kind,
        );
        let next = self.samples.len() as u32;
        let place = self.index.entry(key).or_insert(next);
        if let Some(total) = self.samples.get_mut(*place as usize)
            && let Some(count) = total.count.checked_add(sample.count)
        {
            total.count = count;
            total.weight = total.weight.saturating_add(sample.weight);
            total.bytes = total.bytes.saturating_add(sample.bytes);
        } else {
            *place = next;
            self.samples.push(Sample { time: 0, ..*sample });
        }
    }
}
