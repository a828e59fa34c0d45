//! What `diff` found, as the page's data: each function's change, and two differential flame graphs.

use serde_json::{Value, json};

use super::tables::{Numbering, encode_symbol};
use crate::analysis::{Basis, Calls, Grouping, Kind, ROOT, Run, Scale, Selection, Shift, Symbol};
use crate::profile::Name;
use crate::ui::report::diff::Diff;

/// A box of less than one part in this many is left out of a flame graph.
const MAX_PARTS: u64 = 10_000;

/// The symbols of both sides. As in the comparison, the name decides which are the same.
#[derive(Default)]
struct Symbols {
    keys: Numbering<(Name, bool, bool)>,
    encoded: Vec<Value>,
}

impl Symbols {
    fn number(&mut self, symbol: &Symbol) -> u64 {
        let is_kernel = symbol.kind == Kind::Kernel;
        let is_process = symbol.kind == Kind::Process;
        let number = (self.keys).number((symbol.name.clone(), is_kernel, is_process));
        if number == self.encoded.len() as u64 {
            self.encoded.push(encode_symbol(symbol));
        }
        number
    }
}

pub fn encode(diff: &Diff, runs: &[Run], sides: [&Selection; 2]) -> Value {
    let Diff {
        comparison, basis, ..
    } = *diff;
    let least = comparison.threshold(basis, diff.least);
    let mut symbols = Symbols::default();
    let mut changes = Vec::new();
    for change in comparison.changes.iter().chain(&comparison.cpu_wait) {
        let [own, total] = change.shifts(basis);
        changes.push(json!({
            "symbol": symbols.number(&change.symbol),
            "self": encode_shift(own, least),
            "total": encode_shift(total, least),
        }));
    }
    let flames = sides.map(|side| encode_flame(diff, runs, side, &mut symbols));
    let unit = match (basis, comparison.scale) {
        (Basis::Share, _) | (_, None) => "percent",
        (_, Some(Scale::Microseconds)) => "microseconds",
        (_, Some(Scale::Samples)) => "samples",
        (_, Some(Scale::Events)) => "events",
    };
    let names =
        |side: usize| -> Vec<&str> { diff.sides[side].iter().map(|it| &*it.name).collect() };
    json!({
        "headline": diff.headline(),
        "remarks": diff.remarks(),
        "files": [names(0), names(1)],
        "unit": unit,
        "changes": changes,
        "flames": flames,
        "symbols": symbols.encoded,
    })
}

fn encode_shift(shift: Shift, least: f64) -> Value {
    json!({
        "before": shift.before,
        "after": shift.after,
        "noise": shift.noise,
        "isReal": shift.is_real(least),
    })
}

/// The boxes of one side's flame graph, parents first.
fn encode_flame(diff: &Diff, runs: &[Run], side: &Selection, symbols: &mut Symbols) -> Value {
    let shape = Calls::readable(side, Grouping::Name);
    let shifts = diff.comparison.node_shifts(runs, &shape, diff.basis);
    let floor = shape.weight() / MAX_PARTS;
    let mut numbers = Numbering::default();
    numbers.number(ROOT);
    let wide = shape.tree.ids().filter(|&id| shape.tree[id].total > floor);
    let encode = |id| {
        numbers.number(id);
        let node = &shape.tree[id];
        json!({
            "parent": numbers.number(node.parent),
            "call": symbols.number(shape.symbol_at(id)) << 1 | u64::from(node.call.inlined()),
            "total": node.total,
            "shift": encode_shift(shifts[id as usize], 0.0),
        })
    };
    wide.map(encode).collect()
}
