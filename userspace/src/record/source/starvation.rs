//! Measures how long a command was *starved*: some thread of its process tree was runnable, and none
//! was running. Only other load on the machine can cause that, however parallel the command is.
//!
//! This takes no samples. It collects context-switch records, and reads them after the command ends.
//! A wake-up has no record, so the latency of one is not included.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::perf::rings::{PerfRings, RingConfig};
use super::target_scope::PerfTargets;
use crate::pipeline::event::EventData;
use crate::pipeline::perf_record::{RecordLayout, SideBandRecord};
use crate::record::host::procfs;
use crate::sys::perf::{DUMMY_SAMPLE_TYPE, dummy_attr};

/// Half of it holds 2,700 switches. More would slow the command down noticeably.
const RING_BYTES: usize = 256 << 10;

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
        attr.set_inherit(1);
        attr.set_enable_on_exec(1);
        let (target, cpus) = (PerfTargets::Threads(vec![pid]), procfs::present_cpus());
        let rings = PerfRings::open(RingConfig::new(vec![attr], target, &cpus, RING_BYTES)).ok()?;
        Some(Self { pid, rings })
    }

    /// Returns `None` if records may have been lost.
    pub fn total(mut self) -> Option<Duration> {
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
        Some(Duration::from_nanos(starved_ns(self.pid, &records)))
    }
}

/// Takes each record's timestamp, tid and data.
fn starved_ns(pid: u32, records: &[(u64, u32, EventData)]) -> u64 {
    let mut running = FxHashSet::from_iter([pid]);
    let (mut runnable, mut exited) = (FxHashSet::default(), FxHashSet::default());
    let (mut starved, mut last) = (0, 0);
    for &(time, tid, ref data) in records {
        if running.is_empty() && !runnable.is_empty() {
            starved += time - last;
        }
        last = time;
        running.remove(&tid);
        runnable.remove(&tid);
        match data {
            EventData::Fork { .. } => {
                exited.remove(&tid);
                runnable.insert(tid);
            }
            // A thread's counters are detached soon after its exit record.
            _ if exited.contains(&tid) => {}
            EventData::Exit => drop(exited.insert(tid)),
            EventData::SwitchIn => drop(running.insert(tid)),
            EventData::SwitchOut {
                preempted: true, ..
            } => drop(runnable.insert(tid)),
            _ => {}
        }
    }
    starved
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
        let records = [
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
        assert_eq!(starved_ns(1, &records), 43);
    }
}
