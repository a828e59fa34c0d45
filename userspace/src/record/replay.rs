//! Replays a capture's stacks in real time as if the kernel module sampled many busy CPUs, to
//! measure the recorder's overhead on a larger machine.
//!
//! Each CPU runs a separate process, which is the worst case for the address caches.

use std::io::PipeReader;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use rustc_hash::FxHashMap;

use super::drain::BatchSender;
use super::host::clock::now;
use super::settings::Backend;
use super::source::SourceInfo;
use crate::code::symbols::elf_resolver;
use crate::pipeline::event::{
    Backing, Batch, Cause, EventData, InKernelUnwind, Mapping, RawSample, UnwindEnd,
};
use crate::profile::{EventKind, Name, Profile, Unit};

/// Bytes of address space given to each file.
const FILE_SPAN: u64 = 1 << 32;
/// Above the kernel's maximum pid, so that no real process collides with these.
const FIRST_PID: u32 = 1 << 23;
/// The module wakes the recorder when a quarter of its 256 ring slots is full: 64 ms at 1 kHz.
const DRAIN_MILLISECONDS: u16 = 64;

pub struct Replay {
    mappings: Vec<Mapping>,
    /// The user frames of all distinct stacks, concatenated, in the module's format.
    words: Vec<u64>,
    stack_ranges: Vec<Range<u32>>,
    n_cpus: u16,
    period_ns: u64,
}

impl Replay {
    pub fn new(profile: &Profile, n_cpus: u16, rate: u32) -> Result<Self> {
        let base = |index: usize| (index as u64 + 1) * FILE_SPAN;
        let files = profile.files.iter().enumerate();
        let mappings = files
            .filter(|(_, file)| file.kind.is_elf())
            .map(|(index, file)| Mapping {
                range: base(index)..base(index + 1),
                offset: 0,
                backing: Backing::Image(Arc::new(elf_resolver::image_of(file))),
            });
        let mut words = Vec::new();
        let mut add = |stack| {
            let locations = profile.walk(stack).map(|id| &profile.locations[id]);
            let in_programs = locations.filter(|it| profile.files[it.file].kind.is_elf());
            let before = words.len() as u32;
            // A profile stores a caller's return address minus 1.
            words.extend(in_programs.enumerate().map(|(depth, location)| {
                base(location.file.index()) + location.offset % FILE_SPAN + u64::from(depth > 0)
            }));
            before..words.len() as u32
        };
        let mut range_of_stack = FxHashMap::default();
        let stacks = profile.samples.iter().map(|sample| sample.stack);
        let stack_ranges = stacks.map(|stack| {
            range_of_stack
                .entry(stack)
                .or_insert_with(|| add(stack))
                .clone()
        });
        let stack_ranges = stack_ranges.filter(|chain| !chain.is_empty()).collect();
        ensure!(
            !words.is_empty(),
            "the capture has no user stacks to replay"
        );
        Ok(Self {
            mappings: mappings.collect(),
            words,
            stack_ranges,
            n_cpus,
            period_ns: (1_000_000_000 / u64::from(rate)).max(1),
        })
    }

    pub(super) fn source_info(&self) -> SourceInfo {
        SourceInfo {
            backend: Backend::Module,
            events: vec![EventKind::count("cpu", Unit::Samples, Some(self.period_ns))],
            notes: vec![Name::new("This is a replay, not a recording.")],
            started: now(),
            ..SourceInfo::default()
        }
    }

    /// Sends samples from the timestamp `start` on, until `stop` becomes readable.
    pub(super) fn run(self, start: u64, stop: &PipeReader, sender: &BatchSender) {
        let mut batch = Batch::default();
        for pid in FIRST_PID..FIRST_PID + u32::from(self.n_cpus) {
            batch.push(0, pid, pid, EventData::Comm(Name::new("replay")));
            for mapping in &self.mappings {
                batch.push(0, pid, pid, EventData::Map(mapping.clone()));
            }
        }
        sender.send(&mut batch, start);
        let mut stack_ranges = self.stack_ranges.iter().cycle();
        let mut ticks_sent = 0;
        let mut fds = [PollFd::new(stop.as_fd(), PollFlags::POLLIN)];
        while !matches!(poll(&mut fds, DRAIN_MILLISECONDS), Ok(1..)) {
            let until = now();
            let ticks = (until - start) / self.period_ns;
            for cpu in 0..self.n_cpus {
                for (tick, chain) in (ticks_sent..ticks).zip(&mut stack_ranges) {
                    let time = start + tick * self.period_ns;
                    let words = &self.words[chain.start as usize..chain.end as usize];
                    add_sample(&mut batch, time, cpu, words);
                }
            }
            ticks_sent = ticks;
            sender.send(&mut batch, until);
        }
    }
}

fn add_sample(batch: &mut Batch, time: u64, cpu: u16, chain: &[u64]) {
    let sample = RawSample {
        first_word: batch.words.len(),
        unwound: InKernelUnwind {
            n_frames: chain.len() as u16,
            end: UnwindEnd::Outermost,
            ..InKernelUnwind::default()
        },
        ..RawSample::without_frames(0, cpu, Cause::Count(1))
    };
    batch.words.extend_from_slice(chain);
    let pid = FIRST_PID + u32::from(cpu);
    batch.push_counter_sample(time, pid, pid, sample);
}
