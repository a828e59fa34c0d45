//! Adds Python frames to the perf backend's samples, without stopping or signalling the target.
//!
//! An interpreter keeps its frames on the heap, so they must be read before the thread runs on. A
//! *holder* thread on the sample's CPU preempts it and reads them, and the [`SwitchLog`] then shows
//! whether that read is exact.
//!
//! None of this exists until an interpreter is found. Each CPU is then in one of these states:
//!
//! ```text
//!        a new interpreter            a Python sample
//! Quiet ------------------> Watched ------------------> Held
//!   ^       or a Python sample  |                         |
//!   `---------------------------+-------------------------'  many samples, and none of Python
//! ```
//!
//! `O_ASYNC` makes each sample of a watched CPU wake the drain thread, and each of a held CPU its
//! holder. Unlike a ring's watermark, it can be changed while the counters run.

mod holder;
mod proof;
mod signal_thread;
mod switch_log;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use holder::{HeldEvent, Holder, Read};
use proof::{Hold, Sampled, Verdict};
use rustc_hash::FxHashMap;
use signal_thread::{OCCURRENCE, PERIODIC, SignalThread};
pub use switch_log::SwitchLog;

use super::interpreters::{FrameReader, Interpreters};
use super::perf::PerfSampler;
use super::perf::rings::CpuRing;
use super::target_scope::TargetScope;
use crate::pipeline::event::{Batch, Cause, Event, EventData, RuntimeEnd, RuntimeSpan};
use crate::profile::ReadFailure;
use crate::record::host::clock::{SECOND, now};
use crate::record::settings::{EventType, Settings};
use crate::sys::sched;

/// Samples without a Python thread after which a watched CPU, and a held CPU, become quiet.
const WATCHED_SAMPLES: u64 = 16;
const HELD_SAMPLES: u64 = 10_000;
/// A system-wide recording also stops holding after this long without any Python sample.
const SYSTEM_WIDE_IDLE_NS: u64 = 60 * SECOND;
/// Prefixes of the tracepoints that may signal. Others, such as `ipi:ipi_exit`, can fire in the
/// IRQ that sends the signal, which would then never end.
const SAFE_TRACEPOINTS: [&str; 3] = ["syscalls:", "raw_syscalls:", "sched:sched_switch"];
/// A drain waits this long, and at most this often, for the reads that are in progress.
const READ_WAIT: Duration = Duration::from_micros(30);
const READ_WAITS: usize = 3;

#[derive(Default)]
enum CpuState {
    #[default]
    Quiet,
    Watched,
    /// The holder, and the timestamp from which samples signal it.
    Held(Holder, u64),
    Failed(ReadFailure),
}

#[derive(Default)]
struct Cpu {
    state: CpuState,
    /// The ring's sample count at which the CPU becomes quiet.
    quiet_at: u64,
    has_python_sample: bool,
}

impl Cpu {
    fn hold(&self) -> Result<Hold, ReadFailure> {
        match self.state {
            CpuState::Held(Holder { preemption, .. }, since) => Ok(Hold { preemption, since }),
            CpuState::Failed(cause) => Err(cause),
            CpuState::Quiet | CpuState::Watched => Err(ReadFailure::Starting),
        }
    }
}

pub struct Holding {
    interpreters: Arc<Interpreters>,
    events: Vec<HeldEvent>,
    all_cpus: Vec<u16>,
    is_system_wide: bool,
    /// Whether an interpreter was found since the CPUs were last updated.
    has_new_interpreter: bool,
    /// When an interpreter was last found or sampled.
    last_active: u64,
    cpus: FxHashMap<u16, Cpu>,
    log: Option<SwitchLog>,
    /// Receives the signals of watched CPUs, and wakes the drain thread.
    relay: Option<SignalThread>,
    /// The reads for samples that have not been drained yet.
    reads: Vec<Read>,
    /// Reads the threads that went to sleep unseen by a holder.
    reader: Option<FrameReader>,
}

impl Holding {
    pub fn new(
        settings: &Settings,
        scope: &TargetScope,
        sampler: &PerfSampler,
        interpreters: Arc<Interpreters>,
    ) -> Self {
        let events = settings.events.iter().enumerate().map(|(index, event)| {
            let signal = if event.is_hardware() || settings.counter(event, 1.0).is_clock() {
                Some(PERIODIC)
            } else {
                let is_safe = SAFE_TRACEPOINTS.iter().any(|it| event.name.starts_with(it));
                (is_safe || !event.is_tracepoint()).then_some(OCCURRENCE)
            };
            HeldEvent {
                layout: sampler.rings.sample_layout(index),
                signal,
                is_wait: event.event_type == EventType::OffCpu,
            }
        });
        let mut holding = Self {
            interpreters,
            events: events.collect(),
            all_cpus: scope.all_cpus.clone(),
            is_system_wide: scope.is_per_cpu(),
            has_new_interpreter: false,
            last_active: 0,
            cpus: FxHashMap::default(),
            log: None,
            relay: None,
            reads: Vec::new(),
            reader: None,
        };
        holding.cover_processes();
        holding
    }

    fn records_waits(&self) -> bool {
        self.events.iter().any(|event| event.is_wait)
    }

    /// Starts to log the context switches of the interpreters that have been found.
    fn cover_processes(&mut self) {
        let mut processes = self.interpreters.all();
        processes.retain(|process| process.denial.get().is_none());
        if processes.is_empty() || self.events.iter().all(|event| event.signal.is_none()) {
            return;
        }
        self.has_new_interpreter = true;
        if self.log.is_none() {
            self.log = SwitchLog::open(&self.all_cpus, self.is_system_wide).ok();
        }
        for process in processes {
            let outcome = match &mut self.log {
                Some(log) => log.cover(process.layout.pid).map_err(|error| error.kind()),
                None => Err(std::io::ErrorKind::OutOfMemory),
            };
            if let Err(kind) = outcome {
                process.denial.get_or_init(|| match kind {
                    std::io::ErrorKind::PermissionDenied => ReadFailure::Denied,
                    _ => ReadFailure::Resources,
                });
            }
        }
    }

    /// Moves each CPU to its next state. Call it before each `poll`.
    pub fn update(&mut self, rings: &mut [CpuRing]) {
        let has_sample = self.cpus.values().any(|cpu| cpu.has_python_sample);
        if self.interpreters.take_news() || has_sample && self.log.is_none() {
            self.cover_processes();
        }
        let is_active = |cpu: &Cpu| matches!(cpu.state, CpuState::Watched | CpuState::Held(..));
        if self.log.is_none() && !self.cpus.values().any(is_active) {
            return;
        }
        if has_sample || self.has_new_interpreter {
            self.last_active = now();
        }
        let is_idle = self.is_system_wide && now() > self.last_active + SYSTEM_WIDE_IDLE_NS;
        if is_idle || self.log.is_none() {
            self.cpus.values_mut().for_each(|cpu| cpu.quiet_at = 0);
        }
        if self.relay.is_none() {
            let interpreters = self.interpreters.clone();
            self.relay = SignalThread::start("sysprof-relay".into(), move || {
                sched::wait_for_signal(&(PERIODIC | OCCURRENCE), None);
                interpreters.wake_drain();
            });
        }
        for ring in rings.iter_mut().filter(|ring| !ring.is_draining) {
            self.update_cpu(ring);
        }
        self.has_new_interpreter = false;
        // A system-wide log slows down every context switch. A wait needs it from its start.
        if self.is_system_wide && !self.records_waits() && !self.cpus.values().any(is_active) {
            self.log = None;
        }
    }

    fn update_cpu(&mut self, ring: &mut CpuRing) {
        let cpu = self.cpus.entry(ring.cpu).or_default();
        let has_python_sample = std::mem::take(&mut cpu.has_python_sample);
        if has_python_sample {
            cpu.quiet_at = ring.n_samples + HELD_SAMPLES;
        } else if self.has_new_interpreter {
            cpu.quiet_at = cpu.quiet_at.max(ring.n_samples + WATCHED_SAMPLES);
        }
        let is_wanted = ring.n_samples < cpu.quiet_at;
        let mut signal = |tid: Option<u32>| {
            ring.signal_samples(tid, |index| self.events[usize::from(index)].signal);
        };
        match cpu.state {
            CpuState::Quiet | CpuState::Watched if has_python_sample => {
                let by_id = ring
                    .ids
                    .iter()
                    .map(|(&id, &it)| (id, self.events[usize::from(it)]));
                let interpreters = self.interpreters.clone();
                let holder = Holder::start(
                    ring.cpu,
                    ring.ring.observer(),
                    by_id.collect(),
                    interpreters,
                );
                let tid = holder.as_ref().ok().map(|holder| holder.thread.tid);
                ring.signal_samples(tid, |index| self.events[usize::from(index)].signal);
                cpu.state = holder.map_or_else(CpuState::Failed, |it| CpuState::Held(it, now()));
            }
            CpuState::Quiet if is_wanted => {
                signal(self.relay.as_ref().map(|relay| relay.tid));
                cpu.state = CpuState::Watched;
            }
            CpuState::Watched | CpuState::Held(..) if !is_wanted => {
                signal(None);
                cpu.state = CpuState::Quiet;
            }
            _ => {}
        }
    }

    /// Forgets the CPUs whose counters hotplug has replaced.
    pub fn handle_hotplug(&mut self, changed_cpus: &[u16]) {
        self.cpus.retain(|cpu, _| !changed_cpus.contains(cpu));
        if self.is_system_wide && !changed_cpus.is_empty() {
            self.log = None;
            self.cover_processes();
        }
    }

    /// Returns the fds that the drain thread must poll, in place of the signalling rings' own.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let log = self.log.iter().flat_map(SwitchLog::fds);
        log.chain([self.interpreters.wake_fd()])
    }

    /// Returns whether a holder has to wake the drain thread. A real-time thread can starve it.
    pub fn is_holding(&self) -> bool {
        self.cpus.values().any(|cpu| cpu.hold().is_ok())
    }

    fn holder_of(&self, cpu: u16) -> Option<&Holder> {
        match &self.cpus.get(&cpu)?.state {
            CpuState::Held(holder, _) => Some(holder),
            _ => None,
        }
    }

    /// Waits briefly for the reads of the samples that are in the rings. Call it before a drain.
    pub fn await_reads(&self, rings: &[CpuRing]) {
        let held = rings
            .iter()
            .filter(|ring| ring.is_signalling && !ring.is_draining);
        let held = held.filter_map(|ring| Some((self.holder_of(ring.cpu)?, ring.ring.unread())));
        let mut pending: Vec<_> = held.collect();
        for _ in 0..READ_WAITS {
            pending.retain(|(holder, unread)| holder.is_behind(unread));
            if pending.is_empty() {
                break;
            }
            std::thread::sleep(READ_WAIT);
        }
    }

    pub fn observe(&mut self, side_band: &[Event]) {
        if let Some(log) = &mut self.log {
            log.observe(side_band);
        }
    }

    /// Gives the Python samples from `first` on their frames, or the reason why they have none.
    /// No later sample has a timestamp up to `until`.
    pub fn attach(&mut self, batch: &mut Batch, first: usize, until: u64) {
        if self.log.is_none() && self.interpreters.is_empty() {
            return;
        }
        for cpu in self.cpus.values() {
            if let CpuState::Held(holder, _) = &cpu.state {
                holder.take_reads(&mut self.reads, &mut batch.python_code);
            }
        }
        self.sync_log();
        if self.records_waits() && self.read_sleepers(batch, first) {
            self.sync_log();
        }
        let no_switches = Default::default();
        let switches = self.log.as_ref().map_or(&no_switches, |log| &log.switches);
        let words = &mut batch.words;
        let is_own_preemption = |event: &mut Event| {
            let EventData::Sample(raw) = &mut event.data else {
                return false;
            };
            let process = self.interpreters.process(event.pid);
            let Some(process) = process.filter(|_| !matches!(raw.cause, Cause::Wake { .. })) else {
                return false;
            };
            let signal = self.events[usize::from(raw.event)].signal;
            let failure = process.denial.get().copied();
            if let Some(cause) = failure.or(signal.is_none().then_some(ReadFailure::Tracepoint)) {
                raw.runtime.end = RuntimeEnd::Unknown(cause);
                return false;
            }
            let cpu = self.cpus.entry(raw.cpu).or_default();
            cpu.has_python_sample = true;
            let sample = Sampled {
                tid: event.tid,
                time: event.time,
                is_wait: matches!(raw.cause, Cause::Switch),
                in_kernel: raw.in_kernel,
                is_periodic: signal == Some(PERIODIC),
                is_covered: self
                    .log
                    .as_ref()
                    .is_some_and(|it| it.covers(event.pid, event.time)),
            };
            let hold = cpu.hold().map(|hold| Hold {
                since: hold.since.max(process.found_at),
                ..hold
            });
            match proof::judge(sample, hold, (&self.reads, switches), sched::is_real_time) {
                Verdict::Exact(Read { frames, .. }) => {
                    raw.runtime = RuntimeSpan::append(words, &frames.words, frames.end);
                }
                Verdict::Refused(cause) => raw.runtime.end = RuntimeEnd::Unknown(cause),
                Verdict::OwnPreemption => return true,
            }
            false
        };
        batch
            .events
            .extract_if(first.., is_own_preemption)
            .for_each(drop);
        self.reads.retain(|read| read.interval.start > until);
        if let Some(log) = &mut self.log {
            log.switches.records.retain(|switch| switch.time > until);
        }
    }

    /// Brings the log up to date with the reads taken so far.
    fn sync_log(&mut self) {
        self.reads
            .sort_by_key(|read| (read.tid, read.interval.start));
        if let Some(log) = &mut self.log {
            log.drain();
        }
    }

    /// Reads the threads that are still in a wait for which no holder has read them. Returns
    /// whether there were any.
    fn read_sleepers(&mut self, batch: &mut Batch, first: usize) -> bool {
        let Some(log) = &self.log else {
            return false;
        };
        let n_reads = self.reads.len();
        for &Event {
            time,
            pid,
            tid,
            ref data,
        } in &batch.events[first..]
        {
            // A wait that begins outside the kernel has no stack yet, and is read along with that.
            let is_wait = matches!(data, EventData::Sample(raw)
                if matches!(raw.cause, Cause::Switch) && raw.in_kernel);
            let is_asleep = || {
                log.switches
                    .after(tid, time)
                    .is_some_and(|it| it.interval.end == u64::MAX)
            };
            let is_read = || {
                self.reads
                    .iter()
                    .any(|it| it.tid == tid && it.interval.start >= time)
            };
            if is_wait
                && is_asleep()
                && let Some(process) = self.interpreters.process(pid)
                && !is_read()
            {
                let reader = self.reader.get_or_insert_with(FrameReader::new);
                let began = now();
                let frames = reader.read(&process, tid, |_| {});
                batch.python_code.append(&mut reader.descriptions);
                self.reads.push(Read {
                    tid,
                    interval: began..now(),
                    frames,
                    same_stack_from: u64::MAX,
                    listening_from: u64::MAX,
                    woken_at: 0,
                });
            }
        }
        self.reads.len() > n_reads
    }
}
