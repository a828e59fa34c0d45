//! The sink that sends one profile (a cut) per interval to another thread, without ever blocking.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use super::Sink;
use crate::code::symbols::RawProfile;
use crate::pipeline::Pipeline;
use crate::profile::Profile;

/// Number of samples plus call-tree nodes at which a cut ends early, to bound its memory.
const MAX_ENTRIES: usize = 1 << 20;

pub struct RawCut {
    pub unsymbolized: RawProfile,
    /// Start timestamp, in sample-clock nanoseconds.
    pub start: u64,
    pub in_flight: InFlightGuard,
}

/// Counts a cut as in flight (sent, but not yet released by the consumer) until dropped.
pub struct InFlightGuard(Arc<AtomicUsize>);

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub struct Cutter {
    interval: Duration,
    cuts: Sender<RawCut>,
    n_in_flight: Arc<AtomicUsize>,
    /// Timestamps of the current cut's start and scheduled end. `None` until the first batch.
    start_and_due: Option<(u64, u64)>,
    /// Number of leading notes that apply to the whole recording, and are repeated in every cut.
    pub(super) n_global_notes: usize,
}

impl Cutter {
    pub fn new(interval: Duration) -> (Self, Receiver<RawCut>) {
        let (cuts, receiver) = mpsc::channel();
        let cutter = Self {
            interval,
            cuts,
            n_in_flight: Arc::default(),
            start_and_due: None,
            n_global_notes: 0,
        };
        (cutter, receiver)
    }

    fn start_and_due(&mut self, pipeline: &Pipeline) -> (u64, u64) {
        let first = pipeline.discard_before();
        *(self.start_and_due).get_or_insert((first, first + self.interval.as_nanos() as u64))
    }

    fn cut(&mut self, pipeline: &mut Pipeline, now: u64) -> RawCut {
        let (start, mut due) = self.start_and_due(pipeline);
        if now >= due {
            // Advance from the previous due time, so that late batches cause no drift.
            let interval = self.interval.as_nanos() as u64;
            due += ((now - due) / interval + 1) * interval;
        }
        self.start_and_due = Some((now.max(start), due));
        let unsymbolized = pipeline.cut(now);
        pipeline.profile().info.notes.truncate(self.n_global_notes);
        self.n_in_flight.fetch_add(1, Relaxed);
        RawCut {
            unsymbolized,
            start,
            in_flight: InFlightGuard(self.n_in_flight.clone()),
        }
    }
}

impl Sink for Cutter {
    fn consume(&mut self, pipeline: &mut Pipeline, now: u64) {
        let (_, due) = self.start_and_due(pipeline);
        let profile = pipeline.profile();
        let is_full = profile.samples.len() + profile.stacks.len() >= MAX_ENTRIES;
        // While one cut is still in flight, extend the next until it is full, and then send it.
        // With two in flight, drop a full cut and count its samples as lost.
        match (self.n_in_flight.load(Relaxed), is_full) {
            (0, false) if now < due => {}
            (0, _) | (1, true) => {
                let cut = self.cut(pipeline, now);
                let _ = self.cuts.send(cut);
            }
            (_, false) => {}
            (_, true) => {
                let dropped = self.cut(pipeline, now).unsymbolized.profile;
                let losses = &mut pipeline.profile().info.losses;
                losses.add(&dropped.info.losses);
                losses.backlog += dropped.sample_count();
            }
        }
    }

    fn snapshot(&mut self, pipeline: &mut Pipeline, _now: u64) -> Profile {
        pipeline.profile().clone()
    }

    fn reset(&mut self) {
        self.start_and_due = None;
    }

    /// Sends the last cut like the others, and returns an empty profile.
    fn end(&mut self, pipeline: &mut Pipeline, now: u64) -> Profile {
        let cut = self.cut(pipeline, now);
        let _ = self.cuts.send(cut);
        Profile::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::event::{Batch, Cause};
    use crate::pipeline::testing::{map_code, pipeline, sample};
    use crate::record::host::clock::SECOND;

    fn feed(cutter: &mut Cutter, pipeline: &mut Pipeline, now: u64, samples: usize) {
        let mut batch = Batch::default();
        map_code(&mut batch, 0, 1);
        for _ in 0..samples {
            sample(&mut batch, now, 1, Cause::Count(1), &[1]);
        }
        pipeline.feed(&mut batch);
        cutter.consume(pipeline, now);
    }

    #[test]
    fn cuts_have_no_gaps_and_no_drift() {
        let (mut cutter, cuts) = Cutter::new(Duration::from_secs(1));
        let mut pipeline = pipeline();
        let mut seen = Vec::new();
        for step in 1..=10 {
            feed(&mut cutter, &mut pipeline, step * 3 * SECOND / 10, 1);
            seen.extend(cuts.try_iter().map(|cut| {
                let profile = &cut.unsymbolized.profile;
                let start = cut.start / 1000;
                (start, profile.info.duration, profile.sample_count())
            }));
        }
        let expected = [
            (0, 1_200_000, 4),
            (1_200_000, 900_000, 3),
            (2_100_000, 900_000, 3),
        ];
        assert_eq!(seen, expected);
    }

    #[test]
    fn a_stalled_consumer_extends_the_cut_then_counts_losses() {
        let (mut cutter, cuts) = Cutter::new(Duration::from_secs(1));
        let mut pipeline = pipeline();
        let half = MAX_ENTRIES / 2;
        for (second, samples) in (1..).zip([5, half, half, half, half, 7]) {
            feed(&mut cutter, &mut pipeline, second * SECOND, samples);
        }
        cutter.end(&mut pipeline, 7 * SECOND);
        let counts = |cut: RawCut| {
            let profile = cut.unsymbolized.profile;
            (profile.sample_count(), profile.info.losses.backlog)
        };
        let full = MAX_ENTRIES as u64;
        let seen: Vec<_> = cuts.try_iter().map(counts).collect();
        assert_eq!(seen, [(5, 0), (full, 0), (7, full)]);
    }
}
