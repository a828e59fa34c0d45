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

/// How long after an exit or `exec` the thread that it wakes may run. A `vfork` parent may also run
/// before the `exec` is recorded.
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
    let follows_handover = |time: u64, sleeper: u32| {
        let first = records.partition_point(|it| it.0 + MAX_WAKE_LATENCY_NS < time);
        let mut near = records[first..]
            .iter()
            .take_while(|it| it.0 <= time + MAX_WAKE_LEAD_NS);
        near.any(|&(at, tid, ref data)| match data {
            EventData::Exit => at <= time,
            EventData::Exec(_) => tid != sleeper,
            _ => false,
        })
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
                if asleep.remove(&tid).is_some_and(|it| it < starved)
                    && !follows_handover(time, tid)
                {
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

    const FORK: EventData = EventData::Fork {
        parent_pid: 1,
        parent_tid: 1,
    };

    fn out(preempted: bool) -> EventData {
        EventData::SwitchOut { preempted, cpu: 0 }
    }

    #[test]
    fn sleep_and_the_commands_own_threads_starve_nothing() {
        let records = [
            (100, 2, FORK),
            (200, 1, out(true)),
            (203, 2, EventData::SwitchIn), // 3 before the child first runs
            (300, 1, EventData::SwitchIn),
            (400, 2, out(true)),
            (500, 1, out(true)),
            (540, 2, EventData::SwitchIn), // 40 with both preempted
            (600, 1, EventData::SwitchIn),
            (700, 2, EventData::Exit),
            (701, 2, out(true)),
            (800, 1, out(false)),
            (900, 1, EventData::SwitchIn),
            (901, 1, EventData::Exit),
        ];
        assert_eq!(starved_ns(1, &records), Some(43));
    }

    #[test]
    fn starving_a_thread_while_another_awaits_a_timer_may_delay_nothing() {
        const MS: u64 = 1_000_000;
        let starved = |woken_at| {
            let records = [
                (0, 2, FORK),
                (0, 1, out(false)),
                (100 * MS, 2, EventData::SwitchIn),
                (150 * MS, 2, EventData::Exit),
                (woken_at, 1, EventData::SwitchIn),
                (woken_at + 1, 1, EventData::Exit),
            ];
            starved_ns(1, &records)
        };
        assert_eq!([151 * MS, 300 * MS].map(starved), [Some(100 * MS), None]);
    }
}
