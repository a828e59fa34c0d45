//! Encodes a `diff` for the HTML report: per-function changes and two differential flame graphs.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::columns::Interner;
use super::symbols::{Numbered, Numbering, encode_symbol};
use crate::analysis::{
    Basis, CallTree, Delta, Grouping, Kind, NodeId, Omitted, Run, Selection, Symbol,
};
use crate::formats::svg::omission;
use crate::profile::Name;
use crate::ui::report::diff::Diff;

/// The long lists are pre-serialised: a `Value` takes twenty times the memory of its JSON text.
#[derive(Serialize)]
pub struct Encoded {
    changes: Vec<Box<RawValue>>,
    flames: [Vec<Box<RawValue>>; 2],
    symbols: Vec<Box<RawValue>>,
    #[serde(flatten)]
    rest: Value,
}

fn to_raw_json(value: Value) -> Box<RawValue> {
    to_raw_value(&value).expect("a `Value` can always be serialised")
}

/// A comparison tells symbols apart by (name, is kernel, is process), but not by file.
type Key = (Name, bool, bool);

fn key(symbol: &Symbol) -> Key {
    let is = |kind| symbol.kind == kind;
    (symbol.name.clone(), is(Kind::Kernel), is(Kind::Process))
}

/// The comparison's symbols. One that stands for several has the number of the heaviest.
pub struct Symbols {
    numbering: Numbering,
    numbers: FxHashMap<Key, u64>,
    /// Pairs of another of those numbers, and the heaviest's.
    merged: Vec<[u64; 2]>,
    seen: FxHashSet<u64>,
    encoded: Vec<Box<RawValue>>,
}

impl Symbols {
    pub fn new<'a>(numbering: Numbering, of_sides: impl Iterator<Item = &'a Numbered>) -> Self {
        let mut numbers = FxHashMap::default();
        let merged = (of_sides.sorted_by_key(|it| std::cmp::Reverse(it.total)))
            .map(|it| {
                [
                    it.number,
                    *numbers.entry(key(&it.symbol)).or_insert(it.number),
                ]
            })
            .filter(|[number, heaviest]| number != heaviest)
            .collect();
        Self {
            numbering,
            numbers,
            merged,
            seen: FxHashSet::default(),
            encoded: Vec::new(),
        }
    }

    fn number(&mut self, symbol: &Symbol) -> u64 {
        let number = self.numbers.entry(key(symbol));
        let number = *number.or_insert_with(|| self.numbering.add(symbol));
        if self.seen.insert(number) {
            self.encoded
                .push(to_raw_json(encode_symbol(symbol, number)));
        }
        number
    }
}

pub fn encode(diff: &Diff, runs: &[Run], sides: [&Selection; 2], mut symbols: Symbols) -> Encoded {
    let (comparison, basis) = (diff.comparison, diff.basis);
    let min_change = comparison.threshold(basis, diff.min_change);
    let mut changes = Vec::new();
    for change in comparison.changes.iter().chain(&comparison.cpu_wait) {
        let [self_delta, total_delta] = change.deltas(basis);
        changes.push(to_raw_json(json!({
            "symbol": symbols.number(&change.symbol),
            "self": encode_delta(self_delta, min_change),
            "total": encode_delta(total_delta, min_change),
        })));
    }
    let mut notes = diff.notes();
    let flames = [(sides[0], "before"), (sides[1], "after")].map(|(side, name)| {
        let (boxes, omitted) = encode_flame(diff, runs, side, &mut symbols);
        notes.extend(omitted.map(|it| format!("In the flame graph {name}, {}.", omission(it))));
        boxes
    });
    let unit = match (basis, comparison.scale) {
        (Basis::Amount, Some(scale)) => json!(scale),
        _ => json!("percent"),
    };
    let names =
        |side: usize| -> Vec<&str> { diff.sides[side].iter().map(|it| &*it.name).collect() };
    let rest = json!({
        "headline": diff.headline(),
        "notes": notes,
        "files": [names(0), names(1)],
        "unit": unit,
        "merged": symbols.merged,
    });
    Encoded {
        changes,
        flames,
        symbols: symbols.encoded,
        rest,
    }
}

fn encode_delta(delta: Delta, min_change: f64) -> Value {
    json!({
        "before": delta.before,
        "after": delta.after,
        "noise": delta.noise,
        "isSignificant": delta.is_significant(min_change),
    })
}

/// Returns one side's flame graph boxes, parents first, and a summary of the omitted nodes.
fn encode_flame(
    diff: &Diff,
    runs: &[Run],
    side: &Selection,
    symbols: &mut Symbols,
) -> (Vec<Box<RawValue>>, Option<Omitted>) {
    let shape = CallTree::for_display(side, Grouping::Name);
    let deltas = diff.comparison.node_deltas(runs, &shape, diff.basis);
    let boxes = shape.tree.flame_boxes();
    let omitted = shape.tree.omitted_from(&boxes.iter().copied().collect());
    let boxes = Interner::from_iter(boxes);
    let encode = |&id: &NodeId| {
        let node = &shape.tree[id];
        let symbol = symbols.number(shape.symbol_at(id));
        json!({
            "parent": boxes.get_index_of(&node.parent),
            "frameKey": symbol << 1 | u64::from(node.call.inlined()),
            "total": node.total,
            "delta": encode_delta(deltas[&id], 0.0),
        })
    };
    (boxes.iter().map(encode).map(to_raw_json).collect(), omitted)
}
