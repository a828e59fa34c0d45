//! Records waits (off-CPU intervals) for a user who may not sample the kernel, and so gets no
//! sample at a context switch.
//!
//! Context-switch records need no privilege, and time each wait exactly. A wait begins without a
//! stack. If its thread is still asleep at the next drain, the stack is read from `/proc`. That read
//! is used once later records prove that the thread did not run before the read ended.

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

struct Sleeper {
    pid: u32,
    cpu: u16,
    since: u64,
}

pub struct Sleepers {
    /// Index of the `off-cpu` event.
    event: u8,
    /// The sleeping threads that have not been read, by tid.
    unread: FxHashMap<u32, Sleeper>,
    /// The reads that await their proof, with the timestamps at which they ended.
    unproved: FxHashMap<u32, (u64, Snapshot)>,
    /// The timestamp of each running thread's switch-in.
    running_since: FxHashMap<u32, u64>,
}

impl Sleepers {
    pub fn new(event: u8) -> Self {
        Self {
            event,
            unread: FxHashMap::default(),
            unproved: FxHashMap::default(),
            running_since: FxHashMap::default(),
        }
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
            if !matches!(
                data,
                EventData::SwitchIn | EventData::SwitchOut { .. } | EventData::Exit
            ) {
                continue;
            }
            self.unread.remove(&tid);
            // Any other record means that the switch-in was lost.
            let is_in = matches!(data, EventData::SwitchIn);
            let read = self.unproved.remove(&tid);
            proved.extend(read.filter(|&(ended, _)| is_in && ended < time));
            let running_since = self.running_since.remove(&tid);
            match *data {
                EventData::SwitchIn => drop(self.running_since.insert(tid, time)),
                EventData::SwitchOut { preempted, cpu } if scope.samples(tid, cpu) => {
                    let earliest = running_since.map_or(0, |it| it + 1);
                    let sample = RawSample::without_frames(self.event, cpu, Cause::Switch);
                    samples.push(Event {
                        time: time.saturating_sub(SAMPLE_LEAD_NS).max(earliest).min(time),
                        pid,
                        tid,
                        data: EventData::Sample(sample),
                    });
                    // `/proc` has no registers for a runnable thread.
                    if !preempted {
                        let since = time;
                        self.unread.insert(tid, Sleeper { pid, cpu, since });
                    }
                }
                _ => {}
            }
        }
        samples
    }

    /// Adds to `proved` the reads that ended by `until`. All records up to then have been observed.
    pub fn prove(&mut self, until: u64, proved: &mut Vec<(u64, Snapshot)>) {
        let done = self.unproved.extract_if(|_, (ended, _)| *ended <= until);
        proved.extend(done.map(|(_, read)| read));
    }

    /// Reads the threads that are asleep, longest first.
    pub fn read(
        &mut self,
        reader: &mut BlockedThreads,
        interpreters: Option<&Interpreters>,
        batch: &mut Batch,
    ) {
        let deadline = now() + MAX_READ_NS;
        let mut sleepers: Vec<_> = self.unread.drain().collect();
        sleepers.sort_unstable_by_key(|(_, sleeper)| sleeper.since);
        for (tid, sleeper) in sleepers {
            if now() >= deadline {
                self.unread.insert(tid, sleeper);
                continue;
            }
            let sample = RawSample::without_frames(self.event, sleeper.cpu, Cause::Asleep);
            if let Some(read) = reader.read(sleeper.pid, tid, sample, interpreters, batch) {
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
        sleepers.prove(until, &mut proved);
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
}
