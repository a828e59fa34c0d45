//! Records waits (off-CPU intervals) for a user who may not sample the kernel, and so gets no
//! sample at a context switch.
//!
//! Context-switch records need no privilege, and time each wait exactly. A wait begins without a
//! stack. If its thread is still asleep at the next drain, the stack is read from `/proc`. That read
//! is used once later records prove that the thread did not run before the read ended.

use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::blocked_threads::{BlockedThreads, Snapshot};
use super::interpreters::Interpreters;
use super::target_scope::TargetScope;
use crate::pipeline::event::{Batch, Cause, Event, EventData, RawSample};
use crate::record::host::clock::now;

/// The time between drains, and so about the shortest wait that always has a stack.
pub const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The time that one drain may spend on reads, so that thousands of sleepers cannot delay the next.
const MAX_READ_NS: u64 = 2_000_000;
/// A wait's sample precedes its switch-out record by this much, as the kernel's own would. Other
/// counters' records of the same switch have slightly different timestamps.
const SAMPLE_LEAD_NS: u64 = 5000;

#[derive(Clone, Copy)]
struct Thread {
    pid: u32,
    cpu: u16,
    /// The timestamp of its last switch record.
    since: u64,
}

pub struct Sleepers {
    /// Index of the `off-cpu` event.
    event: u8,
    /// By tid, as are the next two.
    threads: FxHashMap<u32, Thread>,
    /// The sleeping threads that have not been read, and whether their wait has begun already.
    unread: FxHashMap<u32, bool>,
    /// The reads that await their proof, with the timestamps at which they ended.
    unproved: FxHashMap<u32, (u64, Snapshot)>,
    /// The time in which records may be missing, and whether the waits before it have been ended.
    gap: Option<(Range<u64>, bool)>,
}

impl Sleepers {
    pub fn new(event: u8) -> Self {
        Self {
            event,
            unread: FxHashMap::default(),
            unproved: FxHashMap::default(),
            threads: FxHashMap::default(),
            gap: None,
        }
    }

    /// Notes a time in which records may have been lost. Nothing is known of the waits in it.
    pub fn distrust(&mut self, gap: Option<Range<u64>>) {
        let Some(gap) = gap else { return };
        self.unproved.retain(|_, (ended, _)| *ended <= gap.start);
        self.gap.get_or_insert((gap.clone(), false)).0.end = gap.end;
    }

    /// Follows `side_band`, which is in timestamp order. Returns a sample without a stack for each
    /// wait that begins, and adds the reads that a switch-in proves to `proved`.
    pub fn observe(
        &mut self,
        side_band: &[Event],
        scope: &TargetScope,
        proved: &mut Vec<(u64, Snapshot)>,
    ) -> Vec<Event> {
        let mut samples = Vec::new();
        for &Event {
            time,
            pid,
            tid,
            ref data,
        } in side_band
        {
            let first = Thread {
                pid,
                cpu: scope.cpus.first().copied().unwrap_or(0),
                since: 0,
            };
            let thread = self.threads.entry(tid).or_insert(first);
            let earliest = thread.since + 1;
            match *data {
                EventData::SwitchIn => thread.since = time,
                EventData::SwitchOut { cpu, .. } => {
                    *thread = Thread {
                        pid,
                        cpu,
                        since: time,
                    }
                }
                EventData::Exit => drop(self.threads.remove(&tid)),
                _ => continue,
            }
            self.unread.remove(&tid);
            // Any other record means that the switch-in was lost.
            let is_in = matches!(data, EventData::SwitchIn);
            let read = self.unproved.remove(&tid);
            proved.extend(read.filter(|&(ended, _)| is_in && ended < time));
            if let EventData::SwitchOut { preempted, cpu } = *data
                && scope.samples(tid, cpu)
                && !self
                    .gap
                    .as_ref()
                    .is_some_and(|(gap, _)| gap.start < time && time < gap.end)
            {
                let sample = RawSample::without_frames(self.event, cpu, Cause::Switch);
                samples.push(Event {
                    time: time.saturating_sub(SAMPLE_LEAD_NS).max(earliest).min(time),
                    pid,
                    tid,
                    data: EventData::Sample(sample),
                });
                // `/proc` has no registers for a runnable thread.
                if !preempted {
                    self.unread.insert(tid, true);
                }
            }
        }
        samples
    }

    /// Adds to `proved` the reads that ended by `until`, up to which all records have been observed.
    /// Returns the events that end the waits in progress at the start of a gap.
    pub fn advance(
        &mut self,
        until: u64,
        scope: &TargetScope,
        proved: &mut Vec<(u64, Snapshot)>,
    ) -> Vec<Event> {
        let done = self.unproved.extract_if(|_, (ended, _)| *ended <= until);
        proved.extend(done.map(|(_, read)| read));
        let mut ends = Vec::new();
        if let Some((gap, has_begun)) = &mut self.gap
            && gap.start <= until
            && !std::mem::replace(has_begun, true)
        {
            ends.extend(self.threads.iter().map(|(&tid, thread)| Event {
                time: gap.start + 1,
                pid: thread.pid,
                tid,
                data: EventData::SwitchIn,
            }));
        }
        // Any thread that has not switched since the gap may be asleep.
        if let Some((gap, _)) = self.gap.take_if(|(gap, _)| gap.end <= until) {
            let unknown = (self.threads.iter())
                .filter(|&(&tid, it)| it.since < gap.end && scope.samples(tid, it.cpu));
            self.unread.extend(unknown.map(|(&tid, _)| (tid, false)));
        }
        ends
    }

    /// Reads the threads that are asleep, longest first.
    pub fn read(
        &mut self,
        reader: &mut BlockedThreads,
        interpreters: Option<&Interpreters>,
        batch: &mut Batch,
    ) {
        if self.gap.is_some() {
            return;
        }
        let deadline = now() + MAX_READ_NS;
        let with_thread = |(&tid, &has_begun)| Some((tid, has_begun, *self.threads.get(&tid)?));
        let mut sleepers: Vec<_> = self.unread.iter().filter_map(with_thread).collect();
        sleepers.sort_unstable_by_key(|(.., thread)| thread.since);
        for (tid, has_begun, thread) in sleepers.into_iter().take_while(|_| now() < deadline) {
            self.unread.remove(&tid);
            let cause = if has_begun {
                Cause::Asleep
            } else {
                Cause::Switch
            };
            let sample = RawSample::without_frames(self.event, thread.cpu, cause);
            if let Some(read) = reader.read(thread.pid, tid, sample, interpreters, batch) {
                self.unproved.insert(tid, (now(), read));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUT: EventData = EventData::SwitchOut {
        preempted: false,
        cpu: 0,
    };

    /// Returns whether a read that ends at 100 is used, given the thread's next record.
    fn is_used(next: Option<(u64, EventData)>, until: u64) -> bool {
        let (mut sleepers, mut proved) = (Sleepers::new(0), Vec::new());
        let sample = RawSample::without_frames(0, 0, Cause::Asleep);
        (sleepers.unproved).insert(1, (100, Snapshot::new(1, 1, sample)));
        let mut batch = Batch::default();
        if let Some((time, data)) = next {
            batch.push(time, 1, 1, data);
        }
        sleepers.observe(&batch.events, &TargetScope::default(), &mut proved);
        sleepers.advance(until, &TargetScope::default(), &mut proved);
        !proved.is_empty()
    }

    #[test]
    fn a_read_is_used_only_once_the_thread_is_known_to_have_slept_through_it() {
        assert!(is_used(None, 100));
        assert!(!is_used(None, 99));
        assert!(is_used(Some((101, EventData::SwitchIn)), 200));
        assert!(!is_used(Some((100, EventData::SwitchIn)), 200));
        assert!(!is_used(Some((150, OUT)), 200));
    }

    #[test]
    fn only_sampled_threads_get_waits_and_never_before_their_switch_in() {
        let scope = TargetScope {
            threads: vec![1],
            cpus: vec![0],
            ..TargetScope::default()
        };
        let mut batch = Batch::default();
        batch.push(10_000, 1, 1, OUT);
        batch.push(20_000, 1, 1, EventData::SwitchIn);
        batch.push(21_000, 1, 1, OUT);
        batch.push(22_000, 1, 2, OUT);
        let mut sleepers = Sleepers::new(0);
        let samples = sleepers.observe(&batch.events, &scope, &mut Vec::new());
        let times: Vec<u64> = samples.iter().map(|it| it.time).collect();
        assert_eq!(times, [5000, 20_001]);
        assert_eq!(sleepers.unread.len(), 1);
    }

    #[test]
    fn lost_records_end_every_wait_and_the_sleepers_are_read_again() {
        let scope = TargetScope {
            cpus: vec![0],
            ..TargetScope::default()
        };
        let (mut sleepers, mut batch) = (Sleepers::new(0), Batch::default());
        for (time, tid) in [(10_000, 1), (25_000, 2), (40_000, 3)] {
            batch.push(time, 1, tid, OUT);
        }
        sleepers.distrust(Some(20_000..30_000));
        let begun = sleepers.observe(&batch.events, &scope, &mut Vec::new());
        assert_eq!(begun.iter().map(|it| it.tid).collect::<Vec<_>>(), [1, 3]);
        let ended = sleepers.advance(50_000, &scope, &mut Vec::new());
        assert!(ended.iter().any(|it| (it.tid, it.time) == (1, 20_001)));
        assert_eq!(
            [1, 2, 3].map(|tid| sleepers.unread[&tid]),
            [false, false, true]
        );
    }
}
