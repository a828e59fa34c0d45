//! Builds a profile from parsed `perf script` headers and frames.

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::frame::Frame;
use super::header::Header;
use crate::formats::import::ImportOptions;
use crate::formats::limits::{Budget, MAX_DEPTH, Resource};
use crate::formats::symbolic;
use crate::profile::{
    Builder, Detail, EMPTY_STACK, EventKind, LocationId, Name, Profile, Sample, Thread, ThreadId,
    Totals, UNKNOWN, Unit,
};

const MAX_EVENTS: usize = 255;

#[derive(Default)]
pub struct SampleBuilder {
    builder: Builder,
    budget: Budget,
    totals: Option<Totals>,
    locations: FxHashMap<Box<str>, LocationId>,
    threads: FxHashMap<(Option<u32>, u32), (Name, ThreadId)>,
    /// The main thread's comm, by pid.
    processes: FxHashMap<u32, Name>,
    /// Threads that were seen before their main thread.
    orphans: Vec<ThreadId>,
    /// The sample being parsed. `frames` holds its frames so far.
    sample: Option<Sample>,
    frames: Vec<LocationId>,
    /// The rest of the sample's header, which holds its only frame if no call chain follows.
    header_rest: String,
    times: Timestamps,
    has_callchains: bool,
    has_header_frames: bool,
}

#[derive(Default)]
struct Timestamps {
    span: Option<(u64, u64)>,
    previous: u64,
    count: u64,
    backward_steps: u64,
}

impl Timestamps {
    fn add(&mut self, time: u64) {
        let (first, last) = self.span.unwrap_or((time, time));
        self.span = Some((first.min(time), last.max(time)));
        self.count += 1;
        self.backward_steps += u64::from(time < std::mem::replace(&mut self.previous, time));
    }

    /// Detects `--deltatime` output, whose times start at 0 and often decrease.
    fn are_deltas(&self) -> bool {
        self.span.is_some_and(|(first, _)| first == 0) && self.backward_steps * 10 > self.count
    }
}

impl SampleBuilder {
    pub fn new(import: &ImportOptions) -> Self {
        let mut builder = Builder::new(symbolic::info("perf script"));
        builder.profile.info.events.clear();
        Self {
            builder,
            budget: import.budget.clone(),
            totals: (import.detail == Detail::Totals).then(Totals::default),
            ..Self::default()
        }
    }

    pub fn add_lost(&mut self, count: u64) {
        let losses = &mut self.builder.profile.info.losses;
        losses.overrun = losses.overrun.saturating_add(count);
    }

    pub fn begin(&mut self, header: &Header, tid: u32) -> Result<()> {
        let event = self.event(header)?;
        let weight = match self.builder.profile.info.events[usize::from(event)].unit {
            Unit::Events => header.period.unwrap_or(1),
            _ => 1,
        };
        if let Some(time) = header.time {
            self.times.add(time);
        }
        self.sample = Some(Sample {
            time: header.time.unwrap_or(0),
            weight,
            cpu: header.cpu,
            event,
            ..Sample::new(self.thread(header, tid), EMPTY_STACK)
        });
        header.rest.clone_into(&mut self.header_rest);
        Ok(())
    }

    /// Appends a frame to the call chain. Returns false if `text` is not a frame.
    pub fn add_frame(&mut self, text: &str) -> Result<bool> {
        let Some(location) = self.locate(text)? else {
            return Ok(false);
        };
        ensure!(
            self.frames.len() < MAX_DEPTH,
            "the stack is deeper than the limit of {MAX_DEPTH} frames"
        );
        self.frames.push(location);
        self.has_callchains = true;
        Ok(true)
    }

    pub fn mark_last_frame_inlined(&mut self) {
        if let Some(location) = self.frames.last_mut() {
            let profile = &self.builder.profile;
            let function = profile.locations[*location].frames[0].function;
            *location = (self.builder).symbolic_location(profile.functions[function].clone(), true);
        }
    }

    fn event(&mut self, header: &Header) -> Result<u8> {
        let name = match header.event {
            "" => "samples".into(),
            name => symbolic::strip_hybrid_pmu(name),
        };
        let info = &mut self.builder.profile.info;
        if let Some(known) = info.events.iter().position(|event| *event.name == *name) {
            return Ok(known as u8);
        }
        ensure!(
            info.events.len() < MAX_EVENTS,
            "it has more than the limit of {MAX_EVENTS} events"
        );
        if header.event.is_empty() {
            info.note(
                "The text names no event, so all that were recorded count as one: give \
                 `perf script` -F +event.",
            );
        }
        let is_clock = name.starts_with("cpu-clock") || name.starts_with("task-clock");
        let (unit, period_ns) = match header.period {
            Some(_) if !is_clock => (Unit::Events, None),
            period => (Unit::Samples, period),
        };
        info.events.push(EventKind::count(&name, unit, period_ns));
        Ok(info.events.len() as u8 - 1)
    }

    fn thread(&mut self, header: &Header, tid: u32) -> ThreadId {
        let key = (header.pid, tid);
        if let Some((name, id)) = self.threads.get(&key)
            && **name == *header.comm
        {
            return *id;
        }
        let name = Name::new(header.comm);
        // By default perf prints only the tid, so the process is unknown.
        let pid = header.pid.unwrap_or(tid);
        if pid == tid {
            self.processes.insert(pid, name.clone());
        }
        let process = self.processes.get(&pid);
        let id = self.builder.thread(Thread {
            pid,
            tid,
            process: process.unwrap_or(&name).clone(),
            name: name.clone(),
            ..Thread::default()
        });
        self.orphans.extend(process.is_none().then_some(id));
        self.threads.insert(key, (name, id));
        id
    }

    fn locate(&mut self, text: &str) -> Result<Option<LocationId>> {
        if let Some(&known) = self.locations.get(text) {
            return Ok(Some(known));
        }
        let Some(frame) = Frame::parse(text) else {
            return Ok(None);
        };
        self.budget.spend(Resource::Names, text.len())?;
        let location = frame.locate(&mut self.builder);
        self.locations.insert(text.into(), location);
        Ok(Some(location))
    }

    pub fn end(&mut self) -> Result<()> {
        let Some(mut sample) = self.sample.take() else {
            return Ok(());
        };
        if self.frames.is_empty() {
            let rest = std::mem::take(&mut self.header_rest);
            let location = self.locate(Frame::in_header(&rest))?;
            self.has_header_frames |= location.is_some();
            self.frames
                .push(location.unwrap_or_else(|| self.builder.pseudo_frame(UNKNOWN)));
            self.header_rest = rest;
        }
        while let Some(location) = self.frames.pop() {
            sample.stack = self.builder.stack(sample.stack, location);
        }
        match &mut self.totals {
            Some(totals) => totals.add(&sample),
            None => self.builder.profile.samples.push(sample),
        }
        self.budget.check_tables(&self.builder.profile)
    }

    /// Returns the profile, or `None` if there were no samples.
    pub fn finish(self) -> Option<Profile> {
        let mut profile = self.builder.profile;
        profile.info.events.first()?;
        if let Some(totals) = self.totals {
            profile.samples = totals.samples;
        }
        for id in self.orphans {
            let thread = &mut profile.threads[id];
            if let Some(name) = self.processes.get(&thread.pid) {
                thread.process = name.clone();
            }
        }
        let info = &mut profile.info;
        if self.times.are_deltas() {
            info.note("The timestamps are unsorted, as with --deltatime, and were ignored.");
            profile.samples.iter_mut().for_each(|it| it.time = 0);
        } else if let Some((first, last)) = self.times.span {
            info.duration = last - first + 1;
            for sample in &mut profile.samples {
                sample.time = sample.time.saturating_sub(first);
            }
        }
        if self.threads.len() > 1 && self.threads.keys().all(|(pid, _)| pid.is_none()) {
            info.note(
                "The text has no pids, so each thread is shown as a process: give \
                 `perf script` -F +pid,+tid.",
            );
        }
        if !self.has_callchains {
            info.unwind = Name::new("none");
            info.note(match self.has_header_frames {
                true => symbolic::NO_CALL_STACKS,
                false => "The text has no addresses: give `perf script` -F +ip,+sym,+dso.",
            });
        }
        Some(profile)
    }
}
