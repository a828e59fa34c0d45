//! Embeds the source and disassembly of the hottest functions in the HTML report. Weights are not
//! included: the report's scripts compute them for the selected time range.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::columns::{Interner, intern};
use super::tables::Tables;
use crate::analysis::{
    Annotator, CallTree, InstructionCost, Selection, bare_name, physical_functions,
};
use crate::code::symbols::SearchOptions;
use crate::profile::{FunctionId, LocationId, Name};
use crate::ui::report::{self, Report, Sources, why_no_code};

/// Source is embedded for this many top functions by self weight, by total weight, and by self
/// weight with `--mine`.
const MAX_SOURCES: usize = 100;
/// Disassembly is embedded for this many top functions of each event.
const MAX_LISTINGS: usize = 30;
/// For longer functions, only the instructions near a sample are embedded.
const MAX_INSTRUCTIONS: usize = 2000;
/// The number of context lines or instructions on each side of a sampled one.
const CONTEXT: u32 = 6;

const UNTRUSTED_PATH: &str = "Source text is left out: this user did not record the profile on this \
    machine since its last boot, and no local binary with the recorded build id lists the file.";

#[derive(Default, Serialize)]
pub struct FunctionCode {
    symbol: u64,
    /// Tuples of (path id, line number, line text).
    text: Vec<(u64, u32, Name)>,
    instructions: Vec<Value>,
    notes: Vec<String>,
    #[serde(rename = "whyNoInstructions")]
    why_no_instructions: Option<String>,
}

impl FunctionCode {
    pub fn has_content(&self) -> bool {
        !self.text.is_empty() || !self.instructions.is_empty()
    }
}

/// The locations and source lines at which a function occurs on the report's stacks.
#[derive(Default)]
struct Occurrences {
    /// Locations in the function's non-inlined code. Empty if it was always inlined.
    locations: Vec<LocationId>,
    /// Sampled lines and their context.
    lines: BTreeSet<(Name, u32)>,
    /// For each source file, one location that refers to it.
    paths: FxHashMap<Name, LocationId>,
}

/// `tables` must already contain the report's locations.
pub fn encode(
    selection: &Selection,
    calls: &CallTree,
    events: &[&Selection],
    search: &SearchOptions,
    tables: &mut Tables,
) -> Result<Vec<FunctionCode>> {
    let profile = selection.profile;
    let options = report::Options {
        read_source: report::read_source,
        search: search.clone(),
        ..report::Options::default()
    };
    let report = Report::new(selection, calls, &options)?;
    let disassembled: BTreeSet<FunctionId> = (events.iter())
        .flat_map(|it| physical_functions(it, None).into_iter().take(MAX_LISTINGS))
        .collect();
    let chosen = &disassembled | &hottest(calls);
    let mut found = find_occurrences(selection, &chosen, &tables.locations);

    let mut annotator = Annotator::new(search);
    let mut all = Vec::new();
    for function in chosen {
        let Some(mut found) = found.remove(&function) else {
            continue;
        };
        let mut code = FunctionCode {
            symbol: tables.symbols.number(function.0),
            ..FunctionCode::default()
        };
        // An untrusted profile could name any local file and so leak it through the report.
        for (path, &location) in found.paths.iter().filter(|_| !profile.info.is_trusted) {
            if !annotator.source_paths(profile, location).contains(path) {
                found.lines.retain(|(it, _)| it != path);
                code.notes = vec![UNTRUSTED_PATH.into()];
            }
        }
        if disassembled.contains(&function) {
            match annotator.instructions_at(profile, function, &found.locations) {
                Ok(listing) => {
                    for (cost, skipped) in near_samples(&listing) {
                        found.lines.extend(cost.instruction.source.clone());
                        let instruction = encode_instruction(cost, skipped, tables);
                        code.instructions.push(instruction);
                    }
                }
                Err(why) => code.why_no_instructions = Some(why_no_code(&report, function, why)),
            }
        }
        let mut sources = Sources::new(&report, function);
        for (path, line) in found.lines {
            if let Some(text) = sources.line(&path, line) {
                code.text
                    .push((intern(&mut tables.paths, path), line, text));
            }
        }
        code.notes.extend(sources.warnings);
        all.push(code);
    }
    Ok(all)
}

fn hottest(calls: &CallTree) -> BTreeSet<FunctionId> {
    let by_self = calls.functions();
    let mut by_total = by_self.clone();
    by_total.sort_by_key(|cost| Reverse(cost.total));
    let top_lists = [by_self, by_total].map(|costs| costs.into_iter().take(MAX_SOURCES));
    let costs = top_lists.into_iter().flatten();
    let own = calls.own_weights().into_iter().take(MAX_SOURCES);
    let symbols = costs.map(|cost| cost.symbol).chain(own.map(|it| it.0));
    symbols.map(FunctionId).collect()
}

fn find_occurrences(
    selection: &Selection,
    functions: &BTreeSet<FunctionId>,
    locations: &Interner<LocationId>,
) -> FxHashMap<FunctionId, Occurrences> {
    let mut all: FxHashMap<FunctionId, Occurrences> = FxHashMap::default();
    for &location in locations {
        let physical = selection.profile.locations[location].frames.first();
        if let Some(physical) = physical.filter(|it| functions.contains(&it.function)) {
            let found = all.entry(physical.function).or_default();
            found.locations.push(location);
        }
        let frames = selection.frames(location);
        for frame in frames.filter(|it| functions.contains(&it.function)) {
            let found = all.entry(frame.function).or_default();
            if let Some((path, line)) = &frame.source {
                let near = line.saturating_sub(CONTEXT)..=line.saturating_add(CONTEXT);
                found.paths.insert(path.clone(), location);
                found.lines.extend(near.map(|line| (path.clone(), line)));
            }
        }
    }
    all
}

/// Returns the instructions to embed, each with the number skipped before it.
fn near_samples(listing: &[InstructionCost]) -> Vec<(&InstructionCost, usize)> {
    let context = CONTEXT as usize;
    let mut kept = Vec::new();
    let mut skipped = 0;
    for (index, cost) in listing.iter().enumerate() {
        let near = &listing[index.saturating_sub(context)..listing.len().min(index + context + 1)];
        if listing.len() <= MAX_INSTRUCTIONS || near.iter().any(|it| !it.locations.is_empty()) {
            kept.push((cost, std::mem::take(&mut skipped)));
        } else {
            skipped += 1;
        }
    }
    kept
}

fn encode_instruction(cost: &InstructionCost, skipped: usize, tables: &mut Tables) -> Value {
    let instruction = &cost.instruction;
    let locations = cost
        .locations
        .iter()
        .map(|&id| intern(&mut tables.locations, id));
    let source = instruction.source.as_ref();
    json!({
        // Kernel addresses do not fit in a JavaScript number.
        "address": format!("{:x}", instruction.address.0),
        "text": instruction.text,
        "target": instruction.target.as_ref().map(bare_name),
        "inlined": instruction.inlined.as_ref().map(bare_name),
        "path": source.map(|(path, _)| intern(&mut tables.paths, path.clone())),
        "line": source.map_or(0, |&(_, line)| line),
        "locations": locations.collect::<Value>(),
        "skipped": skipped,
    })
}
