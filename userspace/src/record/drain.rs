//! The thread that empties the rings, and hands batches on to the pipeline thread.

use std::io::PipeReader;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::Duration;

use super::source::{Source, memory, now};
use super::unmaps::UnmapWatcher;
use crate::pipeline::event::Batch;

/// A batch is handed on when it is this old or this large.
pub const BATCH_TIME: Duration = Duration::from_millis(200);
const BATCH_BYTES: usize = 1 << 20;
/// Or when it has this many mappings, each of which may hold a file open.
const BATCH_MAPPINGS: usize = 128;
/// While more than this waits in the queue, samples are counted as lost. Where memory is short,
/// the limit is [`memory::heap_budget`].
const MAX_BACKLOG_BYTES: usize = 256 << 20;

/// The drain's end of the queue.
pub struct Outbox {
    batches: Sender<(Batch, u64)>,
    /// Batches that are done with. New memory would cost a page fault for every few samples.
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
        // The other thread is gone only if it has panicked, which joining it will show.
        let _ = self.batches.send((batch, until));
    }
}

impl Inbox {
    /// Gives `take` each batch, and the time up to which all events have now come.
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

/// Drains until the other end of `stop` is closed. `batch` holds the events so far.
pub fn run(
    mut source: Source,
    mut batch: Batch,
    stop: &PipeReader,
    outbox: &Outbox,
    batch_time: Duration,
) {
    let slack = batch_time / 2;
    let batch_time = batch_time.as_nanos() as u64;
    let mut time = now();
    let mut due = time + batch_time;
    let mut unmaps = UnmapWatcher::default();
    let mut mappings = unmaps.follow(&mut batch, 0, time);
    // The slack lets a wake-up by a ring come first, and so spares one by the clock.
    while source.wait(Duration::from_nanos(due - time) + slack, stop.as_fd()) {
        time = now();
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
            unmaps.check(now());
            due = time + batch_time;
        }
    }
    let end = source.stop(&mut batch, |batch, until| outbox.send(batch, until));
    outbox.send(&mut batch, end);
}
