//! Turns events into a profile: each sample's addresses are looked up in the address space of its
//! moment, unwound, and kept as a stack of places in files. Names are added last.
//!
//! The recorder and the importers of raw addresses share this, whatever their events came from.

mod places;
mod samples;
#[cfg(test)]
mod tests;
mod user_stack;
mod waits;

use samples::{Samples, ThreadMemo};

use crate::code::symbols::Symbolizer;
use crate::pipeline::event::{Batch, Cause, Event, EventData};
use crate::pipeline::tracker::Tracker;
use crate::profile::{Builder, Copier, File, Info, Profile};

pub struct Interpreter {
    tracker: Tracker<ThreadMemo>,
    samples: Samples,
}

impl Interpreter {
    /// `kernel` is the entry for kernel frames; if its status is `Hidden`, they become one frame.
    /// `unwinds` says whether any sample will carry registers.
    pub fn new(info: Info, origin: u64, kernel: File, unwinds: bool) -> Self {
        let mut samples = Samples {
            origin,
            kernel,
            page_bytes: crate::sys::page_size() as u64,
            ..Samples::default()
        };
        (samples.places.builder, samples.places.unwinds) = (Builder::new(info), unwinds);
        let tracker = Tracker::default();
        Self { tracker, samples }
    }

    /// The profile so far. Its samples may be taken away at any time; its tables only grow.
    pub fn profile(&mut self) -> &mut Profile {
        &mut self.samples.places.builder.profile
    }

    pub fn origin(&self) -> u64 {
        self.samples.origin
    }

    /// Adds a batch to the profile, and leaves it empty.
    pub fn feed(&mut self, batch: &mut Batch) {
        // Samples that change nothing can stay as they came, ring by ring: then a thread's samples
        // follow one another, and it has to be found only once for all of them.
        let is_inert = |event: &Event| matches!(&event.data, EventData::Sample(it) if matches!(it.cause, Cause::Count(_)));
        if !batch.events.iter().all(is_inert) {
            batch.events.sort_by_key(|event| event.time);
        }
        let (mut rest, samples) = (&batch.events[..], &mut self.samples);
        while let [event, ..] = rest {
            let (&Event { time, pid, tid, .. }, mut taken) = (event, 1);
            match &event.data {
                EventData::Sample(_) => {
                    let (process, thread) = self.tracker.find(pid, tid);
                    taken = samples.add_run(process, thread, rest, &batch.words);
                }
                EventData::Map(mapping) => self.tracker.map(pid, tid, mapping.clone()),
                EventData::Rename(name) => self.tracker.rename(pid, tid, name.clone()),
                EventData::Exec(name) => self.tracker.exec(time, pid, name.clone()),
                &EventData::Fork {
                    parent_pid,
                    parent_tid,
                } => {
                    self.tracker.fork(pid, tid, parent_pid, parent_tid);
                }
                EventData::Exit => self.tracker.exit(time, tid),
                &EventData::SwitchOut { preempted } => samples.waits.switch_out(tid, preempted),
                EventData::SwitchIn => {
                    samples
                        .waits
                        .end(tid, time, samples.origin, &mut samples.places)
                }
            }
            rest = &rest[taken..];
        }
        let last = batch.events.last().map(|event| event.time);
        if let Some(now) = last {
            self.tracker.sweep(now);
        }
        if last.is_none_or(|now| now >= self.samples.origin) {
            self.profile().info.losses.add(&batch.losses);
        }
        batch.clear();
    }

    /// Counts the time up to `now` of the threads that are off the CPU, and notes the duration.
    pub fn catch_up(&mut self, now: u64) {
        self.samples
            .waits
            .record_so_far(now, self.samples.origin, &mut self.samples.places);
        self.profile().info.duration = now.saturating_sub(self.samples.origin) / 1000;
    }

    /// Forgets all processes, since no events will tell what they do next.
    pub fn pause(&mut self) {
        self.tracker.forget_processes();
        self.samples.waits.clear();
    }

    /// Names the locations that have no name yet.
    pub fn name(&mut self, symbolizer: &mut Symbolizer) {
        let origins = self.samples.places.origins().collect();
        symbolizer.name_all(self.profile(), origins);
    }

    /// If more than `most` files are open only for their names, reads those and closes the files.
    pub fn close_files(&mut self, symbolizer: &mut Symbolizer, most: usize) {
        if self.samples.places.unmapped().count() > most {
            let origins = self.samples.places.unmapped().collect();
            symbolizer.name_files(self.profile(), origins);
            self.samples.places.close_unmapped();
        }
    }

    /// Drops from the tables all that the profile's present samples do not need.
    pub fn compact(&mut self) {
        let old = std::mem::take(self.profile());
        let mut copier = Copier::new(&old).with_all_samples();
        for sample in self.samples.waits.samples() {
            *sample = copier.sample(sample);
        }
        let builder = std::mem::take(&mut copier.builder);
        self.samples
            .places
            .replace_builder(builder, |file| copier.copied_file(file));
        self.tracker.forget_memos();
        self.samples.kernel_id = None;
    }

    /// Begins the profile anew at the events' time `origin`.
    pub fn reset(&mut self, origin: u64) {
        self.samples.origin = origin;
        let profile = self.profile();
        profile.samples.clear();
        (profile.info.losses, profile.info.duration) = Default::default();
        self.compact();
    }
}
