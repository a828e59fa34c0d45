//! The descendants of a function as an indented tree, pruned until it fits a screen.

use std::io::{self, Write};

use super::Style;
use super::numbers::{percent, percent_or_blank};
use crate::analysis::{Calls, Kind, NodeId, ROOT, SymbolId, Tree};
use crate::profile::KERNEL;

/// The most rows of a tree that nobody asked to be longer.
const SCREENFUL: usize = 56;

/// Ever harsher ways to prune: the least share in percent, and whether to shorten chains.
const PRUNINGS: [(f64, bool); 11] = [
    (0.5, false),
    (1.0, false),
    (2.0, false),
    (1.0, true),
    (2.0, true),
    (3.0, true),
    (5.0, true),
    (8.0, true),
    (12.0, true),
    (20.0, true),
    (33.0, true),
];

/// Deeper rows are not indented further.
const DEEPEST_INDENT: usize = 100;

struct Row {
    node: NodeId,
    depth: usize,
    last_child: bool,
    /// When not zero, the row stands for this many calls in a chain, from `node` on.
    chain: usize,
}

/// Writes the tree under `root`: all that weighs `floor`, or else as much as fits.
pub fn write(
    calls: &Calls,
    root: SymbolId,
    floor: Option<u64>,
    style: Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let tree = calls.descendants(root);
    let mut pruning = (floor.unwrap_or(0), false);
    let mut rows = Vec::new();
    if floor.is_some() {
        rows = prune(calls, &tree, pruning, usize::MAX);
    } else {
        for (share, shorten) in PRUNINGS {
            let floor = (tree[ROOT].total as f64 * share / 100.0).ceil() as u64;
            pruning = (floor, shorten);
            rows = prune(calls, &tree, pruning, SCREENFUL + 1);
            if rows.len() <= SCREENFUL {
                break;
            }
        }
    }

    let whole = calls.weight();
    let mut heading = style.bold("  Total     Self  Call tree");
    let shown: u64 = rows.iter().map(|row| tree[row.node].own).sum();
    if floor.is_none() && shown < tree[ROOT].total {
        let least = percent(pruning.0, whole);
        heading += &style.dim(format!(" (down to {least}; --min-percent 0 shows all)"));
    }
    writeln!(out, "{heading}")?;
    // For each depth down to the current row's, whether more rows follow at it.
    let mut open: Vec<bool> = Vec::new();
    for row in rows {
        open.truncate(row.depth);
        let mut guide: String = (open.iter().skip(1).take(DEEPEST_INDENT))
            .map(|&more| if more { "│ " } else { "  " })
            .collect();
        if row.depth > 0 {
            guide += if row.last_child { "└ " } else { "├ " };
        }
        open.push(!row.last_child);
        let node = &tree[row.node];
        let symbol = calls.symbol(node.call.symbol());
        let (own, name) = if row.chain > 0 {
            (0, style.dim(format!("… {} calls", row.chain)))
        } else {
            let mark = match symbol.kind {
                Kind::Kernel if &*symbol.name != KERNEL => " [k]",
                _ if node.call.inlined() => " (inlined)",
                _ => "",
            };
            let name = style.fit(symbol.title(), 18 + guide.chars().count() + mark.len());
            (node.own, style.symbol(symbol, name + mark))
        };
        let (total, own) = (percent(node.total, whole), percent_or_blank(own, whole));
        writeln!(out, " {total:>6}   {own:>6}  {}{name}", style.dim(guide))?;
    }
    writeln!(out)
}

/// The rows that a pruning leaves, but no more than `most`.
fn prune(calls: &Calls, tree: &Tree, (floor, shorten): (u64, bool), most: usize) -> Vec<Row> {
    let children = |node| tree.heaviest_children(node, floor, &calls.symbols);
    // A node that only hands its weight on to one callee.
    let passes_to = |node: NodeId| match children(node)[..] {
        [only] if tree[node].own < floor => Some(only),
        _ => None,
    };
    let rows_for = |nodes: Vec<NodeId>, depth: usize| {
        (nodes.into_iter().rev().enumerate()).map(move |(rank, node)| Row {
            node,
            depth,
            last_child: rank == 0,
            chain: 0,
        })
    };
    let is_everything = tree[ROOT].call.symbol() == calls.everything();
    let tops = match is_everything && tree[ROOT].own == 0 {
        true => children(ROOT),
        false => vec![ROOT],
    };
    let mut pending: Vec<Row> = rows_for(tops, 0).collect();
    let mut rows = Vec::new();
    while let Some(row) = pending.pop().filter(|_| rows.len() < most) {
        let (mut node, mut depth) = (row.node, row.depth + 1);
        rows.push(row);
        if shorten {
            // Keep the chain's head, and its last two links: they say the most.
            let chain: Vec<_> = std::iter::successors(passes_to(node), |&n| passes_to(n)).collect();
            if let [first, _, .., last_skipped, _, _] = chain[..] {
                rows.push(Row {
                    node: first,
                    depth,
                    last_child: true,
                    chain: chain.len() - 2,
                });
                (node, depth) = (last_skipped, depth + 1);
            }
        }
        pending.extend(rows_for(children(node), depth));
    }
    rows
}
