//! Attributes samples at a reused JIT address to the function loaded there at their timestamp.
//!
//! A runtime may buffer its records for seconds, so this is a post-processing step: a location
//! first gets every name it had during the profile, and is then split into one per name.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::History;
use crate::code::symbols::ResolvedFrame;
use crate::code::symbols::intern::FunctionIndex;
use crate::profile::{Location, LocationId, Node, Profile, StackId};

/// The JIT locations whose address held more than one function during a profile.
#[derive(Default)]
pub struct ReusedAddresses {
    /// Timestamp of the profile's start, in nanoseconds.
    pub(in crate::code::symbols) origin: u64,
    pub(in crate::code::symbols) histories: FxHashMap<LocationId, History>,
}

struct Splitter<'a> {
    reuse: &'a ReusedAddresses,
    functions: FunctionIndex,
    /// For each stack, whether it contains a reused location.
    is_affected: Vec<bool>,
    locations: FxHashMap<(LocationId, Range<usize>), LocationId>,
    stacks: FxHashMap<(StackId, LocationId), StackId>,
}

impl ReusedAddresses {
    pub fn is_empty(&self) -> bool {
        self.histories.is_empty()
    }

    /// Gives each reused location one copy per function, and updates the stacks. `profile` must
    /// have the location table that was symbolized, and its samples must have timestamps.
    pub fn split(&self, profile: &mut Profile) {
        if self.is_empty() {
            return;
        }
        let mut is_affected: Vec<bool> = Vec::with_capacity(profile.stacks.len());
        for node in &profile.stacks {
            let by_caller = is_affected.get(node.parent.index()) == Some(&true);
            is_affected.push(by_caller || self.histories.contains_key(&node.location));
        }
        let mut splitter = Splitter {
            reuse: self,
            functions: FunctionIndex::of(profile),
            is_affected,
            locations: FxHashMap::default(),
            stacks: FxHashMap::default(),
        };
        let mut samples = std::mem::take(&mut profile.samples);
        let mut wakes = std::mem::take(&mut profile.wakeups);
        let of_samples = samples.iter_mut().map(|it| (&mut it.stack, it.time));
        for (stack, time) in of_samples.chain(wakes.iter_mut().map(|it| (&mut it.stack, it.time))) {
            *stack = splitter.stack(profile, *stack, time);
        }
        (profile.samples, profile.wakeups) = (samples, wakes);
    }
}

impl Splitter<'_> {
    /// `time` is in microseconds since the profile's start.
    fn stack(&mut self, profile: &mut Profile, mut stack: StackId, time: u64) -> StackId {
        let mut inner = Vec::new();
        while self.is_affected.get(stack.index()) == Some(&true) {
            let node = profile.stacks[stack];
            inner.push(node.location);
            stack = node.parent;
        }
        inner.into_iter().rev().fold(stack, |parent, location| {
            let location = self.location(profile, location, time);
            *self.stacks.entry((parent, location)).or_insert_with(|| {
                profile.stacks.push(Node { parent, location });
                StackId::new(profile.stacks.len() - 1)
            })
        })
    }

    fn location(&mut self, profile: &mut Profile, id: LocationId, time: u64) -> LocationId {
        let Some(history) = self.reuse.histories.get(&id) else {
            return id;
        };
        let from = self.reuse.origin.saturating_add(time.saturating_mul(1000));
        let candidates = history.candidates(from..=from.saturating_add(999));
        let entry = self.locations.entry((id, candidates.clone()));
        *entry.or_insert_with(|| {
            let Location { file, offset, .. } = profile.locations[id];
            let found = ResolvedFrame::jit(history.name(candidates));
            let frames = vec![self.functions.frame(profile, file, &found)];
            profile.locations.push(Location {
                file,
                offset,
                frames,
            });
            LocationId::new(profile.locations.len() - 1)
        })
    }
}
