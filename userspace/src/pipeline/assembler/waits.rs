//! Holds a thread's sample from when it leaves the CPU until it is known for how long.
//!
//! Times here are whole microseconds of the events' clock. Rounding the times, and not their
//! differences, makes the pieces of a wait add up to the whole exactly.

use rustc_hash::FxHashMap;

use super::stacks::Stacks;
use crate::profile::{Info, PREEMPTED, SLEEPING, Sample, Unit};

struct Wait {
    /// The start of the part that is not in a profile yet.
    since: u64,
    /// The start of the whole, within the recording.
    began: u64,
    preempted: bool,
    has_waker: bool,
    sample: Sample,
}

/// The event whose samples are added to the waits, to give wall-clock time.
#[derive(Clone, Copy)]
struct Clock {
    event: u8,
    period: u64,
}

/// What a thread's samples of the clock and its ended waits add up to.
#[derive(Default)]
struct Account {
    total: u64,
    last_wait: u64,
}

pub struct Waits {
    /// By thread id.
    open: FxHashMap<u32, Wait>,
    /// Present if both CPU time and waits are recorded.
    clock: Option<Clock>,
    accounts: FxHashMap<u32, Account>,
    /// When the recording began. Cuts do not move it.
    origin: u64,
}

impl Waits {
    pub fn new(info: &Info, origin: u64) -> Self {
        let has_waits = info.events.iter().any(|it| it.unit == Unit::Microseconds);
        let clock = (0..).zip(&info.events).find_map(|(event, kind)| {
            let period = kind.period_ns.filter(|_| &*kind.name == "cpu")?;
            let period = period.div_ceil(1000);
            Some(Clock { event, period })
        });
        Self {
            open: FxHashMap::default(),
            clock: clock.filter(|_| has_waits),
            accounts: FxHashMap::default(),
            origin,
        }
    }

    /// Takes note of a sample of a thread that runs.
    #[inline]
    pub fn note_running(&mut self, tid: u32, event: u8) {
        if let Some(clock) = self.clock.filter(|clock| clock.event == event) {
            self.add_period(tid, clock.period);
        }
    }

    #[inline(never)]
    fn add_period(&mut self, tid: u32, period: u64) {
        self.accounts.entry(tid).or_default().total += period;
    }

    pub fn begin(&mut self, tid: u32, since: u64, sample: Sample) {
        let wait = Wait {
            since,
            began: since.max(self.origin),
            preempted: false,
            has_waker: false,
            sample,
        };
        self.open.insert(tid, wait);
    }

    /// The thread has left the CPU, on which it still was while its sample was written.
    pub fn switch_out(&mut self, tid: u32, now: u64, preempted: bool) {
        let start = now + self.overlap(tid, now);
        if let Some(wait) = self.open.get_mut(&tid) {
            wait.preempted = preempted;
            wait.since = wait.since.max(start);
            wait.began = wait.began.max(start);
        }
    }

    /// How much of the wait that begins now has been counted as CPU time already.
    ///
    /// The clock runs on through a context switch, which the records of switches count as a part of
    /// the wait. For threads that take turns that is several percent of their time. So a thread
    /// that has been given more time than has passed pays it back, but only a little with each wait:
    /// most of such a surplus is the chance of sampling, and must not shorten a stall.
    fn overlap(&self, tid: u32, now: u64) -> u64 {
        let Some((clock, account)) = self.clock.zip(self.accounts.get(&tid)) else {
            return 0;
        };
        // Room is kept for the samples that come before a few more waits have paid for them.
        let reserve = 2 * clock.period;
        let surplus = (self.origin + account.total + reserve).saturating_sub(now);
        surplus.min(account.last_wait / 2).min(clock.period / 4)
    }

    /// Whether the thread sleeps, and is not known to have been woken.
    pub fn awaits_waker(&self, tid: u32) -> bool {
        let wait = self.open.get(&tid);
        wait.is_some_and(|wait| !wait.preempted && !wait.has_waker)
    }

    /// Notes that the thread was woken, and returns when within its wait.
    pub fn wake(&mut self, tid: u32, now: u64) -> Option<u64> {
        let wait = self.open.get_mut(&tid)?;
        wait.has_waker = true;
        Some(now.max(wait.since))
    }

    /// Adds the thread's wait to the profile that began at `start`.
    pub fn end(&mut self, tid: u32, now: u64, start: u64, stacks: &mut Stacks) {
        let Some(mut wait) = self.open.remove(&tid) else {
            return;
        };
        wait.record(now, start, stacks);
        if self.clock.is_some() {
            let account = self.accounts.entry(tid).or_default();
            account.last_wait = now.saturating_sub(wait.began);
            account.total += account.last_wait;
        }
    }

    /// Adds what has passed of every wait, so that a long one shows before it ends.
    pub fn record_so_far(&mut self, now: u64, start: u64, stacks: &mut Stacks) {
        for wait in self.open.values_mut() {
            wait.record(now, start, stacks);
            wait.since = wait.since.max(now);
        }
    }

    /// Drops the wait of a thread that has ended, if the record of its waking was lost.
    pub fn forget(&mut self, tid: u32) {
        self.open.remove(&tid);
        self.accounts.remove(&tid);
    }

    pub fn clear(&mut self) {
        self.open.clear();
        self.accounts.clear();
    }

    pub fn samples(&mut self) -> impl Iterator<Item = &mut Sample> {
        self.open.values_mut().map(|wait| &mut wait.sample)
    }
}

impl Wait {
    fn record(&mut self, now: u64, start: u64, stacks: &mut Stacks) {
        let since = self.since.max(start);
        if now > since {
            let label = if self.preempted { PREEMPTED } else { SLEEPING };
            let sample = Sample {
                time: since - start,
                weight: now - since,
                stack: stacks.with_label(self.sample.stack, label),
                ..self.sample
            };
            stacks.builder.profile.samples.push(sample);
            // Any further piece is of the same wait.
            self.sample.count = 0;
        }
    }
}
