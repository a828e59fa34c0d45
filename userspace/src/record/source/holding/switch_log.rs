//! Records the context switches of Python threads on every CPU, to prove that a thread did not run
//! between its sample and the end of a read.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::pipeline::event::{Event, EventData};
use crate::pipeline::perf_record::{RecordLayout, SideBandRecord};
use crate::record::host::clock::now;
use crate::record::host::{fd_limit, procfs};
use crate::sys::page_size;
use crate::sys::perf::{Attr, Counter, DUMMY_SAMPLE_TYPE, PerfTarget, Ring, dummy_attr};

/// Room for 2,700 records. Only the minimum is set aside from the locked-memory limit.
const RING_BYTES: usize = 64 << 10;
const MIN_RING_BYTES: usize = 8 << 10;
/// With less free space, the kernel may have dropped a record and its `PERF_RECORD_LOST`.
const MIN_FREE_BYTES: u64 = 128;
/// Limit on relisting the threads of a process that keeps creating them.
const MAX_LISTINGS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Switch {
    pub tid: u32,
    pub time: u64,
    pub direction: Direction,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Blocked,
    Preempted,
    In,
}

/// An interval in which a thread did not run. It ends at `u64::MAX` if it is still in progress.
pub struct OffCpu {
    pub interval: Range<u64>,
    pub is_preempted: bool,
}

/// The records that samples may still need, sorted by thread and timestamp.
#[derive(Default)]
pub struct Switches {
    pub records: Vec<Switch>,
    /// Records may be missing before this timestamp.
    pub lost_until: u64,
}

impl Switches {
    /// Returns the next off-CPU interval of a thread that was running at `time`.
    pub fn after(&self, tid: u32, time: u64) -> Option<OffCpu> {
        let first = self
            .records
            .partition_point(|it| (it.tid, it.time) < (tid, time));
        let mut later = self.records[first..].iter().take_while(|it| it.tid == tid);
        let out = later.next().filter(|it| it.direction != Direction::In)?;
        // A thread with two counters has each record twice.
        let back = later.find(|it| it.direction == Direction::In);
        Some(OffCpu {
            interval: out.time..back.map_or(u64::MAX, |it| it.time),
            is_preempted: out.direction == Direction::Preempted,
        })
    }
}

struct CpuRing {
    cpu: u16,
    /// A disabled counter on the recorder, so that the ring outlives every target.
    owner: Counter,
    ring: Ring,
}

pub struct SwitchLog {
    pub switches: Switches,
    rings: Vec<CpuRing>,
    counters: Vec<Counter>,
    /// The timestamp from which a process's threads and new children are all recorded, by pid.
    covered: FxHashMap<u32, u64>,
    /// The same for all processes. `u64::MAX` unless the log is system-wide.
    all_covered: u64,
    /// Removed from `covered` only after their last samples have been judged.
    exited: Vec<u32>,
}

fn attr() -> Attr {
    let mut attr = dummy_attr();
    attr.sample_type = DUMMY_SAMPLE_TYPE;
    attr.set_sample_id_all(1);
    attr
}

impl SwitchLog {
    /// Returns the least locked memory per CPU.
    pub fn locked_bytes() -> usize {
        MIN_RING_BYTES.max(page_size()) + page_size()
    }

    /// Opens the rings, and with `is_system_wide` starts to record every thread.
    pub fn open(cpus: &[u16], is_system_wide: bool) -> io::Result<Self> {
        let mut bytes = RING_BYTES.max(page_size());
        loop {
            match Self::with_rings(cpus, is_system_wide, bytes) {
                Err(_) if bytes > MIN_RING_BYTES.max(page_size()) => bytes /= 2,
                outcome => return outcome,
            }
        }
    }

    fn with_rings(cpus: &[u16], is_system_wide: bool, bytes: usize) -> io::Result<Self> {
        let mut owner_attr = attr();
        owner_attr.set_disabled(1);
        owner_attr.set_watermark(1);
        owner_attr.wakeup_watermark = bytes as u32 / 4;
        let open_ring = |&cpu: &u16| {
            let owner = Counter::open(
                owner_attr,
                PerfTarget::Thread(std::process::id()),
                cpu,
                None,
            )?;
            let ring = owner.map(bytes)?;
            Ok(CpuRing { cpu, owner, ring })
        };
        let mut log = Self {
            switches: Switches::default(),
            rings: cpus.iter().map(open_ring).collect::<io::Result<_>>()?,
            counters: Vec::new(),
            covered: FxHashMap::default(),
            all_covered: u64::MAX,
            exited: Vec::new(),
        };
        if is_system_wide {
            log.add_counters(PerfTarget::All)?;
            log.all_covered = now();
        }
        Ok(log)
    }

    /// Records a target on every CPU or, on failure, on none.
    fn add_counters(&mut self, target: PerfTarget<'_>) -> io::Result<()> {
        let mut attr = attr();
        attr.set_context_switch(1);
        attr.set_inherit(matches!(target, PerfTarget::Thread(_)).into());
        let mut counters = Vec::new();
        for CpuRing { cpu, owner, .. } in &self.rings {
            match Counter::open(attr, target, *cpu, None) {
                // The thread has exited, or the CPU is offline.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENODEV)) => {}
                opened => {
                    let counter = opened?;
                    counter.share_ring(owner)?;
                    counters.push(counter);
                }
            }
        }
        if !fd_limit::can_open(fd_limit::RESERVED_FDS) {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        self.counters.append(&mut counters);
        Ok(())
    }

    pub fn covers(&self, pid: u32, time: u64) -> bool {
        self.all_covered < time || self.covered.get(&pid).is_some_and(|&since| since < time)
    }

    /// Starts to record a process and its future descendants, unless it inherited that.
    pub fn cover(&mut self, pid: u32) -> io::Result<()> {
        if self.covers(pid, u64::MAX) {
            return Ok(());
        }
        self.close_exited();
        let n_counters = self.counters.len();
        let mut known = FxHashSet::default();
        for _ in 0..MAX_LISTINGS {
            let mut threads = procfs::threads(pid);
            threads.retain(|&tid| known.insert(tid));
            if threads.is_empty() {
                break;
            }
            let mut added = threads
                .into_iter()
                .map(|tid| self.add_counters(PerfTarget::Thread(tid)));
            if let Some(error) = added.find_map(Result::err) {
                self.counters.truncate(n_counters);
                return Err(error);
            }
        }
        // A process that has exited already will have no event that removes it.
        if !known.is_empty() {
            self.covered.insert(pid, now());
        }
        Ok(())
    }

    /// Closes the counters of threads that have exited, along with all that inherited them.
    fn close_exited(&mut self) {
        let fds = self
            .counters
            .iter()
            .map(|it| PollFd::new(it.as_fd(), PollFlags::empty()));
        let mut fds: Vec<_> = fds.collect();
        let _ = poll(&mut fds, PollTimeout::ZERO);
        let mut has_hung_up = fds
            .iter()
            .map(|it| it.any() == Some(true))
            .collect::<Vec<_>>()
            .into_iter();
        self.counters.retain(|_| has_hung_up.next() != Some(true));
    }

    /// Tracks which processes have inherited the counters. `side_band` is in timestamp order.
    pub fn observe(&mut self, side_band: &[Event]) {
        for pid in self.exited.drain(..) {
            self.covered.remove(&pid);
        }
        for event in side_band.iter().filter(|event| event.pid == event.tid) {
            match event.data {
                EventData::Fork { parent_pid, .. } if self.covers(parent_pid, event.time) => {
                    self.exited.retain(|&pid| pid != event.pid);
                    self.covered.insert(event.pid, event.time);
                }
                EventData::Exit => self.exited.push(event.pid),
                _ => {}
            }
        }
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(|ring| ring.owner.as_fd())
    }

    /// Takes all new records. The kernel writes a switch-in record before the thread runs.
    pub fn drain(&mut self) {
        let layout = RecordLayout {
            sample_type: DUMMY_SAMPLE_TYPE,
            ..RecordLayout::default()
        };
        let Switches {
            records,
            lost_until,
        } = &mut self.switches;
        for CpuRing { ring, .. } in &mut self.rings {
            let mut may_have_lost = ring.free_bytes() < MIN_FREE_BYTES;
            ring.drain(|record| {
                let Some(timed) = layout.side_band(record) else {
                    return true;
                };
                let direction = match timed.side_band {
                    SideBandRecord::Change(EventData::SwitchIn) => Direction::In,
                    SideBandRecord::Change(EventData::SwitchOut {
                        preempted: true, ..
                    }) => Direction::Preempted,
                    SideBandRecord::Change(_) => Direction::Blocked,
                    _ => {
                        may_have_lost = true;
                        return true;
                    }
                };
                let (tid, time) = (timed.tid, timed.time);
                records.push(Switch {
                    tid,
                    time,
                    direction,
                });
                true
            });
            if may_have_lost {
                *lost_until = now();
            }
        }
        records.sort_unstable();
    }
}
