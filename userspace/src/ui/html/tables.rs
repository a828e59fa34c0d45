//! Encodes the HTML report's stack, frame and sample tables. They contain only entries that the
//! exported samples use, so a filtered report does not leak other processes' names.

use itertools::Itertools;
use serde_json::{Value, json};

use super::columns::{Columns, Interner, intern};
use super::rows::{Row, used_stacks};
use super::symbols::SymbolTable;
use crate::analysis::{Selection, WaitCalls, is_preempted};
use crate::profile::{Frame, LocationId, Name, Profile, StackId, ThreadId};

pub struct Tables<'a> {
    pub symbols: SymbolTable<'a>,
    pub locations: Interner<LocationId>,
    pub paths: Interner<Name>,
    /// In the profile's order, which breaks ties among waits.
    pub threads: Interner<ThreadId>,
    /// Maps a profile's `StackId` to the report's stack id, where 0 is the empty stack.
    stacks: Vec<u32>,
}

impl<'a> Tables<'a> {
    pub fn new(symbols: SymbolTable<'a>, rows: &[Row]) -> Self {
        let wakers = rows.iter().filter_map(|row| row.wake?.waker);
        let threads = rows.iter().map(|row| row.sample.thread).chain(wakers);
        Self {
            symbols,
            locations: Interner::default(),
            paths: Interner::default(),
            threads: threads.dedup().unique().sorted().collect(),
            stacks: Vec::new(),
        }
    }

    fn stack(&self, stack: StackId) -> u64 {
        self.stacks.get(stack.index()).map_or(0, |&it| it.into())
    }

    pub fn encode_stacks(&mut self, profile: &Profile, rows: &[Row], out: &mut Columns) -> Value {
        let mut distances = Vec::new();
        let mut locations = Vec::new();
        for (node, is_used) in profile.stacks.iter().zip(used_stacks(profile, rows)) {
            if is_used {
                // The parent is usually the previous node, so the distance compresses well.
                let id = distances.len() as u64 + 1;
                distances.push(id - self.stack(node.parent));
                locations.push(intern(&mut self.locations, node.location));
            }
            self.stacks.push(distances.len() as u32);
        }
        json!({"parentDistance": out.add(distances), "location": out.add(locations)})
    }

    /// Encodes the samples (rows) and their wake-ups. Call [`Self::encode_stacks`] first.
    pub fn encode_rows(&mut self, rows: &[Row], out: &mut Columns) -> Value {
        let samples = || rows.iter().map(|row| &row.sample);
        let mut last_time = 0;
        let time_deltas = samples().map(|it| it.time - std::mem::replace(&mut last_time, it.time));
        let woken = || (0..).zip(rows).filter_map(|(n, row)| Some((n, row.wake?)));
        let mut thread = |id| intern(&mut self.threads, id);
        let threads = out.add(samples().map(|it| thread(it.thread)));
        let wakers = out.add(woken().map(|(_, it)| it.waker.map_or(0, |id| thread(id) + 1)));
        json!({
            "timeDelta": out.add(time_deltas),
            "thread": threads,
            "event": out.add(samples().map(|it| it.event.into())),
            "stack": out.add(samples().map(|it| self.stack(it.stack))),
            "weight": out.add(samples().map(|it| it.weight)),
            "bytes": out.add(samples().map(|it| it.bytes)),
            "multiplicity": out.add(rows.iter().map(|row| row.multiplicity.into())),
            "continuations": out.add((0..).zip(rows).filter(|it| it.1.continues).map(|it| it.0)),
            "wakeRow": out.add(woken().map(|(row, _)| row as u64)),
            "wakeTimeOffset": out.add(woken().map(|(row, it)| it.time - rows[row].sample.time)),
            "wakeThread": wakers,
            "wakeStack": out.add(woken().map(|(_, it)| self.stack(it.stack))),
        })
    }

    /// Classifies the stacks of the waits, except those of preemptions.
    pub fn encode_wait_calls(&self, profile: &Profile, rows: &[Row]) -> Value {
        let waits = rows.iter().filter(|it| profile.info.is_wait(&it.sample));
        let stacks = waits.map(|it| it.sample.stack).unique();
        let mut calls = WaitCalls::new(profile);
        let sleeps = stacks.filter(|&it| !is_preempted(profile, it));
        (sleeps.map(|it| json!([self.stack(it), calls.of(it)]))).collect()
    }

    /// Encodes the visible frames of the stacks' locations.
    pub fn encode_frames(&mut self, selection: &Selection, out: &mut Columns) -> Value {
        let locations = || self.locations.iter().map(|&id| selection.frames(id));
        let frames: Vec<&Frame> = locations().flatten().collect();
        let symbols = &mut self.symbols;
        let frame_key = |it: &&Frame| symbols.number(it.function.0) << 1 | u64::from(it.inlined);
        let sources = || frames.iter().map(|frame| frame.source.as_ref());
        let mut path_id = |path: &Name| intern(&mut self.paths, path.clone()) + 1;
        let paths = sources().map(|source| source.map_or(0, |(path, _)| path_id(path)));
        json!({
            "count": out.add(locations().map(|frames| frames.count() as u64)),
            "frameKey": out.add(frames.iter().map(frame_key)),
            "path": out.add(paths),
            "line": out.add(sources().map(|it| it.map_or(0, |it| it.1.into()))),
        })
    }
}
