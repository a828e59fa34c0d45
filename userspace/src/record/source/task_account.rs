//! The CPU time of threads, or of processes with all that they start.
//!
//! The kernel has two accounts of it, and each can only be too low:
//! - An inherited counter follows every descendant, orphans too, on just the chosen CPUs. But it
//!   leaves a process before its memory is torn down, and at the `exec` of a set-user-id program.
//! - The scheduler's times miss nothing of a process, and pass to the parent that waits for it. But
//!   they are lost with an orphan, and `/proc` truncates a parent's sum to clock ticks.
//!
//! So the CPU time is the counter's, plus the most by which the scheduler's has been ahead of it.

use nix::time::ClockId;
use nix::unistd::Pid;

use super::clock::clock;
use super::scope::Scope;
use super::{Settings, descriptors, procfs, side_band};
use crate::profile::Usage;
use crate::sys::child::zombie_cpu_time;
use crate::sys::perf::{Counter, Subject};

/// More would take descriptors that the programs' files need.
const MAX_COUNTERS: usize = 4096;
const SPARE_DESCRIPTORS: usize = 32;
/// The most that `cutime` and `cstime` together lack: a tick of `USER_HZ` each.
const TRUNCATION_NS: u64 = 20_000_000;

#[derive(Default)]
pub struct TaskAccount {
    pub inherits: bool,
    counters: Vec<Counter>,
    /// Absent where the target is not whole processes on all CPUs.
    family: Option<Family>,
    /// The descendants from before the attach, which are not sampled.
    earlier: Family,
    /// The scheduler's greatest lead. It stays when a process takes its time out of that account.
    detached_ns: u64,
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
        let children = if scope.awaits_exec {
            Children::All
        } else if earlier.is_empty() {
            Children::FromNow
        } else {
            Children::Excluded
        };
        let family = Family::of(&scope.processes, children, ProcessTimes::of);
        Some(Self {
            inherits: scope.inherits,
            counters,
            family: (scope.inherits && settings.cpus.is_empty()).then_some(family),
            earlier: Family::of(earlier, Children::FromNow, ProcessTimes::of),
            detached_ns: 0,
        })
    }

    pub fn add_process(&mut self, pid: u32) {
        if let Some(family) = &mut self.family {
            family.members.push(Member {
                pid,
                children_floor_ns: Some(0),
            });
        }
    }

    /// The totals since the start.
    pub fn read(&mut self) -> Option<Usage> {
        // In this order, the time between the two readings does not look detached.
        let scheduled = self.family.as_mut().map(|it| it.spent(ProcessTimes::of));
        let mut counted = 0;
        for counter in &self.counters {
            counted += counter.read().ok()?.time_running;
        }
        Some(Usage {
            children_ns: self.earlier.spent(ProcessTimes::of).cpu_ns,
            ..self.combine(counted, scheduled.unwrap_or_default())
        })
    }

    fn combine(&mut self, counted: u64, scheduled: Times) -> Usage {
        let lead = scheduled.cpu_ns.saturating_sub(counted);
        self.detached_ns = self.detached_ns.max(lead);
        Usage {
            cpu_ns: counted + self.detached_ns,
            kernel_ns: scheduled.kernel_ns,
            detached_ns: self.detached_ns,
            ..Usage::default()
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Times {
    cpu_ns: u64,
    kernel_ns: u64,
}

struct ProcessTimes {
    own: Times,
    /// Of those that it has waited for.
    children: Times,
}

impl ProcessTimes {
    fn of(pid: u32) -> Option<Self> {
        // A process is in `/proc` for a moment after its parent has got its time.
        let stat = procfs::Stat::of(pid).filter(|stat| !stat.is_reaped())?;
        // The process's clock is exact, where `stat` has hundredths of a second.
        let own_ns = ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32)).map_or(0, clock);
        let children_ns = match zombie_cpu_time(pid) {
            Some(both) => (both.as_nanos() as u64).saturating_sub(own_ns),
            None => stat.children_user_ns() + stat.children_system_ns(),
        };
        Some(Self {
            own: Times {
                cpu_ns: own_ns,
                kernel_ns: stat.system_ns(),
            },
            children: Times {
                cpu_ns: children_ns,
                kernel_ns: stat.children_system_ns(),
            },
        })
    }
}

/// How much counts of the time that a process has from the children that it has waited for.
#[derive(Clone, Copy)]
enum Children {
    Excluded,
    /// It is new, and has had none.
    All,
    FromNow,
}

struct Member {
    pid: u32,
    /// The most that its children's time can have been at the start. Counting from the truncated
    /// figure would take earlier time for the recording's. Absent if that time is not added.
    children_floor_ns: Option<u64>,
}

/// Processes by the scheduler's account.
#[derive(Default)]
struct Family {
    /// Parents come first. A child that is reaped during a reading is then missed, and never
    /// counted twice.
    members: Vec<Member>,
    at_start: Times,
}

impl Family {
    fn of(pids: &[u32], children: Children, read: impl Fn(u32) -> Option<ProcessTimes>) -> Self {
        let member = |&pid| Member {
            pid,
            children_floor_ns: match children {
                Children::Excluded => None,
                Children::All => Some(0),
                Children::FromNow => read(pid).map(|it| it.children.cpu_ns + TRUNCATION_NS),
            },
        };
        let mut family = Self {
            members: pids.iter().map(member).collect(),
            at_start: Times::default(),
        };
        family.at_start = family.spent(read);
        family
    }

    /// Since the start. It forgets the members that are gone.
    fn spent(&mut self, read: impl Fn(u32) -> Option<ProcessTimes>) -> Times {
        let mut sum = Times::default();
        self.members.retain(|member| {
            let Some(ProcessTimes { own, children }) = read(member.pid) else {
                return false;
            };
            sum.cpu_ns += own.cpu_ns;
            sum.kernel_ns += own.kernel_ns;
            if let Some(floor) = member.children_floor_ns {
                sum.cpu_ns += children.cpu_ns.max(floor);
                sum.kernel_ns += children.kernel_ns;
            }
            true
        });
        Times {
            cpu_ns: sum.cpu_ns.saturating_sub(self.at_start.cpu_ns),
            kernel_ns: sum.kernel_ns.saturating_sub(self.at_start.kernel_ns),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// A third of it is in the kernel.
    fn times(milliseconds: u64) -> Times {
        Times {
            cpu_ns: milliseconds * MS,
            kernel_ns: milliseconds * MS / 3,
        }
    }

    /// Stands in for `/proc`: each process's id, its own milliseconds and its children's.
    fn proc(processes: &[(u32, u64, u64)]) -> impl Fn(u32) -> Option<ProcessTimes> {
        move |pid| {
            let &(_, own, children) = processes.iter().find(|it| it.0 == pid)?;
            Some(ProcessTimes {
                own: times(own),
                children: times(children),
            })
        }
    }

    #[test]
    fn a_childs_time_counts_once_before_and_after_it_is_reaped() {
        let mut account = TaskAccount {
            family: Some(Family::of(&[1], Children::All, proc(&[(1, 3, 0)]))),
            ..TaskAccount::default()
        };
        account.add_process(2);
        let mut family = account.family.unwrap();
        for processes in [&[(1, 33, 0), (2, 60, 30)][..], &[(1, 33, 90)]] {
            let spent = family.spent(proc(processes));
            assert_eq!((spent.cpu_ns, spent.kernel_ns), (120 * MS, 40 * MS));
        }
        assert_eq!(family.members.len(), 1);
    }

    #[test]
    fn an_attach_takes_no_earlier_time_for_its_own() {
        let spent = |children, later| {
            let mut family = Family::of(&[1], children, proc(&[(1, 500, 100)]));
            family.spent(proc(&[later])).cpu_ns / MS
        };
        // 59.9 + 59.9 ms read as 100, and 0.2 ms later as 120.
        assert_eq!(spent(Children::FromNow, (1, 507, 120)), 7);
        assert_eq!(spent(Children::FromNow, (1, 507, 100)), 7);
        assert_eq!(spent(Children::FromNow, (1, 507, 200)), 87);
        assert_eq!(spent(Children::Excluded, (1, 507, 200)), 7);
    }

    #[test]
    fn time_goes_on_counting_after_the_scheduler_has_lost_a_process() {
        let mut account = TaskAccount::default();
        let readings = [(100, 90), (700, 1000), (770, 0)].map(|(counted, scheduled)| {
            let usage = account.combine(counted * MS, times(scheduled));
            (usage.cpu_ns / MS, usage.detached_ns / MS)
        });
        assert_eq!(readings, [(100, 0), (1000, 300), (1070, 300)]);
    }
}
