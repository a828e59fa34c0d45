//! Encodes a `diff` for the HTML report: per-function changes and two differential flame graphs.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::tables::{Interner, encode_symbol};
use crate::analysis::{
    Basis, Calls, Delta, Grouping, Kind, NodeId, Omitted, Run, Selection, Symbol,
};
use crate::formats::svg::omission;
use crate::profile::Name;
use crate::ui::report::diff::Diff;

/// The long lists are pre-serialised, because a `Value` takes twenty times the memory of its JSON
/// text.
#[derive(Serialize)]
pub struct Encoded {
    changes: Vec<Box<RawValue>>,
    flames: [Vec<Box<RawValue>>; 2],
    symbols: Vec<Box<RawValue>>,
    #[serde(flatten)]
    rest: Value,
}

fn as_text(value: Value) -> Box<RawValue> {
    to_raw_value(&value).expect("a `Value` can always be serialised")
}

/// The symbols of both sides, deduplicated by name as in the comparison.
#[derive(Default)]
struct Symbols {
    keys: Interner<(Name, bool, bool)>,
    encoded: Vec<Box<RawValue>>,
}

impl Symbols {
    fn number(&mut self, symbol: &Symbol) -> u64 {
        let is_kernel = symbol.kind == Kind::Kernel;
        let is_process = symbol.kind == Kind::Process;
        let key = (symbol.name.clone(), is_kernel, is_process);
        let (number, is_new) = self.keys.insert_full(key);
        if is_new {
            self.encoded.push(as_text(encode_symbol(symbol)));
        }
        number as u64
    }
}

pub fn encode(diff: &Diff, runs: &[Run], sides: [&Selection; 2]) -> Encoded {
    let (comparison, basis) = (diff.comparison, diff.basis);
    let min_change = comparison.threshold(basis, diff.min_change);
    let mut symbols = Symbols::default();
    let mut changes = Vec::new();
    for change in comparison.changes.iter().chain(&comparison.cpu_wait) {
        let [own, total] = change.deltas(basis);
        changes.push(as_text(json!({
            "symbol": symbols.number(&change.symbol),
            "self": encode_delta(own, min_change),
            "total": encode_delta(total, min_change),
        })));
    }
    let mut remarks = Vec::from_iter(diff.notes().iter().map(ToString::to_string));
    let flames = [(sides[0], "before"), (sides[1], "after")].map(|(side, name)| {
        let (boxes, omitted) = encode_flame(diff, runs, side, &mut symbols);
        remarks.extend(omitted.map(|it| format!("In the flame graph {name}, {}.", omission(it))));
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
        "notes": remarks,
        "files": [names(0), names(1)],
        "unit": unit,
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
    let shape = Calls::for_display(side, Grouping::Name);
    let deltas = diff.comparison.node_deltas(runs, &shape, diff.basis);
    let boxes = shape.tree.flame_boxes();
    let omitted = shape.tree.omitted_from(&boxes.iter().copied().collect());
    let boxes = Interner::from_iter(boxes);
    let encode = |&id: &NodeId| {
        let node = &shape.tree[id];
        let symbol = symbols.number(shape.symbol_at(id));
        json!({
            "parent": boxes.get_index_of(&node.parent),
            "packedSymbol": symbol << 1 | u64::from(node.call.inlined()),
            "total": node.total,
            "delta": encode_delta(deltas[&id], 0.0),
        })
    };
    (boxes.iter().map(encode).map(as_text).collect(), omitted)
}
