//! Holds a thread's sample from when it leaves the CPU until it is known for how long.

use rustc_hash::FxHashMap;

use super::places::Places;
use crate::profile::{PREEMPTED, SLEEPING, Sample};

struct Wait {
    /// Nanoseconds, on the events' clock.
    since: u64,
    preempted: bool,
    sample: Sample,
}

/// By thread id.
#[derive(Default)]
pub struct Waits(FxHashMap<u32, Wait>);

impl Waits {
    pub fn begin(&mut self, tid: u32, since: u64, sample: Sample) {
        let wait = Wait {
            since,
            preempted: false,
            sample,
        };
        self.0.insert(tid, wait);
    }

    pub fn switch_out(&mut self, tid: u32, preempted: bool) {
        if let Some(wait) = self.0.get_mut(&tid) {
            wait.preempted = preempted;
        }
    }

    /// Adds the thread's wait to the profile, without the part before `origin`.
    pub fn end(&mut self, tid: u32, now: u64, origin: u64, places: &mut Places) {
        if let Some(wait) = self.0.remove(&tid) {
            wait.record(now, origin, places);
        }
    }

    /// Adds what has passed of every wait, so that a long one shows before it ends.
    pub fn record_so_far(&mut self, now: u64, origin: u64, places: &mut Places) {
        for wait in self.0.values_mut() {
            wait.record(now, origin, places);
            wait.since = wait.since.max(now);
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn samples(&mut self) -> impl Iterator<Item = &mut Sample> {
        self.0.values_mut().map(|wait| &mut wait.sample)
    }
}

impl Wait {
    fn record(&self, now: u64, origin: u64, places: &mut Places) {
        let since = self.since.max(origin);
        let weight = (now.saturating_sub(since) + 500) / 1000;
        if weight > 0 {
            let label = places.label(if self.preempted { PREEMPTED } else { SLEEPING });
            let sample = Sample {
                time: (since - origin) / 1000,
                weight,
                stack: places.builder.stack(self.sample.stack, label),
                ..self.sample
            };
            places.builder.profile.samples.push(sample);
        }
    }
}
