//! Tracks the target's live threads. After perf's fork and exit records may have been lost, it
//! checks `/proc` for threads that exited unnoticed, so that their processes' mappings and files
//! are released.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::record::host::clock::SECOND;
use crate::record::host::procfs;

/// Delay from a loss to the rescan, long enough for a thread that was exiting to finish.
const RESCAN_DELAY: u64 = SECOND;
/// Threads checked between two drains. Checking all at once could overrun a ring.
const THREADS_PER_STEP: usize = 128;

#[derive(Default)]
pub struct ThreadSet {
    /// The tids believed to be alive, by pid.
    processes: FxHashMap<u32, FxHashSet<u32>>,
    rescan_due: Option<u64>,
    last_loss: u64,
    /// The `(pid, tid)` pairs that the current rescan has yet to check.
    unchecked: Vec<(u32, u32)>,
}

impl ThreadSet {
    /// Schedules a rescan because records may have been lost around `time`.
    pub fn schedule_rescan(&mut self, time: u64) {
        self.rescan_due
            .get_or_insert(time.saturating_add(RESCAN_DELAY));
        self.last_loss = time;
    }

    /// While this is true, fork records may be missing too, so callers add threads from samples.
    pub fn is_rescan_scheduled(&self) -> bool {
        self.rescan_due.is_some()
    }

    pub fn add(&mut self, pid: u32, tid: u32) {
        // The idle task never exits.
        if pid != 0 {
            self.processes.entry(pid).or_default().insert(tid);
        }
    }

    /// Records an `exec`, which leaves a single thread whose tid is the pid.
    pub fn exec(&mut self, pid: u32) {
        self.processes.remove(&pid);
        self.add(pid, pid);
    }

    /// Removes a thread, and returns whether it was the last of its process.
    pub fn remove(&mut self, pid: u32, tid: u32) -> bool {
        let Some(threads) = self.processes.get_mut(&pid) else {
            return true;
        };
        threads.remove(&tid);
        threads.is_empty() && self.processes.remove(&pid).is_some()
    }

    pub fn is_rescanning(&self) -> bool {
        !self.unchecked.is_empty()
    }

    /// Runs one step of a due rescan. Returns exited `(pid, tid)` pairs for the caller to remove.
    pub fn find_exited(&mut self, now: u64) -> Vec<(u32, u32)> {
        if !self.is_rescanning() && self.rescan_due.is_some_and(|rescan_due| now >= rescan_due) {
            let is_recent = self.last_loss.saturating_add(RESCAN_DELAY) > now;
            self.rescan_due = is_recent.then_some(now.saturating_add(RESCAN_DELAY));
            for (&pid, tids) in &self.processes {
                self.unchecked.extend(tids.iter().map(|&tid| (pid, tid)));
            }
        }
        let first = self.unchecked.len().saturating_sub(THREADS_PER_STEP);
        let mut threads = self.unchecked.split_off(first);
        threads.retain(|&(pid, tid)| {
            self.processes.get(&pid).is_some_and(|it| it.contains(&tid))
                && procfs::has_exited(pid, tid)
        });
        threads
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exited_threads_are_found_only_after_a_loss() {
        let pid = std::process::id();
        let exited_tid = std::thread::spawn(nix::unistd::gettid).join().unwrap();
        let exited_tid = exited_tid.as_raw() as u32;
        while !procfs::has_exited(pid, exited_tid) {
            std::thread::yield_now();
        }
        let mut set = ThreadSet::default();
        set.add(pid, pid);
        set.add(pid, exited_tid);
        assert_eq!(set.find_exited(5 * SECOND), []);
        set.schedule_rescan(5 * SECOND);
        assert_eq!(set.find_exited(6 * SECOND), [(pid, exited_tid)]);
        assert!(!set.is_rescan_scheduled());
    }

    #[test]
    fn many_threads_are_checked_in_steps() {
        let mut set = ThreadSet::default();
        // These tids are above the kernel's maximum.
        (0..300).for_each(|index| set.add(1, 1 << 30 | index));
        set.schedule_rescan(0);
        let steps = [(); 4].map(|()| (set.find_exited(SECOND).len(), set.is_rescanning()));
        assert_eq!(steps, [(128, true), (128, true), (44, false), (0, false)]);
    }

    #[test]
    fn a_process_exits_with_its_last_thread() {
        let mut set = ThreadSet::default();
        set.add(1, 1);
        set.add(1, 2);
        assert!(!set.remove(1, 1));
        assert!(set.remove(1, 2));
        assert!(set.processes.is_empty());
    }
}
