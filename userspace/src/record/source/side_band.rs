//! Mappings, names, forks, exits and context switches, for both backends: one look at `/proc`, and
//! from then on the records of a perf counter that counts nothing.

use rustc_hash::FxHashMap;

use super::event_spec::EventType;
use super::opener::Opener;
use super::perf_rings::{Failure, PerfRings, Plan, lockable_bytes_per_cpu};
use super::scope::Scope;
use super::{Settings, procfs};
use crate::pipeline::event::{Batch, EventData};
use crate::pipeline::perf_record::{Dated, Layout, Notice};
use crate::sys::perf::{Attr, abi};

const FIELDS: u64 = (abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME) as u64;
const RING_BYTES: usize = 512 << 10;
/// A record of a mapping may hold a path of 4 kB.
const MIN_RING_BYTES: usize = 8 << 10;
/// Without records, what `/proc` said of a process is trusted for this many nanoseconds.
const SNAPSHOT_LASTS: u64 = 1_000_000_000;

/// A counter that counts nothing, needs no privilege and is on the clock of all events.
pub fn dummy() -> Attr {
    let mut attr = Attr {
        type_: abi::PERF_TYPE_SOFTWARE,
        config: abi::PERF_COUNT_SW_DUMMY.into(),
        clockid: libc::CLOCK_MONOTONIC,
        ..Attr::default()
    };
    attr.set_use_clockid(1);
    attr.set_exclude_kernel(1);
    attr
}

#[derive(Default)]
pub struct SideBand {
    /// Absent where `perf_event_open` is refused.
    pub rings: Option<PerfRings>,
    /// Whether the reader is woken for each record. Context switches are too many for that.
    pub is_urgent: bool,
    wants_data: bool,
    opener: Opener,
    /// When `/proc` was last read for each process, if there are no rings.
    looked: FxHashMap<u32, u64>,
}

impl SideBand {
    /// On failure it can still be used, and then relies on `/proc`.
    pub fn open(&mut self, settings: &Settings, scope: &Scope) -> Result<(), Failure> {
        let has = |wanted| {
            settings
                .events
                .iter()
                .any(|event| event.event_type == wanted)
        };
        (self.wants_data, self.is_urgent) = (has(EventType::Disk), !has(EventType::OffCpu));
        let mut attr = dummy();
        attr.sample_type = FIELDS;
        attr.set_sample_id_all(1);
        attr.set_mmap(1);
        attr.set_mmap2(1);
        attr.set_mmap_data(self.wants_data.into());
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_task(1);
        attr.set_context_switch(has(EventType::OffCpu).into());
        scope.apply(&mut attr);
        attr.set_inherit((!scope.is_wide()).into());
        let wanted = if self.is_urgent {
            RING_BYTES
        } else {
            4 * RING_BYTES
        };
        // The samples' rings are to have most of what may be locked.
        let share = lockable_bytes_per_cpu(scope.all_cpus.len()) / 10;
        let rings = PerfRings::open(Plan {
            attrs: vec![attr],
            grouped: false,
            subjects: scope.watched(),
            cpus: scope.all_cpus.clone(),
            ring_bytes: wanted.min(share.max(128 << 10)),
            min_ring_bytes: MIN_RING_BYTES,
            is_urgent: self.is_urgent,
        })?;
        self.rings = Some(rings);
        Ok(())
    }

    /// Tells of these processes as they are now, as if at `time`.
    pub fn snapshot(&mut self, processes: &[u32], time: u64, batch: &mut Batch) {
        for &pid in processes {
            let threads = procfs::threads(pid);
            for &tid in &threads {
                if let Some(name) = procfs::thread_name(tid) {
                    batch.push(time, pid, tid, EventData::Rename(name));
                }
            }
            // A main thread that has ended shows no mappings.
            let mut maps = threads.iter().take(4).map(|&tid| (tid, procfs::maps(tid)));
            let (tid, lines) = maps
                .find(|(_, lines)| !lines.is_empty())
                .unwrap_or_default();
            for line in lines.iter().filter(|line| line.is_code || self.wants_data) {
                batch.push(
                    time,
                    pid,
                    tid,
                    EventData::Map(self.opener.mapping(pid, tid, None, line)),
                );
            }
        }
    }

    /// Takes the records up to the time `until`. The samples from `first_event` on are new.
    pub fn drain(&mut self, until: u64, batch: &mut Batch, first_event: usize) {
        let Some(rings) = &mut self.rings else {
            return self.look_up_processes(until, batch, first_event);
        };
        let layout = Layout {
            sample_type: FIELDS,
            ..Layout::default()
        };
        let mut notices = Vec::new();
        for ring in &mut rings.rings {
            ring.ring.drain(|record| {
                match layout.notice(record) {
                    Some(dated) if super::is_later(dated.time, until) => return false,
                    Some(Dated {
                        notice: Notice::Lost(count),
                        ..
                    }) => {
                        ring.lost += count;
                        batch.losses.side_band += count;
                    }
                    // Idle time, or a task outside our pid namespace.
                    Some(Dated { pid: 0, .. }) | None => {}
                    Some(dated) => notices.push(dated),
                }
                true
            });
        }
        // The opener has to hear of an exec before the mappings that follow it on another CPU.
        notices.sort_by_key(|dated| dated.time);
        for Dated {
            time,
            pid,
            tid,
            notice,
        } in notices
        {
            let data = match notice {
                Notice::Map(line) => {
                    EventData::Map(self.opener.mapping(pid, tid, Some(time), &line))
                }
                Notice::Change(data) => data,
                Notice::Lost(_) | Notice::Throttled => continue,
            };
            if pid == tid && matches!(data, EventData::Exec(_) | EventData::Exit) {
                self.opener.forget(pid);
            }
            batch.push(time, pid, tid, data);
        }
    }

    fn look_up_processes(&mut self, now: u64, batch: &mut Batch, first_event: usize) {
        for index in first_event..batch.events.len() {
            let (pid, time) = (batch.events[index].pid, batch.events[index].time);
            if self
                .looked
                .get(&pid)
                .is_none_or(|&then| time > then + SNAPSHOT_LASTS)
            {
                self.looked.insert(pid, time);
                self.snapshot(&[pid], time - 1, batch);
            }
        }
        for (pid, _) in self
            .looked
            .extract_if(|_, then| *then + 2 * SNAPSHOT_LASTS < now)
        {
            self.opener.forget(pid);
            if !procfs::is_running(pid) {
                batch.push(super::now(), pid, pid, EventData::Exit);
            }
        }
    }
}
