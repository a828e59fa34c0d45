//! A set of perf counters on each CPU, which share one ring there.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::resource::{Resource, getrlimit};
use rustc_hash::FxHashMap;

use super::procfs;
use crate::sys::page_size;
use crate::sys::perf::{Attr, Counter, Ring, Subject};

/// Whose events are counted.
pub enum Subjects {
    Everything,
    Cgroup(File),
    Threads(Vec<u32>),
}

pub struct Plan {
    pub attrs: Vec<Attr>,
    pub grouped: bool,
    pub subjects: Subjects,
    pub cpus: Vec<u16>,
    /// The size of a ring. It is halved, down to the least, until the kernel grants it.
    pub ring_bytes: usize,
    pub min_ring_bytes: usize,
    /// Wake the reader for every record, and not only when a quarter of the ring is full.
    pub is_urgent: bool,
}

/// What could not be done.
pub enum Failure {
    /// Opening a counter with the attributes of this index.
    Open(usize, io::Error),
    Map(io::Error),
}

pub struct CpuRing {
    pub cpu: u16,
    pub ring: Ring,
    /// By a counter's identifier, the index of its attributes.
    pub ids: FxHashMap<u64, u8>,
    /// The losses that the ring's records have told of.
    pub lost: u64,
    counters: Vec<Counter>,
    /// Any counter can be polled for the ring until its threads have ended. Those before this have.
    polled: usize,
    time_enabled: u64,
    is_dead: bool,
}

pub struct PerfRings {
    plan: Plan,
    pub rings: Vec<CpuRing>,
}

/// How much of the memory that this user may lock falls to each CPU.
pub fn lockable_bytes_per_cpu(cpus: usize) -> usize {
    if procfs::may_lock_memory() {
        return usize::MAX;
    }
    let allowance = procfs::setting("perf_event_mlock_kb").unwrap_or(516) as usize * 1024;
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft);
    allowance.saturating_add(usize::try_from(limit).unwrap_or(usize::MAX) / cpus.max(1))
}

impl PerfRings {
    /// The counters are disabled until [`Self::set_enabled`] or, if they ask for it, an `exec`.
    pub fn open(mut plan: Plan) -> Result<Self, Failure> {
        plan.min_ring_bytes = plan.min_ring_bytes.next_power_of_two().max(page_size());
        plan.ring_bytes = 1 << plan.ring_bytes.max(plan.min_ring_bytes).ilog2();
        loop {
            let rings = plan
                .cpus
                .iter()
                .filter_map(|&cpu| plan.open_on(cpu).transpose());
            match rings.collect::<Result<Vec<_>, _>>() {
                Ok(rings) if rings.is_empty() => {
                    let code = if plan.follows_cpus() {
                        libc::ENODEV
                    } else {
                        libc::ESRCH
                    };
                    return Err(Failure::Open(0, io::Error::from_raw_os_error(code)));
                }
                Ok(rings) => return Ok(Self { plan, rings }),
                Err(Failure::Map(_)) if plan.ring_bytes > plan.min_ring_bytes => {
                    plan.ring_bytes /= 2
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        self.rings
            .iter()
            .try_for_each(|ring| ring.set_enabled(enabled))
    }

    /// What to poll: one for each ring that can still get records.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        (self.rings.iter()).filter_map(|ring| Some(ring.counters.get(ring.polled)?.as_fd()))
    }

    /// Moves on from the counters that have hung up, as given in the order of [`Self::fds`].
    pub fn pass_over(&mut self, hung_up: &mut impl Iterator<Item = bool>) {
        let polled = self
            .rings
            .iter_mut()
            .filter(|ring| ring.polled < ring.counters.len());
        for (ring, hung_up) in polled.zip(hung_up) {
            ring.polled += usize::from(hung_up);
        }
    }

    /// Opens counters on the CPUs that have come online, and says whether there were any. Call it
    /// after a drain, and only while enabled.
    pub fn follow_hotplug(&mut self) -> bool {
        if !self.plan.follows_cpus() {
            return false;
        }
        self.rings.retain(|ring| !ring.is_dead);
        // Going offline detaches a CPU's counters for good. Their ring gets one more drain.
        for ring in &mut self.rings {
            let now = ring
                .clock()
                .read()
                .map_or(0, |reading| reading.time_enabled);
            ring.is_dead = std::mem::replace(&mut ring.time_enabled, now) == now;
        }
        let before = self.rings.len();
        for &cpu in &self.plan.cpus {
            if !self
                .rings
                .iter()
                .any(|ring| ring.cpu == cpu && !ring.is_dead)
                && let Ok(Some(ring)) = self.plan.open_on(cpu)
                && ring.set_enabled(true).is_ok()
            {
                self.rings.push(ring);
            }
        }
        self.rings.len() > before
    }

    /// The losses that no record has told of, because none was written after them.
    pub fn untold_losses(&self) -> u64 {
        let untold = |ring: &CpuRing| {
            let readings = ring
                .counters
                .iter()
                .filter_map(|counter| counter.read().ok());
            readings
                .map(|reading| reading.lost)
                .sum::<u64>()
                .saturating_sub(ring.lost)
        };
        self.rings.iter().map(untold).sum()
    }
}

impl CpuRing {
    fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        self.counters
            .iter()
            .try_for_each(|counter| counter.set_enabled(enabled))
    }

    /// A counter whose time runs for as long as it is attached to its CPU.
    fn clock(&self) -> &Counter {
        &self.counters[self.counters.len() - 1]
    }
}

impl Plan {
    /// A counter on a thread is not troubled by hotplug.
    fn follows_cpus(&self) -> bool {
        !matches!(self.subjects, Subjects::Threads(_))
    }

    /// Nothing if the CPU is offline, or all the threads have ended.
    fn open_on(&self, cpu: u16) -> Result<Option<CpuRing>, Failure> {
        let subjects = match &self.subjects {
            Subjects::Everything => vec![Subject::Everything],
            Subjects::Cgroup(folder) => vec![Subject::Cgroup(folder.as_fd())],
            Subjects::Threads(tids) => tids.iter().copied().map(Subject::Thread).collect(),
        };
        let (mut counters, mut ids, mut ring) = (Vec::new(), FxHashMap::default(), None);
        for subject in subjects {
            let leader = counters.len();
            for (index, mut attr) in self.attrs.iter().copied().enumerate() {
                attr.set_disabled(1);
                attr.set_watermark(1);
                attr.wakeup_watermark = if self.is_urgent {
                    1
                } else {
                    (self.ring_bytes / 4) as u32
                };
                let group = counters.get(leader).filter(|_| self.grouped);
                let counter = match Counter::open(attr, subject, cpu, group) {
                    Ok(counter) => counter,
                    Err(error)
                        if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENODEV)) =>
                    {
                        break;
                    }
                    Err(error) => return Err(Failure::Open(index, error)),
                };
                let failed = |error| Failure::Open(index, error);
                match counters.first() {
                    Some(owner) => counter.share_ring(owner).map_err(failed)?,
                    None => ring = Some(counter.map(self.ring_bytes).map_err(Failure::Map)?),
                }
                ids.insert(counter.read().map_err(failed)?.id, index as u8);
                counters.push(counter);
            }
        }
        // A cgroup's time stands still whenever none of its tasks runs.
        if matches!(self.subjects, Subjects::Cgroup(_)) && ring.is_some() {
            let clock = Counter::open(super::side_band::dummy(), Subject::Everything, cpu, None);
            counters.push(clock.map_err(|error| Failure::Open(0, error))?);
        }
        Ok(ring.map(|ring| CpuRing {
            cpu,
            ring,
            ids,
            lost: 0,
            counters,
            polled: 0,
            time_enabled: 0,
            is_dead: false,
        }))
    }
}
