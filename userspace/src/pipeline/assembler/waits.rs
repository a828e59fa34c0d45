//! Holds a thread's sample from when it leaves the CPU until it is known for how long.
//!
//! Times here are whole microseconds of the events' clock. Rounding the times, and not their
//! differences, makes the pieces of a wait add up to the whole exactly.

use rustc_hash::FxHashMap;

use super::stacks::Stacks;
use crate::profile::{PREEMPTED, SLEEPING, Sample};

struct Wait {
    /// The start of the part that is not in a profile yet.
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

    /// Adds the thread's wait to the profile that began at `start`.
    pub fn end(&mut self, tid: u32, now: u64, start: u64, stacks: &mut Stacks) {
        if let Some(mut wait) = self.0.remove(&tid) {
            wait.record(now, start, stacks);
        }
    }

    /// Adds what has passed of every wait, so that a long one shows before it ends.
    pub fn record_so_far(&mut self, now: u64, start: u64, stacks: &mut Stacks) {
        for wait in self.0.values_mut() {
            wait.record(now, start, stacks);
            wait.since = wait.since.max(now);
        }
    }

    /// Drops the wait of a thread that has ended, if the record of its waking was lost.
    pub fn forget(&mut self, tid: u32) {
        self.0.remove(&tid);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn samples(&mut self) -> impl Iterator<Item = &mut Sample> {
        self.0.values_mut().map(|wait| &mut wait.sample)
    }
}

impl Wait {
    fn record(&mut self, now: u64, start: u64, stacks: &mut Stacks) {
        let since = self.since.max(start);
        if now > since {
            let label = if self.preempted { PREEMPTED } else { SLEEPING };
            let sample = Sample {
                time: since - start,
                weight: now - since,
                stack: stacks.with_label(self.sample.stack, label),
                ..self.sample
            };
            stacks.builder.profile.samples.push(sample);
            // Any further piece is of the same wait.
            self.sample.count = 0;
        }
    }
}
