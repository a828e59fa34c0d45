//! The CPU time of threads, or of processes with all that they start.
//!
//! The kernel has two accounts of it, and each can only be too low:
//! - An inherited counter follows every descendant, orphans too, on just the chosen CPUs. But it
//!   leaves a process before its memory is torn down, and at the `exec` of a set-user-id program.
//! - The scheduler's times miss nothing of a process, and pass to the parent that waits for it. But
//!   they are lost with an orphan.
//!
//! So the larger is taken.

use nix::time::ClockId;
use nix::unistd::Pid;

use super::clock::clock;
use super::scope::Scope;
use super::{Settings, descriptors, procfs, side_band};
use crate::profile::Usage;
use crate::sys::perf::{Counter, Subject};

/// More would take descriptors that the programs' files need.
const MAX_COUNTERS: usize = 4096;
const SPARE_DESCRIPTORS: usize = 32;

pub struct TaskAccount {
    pub inherits: bool,
    counters: Vec<Counter>,
    /// Absent where the target is not whole processes on all CPUs.
    family: Option<Family>,
    /// The descendants from before the attach, which are not sampled.
    earlier: Family,
}

impl TaskAccount {
    pub fn open(settings: &Settings, scope: &Scope) -> Option<Self> {
        let cpus: Vec<Option<u16>> = if settings.cpus.is_empty() {
            vec![None]
        } else {
            scope.cpus.iter().copied().map(Some).collect()
        };
        if scope.threads.len() * cpus.len() > MAX_COUNTERS {
            return None;
        }
        // It counts nothing: the time for which it runs is that for which its threads do.
        let mut attr = side_band::dummy();
        scope.apply(&mut attr);
        attr.set_disabled(scope.awaits_exec.into());
        let mut counters = Vec::new();
        for &tid in &scope.threads {
            for &cpu in &cpus {
                match Counter::open(attr, Subject::Thread(tid), cpu, None) {
                    Ok(counter) => counters.push(counter),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(_) => return None,
                }
            }
        }
        if !descriptors::can_open(SPARE_DESCRIPTORS) {
            return None;
        }
        let earlier = &scope.left_out;
        // A parent gets the time of its earlier children too, which is not the target's.
        let family = Family::of(&scope.processes, earlier.is_empty());
        Some(Self {
            inherits: scope.inherits,
            counters,
            family: (scope.inherits && settings.cpus.is_empty()).then_some(family),
            earlier: Family::of(earlier, true),
        })
    }

    pub fn add_process(&mut self, pid: u32) {
        if let Some(family) = &mut self.family {
            family.members.push(Member {
                pid,
                counts_children: true,
            });
        }
    }

    /// The totals since the start.
    pub fn read(&mut self) -> Option<Usage> {
        // In this order, the time between the two readings does not look detached.
        let scheduled = self.family.as_mut().map(Family::spent).unwrap_or_default();
        let mut counted = 0;
        for counter in &self.counters {
            counted += counter.read().ok()?.time_running;
        }
        Some(Usage {
            cpu_ns: counted.max(scheduled.cpu_ns),
            kernel_ns: scheduled.kernel_ns,
            detached_ns: scheduled.cpu_ns.saturating_sub(counted),
            children_ns: self.earlier.spent().cpu_ns,
            ..Usage::default()
        })
    }
}

#[derive(Clone, Copy, Default)]
struct Times {
    cpu_ns: u64,
    kernel_ns: u64,
}

struct Member {
    pid: u32,
    /// Whether the time of the children that it has waited for is added.
    counts_children: bool,
}

/// Processes by the scheduler's account.
struct Family {
    /// Parents come first. A child that is reaped during a reading is then missed, and never
    /// counted twice.
    members: Vec<Member>,
    at_start: Times,
}

impl Family {
    fn of(processes: &[u32], counts_children: bool) -> Self {
        let member = |&pid| Member {
            pid,
            counts_children,
        };
        let mut family = Self {
            members: processes.iter().map(member).collect(),
            at_start: Times::default(),
        };
        family.at_start = family.spent();
        family
    }

    /// Since the start. It forgets the members that are gone.
    fn spent(&mut self) -> Times {
        let mut sum = Times::default();
        self.members.retain(|member| {
            let Some(stat) = procfs::Stat::of(member.pid) else {
                return false;
            };
            // The process's clock is exact, where `stat` has hundredths of a second.
            let own = ClockId::pid_cpu_clock_id(Pid::from_raw(member.pid as i32));
            sum.cpu_ns += own.map_or(0, clock);
            sum.kernel_ns += stat.system_ns();
            if member.counts_children {
                sum.cpu_ns += stat.children_user_ns() + stat.children_system_ns();
                sum.kernel_ns += stat.children_system_ns();
            }
            true
        });
        Times {
            cpu_ns: sum.cpu_ns.saturating_sub(self.at_start.cpu_ns),
            kernel_ns: sum.kernel_ns.saturating_sub(self.at_start.kernel_ns),
        }
    }
}
