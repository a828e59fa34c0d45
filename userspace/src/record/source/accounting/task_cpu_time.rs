//! Measures the CPU time of threads, or of processes and their new descendants.
//!
//! The kernel offers two measurements, and both can only undercount:
//! - An inherited perf counter follows every descendant, including orphans, on just the chosen
//!   CPUs. But it detaches before a process's address space is torn down, and at a set-user-id
//!   `exec`.
//! - The scheduler's times cover a whole process, and are added to the parent that reaps it. But an
//!   orphan's time is lost, and `/proc` truncates a parent's sum to clock ticks.
//!
//! So the result is the counter's time, plus the largest excess of the scheduler's time so far.

use nix::time::ClockId;
use nix::unistd::Pid;

use crate::profile::Usage;
use crate::record::host::{clock, fd_limit, procfs};
use crate::record::settings::Settings;
use crate::record::source::target_scope::TargetScope;
use crate::sys::child::zombie_cpu_time;
use crate::sys::perf::{Counter, PerfTarget, dummy_attr};

/// Maximum number of perf counters. More would use fds that are needed for mapped files.
const MAX_COUNTERS: usize = 4096;
const RESERVED_FDS: usize = 32;
/// Maximum truncation error of `cutime + cstime`: one `USER_HZ` tick each.
const TRUNCATION_NS: u64 = 20_000_000;

#[derive(Default)]
pub struct TaskCpuTime {
    pub inherits: bool,
    counters: Vec<Counter>,
    /// `None` unless the target is whole processes on all CPUs.
    process_set: Option<ProcessSet>,
    /// Descendants that existed before the attach, and are not sampled.
    unsampled: ProcessSet,
    /// The time during which the counters were detached: the largest excess of the scheduler's time
    /// over theirs. It does not shrink when the scheduler's sum loses an orphan's time.
    detached_ns: u64,
}

impl TaskCpuTime {
    pub fn open(settings: &Settings, scope: &TargetScope) -> Option<Self> {
        let cpus: Vec<Option<u16>> = if settings.cpus.is_empty() {
            vec![None]
        } else {
            scope.cpus.iter().copied().map(Some).collect()
        };
        if scope.threads.len() * cpus.len() > MAX_COUNTERS {
            return None;
        }
        // The counter counts nothing, but its `time_running` is the CPU time of its threads.
        let mut attr = dummy_attr();
        scope.configure_attr(&mut attr);
        attr.set_disabled(scope.awaits_exec.into());
        let mut counters = Vec::new();
        for &tid in &scope.threads {
            for &cpu in &cpus {
                match Counter::open(attr, PerfTarget::Thread(tid), cpu, None) {
                    Ok(counter) => counters.push(counter),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(_) => return None,
                }
            }
        }
        if !fd_limit::can_open(RESERVED_FDS) {
            return None;
        }
        let unsampled = &scope.unsampled_children;
        // A parent's `cutime` also gains the time of unsampled children, which must not count.
        let children = if scope.awaits_exec {
            ChildTime::All
        } else if unsampled.is_empty() {
            ChildTime::FromNow
        } else {
            ChildTime::Excluded
        };
        let process_set = ProcessSet::of(&scope.processes, children, ProcessTimes::of);
        Some(Self {
            inherits: scope.inherits,
            counters,
            process_set: (scope.inherits && settings.cpus.is_empty()).then_some(process_set),
            unsampled: ProcessSet::of(unsampled, ChildTime::FromNow, ProcessTimes::of),
            detached_ns: 0,
        })
    }

    pub fn add_process(&mut self, pid: u32) {
        if let Some(process_set) = &mut self.process_set {
            process_set.members.push(Member {
                pid,
                child_baseline_ns: Some(0),
            });
        }
    }

    pub fn read(&mut self) -> Option<Usage> {
        // Read the scheduler first, or the time between the two reads would count as detached.
        let process_set = self.process_set.as_mut();
        let scheduled = process_set.map(|it| it.cpu_time(ProcessTimes::of));
        let mut counted = 0;
        for counter in &self.counters {
            counted += counter.read().ok()?.time_running;
        }
        Some(Usage {
            children_ns: self.unsampled.cpu_time(ProcessTimes::of).cpu_ns,
            ..self.combine(counted, scheduled.unwrap_or_default())
        })
    }

    fn combine(&mut self, counted: u64, scheduled: Times) -> Usage {
        let excess_ns = scheduled.cpu_ns.saturating_sub(counted);
        self.detached_ns = self.detached_ns.max(excess_ns);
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
    children: Times,
}

impl ProcessTimes {
    fn of(pid: u32) -> Option<Self> {
        // A reaped process stays in `/proc` briefly after its time was added to its parent's.
        let stat = procfs::stat(pid).filter(|stat| stat.state != 'X')?;
        // The process's CPU clock is exact, whereas `stat` has a resolution of 10 ms.
        let own_ns = ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32)).map_or(0, clock::read);
        let children_ns = match zombie_cpu_time(pid) {
            Some(total) => (total.as_nanos() as u64).saturating_sub(own_ns),
            None => procfs::ticks_to_ns((stat.cutime + stat.cstime) as u64),
        };
        Some(Self {
            own: Times {
                cpu_ns: own_ns,
                kernel_ns: procfs::ticks_to_ns(stat.stime),
            },
            children: Times {
                cpu_ns: children_ns,
                kernel_ns: procfs::ticks_to_ns(stat.cstime as u64),
            },
        })
    }
}

/// How much of the time of a process's reaped children is counted.
#[derive(Clone, Copy)]
enum ChildTime {
    Excluded,
    /// The process is new, so it has no earlier children.
    All,
    FromNow,
}

struct Member {
    pid: u32,
    /// Upper bound on the children's time at the start, or `None` if that time is excluded. Using
    /// the truncated value as the baseline would attribute earlier time to the recording.
    child_baseline_ns: Option<u64>,
}

/// A set of processes whose CPU time is read from the scheduler.
#[derive(Default)]
struct ProcessSet {
    /// Parents come first, so a child reaped during a reading is missed rather than counted twice.
    members: Vec<Member>,
    at_start: Times,
}

impl ProcessSet {
    fn of(pids: &[u32], children: ChildTime, read: impl Fn(u32) -> Option<ProcessTimes>) -> Self {
        let member = |&pid| Member {
            pid,
            child_baseline_ns: match children {
                ChildTime::Excluded => None,
                ChildTime::All => Some(0),
                ChildTime::FromNow => read(pid).map(|it| it.children.cpu_ns + TRUNCATION_NS),
            },
        };
        let mut process_set = Self {
            members: pids.iter().map(member).collect(),
            at_start: Times::default(),
        };
        process_set.at_start = process_set.cpu_time(read);
        process_set
    }

    /// Returns the time used since the start, and removes members that no longer exist.
    fn cpu_time(&mut self, read: impl Fn(u32) -> Option<ProcessTimes>) -> Times {
        let mut sum = Times::default();
        self.members.retain(|member| {
            let Some(ProcessTimes { own, children }) = read(member.pid) else {
                return false;
            };
            sum.cpu_ns += own.cpu_ns;
            sum.kernel_ns += own.kernel_ns;
            if let Some(baseline_ns) = member.child_baseline_ns {
                sum.cpu_ns += children.cpu_ns.max(baseline_ns);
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

    /// Returns times of which a third is kernel time.
    fn times(milliseconds: u64) -> Times {
        Times {
            cpu_ns: milliseconds * MS,
            kernel_ns: milliseconds * MS / 3,
        }
    }

    /// Mocks `/proc`. Each entry is a pid, its own milliseconds, and its children's.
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
        let mut task_time = TaskCpuTime {
            process_set: Some(ProcessSet::of(&[1], ChildTime::All, proc(&[(1, 3, 0)]))),
            ..TaskCpuTime::default()
        };
        task_time.add_process(2);
        let mut process_set = task_time.process_set.unwrap();
        for processes in [&[(1, 33, 0), (2, 60, 30)][..], &[(1, 33, 90)]] {
            let spent = process_set.cpu_time(proc(processes));
            assert_eq!((spent.cpu_ns, spent.kernel_ns), (120 * MS, 40 * MS));
        }
        assert_eq!(process_set.members.len(), 1);
    }

    #[test]
    fn an_attach_excludes_earlier_cpu_time() {
        let spent = |children, later| {
            let mut process_set = ProcessSet::of(&[1], children, proc(&[(1, 500, 100)]));
            process_set.cpu_time(proc(&[later])).cpu_ns / MS
        };
        // A `cutime` and a `cstime` of 59.9 ms each sum to 100 ms in ticks; 0.2 ms later, to 120.
        assert_eq!(spent(ChildTime::FromNow, (1, 507, 120)), 7);
        assert_eq!(spent(ChildTime::FromNow, (1, 507, 100)), 7);
        assert_eq!(spent(ChildTime::FromNow, (1, 507, 200)), 87);
        assert_eq!(spent(ChildTime::Excluded, (1, 507, 200)), 7);
    }

    #[test]
    fn the_total_keeps_growing_after_an_orphan_is_lost() {
        let mut task_time = TaskCpuTime::default();
        let readings = [(100, 90), (700, 1000), (770, 0)].map(|(counted, scheduled)| {
            let usage = task_time.combine(counted * MS, times(scheduled));
            (usage.cpu_ns / MS, usage.detached_ns / MS)
        });
        assert_eq!(readings, [(100, 0), (1000, 300), (1070, 300)]);
    }
}
