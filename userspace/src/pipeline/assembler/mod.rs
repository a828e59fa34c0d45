//! The pipeline's last stage: combines a raw sample with its unwound user frames, and adds the
//! result to the profile.
//!
//! The assembler owns the profile's [`Builder`]. Its locations are not symbolized; that happens
//! after a profile is handed out.

mod splicer;
mod stacks;
#[cfg(test)]
mod tests;
mod waits;

use rustc_hash::FxHashSet;
use splicer::{PythonThread, Splicer};
use stacks::Stacks;
use waits::Waits;

use super::event::{Cause, Event, RawSample, RuntimeEnd};
use super::tracker::{Process, ProcessLifetime, RegionContent};
use super::unwinder::UserFrames;
use crate::code::address::Address;
use crate::code::cache::{ClosedFile, CodeCache};
use crate::code::symbols::CodeSource;
use crate::profile::{
    Builder, Copier, EMPTY_STACK, File, FileId, Info, Name, Profile, SWAP, Sample, StackCursor,
    Thread, ThreadId, UNKNOWN, UNREAD, UnwindStatus, Wakeup,
};

/// The assembler's per-thread cache. Its ids are valid only in the current profile.
#[derive(Default)]
pub struct ThreadState {
    id: Option<ThreadId>,
    /// Points at the callers of the thread's previous user stack.
    cursor: StackCursor,
    /// Replaces `cursor` once the thread has had Python frames.
    python: Option<Box<PythonThread>>,
}

/// The thread that several consecutive samples belong to.
pub struct SampledThread<'a> {
    pub process: &'a Process,
    pub name: &'a Name,
    pub state: &'a mut ThreadState,
}

pub struct Assembler {
    stacks: Stacks,
    waits: Waits,
    splicer: Splicer,
    /// Timestamp of the profile's start, in microseconds.
    start: u64,
    /// File entry for kernel frames.
    kernel: File,
    page_bytes: u64,
    /// Threads in a page fault whose bytes a [`Cause::Read`] sample has already counted.
    in_counted_fault: FxHashSet<u32>,
}

impl Assembler {
    /// `start` is a timestamp in nanoseconds.
    pub fn new(info: Info, start: u64, kernel: File) -> Self {
        Self {
            waits: Waits::new(&info, start / 1000),
            stacks: Stacks::new(Builder::new(info)),
            splicer: Splicer::default(),
            start: start / 1000,
            kernel,
            page_bytes: crate::sys::page_size() as u64,
            in_counted_fault: FxHashSet::default(),
        }
    }

    pub fn profile(&mut self) -> &mut Profile {
        &mut self.stacks.builder.profile
    }

    #[inline]
    pub fn add_sample(
        &mut self,
        cache: &CodeCache,
        thread: &mut SampledThread<'_>,
        (event, raw): (&Event, &RawSample),
        words: &[u64],
        user: Option<UserFrames<'_>>,
    ) {
        let time = event.time / 1000;
        let mut sample = Sample {
            // A sample taken while the previous profile was being ended can have a timestamp
            // slightly before `start`.
            time: time.saturating_sub(self.start),
            weight: 0,
            bytes: 0,
            count: 1,
            thread: match thread.state.id {
                Some(id) => id,
                None => self.add_thread(event, thread),
            },
            stack: EMPTY_STACK,
            cpu: raw.cpu,
            event: raw.event,
            status: UnwindStatus::NoUserStack,
        };
        if let Some(user) = &user {
            let ThreadState { cursor, python, .. } = &mut *thread.state;
            let stacks = &mut self.stacks;
            if raw.runtime.end == RuntimeEnd::NotTried && python.is_none() {
                sample.stack = stacks.user_stack(cache, cursor, user);
                sample.status = user.status;
            } else {
                let python = python.get_or_insert_with(|| PythonThread::new(stacks, cursor));
                let frames = (raw.runtime.frames(words), raw.runtime.end);
                (sample.stack, sample.status) =
                    self.splicer.user_stack(stacks, cache, python, user, frames);
            }
        }
        // File reads come from a tracepoint, which provides no kernel frames.
        if (raw.in_kernel || user.is_none()) && !matches!(raw.cause, Cause::Read(_)) {
            sample.stack = if raw.in_kernel {
                let frames = raw.parts(words).0;
                self.stacks
                    .with_kernel_frames(sample.stack, &self.kernel, frames)
            } else if matches!(raw.cause, Cause::Switch | Cause::Asleep) {
                self.stacks.with_pseudo(EMPTY_STACK, UNREAD)
            } else {
                self.stacks.with_pseudo(EMPTY_STACK, UNKNOWN)
            };
        }
        match &raw.cause {
            &Cause::Count(weight) => {
                sample.weight = weight;
                self.waits.add_cpu_sample(event.tid, raw.event);
            }
            &Cause::Wake {
                woken_tid,
                in_interrupt,
            } => return self.add_wake(time, woken_tid, in_interrupt, &sample),
            Cause::Switch => return self.waits.begin(event.tid, time, sample),
            Cause::Asleep => {
                // If a cut has ended part of the wait already, the rest counts as another wait.
                if let Some(wait) = self.waits.sample(event.tid) {
                    (wait.stack, wait.status, wait.count) = (sample.stack, sample.status, 1);
                }
                return;
            }
            cause => sample = self.with_io(sample, cause, event.tid, thread.process, cache),
        }
        self.profile().samples.push(sample);
    }

    /// Records a wake-up. `waker` holds the waking thread and its stack.
    #[cold]
    fn add_wake(&mut self, time: u64, wakee_tid: u32, in_interrupt: bool, waker: &Sample) {
        if let Some(time) = self.waits.wake(wakee_tid, time) {
            let wake = Wakeup {
                time: time.saturating_sub(self.start),
                wakee_tid,
                waker: (!in_interrupt).then_some(waker.thread),
                stack: waker.stack,
            };
            self.profile().wakeups.push(wake);
        }
    }

    pub fn awaits_waker(&self, tid: u32) -> bool {
        self.waits.awaits_waker(tid)
    }

    /// Updates a process's entry in the profile. Only sampled processes have one, but a later cut
    /// must also record their end.
    pub fn update_process(&mut self, pid: u32, lifetime: &ProcessLifetime) {
        let entry = lifetime.to_process(pid, self.start);
        let has_ended = lifetime.is_sampled && lifetime.end.is_some();
        if has_ended || self.stacks.builder.has_process(&entry) {
            self.stacks.builder.process(entry);
        }
    }

    #[cold]
    fn add_thread(&mut self, event: &Event, thread: &mut SampledThread<'_>) -> ThreadId {
        let or_pid = |name: &Name| {
            if name.is_empty() {
                Name::new(format!("pid {}", event.pid))
            } else {
                name.clone()
            }
        };
        let entry = thread.process.lifetime.to_process(event.pid, self.start);
        let process_id = Some(self.stacks.builder.process(entry));
        let id = self.stacks.builder.thread(Thread {
            pid: event.pid,
            tid: event.tid,
            process: or_pid(&thread.process.name),
            name: or_pid(thread.name),
            process_id,
        });
        *thread.state.id.insert(id)
    }

    /// Sets the weight and bytes of a disk I/O sample, and adds the file as its leaf frame.
    #[cold]
    fn with_io(
        &mut self,
        mut sample: Sample,
        cause: &Cause,
        tid: u32,
        process: &Process,
        cache: &CodeCache,
    ) -> Sample {
        match cause {
            Cause::Count(_) | Cause::Switch | Cause::Asleep | Cause::Wake { .. } => {}
            &Cause::MajorFault(address) => {
                sample.weight = 1;
                if !self.in_counted_fault.remove(&tid) {
                    sample.bytes = self.page_bytes;
                }
                let page = Address(address & !(self.page_bytes - 1));
                let file = process
                    .address_space
                    .find(page)
                    .and_then(|found| match found {
                        (&RegionContent::Code(file), offset) => match cache.source(file) {
                            CodeSource::Image(image) => Some((image.path.as_path(), offset)),
                            CodeSource::Jit(_) => None,
                        },
                        (RegionContent::Data(path), offset) => Some((path, offset)),
                        (RegionContent::Anonymous, _) => None,
                    });
                sample.stack = match file {
                    Some((path, offset)) => {
                        self.stacks.with_file_offset(sample.stack, path, offset.0)
                    }
                    // Unknown addresses count as swap too: perf does not report growth by `mremap`.
                    None => self.stacks.with_pseudo(sample.stack, SWAP),
                };
            }
            Cause::Read(read) => {
                // For a read in a page fault, the fault's own sample follows and carries the
                // weight.
                if read.in_fault {
                    self.in_counted_fault.insert(tid);
                } else {
                    self.in_counted_fault.remove(&tid);
                    sample.weight = 1;
                }
                sample.bytes = read.bytes;
                sample.stack = self
                    .stacks
                    .with_file_offset(sample.stack, &read.path, read.offset);
            }
        }
        sample
    }

    /// Adds Python code objects. Call it before adding the samples that refer to them.
    pub fn add_python_code(&mut self, words: &[u64], now: u64) {
        self.splicer.add_code_objects(words, now);
    }

    /// Gives a thread's new comm to its wait. A pool's creator may name a thread that is asleep.
    pub fn rename(&mut self, tid: u32, name: &Name) {
        if let Some(sample) = self.waits.sample(tid) {
            let builder = &mut self.stacks.builder;
            sample.thread = builder.thread(Thread {
                name: name.clone(),
                ..builder.profile.threads[sample.thread].clone()
            });
        }
    }

    pub fn switch_out(&mut self, tid: u32, time: u64, preempted: bool) {
        self.waits.switch_out(tid, time / 1000, preempted);
    }

    pub fn switch_in(&mut self, tid: u32, time: u64) {
        self.waits
            .end(tid, time / 1000, self.start, &mut self.stacks);
    }

    pub fn exit(&mut self, tid: u32) {
        self.waits.remove(tid);
        self.in_counted_fault.remove(&tid);
    }

    /// Adds the waits (off-CPU intervals) in progress, up to `now`, and updates the duration.
    pub fn flush_waits(&mut self, now: u64) {
        self.waits.flush(now / 1000, self.start, &mut self.stacks);
        self.update_duration(now);
    }

    pub fn update_duration(&mut self, now: u64) -> u64 {
        let duration = (now / 1000).saturating_sub(self.start);
        self.profile().info.duration = duration;
        duration
    }

    /// Drops the waits in progress, since no event will end them.
    pub fn pause(&mut self) {
        self.waits.clear();
    }

    /// Handles the cache closing a file. Returns the file's ID in the profile, if it has one.
    pub fn close(&mut self, closed: &ClosedFile) -> Option<FileId> {
        self.stacks.invalidate(closed);
        self.stacks.builder.find_file(&closed.profile_file)
    }

    /// Ends the profile at `now` and starts the next, splitting any wait in progress between the
    /// two. The caller must reset every [`ThreadState`].
    pub fn cut(&mut self, now: u64) -> Profile {
        self.flush_waits(now);
        // A process with a wait in progress is copied to the next profile. It started before that
        // profile, so the copy must have no start time.
        let processes = self.profile().processes.iter_mut();
        let starts: Vec<_> = processes.map(|process| process.start.take()).collect();
        let mut finished = self.rebuild(false);
        for (process, start) in finished.processes.iter_mut().zip(starts) {
            process.start = start;
        }
        self.start = self.start.max(now / 1000);
        let info = &mut self.profile().info;
        info.started += finished.info.duration / 1_000_000;
        info.duration = 0;
        info.take_stats();
        finished
    }

    /// Drops unreferenced table entries. The caller must reset every [`ThreadState`].
    pub fn compact(&mut self) {
        self.rebuild(true);
    }

    /// Switches to a new builder, and returns the old builder's profile.
    fn rebuild(&mut self, keeps_samples: bool) -> Profile {
        let old = std::mem::take(self.profile());
        let mut copier = Copier::new(&old);
        if keeps_samples {
            copier = copier.with_all_samples();
        }
        for sample in self.waits.samples() {
            *sample = copier.sample(sample);
        }
        self.stacks = Stacks::new(copier.builder);
        self.splicer.clear_profile_caches();
        old
    }
}
