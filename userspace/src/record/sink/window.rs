//! The sink that keeps a sliding window of samples and losses. Times are in µs from the start.

use std::collections::VecDeque;
use std::time::Duration;

use super::Sink;
use crate::pipeline::Pipeline;
use crate::profile::{Copier, Profile, RecordingStats};

/// The profile's tables are compacted when their [`table_size`] has doubled and grown by this much.
const COMPACT_SLACK: usize = 10_000;

#[derive(Default)]
pub struct SlidingWindow {
    length: u64,
    /// Each batch's end time, and its losses and CPU usage.
    batch_stats: VecDeque<(u64, RecordingStats)>,
    last_trim: u64,
    compacted_size: usize,
}

impl SlidingWindow {
    pub fn new(length: Duration) -> Self {
        Self {
            length: length.as_micros() as u64,
            ..Self::default()
        }
    }

    /// Drops data older than the window, and returns the window's start time.
    fn trim(&mut self, pipeline: &mut Pipeline) -> u64 {
        let profile = pipeline.profile();
        self.last_trim = profile.info.duration;
        let start = profile.info.duration.saturating_sub(self.length);
        profile.clip(&(start..u64::MAX));
        self.batch_stats.retain(|&(end, _)| end >= start);
        if table_size(profile) > 2 * self.compacted_size + COMPACT_SLACK {
            pipeline.compact();
            self.compacted_size = table_size(pipeline.profile());
        }
        start
    }
}

/// Estimates the memory of a profile's tables, in units of one stack entry.
fn table_size(profile: &Profile) -> usize {
    profile.stacks.len() + 4 * (profile.threads.len() + profile.files.len())
}

impl Sink for SlidingWindow {
    fn consume(&mut self, pipeline: &mut Pipeline, now: u64) {
        let time = pipeline.update_duration(now);
        let stats = pipeline.profile().info.take_stats();
        if stats != RecordingStats::default() {
            self.batch_stats.push_back((time, stats));
        }
        // Trim in steps, to avoid moving the samples for every batch.
        if time.saturating_sub(self.last_trim) > self.length / 8 {
            self.trim(pipeline);
        }
    }

    fn snapshot(&mut self, pipeline: &mut Pipeline, now: u64) -> Profile {
        self.consume(pipeline, now);
        let start = self.trim(pipeline);
        let copier = Copier::new(pipeline.profile()).with_all_samples();
        let mut copy = copier.builder.profile;
        let mut has_waited = vec![false; copy.threads.len()];
        for sample in &mut copy.samples {
            // A wait (an off-CPU interval) is stored in pieces. Only the first has a sample count,
            // and it may have left the window, so count each thread's earliest remaining piece.
            if copy.info.is_wait(sample)
                && !std::mem::replace(&mut has_waited[sample.thread.index()], true)
            {
                sample.count = 1;
            }
        }
        copy.rebase_times(start);
        for (_, stats) in &self.batch_stats {
            copy.info.add_stats(stats);
        }
        copy.info.duration -= start;
        copy.info.started += start / 1_000_000;
        copy
    }

    fn reset(&mut self) {
        self.batch_stats.clear();
        self.last_trim = 0;
    }
}
