//! Measures how long a command was *starved*: some thread of its process tree was runnable, and none
//! was running. Only other load on the machine can cause that, however parallel the command is.
//!
//! That time delayed the command only if the sleeping threads were waiting for the runnable ones,
//! and not for a timer. This is assumed only of a sleep that ends with another's exit or `exec`, as
//! a wrapper's does.
//!
//! This takes no samples. It collects context-switch records, and reads them after the command ends.
//! A wake-up has no record, so the latency of one is not included.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::perf::rings::{PerfRings, RingConfig};
use super::target_scope::PerfTargets;
use crate::pipeline::event::EventData;
use crate::pipeline::perf_record::{RecordLayout, SideBandRecord};
use crate::record::host::procfs;
use crate::sys::perf::{DUMMY_SAMPLE_TYPE, dummy_attr};

/// Half of it holds 2,700 switches. More would slow the command down noticeably.
const RING_BYTES: usize = 256 << 10;

/// How long after an exit or `exec` the thread that it wakes may run, and how long before its record.
const MAX_WAKE_LATENCY_NS: u64 = 20_000_000;
const MAX_WAKE_LEAD_NS: u64 = 10_000_000;

pub struct Starved {
    /// `None` if it is not known to have delayed the command.
    pub time: Option<Duration>,
    pub has_forked: bool,
}

pub struct Starvation {
    pid: u32,
    rings: PerfRings,
}

impl Starvation {
    /// Starts at the `exec` of a paused process. Returns `None` if perf events are not available.
    pub fn watch(pid: u32) -> Option<Self> {
        let mut attr = dummy_attr();
        attr.sample_type = DUMMY_SAMPLE_TYPE;
        attr.set_sample_id_all(1);
        attr.set_context_switch(1);
        attr.set_task(1);
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_inherit(1);
        attr.set_enable_on_exec(1);
        let (target, cpus) = (PerfTargets::Threads(vec![pid]), procfs::present_cpus());
        let rings = PerfRings::open(RingConfig::new(vec![attr], target, &cpus, RING_BYTES)).ok()?;
        Some(Self { pid, rings })
    }

    /// Returns `None` if records may have been lost.
    pub fn total(mut self) -> Option<Starved> {
        let layout = RecordLayout {
            sample_type: DUMMY_SAMPLE_TYPE,
            ..RecordLayout::default()
        };
        let mut records = Vec::new();
        for ring in &mut self.rings.rings {
            if ring.ring.is_half_full() {
                return None;
            }
            ring.ring.drain(|record| {
                if let Some(timed) = layout.side_band(record)
                    && let SideBandRecord::Change(data) = timed.side_band
                {
                    records.push((timed.time, timed.tid, data));
                }
                true
            });
        }
        records.sort_by_key(|&(time, ..)| time);
        Some(Starved {
            time: starved_ns(self.pid, &records).map(Duration::from_nanos),
            has_forked: records
                .iter()
                .any(|it| matches!(it.2, EventData::Fork { .. })),
        })
    }
}

/// Takes each record's timestamp, tid and data.
fn starved_ns(pid: u32, records: &[(u64, u32, EventData)]) -> Option<u64> {
    let handovers = records
        .iter()
        .filter(|it| matches!(it.2, EventData::Exit | EventData::Exec(_)));
    let handovers: Vec<u64> = handovers.map(|it| it.0).collect();
    let follows_handover = |time: u64| {
        let first = handovers.partition_point(|it| it + MAX_WAKE_LATENCY_NS < time);
        handovers
            .get(first)
            .is_some_and(|&it| it <= time + MAX_WAKE_LEAD_NS)
    };
    let mut running = FxHashSet::from_iter([pid]);
    let (mut runnable, mut exited) = (FxHashSet::default(), FxHashSet::default());
    // The value of `starved` when each sleeping thread blocked.
    let mut asleep = FxHashMap::default();
    let (mut starved, mut last) = (0, 0);
    for &(time, tid, ref data) in records {
        if running.is_empty() && !runnable.is_empty() {
            starved += time - last;
        }
        last = time;
        match data {
            EventData::Fork { .. } => {
                exited.remove(&tid);
                runnable.insert(tid);
            }
            // A thread that calls `exec` takes over the main thread's tid.
            EventData::Exec(_) => {
                exited.remove(&tid);
                running.insert(tid);
            }
            // A thread's counters are detached soon after its exit record.
            _ if exited.contains(&tid) => {}
            EventData::Exit => {
                running.remove(&tid);
                exited.insert(tid);
            }
            EventData::SwitchIn => {
                runnable.remove(&tid);
                running.insert(tid);
                if asleep.remove(&tid).is_some_and(|it| it < starved) && !follows_handover(time) {
                    return None;
                }
            }
            EventData::SwitchOut { preempted, .. } => {
                running.remove(&tid);
                match preempted {
                    true => drop(runnable.insert(tid)),
                    false => drop(asleep.insert(tid, starved)),
                }
            }
            _ => {}
        }
    }
    Some(starved)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sleep_and_the_commands_own_threads_starve_nothing() {
        let out = |preempted| EventData::SwitchOut { preempted, cpu: 0 };
        let fork = EventData::Fork {
            parent_pid: 1,
            parent_tid: 1,
        };
        let mut records = [
            (100, 2, fork),
            (200, 1, out(false)),
            (203, 2, EventData::SwitchIn), // 3 since the parent blocked
            (300, 1, EventData::SwitchIn),
            (400, 2, out(true)),
            (500, 1, out(true)),
            (540, 2, EventData::SwitchIn), // 40 with both preempted
            (600, 1, EventData::SwitchIn),
            (700, 2, EventData::Exit),
            (701, 2, out(true)),
            (800, 1, out(false)),
            (900, 1, EventData::SwitchIn),
        ];
        assert_eq!(starved_ns(1, &records), Some(43));
        // The parent now sleeps on a timer, which starving the child may not have delayed.
        records[3..].iter_mut().for_each(|it| it.0 += 1_000_000_000);
        records[4..].iter_mut().for_each(|it| it.0 += 1_000_000_000);
        assert_eq!(starved_ns(1, &records), None);
    }
}
