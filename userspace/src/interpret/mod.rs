//! Turns events into a profile: each sample's addresses are looked up in the address space of its
//! moment, unwound, and kept as a stack of places in files. Names are added last.
//!
//! The recorder and the importers of raw addresses share this, whatever their events came from.

mod places;
mod user_stack;
mod waits;

use places::{Places, ProcessCode, Sites};
use user_stack::{Trail, user_stack};
use waits::Waits;

use crate::address::Address;
use crate::event::{Backing, Batch, Cause, Event, RawSample, What};
use crate::name::Name;
use crate::profile::{
    Builder, Copier, EMPTY_STACK, File, FileId, FileKind, Info, KERNEL, LocationId, Naming,
    Profile, SWAP, Sample, StackEnd, StackId, Thread, ThreadId, UNKNOWN,
};
use crate::symbols::Namer;
use crate::tracker::{AddressSpace, Tracker};

/// What is remembered of a thread between its samples.
#[derive(Default)]
struct ThreadMemo {
    id: Option<ThreadId>,
    trail: Trail,
    /// The bytes of the page fault that it is in have been counted.
    fault_has_read: bool,
}

pub struct Interpreter {
    tracker: Tracker<Sites, ThreadMemo>,
    places: Places,
    waits: Waits,
    /// The events' time at which the profile begins. Earlier samples are left out.
    origin: u64,
    kernel: File,
    kernel_id: Option<FileId>,
    page_bytes: u64,
    callers: Vec<u64>,
}

impl Interpreter {
    /// `kernel` is the entry for kernel frames; if its naming is `Hidden`, they become one frame.
    /// `unwinds` says whether any sample will carry registers.
    pub fn new(info: Info, origin: u64, kernel: File, unwinds: bool) -> Self {
        let mut places = Places::default();
        (places.builder, places.unwinds) = (Builder::new(info), unwinds);
        Self {
            tracker: Tracker::default(),
            places,
            waits: Waits::default(),
            origin,
            kernel,
            kernel_id: None,
            page_bytes: crate::sys::page_size() as u64,
            callers: Vec::new(),
        }
    }

    /// The profile so far. Its samples may be taken away at any time; its tables only grow.
    pub fn profile(&mut self) -> &mut Profile {
        &mut self.places.builder.profile
    }

    pub fn origin(&self) -> u64 {
        self.origin
    }

    /// Adds a batch to the profile, and leaves it empty.
    pub fn feed(&mut self, batch: &mut Batch) {
        if !batch.events.is_sorted_by_key(|event| event.time) {
            batch.events.sort_by_key(|event| event.time);
        }
        for event in &batch.events {
            let &Event { time, pid, tid, .. } = event;
            match &event.what {
                What::Sample(sample) => self.sample(event, sample, &batch.words),
                What::Map(mapping) => self.tracker.map(pid, tid, mapping.clone()),
                What::Rename(name) => self.tracker.rename(pid, tid, name.clone()),
                What::Exec(name) => self.tracker.exec(time, pid, name.clone()),
                &What::Fork {
                    parent_pid,
                    parent_tid,
                } => {
                    self.tracker.fork(pid, tid, parent_pid, parent_tid);
                }
                What::Exit => self.tracker.exit(time, tid),
                &What::SwitchOut { preempted } => self.waits.switch_out(tid, preempted),
                What::SwitchIn => self.waits.end(tid, time, self.origin, &mut self.places),
            }
        }
        let last = batch.events.last().map(|event| event.time);
        if let Some(now) = last {
            self.tracker.sweep(now);
        }
        if last.is_none_or(|now| now >= self.origin) {
            self.profile().info.losses.add(&batch.losses);
        }
        batch.clear();
    }

    #[inline]
    fn sample(&mut self, event: &Event, raw: &RawSample, words: &[u64]) {
        let is_switch = matches!(raw.cause, Cause::Switch);
        if event.time < self.origin && !is_switch {
            return;
        }
        let (kernel_frames, chain, stack_copy) = raw.parts(words);
        let (process, thread) = self.tracker.find(event.pid, event.tid);
        let (places, memo) = (&mut self.places, &mut thread.memo);
        let id = *memo.id.get_or_insert_with(|| {
            let known = |name: &Name| match name.is_empty() {
                true => Name::new(format!("pid {}", event.pid)),
                false => name.clone(),
            };
            places.builder.thread(Thread {
                pid: event.pid,
                tid: event.tid,
                process: known(&process.name),
                name: known(&thread.name),
            })
        });
        let is_dying = thread.exited.is_some() && raw.in_kernel;
        if is_dying && is_switch {
            return;
        }
        let mut code = ProcessCode {
            places,
            space: &process.space,
            sites: &mut process.memo,
        };
        let (stack, end) = match is_dying {
            true => (EMPTY_STACK, StackEnd::NoUserStack),
            false => {
                let parts = (chain, stack_copy);
                user_stack(&mut code, &mut memo.trail, &mut self.callers, raw, parts)
            }
        };
        let (weight, bytes, last) = match &raw.cause {
            &Cause::Count(weight) => (weight, 0, None),
            Cause::Switch => (0, 0, None),
            &Cause::MajorFault(address) => {
                let is_counted = std::mem::take(&mut memo.fault_has_read);
                let bytes = if is_counted { 0 } else { self.page_bytes };
                let page = Address(address & !(self.page_bytes - 1));
                (1, bytes, Some(faulted(places, &process.space, page)))
            }
            Cause::Read(read) => {
                memo.fault_has_read = read.in_fault;
                let file = places.data(&read.path, read.offset);
                (u64::from(!read.in_fault), read.bytes, Some(file))
            }
        };
        let mut stack = match raw.in_kernel || stack == EMPTY_STACK {
            true => self.with_kernel_frames(stack, raw, kernel_frames),
            false => stack,
        };
        if let Some(last) = last {
            stack = self.places.builder.stack(stack, last);
        }
        let sample = Sample {
            time: event.time.saturating_sub(self.origin) / 1000,
            weight,
            bytes,
            count: 1,
            thread: id,
            stack,
            cpu: raw.cpu,
            event: raw.event,
            end,
        };
        match is_switch {
            true => self.waits.begin(event.tid, event.time, sample),
            false => self.profile().samples.push(sample),
        }
    }

    fn with_kernel_frames(&mut self, user: StackId, raw: &RawSample, frames: &[u64]) -> StackId {
        if matches!(raw.cause, Cause::Read(_)) && user != EMPTY_STACK {
            return user;
        }
        if !raw.in_kernel {
            let unknown = self.places.label(UNKNOWN);
            return self.places.builder.stack(user, unknown);
        }
        let builder = &mut self.places.builder;
        let (Some((&ip, callers)), false) =
            (frames.split_first(), self.kernel.naming == Naming::Hidden)
        else {
            let hidden = File {
                naming: Naming::Hidden,
                ..File::new(FileKind::Label, KERNEL)
            };
            let file = builder.file(hidden);
            let location = builder.location(file, 0);
            return builder.stack(user, location);
        };
        let file = *(self.kernel_id).get_or_insert_with(|| builder.file(self.kernel.clone()));
        let calls = callers.iter().rev().map(|&to| Address::of_call(to).0);
        calls.chain([ip]).fold(user, |stack, address| {
            let location = builder.location(file, address);
            builder.stack(stack, location)
        })
    }

    /// Counts the time up to `now` of the threads that are off the CPU, and notes the duration.
    pub fn catch_up(&mut self, now: u64) {
        self.waits.record_so_far(now, self.origin, &mut self.places);
        self.profile().info.duration = now.saturating_sub(self.origin) / 1000;
    }

    /// Forgets all processes, since no events will tell what they do next.
    pub fn pause(&mut self) {
        self.tracker = Tracker::default();
        self.waits.clear();
    }

    /// Names the locations that have no name yet.
    pub fn name(&mut self, namer: &mut Namer) {
        let origins = self.places.origins().collect();
        namer.name_all(self.profile(), origins);
    }

    /// If more than `most` files are open only for their names, reads those and closes the files.
    pub fn close_files(&mut self, namer: &mut Namer, most: usize) {
        if self.places.unmapped().count() > most {
            let origins = self.places.unmapped().collect();
            namer.name_files(self.profile(), origins);
            self.places.close_unmapped();
        }
    }

    /// Drops from the tables all that the profile's present samples do not need.
    pub fn compact(&mut self) {
        let old = std::mem::take(self.profile());
        let mut copier = Copier::new(&old).with_all_samples();
        for sample in self.waits.samples() {
            *sample = copier.sample(sample);
        }
        let builder = std::mem::take(&mut copier.builder);
        self.places
            .replace_builder(builder, |file| copier.copied_file(file));
        self.tracker.forget_memos();
        self.kernel_id = None;
    }

    /// Begins the profile anew at the events' time `origin`.
    pub fn reset(&mut self, origin: u64) {
        self.origin = origin;
        let profile = self.profile();
        profile.samples.clear();
        (profile.info.losses, profile.info.duration) = Default::default();
        self.compact();
    }
}

/// What a major fault read from.
fn faulted(places: &mut Places, space: &AddressSpace, page: Address) -> LocationId {
    match space.find(page) {
        Some((Backing::Image(image), offset)) => places.data(&image.path, offset.0),
        Some((Backing::Data(path), offset)) => places.data(path, offset.0),
        // Growth of the heap by `mremap` or `brk` is not reported.
        Some((Backing::Anonymous | Backing::Generated(_), _)) | None => places.label(SWAP),
    }
}
