//! A holder: a thread that is pinned to one CPU, and reads the frames of each Python thread that is
//! sampled there. The sample's own IRQ wakes it, so it preempts that thread.
//!
//! It only looks at the ring. The drain thread consumes the samples, and judges each read.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, gettid};
use rustc_hash::FxHashMap;

use super::signal_thread::{OCCURRENCE, PERIODIC, SignalThread};
use crate::pipeline::perf_record::RecordLayout;
use crate::profile::ReadFailure;
use crate::record::host::clock::now;
use crate::record::source::interpreters::{FrameReader, Frames, Interpreters, RemoteMemory};
use crate::sys::perf::{Header, RingObserver, abi};
use crate::sys::sched::{self, Preemption};

/// How long a holder ignores a signal that it caused itself, which would wake it for ever.
const BACKOFF: Duration = Duration::from_millis(1);
/// A full ring drops the holder's own samples, but they still signal it. So it also backs off
/// after this many wake-ups in a row without a new record.
const MAX_EMPTY_WAKE_UPS: u32 = 3;
/// Words copied from the start of a sample: enough for the callchain, registers and `PROBE_WORDS`.
const PREFIX_WORDS: usize = 320;
/// Words at the stack pointer that are compared with the sample's stack copy.
const PROBE_WORDS: usize = 64;

/// What a holder needs to know about a perf event.
#[derive(Clone, Copy)]
pub struct HeldEvent {
    pub layout: RecordLayout,
    /// `None` if sending a signal may cause another sample of this event.
    pub signal: Option<Signal>,
    pub is_wait: bool,
}

/// One read of a thread's frames, which may or may not be exact.
pub struct Read {
    pub tid: u32,
    pub interval: Range<u64>,
    pub frames: Frames,
    /// The thread's native stack was as in its samples from this timestamp on.
    pub same_stack_from: u64,
    /// Any sample on this CPU from this timestamp on woke the holder. `u64::MAX` if not known.
    pub listening_from: u64,
    /// The timestamp of the sample that woke the holder.
    pub woken_at: u64,
}

/// The reads that the drain thread has not taken yet, and their code objects.
#[derive(Default)]
struct Outbox {
    reads: Vec<Read>,
    descriptions: Vec<u64>,
}

#[derive(Default)]
struct Shared {
    outbox: Mutex<Outbox>,
    /// The ring position up to which the outbox has every read.
    position: AtomicU64,
}

pub struct Holder {
    pub thread: SignalThread,
    pub preemption: Preemption,
    shared: Arc<Shared>,
}

impl Holder {
    /// `events` is keyed by the counters' perf IDs.
    pub fn start(
        cpu: u16,
        ring: RingObserver,
        events: FxHashMap<u64, HeldEvent>,
        interpreters: Arc<Interpreters>,
    ) -> Result<Self, ReadFailure> {
        let shared = Arc::<Shared>::default();
        let mut worker = Worker {
            ring,
            events,
            interpreters,
            shared: shared.clone(),
            reader: FrameReader::new(),
            samples: Vec::new(),
            signals: PERIODIC | OCCURRENCE,
            own_tid: None,
            n_empty_wake_ups: 0,
        };
        let thread = SignalThread::start(format!("sysprof-hold{cpu}"), move || worker.step());
        let thread = thread.ok_or(ReadFailure::Resources)?;
        let mut cpus = CpuSet::new();
        let pin = cpus
            .set(cpu.into())
            .and_then(|()| sched_setaffinity(Pid::from_raw(thread.tid as i32), &cpus));
        pin.map_err(|_| ReadFailure::Cpuset)?;
        Ok(Self {
            preemption: sched::prefer_on_wake_up(thread.tid),
            thread,
            shared,
        })
    }

    /// Returns whether the holder has yet to read for a sample among the ring's `unread` positions.
    pub fn is_behind(&self, unread: &Range<u64>) -> bool {
        self.shared.position.load(Acquire).max(unread.start) < unread.end
    }

    pub fn take_reads(&self, reads: &mut Vec<Read>, descriptions: &mut Vec<u64>) {
        let mut outbox = self.shared.outbox.lock().expect("a holder does not panic");
        reads.append(&mut outbox.reads);
        descriptions.append(&mut outbox.descriptions);
    }
}

/// A sample that the holder has not handled yet.
struct NewSample {
    pid: u32,
    tid: u32,
    time: u64,
    sp: u64,
    /// The start of the stack copy. Empty for a wait: other threads may write to a blocked stack.
    probe: Vec<u64>,
}

impl NewSample {
    fn has_same_stack(&self, memory: &mut RemoteMemory<'_>) -> bool {
        let mut is_same = true;
        let compare = |&copied: &u64, word| is_same &= copied == word;
        memory.read(self.sp, &self.probe, compare) == self.probe.len() && is_same
    }
}

struct Worker {
    ring: RingObserver,
    events: FxHashMap<u64, HeldEvent>,
    interpreters: Arc<Interpreters>,
    shared: Arc<Shared>,
    reader: FrameReader,
    samples: Vec<NewSample>,
    /// The signals to wait for next.
    signals: SigSet,
    own_tid: Option<u32>,
    n_empty_wake_ups: u32,
}

impl Worker {
    fn step(&mut self) {
        let is_backing_off = self.signals != PERIODIC | OCCURRENCE;
        let listening_from = if is_backing_off { u64::MAX } else { now() };
        sched::wait_for_signal(&self.signals, is_backing_off.then_some(BACKOFF));
        self.signals = PERIODIC | OCCURRENCE;
        let position = self.ring.position();
        let is_filling = self.find_samples();
        let is_empty = position == self.ring.position() && !is_backing_off;
        self.n_empty_wake_ups = if is_empty {
            self.n_empty_wake_ups + 1
        } else {
            0
        };
        if self.n_empty_wake_ups >= MAX_EMPTY_WAKE_UPS {
            self.signals = SigSet::empty();
        }
        self.read_threads(listening_from);
        self.shared.position.store(self.ring.position(), Release);
        if is_filling {
            self.interpreters.wake_drain();
        }
    }

    /// Collects the ring's new samples, and backs off from the signals that the holder's own
    /// samples cause. Returns whether the ring needs draining.
    fn find_samples(&mut self) -> bool {
        let own_tid = *self.own_tid.get_or_insert_with(|| gettid().as_raw() as u32);
        self.samples.clear();
        self.ring.visit_new::<PREFIX_WORDS>(|prefix, last_word| {
            let is_sample = Header::of(prefix[0]).kind == abi::PERF_RECORD_SAMPLE;
            let event = prefix
                .get(1)
                .filter(|_| is_sample)
                .and_then(|id| self.events.get(id));
            let Some((event, (sample, stack))) =
                event.and_then(|it| Some((it, it.layout.sample_before_stack(prefix)?)))
            else {
                return;
            };
            if sample.tid == own_tid {
                return event
                    .signal
                    .into_iter()
                    .for_each(|it| self.signals.remove(it));
            }
            // The stack copy is between its size and the number of valid bytes.
            let probe = stack
                .iter()
                .skip(1)
                .take(PROBE_WORDS.min(last_word as usize / 8));
            let sp = sample.stack_pointer().filter(|_| !event.is_wait);
            self.samples.push(NewSample {
                pid: sample.pid,
                tid: sample.tid,
                time: sample.time,
                sp: sp.unwrap_or(0),
                probe: probe.filter(|_| sp.is_some()).copied().collect(),
            });
        })
    }

    /// Reads each sampled Python thread once.
    fn read_threads(&mut self, listening_from: u64) {
        let woken_at = self.samples.first().map_or(0, |sample| sample.time);
        self.samples.sort_by_key(|sample| sample.tid);
        for samples in self.samples.chunk_by(|a, b| a.tid == b.tid) {
            let NewSample { pid, tid, .. } = samples[0];
            let Some(process) = self.interpreters.process(pid) else {
                continue;
            };
            let began = now();
            let mut same_stack_from = u64::MAX;
            let frames = self.reader.read(&process, tid, |memory| {
                let same = samples
                    .iter()
                    .rev()
                    .take_while(|it| it.has_same_stack(memory));
                same_stack_from = same.last().map_or(u64::MAX, |it| it.time);
            });
            let read = Read {
                tid,
                interval: began..now(),
                frames,
                same_stack_from,
                listening_from,
                woken_at,
            };
            let mut outbox = self.shared.outbox.lock().expect("the drain does not panic");
            outbox.reads.push(read);
            outbox.descriptions.append(&mut self.reader.descriptions);
        }
    }
}
