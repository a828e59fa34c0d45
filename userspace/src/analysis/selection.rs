//! The filters that all views share, and the samples that pass them.

use std::ops::Range;

use anyhow::{Result, ensure};
use regex_lite::Regex;

use super::{Kind, Measure};
use crate::profile::{Frame, FunctionId, LocationId, Profile, Sample, StackId, Thread, Unit};

/// What to look at. The default is all of the first of [`Measure::all`].
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub event: Option<String>,
    /// Names or ids; empty for all.
    pub processes: Vec<String>,
    pub threads: Vec<String>,
    pub cpus: Vec<u16>,
    /// Microseconds since the recording began.
    pub time: Option<Range<u64>>,
    /// Keeps the stacks in which a function matches.
    pub focus: Option<Regex>,
    /// Drops the stacks in which a function matches.
    pub ignore: Option<Regex>,
    /// Takes matching functions out of their stacks, so that their callers get their time.
    pub hide: Option<Regex>,
    pub space: Option<Space>,
}

/// Where a sample was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Kernel,
    /// Every wait ends in the kernel, so waits are kept, without their kernel frames.
    User,
}

// What a stack holds, as bits.
const FOCUSED: u8 = 1;
const IGNORED: u8 = 2;
const KERNEL: u8 = 4;
const WAIT: u8 = 8;
const IN_NAMED_PROCESS: u8 = 16;

/// A profile seen through a filter.
pub struct Selection<'a> {
    pub profile: &'a Profile,
    pub measure: Measure,
    filter: Filter,
    /// By thread: whether it passes, and the bits that its stacks must have.
    threads: Vec<Option<u8>>,
    /// By stack; empty when no filter asks.
    marks: Vec<u8>,
    hidden: Vec<bool>,
}

impl<'a> Selection<'a> {
    pub fn new(profile: &'a Profile, filter: &Filter) -> Result<Self> {
        ensure!(
            filter.time.is_none() || profile.info.duration > 0,
            "this profile has no times, so a time range cannot be picked from it"
        );
        let hidden = profile.functions.iter().map(|function| {
            matches(&filter.hide, &function.name)
                || filter.space == Some(Space::User) && Kind::of(profile, function) == Kind::Kernel
        });
        let threads = profile.threads.iter();
        Ok(Self {
            profile,
            measure: Measure::pick(&profile.info, filter.event.as_deref())?,
            threads: threads.map(|thread| demands(filter, thread)).collect(),
            marks: mark_stacks(profile, filter),
            hidden: hidden.collect(),
            filter: filter.clone(),
        })
    }

    /// The samples that pass, each with its weight in the measure. Their sum fits a `u64`.
    pub fn samples(&self) -> impl Iterator<Item = (&'a Sample, u64)> + '_ {
        let mut room = u64::MAX;
        self.profile.samples.iter().filter_map(move |sample| {
            let weight = self.measure.weigh(sample)?.min(room);
            self.passes(sample).then(|| {
                room -= weight;
                (sample, weight)
            })
        })
    }

    /// How many samples `sample` stands for.
    pub fn count(&self, sample: &Sample) -> u64 {
        match self.measure.unit {
            // An imported count may be too large for `Sample::count`.
            Unit::Samples => sample.weight,
            _ if sample.weight == 0 => 0,
            _ => sample.count.into(),
        }
    }

    /// The weight of the whole event, before any other filter.
    pub fn unfiltered_weight(&self) -> u64 {
        (self.profile.samples.iter())
            .filter_map(|sample| self.measure.weigh(sample))
            .fold(0, u64::saturating_add)
    }

    /// The frames of a location that are not hidden, outermost first.
    pub fn frames(&self, location: LocationId) -> impl DoubleEndedIterator<Item = &'a Frame> + '_ {
        let frames = &self.profile.locations[location].frames;
        frames.iter().filter(|frame| self.shows(frame.function))
    }

    fn shows(&self, function: FunctionId) -> bool {
        !self.hidden[function.index()]
    }

    fn passes(&self, sample: &Sample) -> bool {
        let Some(demanded) = self.threads[sample.thread.index()] else {
            return false;
        };
        let marks = marks_of(&self.marks, sample.stack);
        let filter = &self.filter;
        marks & (demanded | IGNORED) == demanded
            && (filter.space != Some(Space::User) || marks & (KERNEL | WAIT) != KERNEL)
            && (filter.cpus.is_empty() || filter.cpus.contains(&sample.cpu))
            && (filter.time.as_ref()).is_none_or(|time| time.contains(&sample.time))
    }
}

fn matches(pattern: &Option<Regex>, name: &str) -> bool {
    pattern.as_ref().is_some_and(|regex| regex.is_match(name))
}

fn marks_of(marks: &[u8], stack: StackId) -> u8 {
    marks.get(stack.index()).copied().unwrap_or(0)
}

/// The marks that a thread's stacks need to pass, or `None` if none can.
fn demands(filter: &Filter, thread: &Thread) -> Option<u8> {
    let listed = |list: &[String], name: &str, id: u32| {
        list.is_empty() || (list.iter()).any(|item| item == name || item.parse() == Ok(id))
    };
    let mut demanded = 0;
    if !listed(&filter.processes, &thread.process, thread.pid) {
        // Folded text does not say whether its first frame is a process, so let it be one.
        demanded |= thread.process.is_empty().then_some(IN_NAMED_PROCESS)?;
    }
    if filter.focus.is_some() {
        demanded |= FOCUSED;
    }
    if filter.space == Some(Space::Kernel) {
        demanded |= KERNEL;
    }
    listed(&filter.threads, &thread.name, thread.tid).then_some(demanded)
}

fn mark_stacks(profile: &Profile, filter: &Filter) -> Vec<u8> {
    let patterns = filter.focus.is_some() || filter.ignore.is_some();
    if !patterns && filter.space.is_none() && filter.processes.is_empty() {
        return Vec::new();
    }
    let bit = |bit: u8, set: bool| if set { bit } else { 0 };
    let functions: Vec<u8> = (profile.functions.iter())
        .map(|function| {
            let (name, kind) = (&*function.name, Kind::of(profile, function));
            bit(FOCUSED, matches(&filter.focus, name))
                | bit(IGNORED, matches(&filter.ignore, name))
                | bit(KERNEL, kind == Kind::Kernel)
                | bit(WAIT, kind.is_wait())
                | bit(IN_NAMED_PROCESS, filter.processes.iter().any(|p| p == name))
        })
        .collect();
    let locations: Vec<u8> = (profile.locations.iter())
        .map(|location| {
            let frames = location.frames.iter();
            frames.fold(0, |marks, frame| marks | functions[frame.function.index()])
        })
        .collect();
    let mut marks = Vec::with_capacity(profile.stacks.len());
    for node in &profile.stacks {
        let own = locations[node.location.index()];
        marks.push(match marks.get(node.parent.index()) {
            Some(inherited) => inherited | own & !IN_NAMED_PROCESS,
            None => own,
        });
    }
    marks
}
