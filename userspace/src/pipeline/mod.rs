//! Turns events into profiles. The recorder and the importers of raw addresses share it, whatever
//! their events came from.
//!
//! ```text
//! Batch -> tracker -> Unwinder -> frames -> Assembler -> profile, with no names
//!              \         |                      |
//!               `---- CodeCache          one Builder per cut
//! ```
//!
//! Nothing here waits for a name to be read.

mod assembler;
pub mod event;
pub mod perf_record;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
pub mod tracker;
mod unwinder;

use std::sync::Arc;

use assembler::{Assembler, Subject, ThreadState};
use event::{Batch, Cause, Description, Event, EventData};
use rustc_hash::{FxHashMap, FxHashSet};
use tracker::{Life, Tracker};
pub use unwinder::WantedPages;
use unwinder::{LastCallers, Unwinder};

use crate::code::cache::{CodeCache, CodeId, IdleLimit, max_cached_instructions};
use crate::code::symbols::{CodeSource, FileSymbols, NameSource, Symbolizer, UnnamedProfile};
use crate::profile::{File, FileId, FileKind, Info, Name, Profile};

/// This many times as many files as may be idle may wait for their names: they come in bursts.
const BACKLOG_FACTOR: usize = 4;
const CLOSED_UNNAMED: &str = "Programs came and went faster than their names could be read, and the \
    limit on open files let no more of them wait. Some lack names: raise `ulimit -Hn`.";

/// A cut frees the symbol tables of a file that has had no sample for this long.
const UNUSED_SYMBOLS_NS: u64 = 600_000_000_000;

#[derive(Default)]
struct KeptSymbols {
    symbols: Arc<FileSymbols>,
    /// The time of the last cut that had the file.
    last_used: u64,
}

/// What the two stages remember of a thread. They count frames from the same last stack, so they
/// are only ever reset together.
#[derive(Default)]
struct ThreadMemo {
    last_callers: LastCallers,
    state: ThreadState,
}

pub struct Pipeline {
    tracker: Tracker<ThreadMemo>,
    cache: CodeCache,
    unwinder: Unwinder,
    assembler: Assembler,
    /// The names found so far in the files that are open or in the profile.
    symbols: FxHashMap<File, KeptSymbols>,
    /// Samples before this time are left out.
    first_time: u64,
    /// A process for whose sake no unwind tables are wanted.
    untabled: Option<u32>,
    names_need_times: bool,
}

impl Pipeline {
    /// The profile begins at the events' time `start`. `kernel` is the entry for kernel frames.
    pub fn new(info: Info, start: u64, kernel: File) -> Self {
        Self {
            tracker: Tracker::default(),
            cache: CodeCache::default(),
            unwinder: Unwinder::default(),
            assembler: Assembler::new(info, start, kernel),
            symbols: FxHashMap::default(),
            first_time: start,
            untabled: None,
            names_need_times: false,
        }
    }

    /// The profile so far. Its samples may be taken away at any time; its tables only grow.
    pub fn profile(&mut self) -> &mut Profile {
        self.assembler.profile()
    }

    /// Has the module's frames checked against the reader's, in samples that come with both.
    pub fn compare_unwinders(&mut self) {
        self.unwinder.compares = true;
    }

    /// Leaves a process's samples to be copied. A page of a table costs as much as some thirty
    /// copies, which the recorder's own few and scattered samples would never repay.
    pub fn want_no_tables_for(&mut self, pid: u32) {
        self.untabled = Some(pid);
    }

    /// The pages of unwind tables that the module should get, and the cache that has their files.
    /// To be taken before [`Self::advance`] closes any.
    pub fn take_wanted_pages(&mut self) -> (WantedPages, &CodeCache) {
        (std::mem::take(&mut self.unwinder.wanted_pages), &self.cache)
    }

    /// Whether samples have to keep their times: there is generated code, whose names depend on them.
    pub fn names_need_times(&self) -> bool {
        self.names_need_times
    }

    /// The time of the start or of the last reset.
    pub fn first_time(&self) -> u64 {
        self.first_time
    }

    /// Adds a batch to the profile. It may put the batch's events in another order.
    pub fn feed(&mut self, batch: &mut Batch) {
        // Samples that change nothing can stay as they came, ring by ring: then a thread's samples
        // follow one another, and it has to be found only once for all of them.
        let is_inert = |event: &Event| match &event.data {
            EventData::Sample(sample) => matches!(sample.cause, Cause::Count(_)),
            _ => false,
        };
        if !batch.is_plain() && !batch.events.iter().all(is_inert) {
            batch.events.sort_by_key(|event| event.time);
        }
        if let Some(event) = batch
            .events
            .last()
            .filter(|_| !batch.python_code.is_empty())
        {
            self.assembler.learn_python(&batch.python_code, event.time);
        }
        let mut rest = &batch.events[..];
        while let [event, ..] = rest {
            if matches!(event.data, EventData::Sample(_)) {
                rest = &rest[self.add_samples(rest, &batch.words)..];
            } else {
                self.track(event);
                rest = &rest[1..];
            }
        }
        // What a recording begins with is told at the time 0, which says nothing of the batch.
        let last = batch.events.last().map(|event| event.time);
        let last = last.filter(|&time| time != 0);
        let info = &mut self.assembler.profile().info;
        if last.is_none_or(|now| now >= self.first_time) {
            info.losses.add(&batch.losses);
            info.usage.add(&batch.usage);
        }
        info.unwinding
            .add(&std::mem::take(&mut self.unwinder.counts));
        batch.notes.iter().for_each(|note| info.note(note));
    }

    fn track(&mut self, event: &Event) {
        let &Event { time, pid, tid, .. } = event;
        let cache = &mut self.cache;
        match &event.data {
            EventData::Sample(_) => {}
            EventData::Map(mapping) => self.tracker.map(pid, tid, mapping, cache),
            EventData::Unmap(range) => self.tracker.unmap(pid, range.clone(), cache),
            EventData::Rename(name) => self.tracker.rename(pid, tid, name.clone()),
            EventData::Exec(name) => {
                if let Some(life) = self.tracker.life(pid) {
                    let ended = Life {
                        end: Some(time),
                        ..life.clone()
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
            EventData::Describe(description) => {
                self.tracker.describe(pid, description);
                self.update_process(pid);
            }
            EventData::Exit => {
                self.tracker.exit(time, tid);
                self.assembler.exit(tid);
                self.update_process(pid);
            }
            &EventData::SwitchOut { preempted } => self.assembler.switch_out(tid, time, preempted),
            EventData::SwitchIn => self.assembler.switch_in(tid, time),
        }
    }

    fn update_process(&mut self, pid: u32) {
        if let Some(life) = self.tracker.life(pid) {
            self.assembler.update_process(pid, life);
        }
    }

    /// Adds the samples of one thread that `events` begins with, and returns how many there were.
    fn add_samples(&mut self, events: &[Event], words: &[u64]) -> usize {
        let Event { pid, tid, .. } = events[0];
        let (process, thread) = self.tracker.find(pid, tid);
        self.unwinder.skips_tables = self.untabled == Some(pid);
        let has_exited = thread.exited.is_some();
        let last_callers = &mut thread.memo.last_callers;
        let mut subject = Subject {
            process,
            name: &thread.name,
            state: &mut thread.memo.state,
        };
        for (count, event) in events.iter().enumerate() {
            let raw = match &event.data {
                EventData::Sample(raw) if event.tid == tid && event.pid == pid => raw,
                _ => return count,
            };
            // Its memory is being torn down, and its last switch has no waking to end it.
            let is_dying = has_exited && raw.in_kernel;
            let is_wanted = match raw.cause {
                // A wait that began early still counts from the start on.
                Cause::Switch => !is_dying,
                Cause::Wake { woken_tid, .. } => {
                    event.time >= self.first_time && self.assembler.awaits_waker(woken_tid)
                }
                _ => event.time >= self.first_time,
            };
            if !is_wanted {
                continue;
            }
            // The thread that an interrupt came upon has no part in what that does.
            let is_bystander = matches!(
                raw.cause,
                Cause::Wake {
                    in_interrupt: true,
                    ..
                }
            );
            let frames = if is_dying || is_bystander {
                None
            } else {
                let cache = &mut self.cache;
                self.unwinder
                    .unwind(cache, process, last_callers, (event.time, raw), words)
            };
            self.assembler
                .add_sample(&self.cache, &mut subject, (event, raw), words, frames);
        }
        events.len()
    }

    /// Counts the time up to `now` of the threads that are off the CPU, and notes the duration.
    pub fn catch_up(&mut self, now: u64) {
        self.assembler.catch_up(now);
    }

    /// Notes the duration alone, and returns it.
    pub fn note_duration(&mut self, now: u64) -> u64 {
        self.assembler.note_duration(now)
    }

    /// Forgets all processes, since no events will tell what they do next.
    pub fn pause(&mut self) {
        self.tracker.forget_processes(&mut self.cache);
        self.assembler.pause();
    }

    /// Forgets the processes that have ended, and closes the files that none has mapped for a while.
    /// Those that the profile needs go to the symbolizer's thread, which reads their names first.
    /// Returns the files that had samples.
    pub fn advance(&mut self, limit: IdleLimit, now: u64, symbolizer: &Symbolizer) -> Vec<CodeId> {
        for (_, source) in self.cache.sampled_files() {
            if let CodeSource::Jit(map) = source {
                self.names_need_times |= map.poll();
            }
        }
        self.tracker.sweep(now, &mut self.cache);
        // Without waiting for the next sweep, if descriptors may run out.
        if self.cache.open_files() > limit.files {
            self.tracker.unmap_exited(&mut self.cache);
        }
        let mut needed = FxHashMap::default();
        let closed = self.cache.close_idle(limit, now);
        let ids = closed.iter().map(|file| file.id).collect();
        for closed in closed {
            match self.assembler.close(&closed) {
                Some(id) => drop(needed.insert(id, (closed, Vec::new()))),
                None => drop(self.symbols.remove(&closed.entry)),
            }
        }
        if needed.is_empty() {
            return ids;
        }
        for location in &self.assembler.profile().locations {
            if let Some((_, offsets)) = needed.get_mut(&location.file) {
                offsets.push(location.offset);
            }
        }
        for (closed, offsets) in needed.into_values() {
            if symbolizer.backlog() >= BACKLOG_FACTOR * limit.files {
                // It will be looked for by its path at the end.
                if !closed.entry.path.exists() {
                    self.profile().info.note(CLOSED_UNNAMED);
                }
                continue;
            }
            let from = NameSource {
                symbols: self.symbols_of(&closed.entry),
                source: Some(closed.source),
            };
            symbolizer.name_later(closed.entry, from, offsets);
        }
        ids
    }

    fn symbols_of(&mut self, file: &File) -> Arc<FileSymbols> {
        let kept = self.symbols.entry(file.clone()).or_default();
        kept.symbols.clone()
    }

    /// Adds to the present profile, or to a copy of it, what it takes to name it on any thread. The
    /// profile ends at the events' time `end`.
    pub fn prepare_naming(&mut self, profile: Profile, end: u64) -> UnnamedProfile {
        let open = self.cache.sampled_files();
        let mut open: FxHashMap<File, _> = open.map(|(a, b)| (a.clone(), b.clone())).collect();
        let mut files = FxHashMap::default();
        for (index, file) in profile.files.iter().enumerate() {
            if !matches!(
                file.kind,
                FileKind::Label | FileKind::Data | FileKind::Python
            ) {
                let source = NameSource {
                    symbols: self.symbols_of(file),
                    source: open.remove(file),
                };
                files.insert(FileId::new(index), source);
            }
        }
        let origin = (end / 1000).saturating_sub(profile.info.duration) * 1000;
        UnnamedProfile {
            profile,
            files,
            origin,
        }
    }

    /// Ends the profile and begins the next, with no sample between the two. All events up to
    /// `now` must have been fed. What is known of code stays.
    pub fn cut(&mut self, now: u64) -> UnnamedProfile {
        let profile = self.assembler.cut(now);
        let unnamed = self.prepare_naming(profile, now);
        self.forget_old_profile();
        self.expire_symbols(&unnamed.profile, now);
        unnamed
    }

    /// Bounds what is kept from cut to cut.
    fn expire_symbols(&mut self, ended: &Profile, now: u64) {
        if self.cache.known_sites() > max_cached_instructions(ended.locations.len()) {
            self.cache.forget_all_sites();
        }
        for file in &ended.files {
            if let Some(kept) = self.symbols.get_mut(file) {
                kept.last_used = now;
            }
        }
        // Generated code is named anew, since other code may have its addresses by the next cut.
        self.symbols.retain(|file, kept| {
            file.kind != FileKind::Jit && now.saturating_sub(kept.last_used) < UNUSED_SYMBOLS_NS
        });
    }

    /// Takes note that a running process is in another cgroup than was known.
    pub fn move_to_cgroup(&mut self, pid: u32, cgroup: &Name) {
        if let Some(life) = self.tracker.life(pid)
            && life.end.is_none()
            && life.description.cgroup != *cgroup
        {
            let description = Description {
                cgroup: cgroup.clone(),
                ..life.description.clone()
            };
            self.tracker.describe(pid, &description);
            self.update_process(pid);
        }
    }

    /// Discards the profile, and all samples from before `now` that are still to come.
    pub fn reset(&mut self, now: u64) {
        self.cut(now);
        self.first_time = now;
    }

    /// Drops from the tables all that the profile's present samples do not need.
    pub fn compact(&mut self) {
        self.assembler.compact();
        self.forget_old_profile();
    }

    fn forget_old_profile(&mut self) {
        self.tracker.forget_memos();
        self.cache.forget_generated_sites();
        let open = self.cache.sampled_files().map(|(file, _)| file);
        let needed: FxHashSet<&File> = open.chain(&self.assembler.profile().files).collect();
        self.symbols
            .retain(|file, _| file.kind == FileKind::Kernel || needed.contains(file));
    }
}

#[cfg(test)]
impl Pipeline {
    pub fn rules_found(&self) -> usize {
        self.cache.rules_found
    }

    pub fn open_files(&self) -> usize {
        self.cache.open_files()
    }
}
