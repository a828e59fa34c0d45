//! Writes the Firefox Profiler's processed profile format, already symbolized.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result};
use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CpuDelta, Frame, FrameFlags, FrameInfo, Profile,
    ReferenceTimestamp, SamplingInterval, StackHandle, ThreadHandle, Timestamp, WeightType,
};
use rustc_hash::FxHashMap;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::limits::{Budget, Resource};
use crate::analysis::{Kind, Selection};
use crate::profile::{EMPTY_STACK, ProcessId, Sample, StackId, ThreadId, Unit};

const MILLISECOND_NS: u64 = 1_000_000;
/// A wait (off-CPU interval) that spans the whole recording is split into this many samples.
const WAIT_PIECES: u64 = 500;

/// A JSON object with unparsed members. As a `Value`, each number in a table would take 32 bytes.
type Object = BTreeMap<String, Box<RawValue>>;

struct Writer<'a> {
    budget: Budget,
    selection: &'a Selection<'a>,
    firefox: Profile,
    /// User, kernel, JIT, waiting, Python.
    categories: [CategoryHandle; 5],
    processes:
        FxHashMap<(u32, Option<ProcessId>, &'a str), fxprof_processed_profile::ProcessHandle>,
    threads: FxHashMap<ThreadId, ThreadHandle>,
    stacks: FxHashMap<(ThreadId, StackId), Option<StackHandle>>,
}

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let (info, measure) = (&selection.profile.info, &selection.measure);
    let mut firefox = Profile::new(
        non_empty(&info.target).unwrap_or("sysprof-rs"),
        ReferenceTimestamp::from_millis_since_unix_epoch(info.started as f64 * 1e3),
        SamplingInterval::from_nanos(measure.period_ns.unwrap_or(MILLISECOND_NS).max(1)),
    );
    firefox.set_symbolicated(true);
    let categories = [
        ("User", CategoryColor::Yellow),
        ("Kernel", CategoryColor::Orange),
        ("JIT", CategoryColor::Green),
        ("Waiting", CategoryColor::Blue),
        ("Python", CategoryColor::Purple),
    ];
    let mut writer = Writer {
        budget: Budget::of(info),
        selection,
        categories: categories.map(|(name, colour)| firefox.add_category(name, colour)),
        firefox,
        processes: FxHashMap::default(),
        threads: FxHashMap::default(),
        stacks: FxHashMap::default(),
    };

    // fxprof's weights are `i32`, but waits last fractions of a millisecond and cycle counts
    // overflow. So pass it an index into `weights`, and patch the JSON afterwards.
    let mut weights: Vec<Value> = Vec::new();
    let mut synthetic_time = 0u64;
    let longest_piece = (info.duration / WAIT_PIECES).max(1000);
    for (sample, weight) in selection.samples().filter(|&(_, weight)| weight > 0) {
        let thread = writer.thread(sample.thread);
        let stack = writer.stack(thread, sample)?;
        let start = match info.duration {
            0 => synthetic_time,
            _ => selection.start(sample).saturating_mul(1000),
        };
        synthetic_time += MILLISECOND_NS;
        let period = info.events[usize::from(sample.event)].period_ns;
        let cpu_ns = period.map_or(0, |period| period.saturating_mul(sample.weight));
        // The viewer attributes a sample's whole weight to its timestamp, so split long waits.
        let is_timed_wait = info.duration > 0 && selection.is_wait(sample);
        let piece = if is_timed_wait {
            longest_piece.max(weight / WAIT_PIECES)
        } else {
            weight
        };
        for offset in (0..weight).step_by(piece as usize) {
            let time = start.saturating_add(offset.saturating_mul(1000));
            let index = weights.len().try_into();
            writer.firefox.add_sample(
                thread,
                Timestamp::from_nanos_since_reference(time),
                stack,
                CpuDelta::from_nanos(cpu_ns),
                index.context("there are too many samples")?,
            );
            let weight = piece.min(weight - offset);
            weights.push(match measure.unit {
                Unit::Microseconds => (weight as f64 / 1e3).into(),
                _ => weight.into(),
            });
        }
    }
    let text = serde_json::to_string(&writer.firefox)?;
    drop(writer);
    let mut json: Object = serde_json::from_str(&text)?;
    drop(text);
    let mut threads: Vec<Object> = take_member(&mut json, "threads")?;
    for thread in &mut threads {
        let mut samples: Object = take_member(thread, "samples")?;
        let indices: Vec<usize> = take_member(&mut samples, "weight")?;
        let column: Vec<&Value> = indices.iter().map(|&index| &weights[index]).collect();
        samples.insert("weight".into(), to_raw_value(&column)?);
        // If all CPU deltas were zero, the viewer would draw no activity at all.
        if measure.period_ns.is_none() && &*measure.name != crate::analysis::WALL {
            samples.remove("threadCPUDelta");
        }
        thread.insert("samples".into(), to_raw_value(&samples)?);
    }
    json.insert("threads".into(), to_raw_value(&threads)?);
    Ok(serde_json::to_writer(out, &json).map_err(io::Error::from)?)
}

fn non_empty(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

fn take_member<T: serde::de::DeserializeOwned>(object: &mut Object, key: &str) -> Result<T> {
    let member = object
        .remove(key)
        .with_context(|| format!("the profile has no `{key}`"))?;
    Ok(serde_json::from_str(member.get())?)
}

impl Writer<'_> {
    fn thread(&mut self, id: ThreadId) -> ThreadHandle {
        let profile = self.selection.profile;
        let recorded = &profile.threads[id];
        let lifetime = recorded.process_id.map(|id| &profile.processes[id]);
        let timestamp =
            |time: u64| Timestamp::from_nanos_since_reference(time.saturating_mul(1000));
        let start = timestamp(lifetime.and_then(|it| it.start).unwrap_or(0));
        let end = lifetime.and_then(|it| it.end).map(timestamp);
        *self.threads.entry(id).or_insert_with(|| {
            let name = non_empty(&recorded.process).unwrap_or("all");
            // The viewer can show a command line only as the process name.
            let line = lifetime.and_then(|it| non_empty(&it.command_line));
            let title = line.unwrap_or(name);
            let process = *(self
                .processes
                .entry((recorded.pid, recorded.process_id, title)))
            .or_insert_with(|| self.firefox.add_process(title, recorded.pid, start));
            let thread = (self.firefox).add_thread(
                process,
                recorded.tid,
                start,
                recorded.pid == recorded.tid,
            );
            if let Some(end) = end {
                self.firefox.set_process_end_time(process, end);
                self.firefox.set_thread_end_time(thread, end);
            }
            let name = non_empty(&recorded.name).unwrap_or(name);
            self.firefox.set_thread_name(thread, name);
            if self.selection.measure.unit == Unit::Microseconds {
                (self.firefox).set_thread_samples_weight_type(thread, WeightType::TracingMs);
            }
            thread
        })
    }

    fn stack(&mut self, thread: ThreadHandle, sample: &Sample) -> Result<Option<StackHandle>> {
        let profile = self.selection.profile;
        let (mut id, mut pending) = (sample.stack, Vec::new());
        while id != EMPTY_STACK && !self.stacks.contains_key(&(sample.thread, id)) {
            pending.push(id);
            id = profile.stacks[id].parent;
        }
        let mut stack = self.stacks.get(&(sample.thread, id)).copied().flatten();
        for &id in pending.iter().rev() {
            for frame in self.selection.frames(profile.stacks[id].location) {
                self.budget.spend(Resource::ThreadNodes, 1)?;
                let function = &profile.functions[frame.function];
                let category = match Kind::of(profile, function) {
                    Kind::User => self.categories[0],
                    Kind::Kernel => self.categories[1],
                    Kind::Jit => self.categories[2],
                    Kind::Runtime(_) => self.categories[4],
                    kind if kind.is_wait() => self.categories[3],
                    _ => CategoryHandle::OTHER,
                };
                let frame = FrameInfo {
                    frame: Frame::Label(self.firefox.intern_string(&function.name)),
                    category_pair: category.into(),
                    flags: FrameFlags::empty(),
                };
                let frame = self.firefox.intern_frame(thread, frame);
                stack = Some(self.firefox.intern_stack(thread, stack, frame));
            }
            self.stacks.insert((sample.thread, id), stack);
        }
        Ok(stack)
    }
}
