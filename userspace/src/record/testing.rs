//! A scripted [`EventSource`] for tests, with a fake clock that advances only in `wait`.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::source::EventSource;
use crate::pipeline::event::Batch;

pub const MS: u64 = 1_000_000;

type Step = Box<dyn FnOnce(&mut Batch) + Send>;

/// The clock starts at 0. Stop requests are ignored: the script always runs to `end`.
pub struct ScriptedSource {
    now: u64,
    end: u64,
    steps: VecDeque<(u64, Step)>,
}

impl ScriptedSource {
    pub fn ending_at(end: u64) -> Self {
        Self {
            now: 0,
            end,
            steps: VecDeque::new(),
        }
    }

    /// Schedules a wake-up at `time`, at which `fill` adds events. Times must not decrease.
    pub fn at(&mut self, time: u64, fill: impl FnOnce(&mut Batch) + Send + 'static) {
        self.steps.push_back((time, Box::new(fill)));
    }
}

impl EventSource for ScriptedSource {
    fn now(&self) -> u64 {
        self.now
    }

    fn wait(&mut self, time: Duration, _stop: BorrowedFd<'_>) -> bool {
        let wake_up = self.steps.front().map_or(self.end, |step| step.0);
        self.now = wake_up.min(self.now + time.as_nanos() as u64);
        self.now < self.end
    }

    fn drain(&mut self, until: u64, batch: &mut Batch) -> u64 {
        let due = self.steps.partition_point(|step| step.0 <= until);
        self.steps.drain(..due).for_each(|(_, fill)| fill(batch));
        until
    }

    fn rescan(&mut self, _until: u64, _batch: &mut Batch) {}

    fn handle_hotplug(&mut self, _batch: &mut Batch) {}

    fn stop(mut self, batch: &mut Batch, _send: impl FnMut(&mut Batch, u64)) -> u64 {
        self.drain(u64::MAX, batch);
        self.end
    }
}
