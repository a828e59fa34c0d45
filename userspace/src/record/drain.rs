//! The drain thread, which empties the rings, and its queue of batches to the pipeline thread.

use std::io::PipeReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::Duration;

use super::source::{Source, memory, now};
use super::unmaps::UnmapWatcher;
use crate::pipeline::event::Batch;

/// A batch is sent once it reaches this age, `BATCH_BYTES` or `BATCH_MAPPINGS`.
pub const BATCH_TIME: Duration = Duration::from_millis(200);
const BATCH_BYTES: usize = 1 << 20;
/// Each mapping in a batch may hold a file open.
const BATCH_MAPPINGS: usize = 128;
/// Queue size above which samples are dropped and counted, unless the heap budget is smaller.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

pub struct Outbox {
    batches: Sender<(Batch, u64)>,
    /// Processed batches, for reuse. Fresh memory would cost a page fault every few samples.
    spares: Receiver<Batch>,
    backlog: Arc<AtomicUsize>,
    max_backlog: usize,
}

pub struct Inbox {
    batches: Receiver<(Batch, u64)>,
    spares: SyncSender<Batch>,
    backlog: Arc<AtomicUsize>,
}

pub fn queue() -> (Outbox, Inbox) {
    let batches = mpsc::channel();
    let spares = mpsc::sync_channel(4);
    let backlog = Arc::default();
    let outbox = Outbox {
        batches: batches.0,
        spares: spares.1,
        backlog: Arc::clone(&backlog),
        max_backlog: MAX_BACKLOG_BYTES.min(memory::heap_budget()),
    };
    let inbox = Inbox {
        batches: batches.1,
        spares: spares.0,
        backlog,
    };
    (outbox, inbox)
}

impl Outbox {
    pub fn send(&self, batch: &mut Batch, until: u64) {
        let mut batch = std::mem::replace(batch, self.spares.try_recv().unwrap_or_default());
        if self.backlog.load(Relaxed) > self.max_backlog {
            batch.losses.backlog += batch.discard_samples() as u64;
        }
        self.backlog.fetch_add(batch.bytes(), Relaxed);
        // This fails only if the pipeline thread has panicked, which joining it will report.
        let _ = self.batches.send((batch, until));
    }
}

impl Inbox {
    /// Calls `take` with each batch and the timestamp up to which all events have arrived.
    pub fn serve(self, mut take: impl FnMut(&mut Batch, u64)) {
        for (mut batch, until) in self.batches {
            let bytes = batch.bytes();
            take(&mut batch, until);
            self.backlog.fetch_sub(bytes, Relaxed);
            batch.clear();
            let _ = self.spares.try_send(batch);
        }
    }
}

/// The drain thread's interface to a [`Source`] and the clock, so that tests can mock them.
pub trait EventSource {
    fn now(&self) -> u64;
    fn wait(&mut self, time: Duration, stop: BorrowedFd<'_>) -> bool;
    fn drain(&mut self, time: u64, batch: &mut Batch) -> u64;
    fn rescan(&mut self, until: u64, batch: &mut Batch);
    fn follow_hotplug(&mut self, batch: &mut Batch);
    fn stop(self, batch: &mut Batch, send: impl FnMut(&mut Batch, u64)) -> u64;
}

impl EventSource for Source {
    fn now(&self) -> u64 {
        now()
    }

    fn wait(&mut self, time: Duration, stop: BorrowedFd<'_>) -> bool {
        Source::wait(self, time, stop)
    }

    fn drain(&mut self, time: u64, batch: &mut Batch) -> u64 {
        Source::drain(self, time, batch)
    }

    fn rescan(&mut self, until: u64, batch: &mut Batch) {
        Source::rescan(self, until, batch);
    }

    fn follow_hotplug(&mut self, batch: &mut Batch) {
        Source::follow_hotplug(self, batch);
    }

    fn stop(self, batch: &mut Batch, send: impl FnMut(&mut Batch, u64)) -> u64 {
        Source::stop(self, batch, send)
    }
}

/// Drains until `stop` becomes readable. `batch` holds the start-up events.
pub fn run(
    mut source: impl EventSource,
    mut batch: Batch,
    stop: &PipeReader,
    outbox: &Outbox,
    batch_time: Duration,
) {
    let slack = batch_time / 2;
    let batch_time = batch_time.as_nanos() as u64;
    let mut time = source.now();
    let mut due = time + batch_time;
    let mut unmaps = UnmapWatcher::default();
    let mut mappings = unmaps.follow(&mut batch, 0, time);
    // The slack lets a ring's wake-up come first, which saves a timer wake-up.
    while source.wait(Duration::from_nanos(due - time) + slack, stop.as_fd()) {
        time = source.now();
        let first_new = batch.events.len();
        let until = source.drain(time, &mut batch);
        mappings += unmaps.follow(&mut batch, first_new, until);
        source.rescan(until, &mut batch);
        let is_full = batch.bytes() >= BATCH_BYTES || mappings >= BATCH_MAPPINGS;
        if time >= due || is_full || batch.lacks_tables {
            outbox.send(&mut batch, until);
            mappings = 0;
        }
        if time >= due {
            source.follow_hotplug(&mut batch);
            unmaps.check(source.now());
            due = time + batch_time;
        }
    }
    let end = source.stop(&mut batch, |batch, until| outbox.send(batch, until));
    outbox.send(&mut batch, end);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::event::{Cause, EventData};
    use crate::pipeline::testing::{map_code, sample};
    use crate::record::testing::{MS, Script};

    fn add_samples(batch: &mut Batch, count: usize) {
        for _ in 0..count {
            sample(batch, 0, 1, Cause::Count(1), &[1]);
        }
    }

    /// Returns the send time in milliseconds and the event count of each batch.
    fn batches(script: Script) -> Vec<(u64, usize)> {
        let (outbox, inbox) = queue();
        let (stop, _writer) = std::io::pipe().unwrap();
        run(script, Batch::default(), &stop, &outbox, BATCH_TIME);
        drop(outbox);
        let mut batches = Vec::new();
        inbox.serve(|batch, until| batches.push((until / MS, batch.events.len())));
        batches
    }

    #[test]
    fn a_batch_is_sent_at_the_first_wake_up_after_its_time_or_else_by_a_timeout() {
        let mut script = Script::ending_at(1000 * MS);
        for time in [90, 180, 270, 360, 900] {
            script.at(time * MS, |batch| add_samples(batch, 1));
        }
        assert_eq!(batches(script), [(270, 3), (570, 1), (870, 0), (1000, 1)]);
    }

    #[test]
    fn a_batch_goes_early_if_it_is_large_or_holds_many_files_or_lacks_tables() {
        let mut script = Script::ending_at(100 * MS);
        script.at(10 * MS, |batch| batch.words.resize(BATCH_BYTES / 8 - 1, 0));
        script.at(20 * MS, |batch| batch.words.push(0));
        for (time, count) in [(30, BATCH_MAPPINGS - 1), (40, 1), (50, 1)] {
            script.at(time * MS, move |batch| {
                (0..count).for_each(|_| map_code(batch, 0, 1));
            });
        }
        script.at(60 * MS, |batch| batch.lacks_tables = true);
        let expected = [(20, 0), (40, BATCH_MAPPINGS), (60, 1), (100, 0)];
        assert_eq!(batches(script), expected);
    }

    #[test]
    fn a_backlog_costs_only_samples_which_are_counted_and_ends_when_it_is_served() {
        let (mut outbox, inbox) = queue();
        outbox.max_backlog = 0;
        let send = |outbox: &Outbox, samples| {
            let mut batch = Batch::default();
            add_samples(&mut batch, samples);
            batch.push(0, 1, 1, EventData::Exit);
            outbox.send(&mut batch, 0);
        };
        send(&outbox, 3);
        send(&outbox, 5);
        let backlog = outbox.backlog.clone();
        drop(outbox);
        let mut seen = Vec::new();
        inbox.serve(|batch, _| seen.push((batch.events.len(), batch.losses.backlog)));
        assert_eq!(seen, [(4, 0), (1, 5)]);
        assert_eq!(backlog.load(Relaxed), 0);
    }

    #[test]
    fn a_batch_that_is_used_again_has_nothing_of_its_last_use() {
        let (outbox, inbox) = queue();
        let mut batch = Batch::default();
        add_samples(&mut batch, 3);
        batch.losses.overrun = 1;
        batch.usage.cpu_ns = 1;
        batch.lacks_tables = true;
        outbox.send(&mut batch, 0);
        drop(outbox.batches);
        inbox.serve(|_, _| {});
        let spare = outbox.spares.try_recv().unwrap();
        assert_eq!((spare.bytes(), spare.lacks_tables), (0, false));
        assert_eq!((spare.losses, spare.usage), Default::default());
    }
}
