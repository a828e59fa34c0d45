//! Encodes the HTML report's stack, frame, thread and symbol tables. They contain only entries that
//! the exported samples use, so a filtered report does not leak other processes' names.

use std::hash::Hash;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde_json::{Value, json};

use super::columns::Columns;
use super::rows::{Row, used_stacks};
use crate::analysis::{CallTree, Kind, Selection, Symbol, SymbolId};
use crate::profile::{Frame, LocationId, Name, Profile, StackId, ThreadId};

const MAX_NAME_WIDTH: usize = 100;

/// Assigns consecutive ids from 0, in order of first appearance.
pub type Interner<T> = IndexSet<T, FxBuildHasher>;

/// Returns the id of `item`, adding it if it is new.
pub fn intern<T: Eq + Hash>(interner: &mut Interner<T>, item: T) -> u64 {
    interner.insert_full(item).0 as u64
}

#[derive(Default)]
pub struct Tables {
    pub symbols: Interner<SymbolId>,
    pub locations: Interner<LocationId>,
    pub paths: Interner<Name>,
    threads: Interner<ThreadId>,
    /// Maps a profile's `StackId` to the report's stack id, where 0 is the empty stack.
    stacks: Vec<u32>,
}

impl Tables {
    /// Creates tables in which symbol 0 is the root of the call tree.
    pub fn new(call_tree: &CallTree) -> Self {
        let mut tables = Self::default();
        intern(&mut tables.symbols, call_tree.root_symbol());
        tables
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
            "wakeRow": out.add(woken().map(|(row, _)| row as u64)),
            "wakeTimeOffset": out.add(woken().map(|(row, it)| it.time - rows[row].sample.time)),
            "wakeThread": wakers,
            "wakeStack": out.add(woken().map(|(_, it)| self.stack(it.stack))),
        })
    }

    /// Encodes the visible frames of the stacks' locations.
    pub fn encode_frames(&mut self, selection: &Selection, out: &mut Columns) -> Value {
        let locations = || self.locations.iter().map(|&id| selection.frames(id));
        let frames: Vec<&Frame> = locations().flatten().collect();
        let symbols = &mut self.symbols;
        let frame_key = |it: &&Frame| intern(symbols, it.function.0) << 1 | u64::from(it.inlined);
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

    /// Encodes the threads and their processes. Call [`Self::encode_rows`] first.
    pub fn encode_threads(&mut self, profile: &Profile, call_tree: &CallTree) -> Value {
        let process_symbols: FxHashMap<&Name, SymbolId> = ((0..).zip(&call_tree.symbols))
            .filter(|(_, symbol)| symbol.kind == Kind::Process)
            .map(|(id, symbol)| (&symbol.name, id))
            .collect();
        let mut keys = Interner::default();
        let mut processes = Vec::new();
        let mut threads = Vec::new();
        for &id in &self.threads {
            let thread = &profile.threads[id];
            // If the profile has no record of the process, only its comm distinguishes the program
            // before an `exec` from the one after it.
            let key = (thread.pid, thread.process_id.ok_or(&thread.process));
            let (process_index, is_new) = keys.insert_full(key);
            if is_new {
                let entry = thread.process_id.map(|id| &profile.processes[id]);
                processes.push(json!({
                    "pid": thread.pid,
                    "name": thread.process,
                    "commandLine": entry.map_or("", |it| &it.command_line),
                    "start": entry.and_then(|it| it.start),
                    "end": entry.and_then(|it| it.end),
                }));
            }
            let process_symbol = process_symbols.get(&thread.process);
            threads.push(json!({
                "tid": thread.tid,
                "name": thread.name,
                "process": process_index,
                "processSymbol": process_symbol.map_or(0, |&id| intern(&mut self.symbols, id)),
            }));
        }
        json!({"processes": processes, "threads": threads})
    }

    /// Call this last, since encoding the other tables adds symbols.
    pub fn encode_symbols(&self, call_tree: &CallTree) -> Value {
        let symbols = self.symbols.iter();
        symbols
            .map(|&id| encode_symbol(call_tree.symbol(id)))
            .collect()
    }
}

pub fn encode_symbol(symbol: &Symbol) -> Value {
    let kind = match symbol.kind {
        Kind::Everything => "everything",
        Kind::Process => "process",
        Kind::User => "user",
        Kind::Kernel => "kernel",
        Kind::Jit => "jit",
        Kind::Runtime(_) => "python",
        Kind::Placeholder => "placeholder",
        Kind::Sleeping => "sleeping",
        Kind::Preempted => "preempted",
        Kind::Disk => "disk",
    };
    json!({
        "name": symbol.full_name(),
        "short": symbol.label(MAX_NAME_WIDTH),
        "file": symbol.file,
        "kind": kind,
        "isWait": symbol.kind.is_wait(),
        "isUserSpace": symbol.kind.is_user_space(),
        "isRuntime": matches!(symbol.kind, Kind::Runtime(_)),
        "isApplicationCode": symbol.is_own,
    })
}
