//! Restricts a profile to a time range. A wait (a sample of an off-CPU interval) that crosses a
//! bound is shortened to the part inside the range.

use std::ops::Range;

use super::{Info, Profile, Sample};

impl Info {
    /// Returns whether a sample is an off-CPU interval, whose weight is its duration.
    pub fn is_wait(&self, sample: &Sample) -> bool {
        self.events[usize::from(sample.event)].is_interval()
    }

    /// Returns the part of a sample that is inside `range`, if there is any.
    #[inline]
    pub fn clip(&self, sample: &Sample, range: &Range<u64>) -> Option<Sample> {
        if !self.is_wait(sample) {
            return range.contains(&sample.time).then_some(*sample);
        }
        let time = sample.time.max(range.start);
        let end = sample.time.saturating_add(sample.weight).min(range.end);
        (time < end).then(|| Sample {
            time,
            weight: end - time,
            // A long wait is stored as several samples, and only the first has a count. That sample
            // may precede the range, so give a count to the one that crosses its start.
            count: sample.count.max((sample.time < time).into()),
            ..*sample
        })
    }
}

impl Profile {
    pub fn clip(&mut self, range: &Range<u64>) {
        self.samples.retain_mut(|sample| {
            self.info
                .clip(sample, range)
                .map(|it| *sample = it)
                .is_some()
        });
        self.wakeups.retain(|wake| range.contains(&wake.time));
    }

    /// Makes all timestamps relative to `origin`. No sample or wake-up may be earlier than that.
    pub fn rebase_times(&mut self, origin: u64) {
        self.samples.iter_mut().for_each(|it| it.time -= origin);
        self.wakeups.iter_mut().for_each(|it| it.time -= origin);
        for process in &mut self.processes {
            process.start = process.start.and_then(|it| it.checked_sub(origin));
            process.end = process.end.map(|it| it.saturating_sub(origin));
        }
    }
}
