//! Encodes the HTML report's threads and processes.

use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};

use super::columns::Interner;
use super::symbols::SymbolTable;
use crate::analysis::{CallTree, Kind, Selection, SymbolId, task};
use crate::profile::{Name, Thread, ThreadId};
use crate::ui::report::fit_command_lines;

/// About what a track's label shows of a command line in a window of 1,280 pixels.
const COMMAND_COLUMNS: usize = 32;

pub fn encode(
    selection: &Selection,
    threads: &Interner<ThreadId>,
    call_tree: &CallTree,
    symbols: &mut SymbolTable,
) -> Value {
    let profile = selection.profile;
    let process_symbols: FxHashMap<&Name, SymbolId> = ((0..).zip(&call_tree.symbols))
        .filter(|(_, symbol)| symbol.kind == Kind::Process)
        .map(|(id, symbol)| (&symbol.name, id))
        .collect();
    let tasks = threads.iter().map(|&id| task(profile, id)).sorted();
    let tasks = Interner::from_iter(tasks);
    let dropped = profile.samples.iter().filter(|it| !selection.passes(it));
    let filtered = dropped.map(|it| it.thread).unique();
    let filtered = FxHashSet::from_iter(filtered.map(|id| task(profile, id)));
    // Each process, with one of its threads.
    let mut processes = IndexMap::new();
    let encode_thread = |&id: &ThreadId| {
        let thread = &profile.threads[id];
        // If the profile has no record of the process, only its comm distinguishes the program
        // before an `exec` from the one after it.
        let key = (thread.pid, thread.process_id.ok_or(&thread.process));
        let process_symbol = process_symbols.get(&thread.process);
        json!({
            "tid": thread.tid,
            "name": thread.name,
            "task": tasks.get_index_of(&task(profile, id)),
            "isFiltered": filtered.contains(&task(profile, id)),
            "process": processes.insert_full(key, thread).0,
            "processSymbol": process_symbol.map_or(0, |&id| symbols.number(id)),
        })
    };
    let threads: Value = threads.iter().map(encode_thread).collect();

    let entry = |thread: &Thread| thread.process_id.map(|id| &profile.processes[id]);
    let line = |thread: &&Thread| entry(thread).map_or("", |it| &it.command_line);
    let lines = Vec::from_iter(processes.values().map(line));
    let fitted = fit_command_lines(&lines, COMMAND_COLUMNS);
    let encode_process = |(thread, fitted): (&&Thread, String)| {
        json!({
            "pid": thread.pid,
            "name": thread.process,
            "commandLine": line(thread),
            "arguments": fitted.split_once(' ').map_or("", |it| it.1),
            "start": entry(thread).and_then(|it| it.start),
            "end": entry(thread).and_then(|it| it.end),
        })
    };
    let processes = Value::from_iter(processes.values().zip(fitted).map(encode_process));
    json!({"processes": processes, "threads": threads})
}
