//! Turns a thread's raw samples into the profile's: user frames, kernel frames, and what was read.

use super::places::{Places, ProcessCode};
use super::user_stack::{Trail, user_stack};
use super::waits::Waits;
use crate::code::address::Address;
use crate::pipeline::event::{Backing, Cause, Event, EventData, RawSample};
use crate::pipeline::tracker::{AddressSpace, Process, Thread};
use crate::profile::{
    self, EMPTY_STACK, File, FileId, FileKind, KERNEL, LocationId, Name, SWAP, Sample, StackEnd,
    StackId, SymbolStatus, ThreadId, UNKNOWN,
};

/// What is remembered of a thread between its samples.
#[derive(Default)]
pub struct ThreadMemo {
    id: Option<ThreadId>,
    trail: Trail,
    /// The bytes of the page fault that it is in have been counted.
    fault_has_read: bool,
}

#[derive(Default)]
pub struct Samples {
    pub places: Places,
    pub waits: Waits,
    /// The events' time at which the profile begins. Earlier samples are left out.
    pub origin: u64,
    pub kernel: File,
    pub kernel_id: Option<FileId>,
    pub page_bytes: u64,
    /// Scratch space.
    pub callers: Vec<u64>,
}

impl Samples {
    /// Adds the samples of one thread that `events` begins with, and returns how many there were.
    pub fn add_run(
        &mut self,
        process: &Process,
        thread: &mut Thread<ThreadMemo>,
        events: &[Event],
        words: &[u64],
    ) -> usize {
        let Event { pid, tid, .. } = events[0];
        let known = |name: &Name| match name.is_empty() {
            true => Name::new(format!("pid {pid}")),
            false => name.clone(),
        };
        let id = *thread.memo.id.get_or_insert_with(|| {
            let (process, name) = (known(&process.name), known(&thread.name));
            self.places.builder.thread(profile::Thread {
                pid,
                tid,
                process,
                name,
                process_id: None,
            })
        });
        for (count, event) in events.iter().enumerate() {
            let (EventData::Sample(raw), true) =
                (&event.data, event.tid == tid && event.pid == pid)
            else {
                return count;
            };
            let is_switch = matches!(raw.cause, Cause::Switch);
            let is_dying = raw.in_kernel && thread.exited.is_some();
            if is_switch && is_dying || !is_switch && event.time < self.origin {
                continue;
            }
            let (kernel_frames, chain, stack_copy) = raw.parts(words);
            let mut code = ProcessCode {
                places: &mut self.places,
                space: &process.space,
                version: process.version,
            };
            let (stack, end) = match is_dying {
                true => (EMPTY_STACK, StackEnd::NoUserStack),
                false => user_stack(
                    &mut code,
                    &mut thread.memo.trail,
                    &mut self.callers,
                    raw,
                    (chain, stack_copy),
                ),
            };
            let mut sample = Sample {
                time: event.time.saturating_sub(self.origin) / 1000,
                weight: 0,
                bytes: 0,
                count: 1,
                thread: id,
                stack,
                cpu: raw.cpu,
                event: raw.event,
                end,
            };
            if raw.in_kernel || stack == EMPTY_STACK {
                sample.stack = self.with_kernel_frames(stack, raw, kernel_frames);
            }
            match &raw.cause {
                &Cause::Count(weight) => sample.weight = weight,
                Cause::Switch => {
                    self.waits.begin(tid, event.time, sample);
                    continue;
                }
                cause => sample = self.with_file(sample, cause, &process.space, &mut thread.memo),
            }
            self.places.builder.profile.samples.push(sample);
        }
        events.len()
    }

    #[inline(never)]
    fn with_kernel_frames(&mut self, user: StackId, raw: &RawSample, frames: &[u64]) -> StackId {
        // A read comes from a tracepoint, which gives no kernel frames.
        if matches!(raw.cause, Cause::Read(_)) {
            return user;
        }
        if !raw.in_kernel {
            let unknown = self.places.label(UNKNOWN);
            return self.places.builder.stack(user, unknown);
        }
        let builder = &mut self.places.builder;
        let (Some((&ip, callers)), false) = (
            frames.split_first(),
            self.kernel.symbol_status == SymbolStatus::Hidden,
        ) else {
            let hidden = File {
                symbol_status: SymbolStatus::Hidden,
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

    /// Gives a sample of the disk its weight, its bytes and its last frame.
    #[cold]
    fn with_file(
        &mut self,
        sample: Sample,
        cause: &Cause,
        space: &AddressSpace,
        memo: &mut ThreadMemo,
    ) -> Sample {
        let (weight, bytes, file) = match cause {
            Cause::Count(_) | Cause::Switch => return sample,
            &Cause::MajorFault(address) => {
                let is_counted = std::mem::take(&mut memo.fault_has_read);
                let bytes = if is_counted { 0 } else { self.page_bytes };
                (
                    1,
                    bytes,
                    self.faulted(space, Address(address & !(self.page_bytes - 1))),
                )
            }
            Cause::Read(read) => {
                memo.fault_has_read = read.in_fault;
                (
                    u64::from(!read.in_fault),
                    read.bytes,
                    self.places.data(&read.path, read.offset),
                )
            }
        };
        let stack = self.places.builder.stack(sample.stack, file);
        Sample {
            weight,
            bytes,
            stack,
            ..sample
        }
    }

    /// What a major fault read from.
    fn faulted(&mut self, space: &AddressSpace, page: Address) -> LocationId {
        match space.find(page) {
            Some((Backing::Image(image), offset)) => self.places.data(&image.path, offset.0),
            Some((Backing::Data(path), offset)) => self.places.data(path, offset.0),
            // Growth of the heap by `mremap` is not reported.
            Some((Backing::Anonymous | Backing::Generated(_), _)) | None => self.places.label(SWAP),
        }
    }
}
