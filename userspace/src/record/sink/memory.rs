//! The sink that keeps a whole recording in memory: every sample, or one total per distinct stack.

use super::Sink;
use crate::pipeline::Pipeline;
use crate::profile::{Detail, Profile, Totals};

pub struct Memory {
    /// If `None`, the samples stay in the pipeline's profile.
    totals: Option<Totals>,
}

impl Memory {
    pub fn new(detail: Detail) -> Self {
        let totals = (detail == Detail::Totals).then(Totals::default);
        Self { totals }
    }
}

impl Sink for Memory {
    fn consume(&mut self, pipeline: &mut Pipeline, _now: u64) {
        if let Some(totals) = &mut self.totals {
            if !pipeline.needs_timestamps() {
                totals.add_ignoring_cpu(&mut pipeline.profile().samples);
            }
            pipeline.profile().wakeups.clear();
        }
    }

    fn snapshot(&mut self, pipeline: &mut Pipeline, now: u64) -> Profile {
        self.consume(pipeline, now);
        let mut profile = pipeline.profile().clone();
        if let Some(totals) = &self.totals {
            profile.samples.splice(..0, totals.samples.iter().copied());
        }
        profile
    }

    fn reset(&mut self) {
        if let Some(totals) = &mut self.totals {
            *totals = Totals::default();
        }
    }

    fn end(&mut self, pipeline: &mut Pipeline, now: u64) -> Profile {
        self.consume(pipeline, now);
        let mut profile = std::mem::take(pipeline.profile());
        if let Some(totals) = self.totals.take() {
            totals.prepend_to(&mut profile.samples);
        }
        profile
    }
}
