//! Defines the sample filters that all views share, and applies them to a profile.

use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use regex_lite::Regex;
use rustc_hash::FxHashMap;

use super::ownership::Ownership;
use super::{Kind, LabelFilter, Measure, bare_name};
use crate::profile::{
    Frame, FunctionId, LocationId, Profile, Sample, StackId, Thread, ThreadId, Unit,
};
use crate::runtimes::python::internal_functions;

/// The default filter selects all samples of the profile's default [`Measure`].
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub event: Option<String>,
    /// Names or ids. Empty selects all.
    pub processes: Vec<String>,
    pub threads: Vec<String>,
    pub cpus: Vec<u16>,
    pub labels: LabelFilter,
    /// Microseconds since the recording began. Waits (off-CPU intervals) are clipped to the range.
    pub time: Option<Range<u64>>,
    /// Keeps only the stacks that contain a matching function.
    pub focus: Option<Regex>,
    /// Drops the stacks that contain a matching function.
    pub ignore: Option<Regex>,
    /// Removes matching frames, so that their time goes to their callers.
    pub hide: Option<Regex>,
    /// Removes the functions that are not the user's own, so that their time goes to one that is.
    pub mine: bool,
    pub cpu_mode: Option<CpuMode>,
    pub no_inline: bool,
    pub full_names: bool,
    /// Shows an interpreter's internal frames, which are hidden by default.
    pub show_interpreter: bool,
}

/// The privilege level at which a sample was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuMode {
    Kernel,
    /// This also keeps waits, although their stacks end in the kernel. Kernel frames are hidden.
    User,
}

// Per-stack flags, set if any frame has the property. `IN_NAMED_PROCESS` tests only the root.
const FOCUSED: u8 = 1;
const IGNORED: u8 = 2;
const KERNEL: u8 = 4;
const WAIT: u8 = 8;
const IN_NAMED_PROCESS: u8 = 16;

/// The samples and frames of a profile that pass a [`Filter`].
#[derive(Clone)]
pub struct Selection<'a> {
    pub profile: &'a Profile,
    pub measure: Measure,
    filter: Filter,
    /// Per thread: the flags that its stacks must have, or `None` if it is filtered out.
    threads: Vec<Option<u8>>,
    /// Per-stack flags. Empty if no filter needs them.
    flags: Vec<u8>,
    hidden: Vec<bool>,
    ownership: OnceLock<Ownership>,
}

impl<'a> Selection<'a> {
    pub fn new(profile: &'a Profile, filter: &Filter) -> Result<Self> {
        ensure!(
            filter.time.is_none() || profile.info.duration > 0,
            "this profile has no timestamps, so a time range cannot be selected"
        );
        let mut hidden = matching(profile, &filter.hide);
        for (hidden, function) in hidden.iter_mut().zip(&profile.functions) {
            match Kind::of(profile, function) {
                // Without its pseudo-frame, a wait would look like CPU time in the scheduler.
                Kind::Sleeping | Kind::Preempted => *hidden = false,
                Kind::Kernel => *hidden |= filter.cpu_mode == Some(CpuMode::User),
                _ => {}
            }
        }
        if !filter.show_interpreter {
            for (hidden, is_internal) in hidden.iter_mut().zip(internal_functions(profile)) {
                *hidden |= is_internal;
            }
        }
        let ownership = OnceLock::new();
        if filter.mine {
            let is_own = &ownership.get_or_init(|| Ownership::of(profile)).is_own;
            for (index, function) in profile.functions.iter().enumerate() {
                let kind = Kind::of(profile, function);
                let is_code = kind.is_user_space() || kind == Kind::Kernel;
                hidden[index] |= is_code && !is_own[index];
            }
        }
        let threads = profile.threads.iter().map(|thread| {
            required_flags(filter, thread)
                .filter(|_| filter.labels.passes(&profile.labels_of(thread)))
        });
        Ok(Self {
            profile,
            measure: Measure::pick(profile, filter.event.as_deref())?,
            threads: threads.collect(),
            flags: stack_flags(profile, filter),
            hidden,
            ownership,
            filter: filter.clone(),
        })
    }

    /// Returns the selected samples and their weights, clamped so that the sum fits a `u64`.
    pub fn samples(&self) -> impl Iterator<Item = (&'a Sample, u64)> + '_ {
        let mut headroom = u64::MAX;
        self.profile.samples.iter().filter_map(move |sample| {
            let mut weight = self.measure.weigh(sample)?.min(headroom);
            if let Some(time) = &self.filter.time {
                let inside = self.profile.info.clip(sample, time)?;
                if self.is_wait(sample) {
                    weight = weight.min(inside.weight);
                }
            }
            self.passes(sample).then(|| {
                headroom -= weight;
                (sample, weight)
            })
        })
    }

    pub fn with_interpreter(&self) -> Result<Self> {
        let filter = Filter {
            show_interpreter: true,
            ..self.filter.clone()
        };
        Self::new(self.profile, &filter)
    }

    pub(super) fn without_time_range(&self) -> Self {
        let mut all = self.clone();
        all.filter.time = None;
        all
    }

    pub fn without_preemption(&self) -> Self {
        let profile = self.profile;
        let mut flags = self.flags.clone();
        flags.resize(profile.stacks.len(), 0);
        let is_preempted =
            |it: &Frame| Kind::of(profile, &profile.functions[it.function]) == Kind::Preempted;
        let locations: Vec<bool> = (profile.locations.iter())
            .map(|it| it.frames.iter().any(is_preempted))
            .collect();
        for (flags, node) in flags.iter_mut().zip(&profile.stacks) {
            if locations[node.location.index()] {
                *flags |= IGNORED;
            }
        }
        Self {
            flags,
            ..self.clone()
        }
    }

    /// Returns one selection per event, or only one if the filter specifies an event.
    pub fn per_event(&self) -> Result<Vec<Self>> {
        if self.filter.event.is_some() {
            return Ok(vec![Self::new(self.profile, &self.filter)?]);
        }
        let of = |measure| {
            Ok(Self {
                measure,
                ..Self::new(self.profile, &self.filter)?
            })
        };
        Measure::of_events(&self.profile.info).map(of).collect()
    }

    pub(super) fn ownership(&self) -> &Ownership {
        self.ownership.get_or_init(|| Ownership::of(self.profile))
    }

    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// Returns whether the sample is an off-CPU interval, whose weight is its duration.
    pub fn is_wait(&self, sample: &Sample) -> bool {
        self.profile.info.is_wait(sample)
    }

    /// Returns the sample's timestamp, clipped to the start of the time range.
    pub fn start(&self, sample: &Sample) -> u64 {
        let earliest = self.filter.time.as_ref().map_or(0, |time| time.start);
        sample.time.max(earliest)
    }

    /// Returns the selected part of the recording.
    pub fn time_range(&self) -> Range<u64> {
        let duration = self.profile.info.duration;
        let time = self.filter.time.clone().unwrap_or(0..duration);
        time.start.min(duration)..time.end.min(duration)
    }

    pub(super) fn has_thread(&self, thread: ThreadId) -> bool {
        self.threads[thread.index()].is_some()
    }

    pub fn stack_weights(&self) -> FxHashMap<StackId, u64> {
        let mut stacks: FxHashMap<StackId, u64> = FxHashMap::default();
        for (sample, weight) in self.samples() {
            *stacks.entry(sample.stack).or_default() += weight;
        }
        stacks
    }

    /// Returns the number of samples that `sample` represents.
    pub fn count(&self, sample: &Sample) -> u64 {
        match self.measure.unit {
            // Use the weight, since an imported count may not fit in `Sample::count`.
            Unit::Samples => sample.weight,
            _ if sample.weight == 0 => 0,
            // A long wait is stored as several samples, and only the first has a count. If that one
            // is before the time range, count this one instead.
            _ if sample.count == 0 && self.starts_before_range(sample) => 1,
            _ => sample.count.into(),
        }
    }

    fn starts_before_range(&self, sample: &Sample) -> bool {
        (self.filter.time.as_ref()).is_some_and(|time| sample.time <= time.start)
    }

    /// Returns the total weight of the measure, ignoring all other filters.
    pub fn unfiltered_weight(&self) -> u64 {
        (self.profile.samples.iter())
            .filter_map(|sample| self.measure.weigh(sample))
            .fold(0, u64::saturating_add)
    }

    /// Returns the visible frames of a location, outermost first.
    pub fn frames(&self, location: LocationId) -> impl DoubleEndedIterator<Item = &'a Frame> + '_ {
        let frames = &self.profile.locations[location].frames;
        frames.iter().filter(|frame| self.is_visible(frame))
    }

    /// Returns the visible functions of a stack, outermost first.
    pub fn functions(&self, stack: StackId) -> Vec<FunctionId> {
        let frames = (self.profile.walk(stack)).flat_map(|location| self.frames(location).rev());
        let mut functions: Vec<_> = frames.map(|frame| frame.function).collect();
        functions.reverse();
        functions
    }

    /// Returns the frame that gets self weight: the leaf, or for a wait the innermost user frame.
    pub fn self_frame(&self, stack: StackId) -> Option<(LocationId, &'a Frame)> {
        let profile = self.profile;
        let kind = |frame: &Frame| Kind::of(profile, &profile.functions[frame.function]);
        let mut frames = (profile.walk(stack))
            .flat_map(|location| (self.frames(location).rev()).map(move |frame| (location, frame)));
        let leaf = frames.next()?;
        if !kind(leaf.1).is_wait() {
            return Some(leaf);
        }
        let caller = frames.next()?;
        let mut outwards = std::iter::once(caller).chain(frames);
        outwards
            .find(|(_, frame)| kind(frame).is_user_space())
            .or(Some(caller))
    }

    fn is_visible(&self, frame: &Frame) -> bool {
        !(self.hidden[frame.function.index()] || frame.inlined && self.filter.no_inline)
    }

    /// Returns whether a sample passes all filters other than the event and the time range.
    pub fn passes(&self, sample: &Sample) -> bool {
        let Some(required) = self.threads[sample.thread.index()] else {
            return false;
        };
        let flags = flags_of(&self.flags, sample.stack);
        let filter = &self.filter;
        flags & (required | IGNORED) == required
            && (filter.cpu_mode != Some(CpuMode::User) || flags & (KERNEL | WAIT) != KERNEL)
            && (filter.cpus.is_empty() || filter.cpus.contains(&sample.cpu))
    }
}

/// Returns, per function, whether it matches. If no full name matches, tries the names without
/// templates and parameters, since the pattern may have been copied from a report.
fn matching(profile: &Profile, pattern: &Option<Regex>) -> Vec<bool> {
    let Some(regex) = pattern else {
        return vec![false; profile.functions.len()];
    };
    let names = profile.functions.iter().map(|function| &function.name);
    let in_full: Vec<bool> = names.clone().map(|name| regex.is_match(name)).collect();
    if in_full.contains(&true) {
        return in_full;
    }
    names.map(|name| regex.is_match(&bare_name(name))).collect()
}

fn flags_of(flags: &[u8], stack: StackId) -> u8 {
    flags.get(stack.index()).copied().unwrap_or(0)
}

/// Returns the flags that a thread's stacks must have, or `None` if the thread is filtered out.
fn required_flags(filter: &Filter, thread: &Thread) -> Option<u8> {
    let listed = |list: &[String], name: &str, id: u32| {
        list.is_empty() || (list.iter()).any(|item| item == name || item.parse() == Ok(id))
    };
    let mut required = 0;
    if !listed(&filter.processes, &thread.process, thread.pid) {
        // In folded stacks the root frame may be a process name, so match against that.
        required |= thread.process.is_empty().then_some(IN_NAMED_PROCESS)?;
    }
    if filter.focus.is_some() {
        required |= FOCUSED;
    }
    if filter.cpu_mode == Some(CpuMode::Kernel) {
        required |= KERNEL;
    }
    listed(&filter.threads, &thread.name, thread.tid).then_some(required)
}

fn stack_flags(profile: &Profile, filter: &Filter) -> Vec<u8> {
    let patterns = filter.focus.is_some() || filter.ignore.is_some();
    if !patterns && filter.cpu_mode.is_none() && filter.processes.is_empty() {
        return Vec::new();
    }
    let bit = |bit: u8, set: bool| if set { bit } else { 0 };
    let focused = matching(profile, &filter.focus);
    let ignored = matching(profile, &filter.ignore);
    let functions: Vec<u8> = (profile.functions.iter().enumerate())
        .map(|(index, function)| {
            let (name, kind) = (&*function.name, Kind::of(profile, function));
            bit(FOCUSED, focused[index])
                | bit(IGNORED, ignored[index])
                | bit(KERNEL, kind == Kind::Kernel)
                | bit(WAIT, kind.is_wait())
                | bit(IN_NAMED_PROCESS, filter.processes.iter().any(|p| p == name))
        })
        .collect();
    let locations: Vec<u8> = (profile.locations.iter())
        .map(|location| {
            let frames = location.frames.iter();
            frames.fold(0, |flags, frame| flags | functions[frame.function.index()])
        })
        .collect();
    let mut flags = Vec::with_capacity(profile.stacks.len());
    for node in &profile.stacks {
        let location_flags = locations[node.location.index()];
        flags.push(match flags.get(node.parent.index()) {
            Some(inherited) => inherited | location_flags & !IN_NAMED_PROCESS,
            None => location_flags,
        });
    }
    flags
}
