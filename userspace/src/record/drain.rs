//! The drain thread, which empties the kernel's rings, and its queue to the pipeline thread.

use std::io::PipeReader;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::Duration;

use super::source::{EventSource, memory_budget};
use super::unmap_watcher::UnmapWatcher;
use crate::pipeline::event::Batch;

/// A batch is sent once it reaches this age, `BATCH_BYTES` or `BATCH_MAPPINGS`.
pub const BATCH_INTERVAL: Duration = Duration::from_millis(200);
const BATCH_BYTES: usize = 1 << 20;
/// Each mapping in a batch may hold a file open.
const BATCH_MAPPINGS: usize = 128;
/// Queue size above which samples are dropped and counted. A smaller heap budget lowers it.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

pub struct BatchSender {
    batches: Sender<(Batch, u64)>,
    /// Processed batches, for reuse. Fresh memory would cost a page fault every few samples.
    recycled: Receiver<Batch>,
    backlog: Arc<AtomicUsize>,
    max_backlog: usize,
}

pub struct BatchReceiver {
    batches: Receiver<(Batch, u64)>,
    recycled: SyncSender<Batch>,
    backlog: Arc<AtomicUsize>,
}

pub fn queue() -> (BatchSender, BatchReceiver) {
    let batches = mpsc::channel();
    let recycled = mpsc::sync_channel(4);
    let backlog = Arc::default();
    let sender = BatchSender {
        batches: batches.0,
        recycled: recycled.1,
        backlog: Arc::clone(&backlog),
        max_backlog: MAX_BACKLOG_BYTES.min(memory_budget::heap_budget()),
    };
    let receiver = BatchReceiver {
        batches: batches.1,
        recycled: recycled.0,
        backlog,
    };
    (sender, receiver)
}

impl BatchSender {
    pub fn send(&self, batch: &mut Batch, until: u64) {
        let mut batch = std::mem::replace(batch, self.recycled.try_recv().unwrap_or_default());
        if self.backlog.load(Relaxed) > self.max_backlog {
            batch.losses.backlog += batch.discard_samples() as u64;
        }
        self.backlog.fetch_add(batch.bytes(), Relaxed);
        // This fails only if the pipeline thread has panicked, which joining it will report.
        let _ = self.batches.send((batch, until));
    }
}

impl BatchReceiver {
    /// Calls `process` with each batch and the timestamp up to which all events have arrived.
    pub fn for_each(self, mut process: impl FnMut(&mut Batch, u64)) {
        for (mut batch, until) in self.batches {
            let bytes = batch.bytes();
            process(&mut batch, until);
            self.backlog.fetch_sub(bytes, Relaxed);
            batch.clear();
            let _ = self.recycled.try_send(batch);
        }
    }
}

/// Drains until `stop` becomes readable. `batch` holds the start-up events.
pub fn run(
    mut source: impl EventSource,
    mut batch: Batch,
    stop: &PipeReader,
    sender: &BatchSender,
    batch_interval: Duration,
) {
    let slack = batch_interval / 2;
    let batch_interval = batch_interval.as_nanos() as u64;
    let mut time = source.now();
    let mut due = time + batch_interval;
    let mut unmaps = UnmapWatcher::default();
    let mut mappings = unmaps.observe(&mut batch, 0, time);
    // The timeout has some slack, so that a ring usually wakes the thread first and no timer fires.
    while source.wait(Duration::from_nanos(due - time) + slack, stop.as_fd()) {
        time = source.now();
        let first_new = batch.events.len();
        let until = source.drain(time, &mut batch);
        mappings += unmaps.observe(&mut batch, first_new, until);
        source.rescan(until, &mut batch);
        let is_full = batch.bytes() >= BATCH_BYTES || mappings >= BATCH_MAPPINGS;
        if time >= due || is_full || batch.needs_tables {
            sender.send(&mut batch, until);
            mappings = 0;
        }
        if time >= due {
            source.handle_hotplug(&mut batch);
            unmaps.check(source.now());
            due = time + batch_interval;
        }
    }
    let end = source.stop(&mut batch, |batch, until| sender.send(batch, until));
    sender.send(&mut batch, end);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::event::{Cause, EventData};
    use crate::pipeline::testing::{map_code, sample};
    use crate::record::testing::{MS, ScriptedSource};

    fn add_samples(batch: &mut Batch, count: usize) {
        for _ in 0..count {
            sample(batch, 0, 1, Cause::Count(1), &[1]);
        }
    }

    /// Returns the send time in milliseconds and the event count of each batch.
    fn batches(script: ScriptedSource) -> Vec<(u64, usize)> {
        let (sender, receiver) = queue();
        let (stop, _writer) = std::io::pipe().unwrap();
        run(script, Batch::default(), &stop, &sender, BATCH_INTERVAL);
        drop(sender);
        let mut batches = Vec::new();
        receiver.for_each(|batch, until| batches.push((until / MS, batch.events.len())));
        batches
    }

    #[test]
    fn a_due_batch_is_sent_on_wake_up_or_timeout() {
        let mut script = ScriptedSource::ending_at(1000 * MS);
        for time in [90, 180, 270, 360, 900] {
            script.at(time * MS, |batch| add_samples(batch, 1));
        }
        assert_eq!(batches(script), [(270, 3), (570, 1), (870, 0), (1000, 1)]);
    }

    #[test]
    fn size_mappings_or_a_missing_unwind_table_send_a_batch_early() {
        let mut script = ScriptedSource::ending_at(100 * MS);
        script.at(10 * MS, |batch| batch.words.resize(BATCH_BYTES / 8 - 1, 0));
        script.at(20 * MS, |batch| batch.words.push(0));
        for (time, count) in [(30, BATCH_MAPPINGS - 1), (40, 1), (50, 1)] {
            script.at(time * MS, move |batch| {
                (0..count).for_each(|_| map_code(batch, 0, 1));
            });
        }
        script.at(60 * MS, |batch| batch.needs_tables = true);
        let expected = [(20, 0), (40, BATCH_MAPPINGS), (60, 1), (100, 0)];
        assert_eq!(batches(script), expected);
    }

    #[test]
    fn a_backlog_drops_only_samples_and_counts_them() {
        let (mut sender, receiver) = queue();
        sender.max_backlog = 0;
        let send = |sender: &BatchSender, samples| {
            let mut batch = Batch::default();
            add_samples(&mut batch, samples);
            batch.push(0, 1, 1, EventData::Exit);
            sender.send(&mut batch, 0);
        };
        send(&sender, 3);
        send(&sender, 5);
        let backlog = sender.backlog.clone();
        drop(sender);
        let mut seen = Vec::new();
        receiver.for_each(|batch, _| seen.push((batch.events.len(), batch.losses.backlog)));
        assert_eq!(seen, [(4, 0), (1, 5)]);
        assert_eq!(backlog.load(Relaxed), 0);
    }

    #[test]
    fn a_recycled_batch_is_empty() {
        let (sender, receiver) = queue();
        let mut batch = Batch::default();
        add_samples(&mut batch, 3);
        batch.losses.overrun = 1;
        batch.usage.cpu_ns = 1;
        batch.needs_tables = true;
        sender.send(&mut batch, 0);
        drop(sender.batches);
        receiver.for_each(|_, _| {});
        let recycled = sender.recycled.try_recv().unwrap();
        assert_eq!((recycled.bytes(), recycled.needs_tables), (0, false));
        assert_eq!((recycled.losses, recycled.usage), Default::default());
    }
}
