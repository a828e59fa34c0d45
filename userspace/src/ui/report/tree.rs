//! Prints a function's descendants or callers as an indented tree, pruned to fit one screen.

use std::io::{self, Write};

use super::numbers::{percent, percent_or_blank};
use super::{Report, call_path};
use crate::analysis::{NodeId, ROOT, SymbolId, Tree};

/// The maximum number of lines without `--min-percent`.
const MAX_LINES: usize = 56;

/// Pruning levels, mildest first: the minimum percentage, and whether to collapse call chains.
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

/// Indentation stops at this depth, or earlier to leave [`NAME_COLUMNS`] for the name.
const MAX_INDENT: usize = 100;
const NAME_COLUMNS: usize = 26;
const CHAIN_LINES: usize = 3;

struct Row {
    node: NodeId,
    depth: usize,
    last_child: bool,
    /// The lines of a collapsed call chain that starts at `node`. Empty for an ordinary row.
    chain: Vec<String>,
}

struct Printer<'a> {
    report: &'a Report<'a>,
    tree: Tree,
    /// Whether a node's children are its callers.
    is_inverted: bool,
}

/// Writes the tree under `root`, pruned at `--min-percent` if given, or else to fit a screen.
pub fn write_descendants(report: &Report, root: SymbolId, out: &mut dyn Write) -> io::Result<()> {
    Printer::new(report, report.call_tree.descendants(root), false).write(out)
}

/// Like [`write_descendants`], for the callers of `root` up to `--depth` levels.
pub fn write_ancestors(report: &Report, root: SymbolId, out: &mut dyn Write) -> io::Result<()> {
    let tree = report.call_tree.ancestors(root, report.options.depth);
    Printer::new(report, tree, true).write(out)
}

impl<'a> Printer<'a> {
    fn new(report: &'a Report<'a>, tree: Tree, is_inverted: bool) -> Self {
        Self {
            report,
            tree,
            is_inverted,
        }
    }

    fn numbers(&self, total: &str, self_percent: &str) -> String {
        if self.is_inverted {
            format!(" {total:>6}  ")
        } else {
            format!(" {total:>6}   {self_percent:>6}  ")
        }
    }

    fn max_indent(&self) -> usize {
        let style = self.report.options.style;
        let width = style.remaining(self.numbers("", "").len());
        (width.saturating_sub(NAME_COLUMNS) / 2).clamp(1, MAX_INDENT)
    }

    fn name_offset(&self, depth: usize) -> usize {
        self.numbers("", "").len() + 2 * depth.min(self.max_indent())
    }

    /// Applies the mildest pruning that fits a screen. Returns its rows and minimum weight.
    fn fitting_rows(&self) -> (Vec<Row>, u64) {
        let mut pruned = (Vec::new(), 0);
        for (share, collapses) in PRUNINGS {
            let min_weight = (self.tree[ROOT].total as f64 * share / 100.0).ceil() as u64;
            let rows = self.prune(min_weight, collapses, MAX_LINES + 1);
            let lines: usize = rows.iter().map(|row| row.chain.len().max(1)).sum();
            let is_too_deep = rows.iter().any(|row| row.depth > self.max_indent());
            pruned = (rows, min_weight);
            if lines <= MAX_LINES && (collapses || !is_too_deep) {
                break;
            }
        }
        pruned
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let (call_tree, tree) = (self.report.call_tree, &self.tree);
        let (requested_min_weight, style) = (self.report.min_weight, self.report.options.style);
        let (rows, min_weight) = match requested_min_weight {
            Some(requested_min_weight) => (
                self.prune(requested_min_weight, false, usize::MAX),
                requested_min_weight,
            ),
            None => self.fitting_rows(),
        };
        let whole = call_tree.total_weight();
        let subject = if self.is_inverted {
            "Called from"
        } else {
            "Call tree"
        };
        let mut heading = style.bold(self.numbers("Total", "Self") + subject);
        let is_pruned = |id: NodeId| (1..min_weight).contains(&tree[id].total);
        let is_collapsed = rows.iter().any(|row| !row.chain.is_empty());
        if requested_min_weight.is_none() && (is_collapsed || tree.ids().any(is_pruned)) {
            let share = percent(min_weight, whole);
            heading += &style.dim(format!(" (down to {share}; --min-percent 0 shows all)"));
        }
        writeln!(out, "{heading}")?;
        // For each depth down to the current row, whether more siblings follow.
        let mut has_more_siblings: Vec<bool> = Vec::new();
        for row in rows {
            has_more_siblings.truncate(row.depth);
            let levels = has_more_siblings.iter().skip(1).take(self.max_indent() - 1);
            let guide: String = levels.map(|&more| if more { "│ " } else { "  " }).collect();
            let branch = match row.depth {
                0 => "",
                _ if row.last_child => "└ ",
                _ => "├ ",
            };
            has_more_siblings.push(!row.last_child);
            let node = &tree[row.node];
            let symbol = call_tree.symbol(node.call.symbol());
            let (self_weight, name) = match row.chain.first() {
                Some(first) => (0, first.clone()),
                None => {
                    let width = style.remaining(self.name_offset(row.depth));
                    let name = call_path::with_suffix(symbol, node.call.inlined(), width);
                    (node.self_weight, style.symbol(symbol, name))
                }
            };
            let numbers = self.numbers(
                &percent(node.total, whole),
                &percent_or_blank(self_weight, whole),
            );
            let indent = style.dim(format!("{guide}{branch}"));
            writeln!(out, "{numbers}{indent}{name}")?;
            for line in row.chain.iter().skip(1) {
                writeln!(out, "{}{}  {line}", self.numbers("", ""), style.dim(&guide))?;
            }
        }
        writeln!(out)
    }

    /// Returns up to `max_rows` rows of the tree without the nodes below `min_weight`.
    fn prune(&self, min_weight: u64, collapses: bool, max_rows: usize) -> Vec<Row> {
        let (call_tree, tree) = (self.report.call_tree, &self.tree);
        let children = |node| tree.heaviest_children(node, min_weight, &call_tree.symbols);
        // Returns the node's only callee, if the node has negligible self weight.
        let only_callee = |node: NodeId| match children(node)[..] {
            [only] if tree[node].self_weight < min_weight => Some(only),
            _ => None,
        };
        let rows_for = |nodes: Vec<NodeId>, depth: usize| {
            (nodes.into_iter().rev().enumerate()).map(move |(rank, node)| Row {
                node,
                depth,
                last_child: rank == 0,
                chain: Vec::new(),
            })
        };
        let is_whole_profile = tree[ROOT].call.symbol() == call_tree.root_symbol();
        let roots = if is_whole_profile && tree[ROOT].self_weight == 0 {
            children(ROOT)
        } else {
            vec![ROOT]
        };
        let mut pending: Vec<Row> = rows_for(roots, 0).collect();
        let mut rows = Vec::new();
        while let Some(row) = pending.pop().filter(|_| rows.len() < max_rows) {
            let mut node = row.node;
            let mut depth = row.depth + 1;
            rows.push(row);
            if collapses {
                // The chain's last node keeps its own row, since it has self weight or branches.
                let chain: Vec<_> =
                    std::iter::successors(only_callee(node), |&n| only_callee(n)).collect();
                if let [first, .., last_collapsed, _] = chain[..] {
                    rows.push(Row {
                        node: first,
                        depth,
                        last_child: true,
                        chain: self.chain_lines(&chain[..chain.len() - 1], depth),
                    });
                    node = last_collapsed;
                    depth += 1;
                }
            }
            pending.extend(rows_for(children(node), depth));
        }
        rows
    }

    fn chain_lines(&self, chain: &[NodeId], depth: usize) -> Vec<String> {
        let symbol = |&node: &NodeId| self.report.call_tree.symbol(self.tree[node].call.symbol());
        let path: Vec<_> = chain.iter().map(symbol).collect();
        let width = self
            .report
            .options
            .style
            .wrap_width(self.name_offset(depth));
        call_path::lines(&path, self.is_inverted, width, CHAIN_LINES)
    }
}
