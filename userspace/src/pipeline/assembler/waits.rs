//! Measures waits (off-CPU intervals). The sample taken at a thread's switch-out is held until its
//! switch-in gives the duration.
//!
//! Timestamps are in whole microseconds. Rounding timestamps rather than durations makes the pieces
//! of a split wait add up exactly.

use rustc_hash::FxHashMap;

use super::stacks::Stacks;
use crate::profile::{EventKind, Info, PREEMPTED, SLEEPING, Sample};

struct Wait {
    /// Start of the part not yet added to a profile.
    pending_from: u64,
    /// Start of the whole wait, clamped to the start of the recording.
    began: u64,
    preempted: bool,
    has_waker: bool,
    sample: Sample,
}

/// The CPU clock event. A thread's samples of it, plus its waits, add up to wall-clock time.
#[derive(Clone, Copy)]
struct CpuClock {
    event: u8,
    period: u64,
}

/// A thread's accounted time: its CPU clock samples plus its finished waits.
#[derive(Default)]
struct ThreadTime {
    total: u64,
    last_wait: u64,
}

pub struct Waits {
    /// Waits in progress, by TID.
    in_progress: FxHashMap<u32, Wait>,
    /// Present if both CPU time and waits are recorded.
    clock: Option<CpuClock>,
    times: FxHashMap<u32, ThreadTime>,
    /// Start of the recording. It stays the same for all profiles of a continuous recording.
    recording_start: u64,
}

impl Waits {
    pub fn new(info: &Info, recording_start: u64) -> Self {
        let has_waits = info.events.iter().any(EventKind::is_interval);
        let clock = (0..).zip(&info.events).find_map(|(event, kind)| {
            let period = kind.period_ns.filter(|_| &*kind.name == "cpu")?;
            let period = period.div_ceil(1000);
            Some(CpuClock { event, period })
        });
        Self {
            in_progress: FxHashMap::default(),
            clock: clock.filter(|_| has_waits),
            times: FxHashMap::default(),
            recording_start,
        }
    }

    #[inline]
    pub fn add_cpu_sample(&mut self, tid: u32, event: u8) {
        if let Some(clock) = self.clock.filter(|clock| clock.event == event) {
            self.add_period(tid, clock.period);
        }
    }

    #[inline(never)]
    fn add_period(&mut self, tid: u32, period: u64) {
        self.times.entry(tid).or_default().total += period;
    }

    pub fn begin(&mut self, tid: u32, pending_from: u64, sample: Sample) {
        let wait = Wait {
            pending_from,
            began: pending_from.max(self.recording_start),
            preempted: false,
            has_waker: false,
            sample,
        };
        self.in_progress.insert(tid, wait);
    }

    /// Returns the sample of the thread's wait in progress.
    pub fn sample(&mut self, tid: u32) -> Option<&mut Sample> {
        Some(&mut self.in_progress.get_mut(&tid)?.sample)
    }

    /// Moves the wait's start from its sample's timestamp to the switch-out, which is a little
    /// later.
    pub fn switch_out(&mut self, tid: u32, now: u64, preempted: bool) {
        let start = now + self.overlap(tid, now);
        if let Some(wait) = self.in_progress.get_mut(&tid) {
            wait.preempted = preempted;
            wait.pending_from = wait.pending_from.max(start);
            wait.began = wait.began.max(start);
        }
    }

    /// Estimates how much of the wait that starts now has already been counted as CPU time.
    ///
    /// The CPU clock keeps running during a context switch, which the switch records count as part
    /// of the wait. For threads that switch often, that is several percent of their time. So when a
    /// thread's accounted time exceeds the elapsed time, the surplus is deducted from its waits,
    /// but only a little from each: most of it is sampling noise, and must not shorten a real
    /// stall.
    fn overlap(&self, tid: u32, now: u64) -> u64 {
        let Some((clock, time)) = self.clock.zip(self.times.get(&tid)) else {
            return 0;
        };
        // A sample adds a whole period at once, so the total can briefly be ahead of the elapsed
        // time. Leave a margin for that.
        let margin = 2 * clock.period;
        let surplus = (self.recording_start + time.total + margin).saturating_sub(now);
        surplus.min(time.last_wait / 2).min(clock.period / 4)
    }

    /// Returns whether the thread is sleeping and no wake-up has been recorded for it.
    pub fn awaits_waker(&self, tid: u32) -> bool {
        let wait = self.in_progress.get(&tid);
        wait.is_some_and(|wait| !wait.preempted && !wait.has_waker)
    }

    /// Records a wake-up, and returns its timestamp clamped to the wait.
    pub fn wake(&mut self, tid: u32, now: u64) -> Option<u64> {
        let wait = self.in_progress.get_mut(&tid)?;
        wait.has_waker = true;
        Some(now.max(wait.pending_from))
    }

    /// Ends the thread's wait, and adds it to the profile.
    pub fn end(&mut self, tid: u32, now: u64, profile_start: u64, stacks: &mut Stacks) {
        let Some(mut wait) = self.in_progress.remove(&tid) else {
            return;
        };
        wait.add_to_profile(now, profile_start, stacks);
        if self.clock.is_some() {
            let time = self.times.entry(tid).or_default();
            time.last_wait = now.saturating_sub(wait.began);
            time.total += time.last_wait;
        }
    }

    /// Adds the elapsed part of every wait, so that a long wait is visible before it ends.
    pub fn flush(&mut self, now: u64, profile_start: u64, stacks: &mut Stacks) {
        for wait in self.in_progress.values_mut() {
            wait.add_to_profile(now, profile_start, stacks);
            wait.pending_from = wait.pending_from.max(now);
        }
    }

    /// Drops an exited thread's state, including a wait whose switch-in record was lost.
    pub fn remove(&mut self, tid: u32) {
        self.in_progress.remove(&tid);
        self.times.remove(&tid);
    }

    pub fn clear(&mut self) {
        self.in_progress.clear();
        self.times.clear();
    }

    pub fn samples(&mut self) -> impl Iterator<Item = &mut Sample> {
        self.in_progress.values_mut().map(|wait| &mut wait.sample)
    }
}

impl Wait {
    fn add_to_profile(&mut self, now: u64, profile_start: u64, stacks: &mut Stacks) {
        let pending_from = self.pending_from.max(profile_start);
        if now > pending_from {
            let label = if self.preempted { PREEMPTED } else { SLEEPING };
            let sample = Sample {
                time: pending_from - profile_start,
                weight: now - pending_from,
                stack: stacks.with_pseudo(self.sample.stack, label),
                ..self.sample
            };
            stacks.builder.profile.samples.push(sample);
            // Later pieces of this wait must not count as new waits.
            self.sample.count = 0;
        }
    }
}
