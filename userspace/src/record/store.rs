//! The state of the pipeline thread: the pipeline, its sink, and the running counts.

use std::sync::Arc;

use super::sink::Sink;
use super::table_uploader::TableUploader;
use crate::code::cache::IdleLimit;
use crate::code::symbols::{RawProfile, Symbolizer};
use crate::pipeline::Pipeline;
use crate::pipeline::event::Batch;
use crate::profile::Name;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub samples: u64,
    pub lost: u64,
    /// Timestamp of the start or of the last reset.
    pub first_time: u64,
    /// Timestamp up to which all events have been processed.
    pub processed_until: u64,
    pub has_failed: bool,
}

pub struct Store {
    pipeline: Pipeline,
    sink: Box<dyn Sink>,
    /// Set while the kernel module is sampling, if it unwinds stacks itself.
    table_uploader: Option<TableUploader>,
    symbolizer: Arc<Symbolizer>,
    idle_limit: IdleLimit,
    pub counts: Counts,
}

impl Store {
    pub fn new(
        pipeline: Pipeline,
        sink: Box<dyn Sink>,
        symbolizer: Arc<Symbolizer>,
        idle_limit: IdleLimit,
    ) -> Self {
        let counts = Counts {
            first_time: pipeline.discard_before(),
            ..Counts::default()
        };
        Self {
            pipeline,
            sink,
            table_uploader: None,
            symbolizer,
            idle_limit,
            counts,
        }
    }

    /// Processes a batch, which completes the events up to timestamp `until`.
    pub fn process(&mut self, batch: &mut Batch, until: u64) {
        self.with_counting(|pipeline| pipeline.feed(batch));
        self.counts.processed_until = until;
        if let Some(session) = batch.table_device.take() {
            self.table_uploader = Some(TableUploader::new(session));
        }
        let (wanted, cache) = self.pipeline.take_table_requests();
        if let Some(table_uploader) = &mut self.table_uploader {
            table_uploader.upload(wanted, cache);
        }
        let closed = self
            .pipeline
            .housekeep(self.idle_limit, until, &self.symbolizer);
        if let Some(table_uploader) = &mut self.table_uploader {
            table_uploader.drop_tables(&closed);
        }
        self.sink.consume(&mut self.pipeline, until);
        self.counts.has_failed = self.sink.has_failed();
    }

    /// Runs `work` and counts the samples and losses that it adds, before the sink removes them.
    fn with_counting(&mut self, work: impl FnOnce(&mut Pipeline)) {
        let samples = self.pipeline.profile().samples.len();
        let lost = self.pipeline.profile().info.losses.samples();
        work(&mut self.pipeline);
        let profile = self.pipeline.profile();
        let weighted = profile.samples[samples..].iter().filter(|it| it.weight > 0);
        self.counts.samples += weighted.map(|it| u64::from(it.count)).sum::<u64>();
        self.counts.lost += profile.info.losses.samples() - lost;
    }

    fn flush_waits(&mut self) {
        let now = self.counts.processed_until;
        self.with_counting(|pipeline| pipeline.flush_waits(now));
    }

    /// After sampling has stopped, ends the open off-CPU intervals and drops all process state.
    pub fn pause(&mut self) {
        self.flush_waits();
        self.pipeline.pause();
        // This closes the session's last fd, which frees its rings and unwind tables.
        self.table_uploader = None;
    }

    /// Discards the samples so far, and any still in flight from before `now`.
    pub fn reset(&mut self, now: u64, unix_seconds: u64) {
        self.pipeline.reset(now);
        self.pipeline.profile().info.started = unix_seconds;
        self.sink.reset();
        self.counts = Counts {
            first_time: now,
            processed_until: self.counts.processed_until,
            ..Counts::default()
        };
    }

    pub fn move_to_cgroup(&mut self, pid: u32, cgroup: &Name) {
        self.pipeline.move_to_cgroup(pid, cgroup);
    }

    pub fn snapshot(&mut self) -> RawProfile {
        self.flush_waits();
        let now = self.counts.processed_until;
        let profile = self.sink.snapshot(&mut self.pipeline, now);
        self.pipeline.prepare_symbolization(profile, now)
    }

    /// Returns the final profile and the sink. Finish the sink after symbolizing the profile.
    pub fn end(mut self) -> (RawProfile, Box<dyn Sink>) {
        let now = self.counts.processed_until;
        let profile = self.sink.end(&mut self.pipeline, now);
        (self.pipeline.prepare_symbolization(profile, now), self.sink)
    }

    /// Returns the number of files in the profile, and the number that the pipeline holds open.
    #[cfg(test)]
    pub fn file_counts(&mut self) -> (usize, usize) {
        let in_profile = self.pipeline.profile().files.len();
        (in_profile, self.pipeline.open_files())
    }
}
