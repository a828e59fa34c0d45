//! Builds profiles from batches of samples and side-band records. It is used by the recorder and by
//! the importers of formats that hold raw addresses.
//!
//! ```text
//! Batch -> tracker -> Unwinder -> frames -> Assembler -> unsymbolized profile
//!              \         |                      |
//!               `---- CodeCache          one Builder per cut
//! ```
//!
//! A continuous recording is divided into cuts, each the profile of one interval. The pipeline
//! never blocks on symbolization.

mod assembler;
pub mod event;
mod files;
pub mod perf_record;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
pub mod tracker;
mod unwinder;

use assembler::{Assembler, SampledThread, ThreadState};
use event::{Batch, Cause, Event, EventData, ProcessInfo};
use files::Files;
use tracker::{ProcessLifetime, Tracker};
pub use unwinder::TablePageRequests;
use unwinder::{LastCallers, Unwinder};

use crate::code::cache::{CodeCache, CodeFileId, IdleLimit};
use crate::code::symbols::{CodeSource, RawProfile, Symbolizer};
use crate::profile::{File, Info, Name, Profile};

/// Per-thread state of the unwinder and the assembler. Both describe the thread's previous stack,
/// so they must be reset together.
#[derive(Default)]
struct ThreadCache {
    last_callers: LastCallers,
    state: ThreadState,
}

pub struct Pipeline {
    tracker: Tracker<ThreadCache>,
    files: Files,
    unwinder: Unwinder,
    assembler: Assembler,
    /// Timestamp before which samples are discarded.
    discard_before: u64,
    /// PID excluded from unwind table uploads.
    excluded_pid: Option<u32>,
    needs_timestamps: bool,
}

impl Pipeline {
    /// Starts a profile at timestamp `start`. `kernel` is the file entry for kernel frames.
    pub fn new(info: Info, start: u64, kernel: File) -> Self {
        Self {
            tracker: Tracker::default(),
            files: Files::default(),
            unwinder: Unwinder::default(),
            assembler: Assembler::new(info, start, kernel),
            discard_before: start,
            excluded_pid: None,
            needs_timestamps: false,
        }
    }

    /// Returns the current profile. The caller may remove samples; the other tables only grow.
    pub fn profile(&mut self) -> &mut Profile {
        self.assembler.profile()
    }

    /// Enables checking the kernel module's unwinder against the one in user space, on samples that
    /// allow both.
    pub fn compare_unwinders(&mut self) {
        self.unwinder.compare_mode = true;
    }

    /// Stops a process's samples from requesting unwind tables. This is for the recorder itself:
    /// building a table page (the unwind rules for 64 kB of a file) costs about as much as
    /// unwinding 30 stack copies, and the recorder's samples are too few and scattered to repay
    /// that.
    pub fn exclude_from_tables(&mut self, pid: u32) {
        self.excluded_pid = Some(pid);
    }

    /// Returns the table pages to upload to the module, and the cache that holds their files. Call
    /// it before [`Self::housekeep`], which may close those files.
    pub fn take_table_requests(&mut self) -> (TablePageRequests, &CodeCache) {
        (
            std::mem::take(&mut self.unwinder.table_requests),
            &self.files.cache,
        )
    }

    /// Returns whether samples must keep their timestamps, which symbolizing JIT code depends on.
    pub fn needs_timestamps(&self) -> bool {
        self.needs_timestamps
    }

    pub fn discard_before(&self) -> u64 {
        self.discard_before
    }

    /// Adds a batch to the profile. May reorder the batch's events.
    pub fn feed(&mut self, batch: &mut Batch) {
        // A batch of only counter samples needs no sorting. In ring order a thread's samples are
        // consecutive, so the thread is looked up once for all of them.
        let is_counter = |event: &Event| match &event.data {
            EventData::Sample(sample) => matches!(sample.cause, Cause::Count(_)),
            _ => false,
        };
        if !batch.only_counter_samples() && !batch.events.iter().all(is_counter) {
            batch.events.sort_by_key(|event| event.time);
        }
        if !batch.python_code.is_empty() {
            let time = batch.events.last().map_or(0, |event| event.time);
            self.assembler.add_python_code(&batch.python_code, time);
        }
        let mut rest = &batch.events[..];
        while let [event, ..] = rest {
            if matches!(event.data, EventData::Sample(_)) {
                rest = &rest[self.add_samples(rest, &batch.words)..];
            } else {
                self.apply_side_band(event);
                rest = &rest[1..];
            }
        }
        // Synthetic start-up events have timestamp 0, which says nothing about when the batch was
        // recorded.
        let last = batch.events.last().map(|event| event.time);
        let last = last.filter(|&time| time != 0);
        let info = &mut self.assembler.profile().info;
        if last.is_none_or(|now| now >= self.discard_before) {
            info.losses.add(&batch.losses);
            info.usage.add(&batch.usage);
        }
        info.unwinding
            .add(&std::mem::take(&mut self.unwinder.stats));
        batch.notes.iter().for_each(|note| info.note(note));
    }

    fn apply_side_band(&mut self, event: &Event) {
        let &Event { time, pid, tid, .. } = event;
        let cache = &mut self.files.cache;
        match &event.data {
            EventData::Sample(_) => {}
            EventData::Map(mapping) => self.tracker.map(pid, tid, mapping, cache),
            EventData::Unmap(range) => self.tracker.unmap(pid, range.clone(), cache),
            EventData::Comm(name) => {
                self.tracker.set_comm(pid, tid, name.clone());
                self.assembler.rename(tid, name);
            }
            EventData::Exec(name) => {
                if let Some(lifetime) = self.tracker.lifetime(pid) {
                    let ended = ProcessLifetime {
                        end: Some(time),
                        ..lifetime.clone()
                    };
                    self.assembler.update_process(pid, &ended);
                }
                self.tracker.exec(time, pid, name.clone(), cache);
            }
            &EventData::Fork {
                parent_pid,
                parent_tid,
            } => {
                self.tracker.fork(pid, tid, (parent_pid, parent_tid), cache);
                if pid != parent_pid && pid == tid {
                    self.tracker.set_start(pid, time);
                }
            }
            EventData::Info(info) => {
                self.tracker.set_info(pid, info);
                self.update_process(pid);
            }
            EventData::Exit => {
                self.tracker.exit(time, tid);
                self.assembler.exit(tid);
                self.update_process(pid);
            }
            &EventData::SwitchOut { preempted, .. } => {
                self.assembler.switch_out(tid, time, preempted)
            }
            EventData::SwitchIn => self.assembler.switch_in(tid, time),
        }
    }

    fn update_process(&mut self, pid: u32) {
        if let Some(lifetime) = self.tracker.lifetime(pid) {
            self.assembler.update_process(pid, lifetime);
        }
    }

    /// Adds the leading samples of `events` that belong to one thread, and returns their count.
    fn add_samples(&mut self, events: &[Event], words: &[u64]) -> usize {
        let Event { pid, tid, .. } = events[0];
        let (process, thread) = self.tracker.get_or_add(pid, tid);
        self.unwinder.skips_table_requests = self.excluded_pid == Some(pid);
        process.lifetime.is_sampled = true;
        let has_exited = thread.exited.is_some();
        let last_callers = &mut thread.cached.last_callers;
        let mut sampled = SampledThread {
            process,
            name: &thread.name,
            state: &mut thread.cached.state,
        };
        for (count, event) in events.iter().enumerate() {
            let raw = match &event.data {
                EventData::Sample(raw) if event.tid == tid && event.pid == pid => raw,
                _ => return count,
            };
            // An exiting thread has no user stack, as its address space is being torn down. Its
            // last switch-out starts no wait (off-CPU interval), as no switch-in follows.
            let is_exiting = has_exited && raw.in_kernel;
            let is_wanted = match raw.cause {
                // A wait that began before the profile still counts from the profile's start.
                Cause::Switch | Cause::Asleep => !has_exited,
                Cause::Wake { woken_tid, .. } => {
                    event.time >= self.discard_before && self.assembler.awaits_waker(woken_tid)
                }
                _ => event.time >= self.discard_before,
            };
            if !is_wanted {
                continue;
            }
            // Don't attribute IRQ wake-ups to the interrupted thread.
            let is_irq_wake = matches!(
                raw.cause,
                Cause::Wake {
                    in_interrupt: true,
                    ..
                }
            );
            let frames = if is_exiting || is_irq_wake {
                None
            } else {
                let cache = &mut self.files.cache;
                self.unwinder
                    .unwind(cache, process, last_callers, (event.time, raw), words)
            };
            self.assembler
                .add_sample(&self.files.cache, &mut sampled, (event, raw), words, frames);
        }
        events.len()
    }

    /// Accounts the waits (off-CPU intervals) in progress up to `now`, and updates the duration.
    pub fn flush_waits(&mut self, now: u64) {
        self.assembler.flush_waits(now);
    }

    pub fn update_duration(&mut self, now: u64) -> u64 {
        self.assembler.update_duration(now)
    }

    /// Drops all process state, which would go stale while no events arrive.
    pub fn pause(&mut self) {
        self.tracker.clear_processes(&mut self.files.cache);
        self.assembler.pause();
    }

    /// Drops exited processes and closes files that have been unmapped for a while. Returns the
    /// closed files that had samples.
    pub fn housekeep(
        &mut self,
        limit: IdleLimit,
        now: u64,
        symbolizer: &Symbolizer,
    ) -> Vec<CodeFileId> {
        for (_, source) in self.files.cache.sampled_files() {
            if let CodeSource::Jit(map) = source {
                self.needs_timestamps |= map.poll();
            }
        }
        self.tracker.sweep(now, &mut self.files.cache);
        // Don't wait for the next sweep if file descriptors may run out.
        if self.files.cache.open_files() > limit.files {
            self.tracker.unmap_exited(&mut self.files.cache);
        }
        self.files
            .close_idle(limit, now, &mut self.assembler, symbolizer)
    }

    pub fn prepare_symbolization(&mut self, profile: Profile, end: u64) -> RawProfile {
        self.files.prepare_symbolization(profile, end)
    }

    /// Ends the profile and starts the next without losing a sample. All events up to `now` must
    /// have been fed. The code cache is kept.
    pub fn cut(&mut self, now: u64) -> RawProfile {
        let profile = self.assembler.cut(now);
        let raw = self.prepare_symbolization(profile, now);
        self.reset_profile_caches();
        self.files.expire(&raw.profile, now);
        raw
    }

    pub fn move_to_cgroup(&mut self, pid: u32, cgroup: &Name) {
        if let Some(lifetime) = self.tracker.lifetime(pid)
            && lifetime.end.is_none()
            && lifetime.info.cgroup != *cgroup
        {
            let info = ProcessInfo {
                cgroup: cgroup.clone(),
                ..lifetime.info.clone()
            };
            self.tracker.set_info(pid, &info);
            self.update_process(pid);
        }
    }

    /// Discards the profile, and any samples from before `now` that arrive later.
    pub fn reset(&mut self, now: u64) {
        self.cut(now);
        self.discard_before = now;
    }

    /// Drops the table entries that no remaining sample refers to.
    pub fn compact(&mut self) {
        self.assembler.compact();
        self.reset_profile_caches();
    }

    fn reset_profile_caches(&mut self) {
        self.tracker.clear_thread_caches();
        self.files.retain_for(self.assembler.profile());
    }
}

#[cfg(test)]
impl Pipeline {
    pub fn rule_lookups(&self) -> usize {
        self.files.cache.rule_lookups
    }

    pub fn open_files(&self) -> usize {
        self.files.cache.open_files()
    }
}
