//! Tracks processes and threads from side-band events (mmap, comm, fork and exit). Events are
//! applied in timestamp order, so the comms and address spaces are valid for the next sample.
//!
//! `T` is the caller's cached data for a thread, reset when a comm or a code mapping changes.

mod address_space;
mod lifetime;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use address_space::{AddressSpace, RegionContent};
pub use lifetime::ProcessLifetime;
use rustc_hash::{FxHashMap, FxHashSet};

use super::event::{Mapping, ProcessInfo};
use crate::code::address_cache::MappingsVersion;
use crate::code::cache::CodeCache;
use crate::profile::Name;

/// How long an exited thread is kept. The kernel reports the exit before it tears the thread down,
/// and the teardown is sampled too.
const EXIT_GRACE_NS: u64 = 2_000_000_000;

#[derive(Default)]
pub struct Process {
    /// The main thread's comm.
    pub name: Name,
    pub address_space: AddressSpace,
    /// Changes whenever the process's comm or code mappings do. Unique within a tracker.
    pub version: MappingsVersion,
    pub lifetime: ProcessLifetime,
    /// Number of tracked threads, including exited ones.
    n_threads: usize,
    /// Number of tracked threads that have not exited.
    n_running: usize,
}

#[derive(Default)]
pub struct Thread<T> {
    pid: u32,
    pub name: Name,
    /// Timestamp of the thread's exit.
    pub exited: Option<u64>,
    /// The process version for which `cached` is valid.
    version: MappingsVersion,
    pub cached: T,
}

#[derive(Default)]
pub struct Tracker<T> {
    processes: FxHashMap<u32, Process>,
    threads: FxHashMap<u32, Thread<T>>,
    last_version: MappingsVersion,
    last_sweep: u64,
    /// Address spaces of removed processes. The next sweep releases their mappings in the cache.
    dead_address_spaces: Vec<AddressSpace>,
}

impl<T: Default> Tracker<T> {
    /// Returns a thread and its process, creating them if no event has reported them.
    #[inline]
    pub fn get_or_add(&mut self, pid: u32, tid: u32) -> (&mut Process, &mut Thread<T>) {
        let is_known = self.threads.get(&tid).is_some_and(|it| it.pid == pid);
        if !is_known {
            let name = self.processes.get(&pid).map(|process| process.name.clone());
            self.add_thread(pid, tid, name.unwrap_or_default());
        }
        let (Some(process), Some(thread)) =
            (self.processes.get_mut(&pid), self.threads.get_mut(&tid))
        else {
            unreachable!("a thread keeps its process");
        };
        if thread.version != process.version {
            thread.version = process.version;
            thread.cached = T::default();
        }
        (process, thread)
    }

    #[cold]
    fn add_thread(&mut self, pid: u32, tid: u32, name: Name) {
        let process = self.processes.entry(pid).or_insert_with(|| Process {
            version: self.last_version.advance(),
            ..Process::default()
        });
        process.n_threads += 1;
        process.n_running += 1;
        let thread = Thread {
            pid,
            name,
            ..Thread::default()
        };
        if let Some(old) = self.threads.insert(tid, thread) {
            if old.exited.is_none()
                && let Some(process) = self.processes.get_mut(&old.pid)
            {
                process.n_running = process.n_running.saturating_sub(1);
            }
            self.release(old.pid);
        }
    }

    /// Drops one thread's reference to the process, and removes the process after the last.
    fn release(&mut self, pid: u32) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        process.n_threads -= 1;
        if process.n_threads == 0 {
            self.dead_address_spaces
                .push(std::mem::take(&mut process.address_space));
            self.processes.remove(&pid);
        }
    }

    /// Gives the process a new version, which invalidates its cached state and its threads'.
    fn bump_version(&mut self, pid: u32, tid: u32) -> &mut Process {
        let version = self.last_version.advance();
        let process = self.get_or_add(pid, tid).0;
        process.version = version;
        process
    }

    pub fn map(&mut self, pid: u32, tid: u32, mapping: &Mapping, cache: &mut CodeCache) {
        if self
            .get_or_add(pid, tid)
            .0
            .address_space
            .map(mapping, cache)
        {
            self.bump_version(pid, tid);
        }
    }

    pub fn unmap(&mut self, pid: u32, range: Range<u64>, cache: &mut CodeCache) {
        if let Some(process) = self.processes.get_mut(&pid)
            && process.address_space.unmap(range, cache)
        {
            process.version = self.last_version.advance();
        }
    }

    pub fn set_comm(&mut self, pid: u32, tid: u32, name: Name) {
        let (process, thread) = self.get_or_add(pid, tid);
        if thread.name != name {
            thread.name = name.clone();
            thread.cached = T::default();
        }
        if process.name != name && (pid == tid || process.name.is_empty()) {
            self.bump_version(pid, tid).name = name;
        }
    }

    pub fn exec(&mut self, time: u64, pid: u32, name: Name, cache: &mut CodeCache) {
        // A thread that calls `exec` takes over the main thread's TID. Its old TID gets no exit.
        if self.get_or_add(pid, pid).0.n_threads > 1 {
            for thread in self.threads.values_mut().filter(|thread| thread.pid == pid) {
                thread.exited.get_or_insert(time);
            }
        }
        self.add_thread(pid, pid, name.clone());
        let process = self.bump_version(pid, pid);
        process.name = name;
        process.address_space.clear(cache);
        process.n_running = 1;
        process.lifetime.start = Some(time);
        process.lifetime.end = None;
        process.lifetime.is_sampled = false;
        process.lifetime.info.command_line = Name::default();
    }

    pub fn set_info(&mut self, pid: u32, info: &ProcessInfo) {
        if let Some(process) = self.processes.get_mut(&pid) {
            // Keep the original parent: `/proc` reports the process that adopted an orphan.
            let known = &mut process.lifetime.info;
            let parent = known.parent;
            *known = info.clone();
            if parent != 0 {
                known.parent = parent;
            }
        }
    }

    pub fn set_start(&mut self, pid: u32, time: u64) {
        self.get_or_add(pid, pid).0.lifetime.start = Some(time);
    }

    pub fn lifetime(&self, pid: u32) -> Option<&ProcessLifetime> {
        Some(&self.processes.get(&pid)?.lifetime)
    }

    pub fn fork(&mut self, pid: u32, tid: u32, parent: (u32, u32), cache: &mut CodeCache) {
        let (parent_pid, parent_tid) = parent;
        let name = self.threads.get(&parent_tid).map(|it| it.name.clone());
        let name = name.unwrap_or_default();
        self.add_thread(pid, tid, name.clone());
        if pid != parent_pid {
            let parent = self.processes.get(&parent_pid);
            let address_space = parent.map(|parent| parent.address_space.fork(cache));
            let info = parent.map(|parent| parent.lifetime.info.clone());
            let process = self.bump_version(pid, tid);
            process.name = name;
            process.n_running = 1;
            process.lifetime = ProcessLifetime::default();
            process.lifetime.info = info.unwrap_or_default();
            process.lifetime.info.parent = parent_pid;
            // The PID may be reused from an earlier process.
            process.address_space.clear(cache);
            process.address_space = address_space.unwrap_or_default();
        }
    }

    pub fn exit(&mut self, time: u64, tid: u32) {
        if let Some(thread) = self.threads.get_mut(&tid)
            && thread.exited.replace(time).is_none()
            && let Some(process) = self.processes.get_mut(&thread.pid)
        {
            process.n_running = process.n_running.saturating_sub(1);
            if process.n_running == 0 {
                process.lifetime.end = Some(time);
            }
        }
    }

    /// Removes threads whose exit grace time has passed, and processes left without threads.
    pub fn sweep(&mut self, now: u64, cache: &mut CodeCache) {
        if now.saturating_sub(self.last_sweep) >= EXIT_GRACE_NS / 2 {
            self.last_sweep = now;
            self.unmap_exited(cache);
            let is_expired = |_: &u32, thread: &mut Thread<T>| {
                let exited = thread.exited;
                exited.is_some_and(|at| now.saturating_sub(at) > EXIT_GRACE_NS)
            };
            let pids = self.threads.extract_if(is_expired).map(|(_, it)| it.pid);
            for pid in pids.collect::<Vec<_>>() {
                self.release(pid);
            }
        }
        for mut address_space in self.dead_address_spaces.drain(..) {
            address_space.clear(cache);
        }
    }

    /// Clears the address spaces of processes whose threads have all exited. Any further samples
    /// from them are in the kernel and need only the comm.
    pub fn unmap_exited(&mut self, cache: &mut CodeCache) {
        let running = self.threads.values().filter(|it| it.exited.is_none());
        let running: FxHashSet<u32> = running.map(|thread| thread.pid).collect();
        for (pid, process) in &mut self.processes {
            if !running.contains(pid) && !process.address_space.is_empty() {
                process.address_space.clear(cache);
                process.version = self.last_version.advance();
            }
        }
    }

    pub fn clear_processes(&mut self, cache: &mut CodeCache) {
        self.threads.clear();
        for (_, mut process) in self.processes.drain() {
            process.address_space.clear(cache);
        }
    }

    pub fn clear_thread_caches(&mut self) {
        for thread in self.threads.values_mut() {
            thread.cached = T::default();
        }
    }
}
