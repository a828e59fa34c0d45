//! Follows processes and threads through their events, which it is given in order of time. So it
//! always knows the names and the address space that held at the next sample.
//!
//! `T` is what the caller remembers of a thread. It is reset to its default whenever what it may
//! have been derived from changes.

mod space;

use rustc_hash::FxHashMap;
pub use space::AddressSpace;

use crate::pipeline::event::Mapping;
use crate::profile::Name;

/// How long an ended thread is remembered, in nanoseconds. Its exit is reported before the kernel
/// tears it down, which is sampled too.
const EXIT_GRACE_NS: u64 = 2_000_000_000;

#[derive(Default)]
pub struct Process {
    /// The name of the main thread.
    pub name: Name,
    pub space: AddressSpace,
    /// Changes whenever the process's name or the meaning of a code address does. It is never 0,
    /// and no two processes of a tracker ever have the same.
    pub version: u64,
    n_threads: usize,
}

#[derive(Default)]
pub struct Thread<T> {
    pid: u32,
    pub name: Name,
    pub exited: Option<u64>,
    /// The process's version that `memo` was made under.
    version: u64,
    pub memo: T,
}

#[derive(Default)]
pub struct Tracker<T> {
    processes: FxHashMap<u32, Process>,
    threads: FxHashMap<u32, Thread<T>>,
    /// The last version handed out.
    version: u64,
    swept: u64,
}

impl<T: Default> Tracker<T> {
    /// A thread and its process, which are made up if no event has told of them.
    #[inline]
    pub fn find(&mut self, pid: u32, tid: u32) -> (&mut Process, &mut Thread<T>) {
        if self
            .threads
            .get(&tid)
            .is_none_or(|thread| thread.pid != pid)
        {
            let name = self.processes.get(&pid).map(|process| process.name.clone());
            self.add_thread(pid, tid, name.unwrap_or_default());
        }
        let (Some(process), Some(thread)) =
            (self.processes.get_mut(&pid), self.threads.get_mut(&tid))
        else {
            unreachable!("a thread keeps its process");
        };
        if thread.version != process.version {
            (thread.version, thread.memo) = (process.version, T::default());
        }
        (process, thread)
    }

    #[cold]
    fn add_thread(&mut self, pid: u32, tid: u32, name: Name) {
        let process = self.processes.entry(pid).or_default();
        process.n_threads += 1;
        if process.version == 0 {
            self.version += 1;
            process.version = self.version;
        }
        let thread = Thread {
            pid,
            name,
            ..Thread::default()
        };
        if let Some(old) = self.threads.insert(tid, thread) {
            release(&mut self.processes, old.pid);
        }
    }

    /// Makes everything remembered of a process and its threads stale.
    fn renew(&mut self, pid: u32, tid: u32) -> &mut Process {
        self.version += 1;
        let version = self.version;
        let process = self.find(pid, tid).0;
        process.version = version;
        process
    }

    pub fn map(&mut self, pid: u32, tid: u32, mapping: Mapping) {
        if self.find(pid, tid).0.space.map(mapping) {
            self.renew(pid, tid);
        }
    }

    pub fn rename(&mut self, pid: u32, tid: u32, name: Name) {
        let (process, thread) = self.find(pid, tid);
        if thread.name != name {
            (thread.name, thread.memo) = (name.clone(), T::default());
        }
        if process.name != name && (pid == tid || process.name.is_empty()) {
            self.renew(pid, tid).name = name;
        }
    }

    pub fn exec(&mut self, time: u64, pid: u32, name: Name) {
        // A thread that calls `exec` takes over the main thread's id, and its own gets no exit.
        if self.find(pid, pid).0.n_threads > 1 {
            for thread in self.threads.values_mut().filter(|thread| thread.pid == pid) {
                thread.exited.get_or_insert(time);
            }
        }
        self.add_thread(pid, pid, name.clone());
        let process = self.renew(pid, pid);
        (process.name, process.space) = (name, AddressSpace::default());
    }

    pub fn fork(&mut self, pid: u32, tid: u32, parent_pid: u32, parent_tid: u32) {
        let name = self
            .threads
            .get(&parent_tid)
            .map(|parent| parent.name.clone());
        let name = name.unwrap_or_default();
        self.add_thread(pid, tid, name.clone());
        if pid != parent_pid {
            let space = (self.processes.get(&parent_pid)).map(|parent| parent.space.clone());
            let process = self.renew(pid, tid);
            (process.name, process.space) = (name, space.unwrap_or_default());
        }
    }

    pub fn exit(&mut self, time: u64, tid: u32) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.exited = Some(time);
        }
    }

    /// Forgets the threads that ended a while before `now`, and the processes left with none.
    pub fn sweep(&mut self, now: u64) {
        if now.saturating_sub(self.swept) < EXIT_GRACE_NS / 2 {
            return;
        }
        self.swept = now;
        self.threads.retain(|_, thread| {
            let is_past = thread
                .exited
                .is_some_and(|at| now.saturating_sub(at) > EXIT_GRACE_NS);
            if is_past {
                release(&mut self.processes, thread.pid);
            }
            !is_past
        });
    }

    pub fn forget_processes(&mut self) {
        self.processes.clear();
        self.threads.clear();
    }

    /// Resets all that the caller remembers.
    pub fn forget_memos(&mut self) {
        (self.threads.values_mut()).for_each(|thread| thread.memo = T::default());
    }
}

fn release(processes: &mut FxHashMap<u32, Process>, pid: u32) {
    if let Some(process) = processes.get_mut(&pid) {
        process.n_threads -= 1;
        if process.n_threads == 0 {
            processes.remove(&pid);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::address::Address;
    use crate::pipeline::event::Backing;

    type Plain = Tracker<u32>;

    fn with_process(pid: u32) -> Plain {
        let mut tracker = Plain::default();
        tracker.exec(0, pid, Name::new("app"));
        let mapping = Mapping {
            range: 0x1000..0x2000,
            offset: 0,
            backing: Backing::Anonymous,
        };
        tracker.map(pid, pid, mapping);
        tracker
    }

    fn state(tracker: &mut Plain, pid: u32, tid: u32) -> (String, bool) {
        let process = tracker.find(pid, tid).0;
        let is_mapped = process.space.find(Address(0x1800)).is_some();
        (process.name.to_string(), is_mapped)
    }

    #[test]
    fn fork_inherits_and_exec_resets_the_child_alone() {
        let mut tracker = with_process(1);
        tracker.fork(2, 2, 1, 1);
        assert_eq!(state(&mut tracker, 2, 2), ("app".into(), true));
        tracker.exec(1, 2, Name::new("new"));
        assert_eq!(state(&mut tracker, 2, 2), ("new".into(), false));
        assert_eq!(state(&mut tracker, 1, 1), ("app".into(), true));
    }

    #[test]
    fn a_reused_id_keeps_nothing_of_its_last_owner() {
        let mut tracker = with_process(1);
        tracker.find(1, 1).1.memo = 7;
        tracker.exit(1, 1);
        tracker.rename(9, 9, Name::new("other"));
        tracker.fork(1, 1, 9, 9);
        assert_eq!(state(&mut tracker, 1, 1), ("other".into(), false));
        assert_eq!(tracker.find(1, 1).1.memo, 0);
    }

    #[test]
    fn a_process_outlives_its_main_thread_and_is_forgotten_after_its_last() {
        let mut tracker = with_process(1);
        tracker.fork(1, 2, 1, 1);
        tracker.rename(1, 2, Name::new("worker"));
        tracker.exit(1, 1);
        tracker.sweep(2 * EXIT_GRACE_NS);
        assert_eq!(state(&mut tracker, 1, 2), ("app".into(), true));
        tracker.exit(2 * EXIT_GRACE_NS, 2);
        tracker.sweep(4 * EXIT_GRACE_NS);
        assert!(tracker.processes.is_empty() && tracker.threads.is_empty());
    }

    #[test]
    fn exec_from_a_second_thread_leaves_no_thread_behind() {
        let mut tracker = with_process(1);
        tracker.fork(1, 2, 1, 1);
        tracker.exit(1, 1);
        tracker.exec(2, 1, Name::new("new"));
        tracker.sweep(2 * EXIT_GRACE_NS);
        assert_eq!(tracker.threads.keys().collect::<Vec<_>>(), [&1]);
    }
}
