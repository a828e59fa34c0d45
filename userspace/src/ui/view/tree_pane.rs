//! The `view` pane that shows descendants or all callers as a collapsible tree.

use std::collections::BinaryHeap;

use itertools::Itertools;
use ratatui::buffer::Buffer;
use rustc_hash::FxHashSet;

use super::drawing::DrawContext;
use super::keys::Motion;
use super::list::{Cursor, List, Row};
use crate::analysis::{CallTree, NodeId, ROOT, SymbolId, Tree};

/// The heaviest branches start expanded, up to about this many rows.
const INITIAL_ROWS: usize = 40;
/// A branch under 1/N of the tree starts collapsed. Callees under 1/N of their heaviest sibling are
/// *minor* and share one summary row.
const MINOR_RATIO: u64 = 20;
/// The minimum width that indentation leaves for a name.
const NAME_COLUMNS: usize = 20;

pub struct TreePane {
    tree: Tree,
    open: FxHashSet<NodeId>,
    /// The expanded nodes whose minor callees are listed individually.
    minor_expanded: FxHashSet<NodeId>,
    rows: Vec<Line>,
    cursor: Cursor,
}

#[derive(Clone, Copy)]
struct Line {
    node: NodeId,
    depth: usize,
    /// For a summary row, the number and total weight of the minor callees of `node`.
    minor: Option<(usize, u64)>,
}

impl TreePane {
    pub fn new(call_tree: &CallTree, tree: Tree) -> Self {
        let mut pane = Self {
            tree,
            open: FxHashSet::default(),
            minor_expanded: FxHashSet::default(),
            rows: Vec::new(),
            cursor: Cursor::default(),
        };
        let whole = pane.tree[ROOT].total;
        let (mut closed, mut rows) = (BinaryHeap::from([(whole, ROOT)]), 1);
        while let Some((total, node)) = closed.pop()
            && rows < INITIAL_ROWS
            && total >= whole / MINOR_RATIO
        {
            pane.open.insert(node);
            let lines = pane.lines_under(node, 0, call_tree);
            rows += lines.len();
            let callees = lines.iter().filter(|line| line.minor.is_none());
            closed.extend(callees.map(|line| (pane.tree[line.node].total, line.node)));
        }
        pane.rebuild_rows(call_tree);
        pane
    }

    pub fn root(&self) -> SymbolId {
        self.tree[ROOT].call.symbol()
    }

    /// Returns the symbol under the cursor, with its node's self and total weight.
    pub fn under_cursor(&self) -> Option<(SymbolId, u64, u64)> {
        let line = self.rows[self.cursor.index];
        let node = &self.tree[line.node];
        (line.minor.is_none()).then_some((node.call.symbol(), node.self_weight, node.total))
    }

    fn lines_under(&self, parent: NodeId, depth: usize, call_tree: &CallTree) -> Vec<Line> {
        let total = |&node: &NodeId| self.tree[node].total;
        let children = self.tree.heaviest_children(parent, 0, &call_tree.symbols);
        let min_weight = children.first().map_or(0, total) / MINOR_RATIO;
        let (heavy, minor) =
            children.split_at(children.partition_point(|id| total(id) >= min_weight));
        let line = |node, minor| Line { node, depth, minor };
        if minor.len() < 2 || self.minor_expanded.contains(&parent) {
            return children.iter().map(|&child| line(child, None)).collect();
        }
        let rest = line(parent, Some((minor.len(), minor.iter().map(total).sum())));
        let heavy = heavy.iter().map(|&child| line(child, None));
        heavy.chain([rest]).collect()
    }

    fn rebuild_rows(&mut self, call_tree: &CallTree) {
        self.rows.clear();
        let mut pending = vec![Line {
            node: ROOT,
            depth: 0,
            minor: None,
        }];
        while let Some(line) = pending.pop() {
            self.rows.push(line);
            if self.is_open(line) == Some(true) {
                let children = self.lines_under(line.node, line.depth + 1, call_tree);
                pending.extend(children.iter().rev());
            }
        }
    }

    /// Returns `None` for a leaf.
    fn is_open(&self, line: Line) -> Option<bool> {
        let is_branch = (self.tree.children(line.node)).any(|child| self.tree[child].total > 0);
        is_branch.then(|| line.minor.is_none() && self.open.contains(&line.node))
    }

    pub fn toggle(&mut self, call_tree: &CallTree) {
        let Line { node, minor, .. } = self.rows[self.cursor.index];
        if minor.is_some() {
            self.minor_expanded.insert(node);
        } else if self.open.remove(&node) {
            self.minor_expanded.remove(&node);
        } else {
            // Expand a chain of single children in one step.
            let only_child = |&node: &NodeId| self.tree.children(node).exactly_one().ok();
            (self.open).extend(std::iter::successors(Some(node), only_child));
        }
        self.rebuild_rows(call_tree);
    }

    pub fn step(&mut self, motion: Motion, call_tree: &CallTree) {
        let line = self.rows[self.cursor.index];
        match (motion, self.is_open(line)) {
            (Motion::Right, Some(false)) | (Motion::Left, Some(true)) => self.toggle(call_tree),
            (Motion::Right, Some(true)) => self.cursor.index += 1,
            (Motion::Left, _) => {
                let mut above = self.rows[..self.cursor.index].iter();
                self.cursor.index = above.rposition(|row| row.depth < line.depth).unwrap_or(0);
            }
            _ => self.cursor.step(motion, self.rows.len()),
        }
    }

    pub fn draw(&mut self, list: &List, context: &DrawContext, buffer: &mut Buffer) {
        let visible = self.cursor.scroll_into_view(self.rows.len(), list.height());
        // Scroll horizontally, so that the levels around the cursor remain distinguishable.
        let max_indent = usize::from(list.name_width()).saturating_sub(NAME_COLUMNS);
        let depths = || self.rows[visible.clone()].iter().map(|line| line.depth);
        let shift_to_fit = depths().max().unwrap_or(0).saturating_sub(max_indent);
        let around_cursor = self.rows[self.cursor.index]
            .depth
            .saturating_sub(max_indent / 2);
        let shift = shift_to_fit.min(around_cursor.max(depths().min().unwrap_or(0)));
        let row = |index: usize| {
            let line = self.rows[index];
            let node = &self.tree[line.node];
            let mark = match self.is_open(line) {
                None => ' ',
                Some(true) => '▾',
                Some(false) => '▸',
            };
            let indent = line.depth.saturating_sub(shift).min(max_indent);
            let prefix = format!("{:indent$}{mark} ", "");
            match line.minor {
                Some((count, total)) => Row {
                    total,
                    prefix: format!("{prefix}… {count} more"),
                    ..Row::default()
                },
                None => Row {
                    prefix,
                    suffix: if node.call.inlined() {
                        " (inlined)"
                    } else {
                        ""
                    },
                    ..Row::new(node.call.symbol(), node.self_weight, node.total)
                },
            }
        };
        let shown = (visible.clone(), self.rows.len(), self.cursor.index);
        list.draw(shown, row, context, buffer);
    }
}
