//! The descendants pane: a tree whose branches open and close.

use std::collections::BinaryHeap;

use ratatui::buffer::Buffer;
use rustc_hash::FxHashSet;

use super::keys::Motion;
use super::list::{Cursor, List, Row};
use super::paint::Paint;
use crate::analysis::{Calls, NodeId, ROOT, SymbolId, Tree};

/// At first the heaviest branches are open, until there are about this many rows.
const FIRST_ROWS: usize = 40;
/// A branch with less than one part in this many starts closed.
const OPEN_SHARE: u64 = 20;
/// Indentation leaves a name at least this many columns.
const NAME_COLUMNS: usize = 20;

pub struct Outline {
    tree: Tree,
    open: FxHashSet<NodeId>,
    /// Each with its depth.
    rows: Vec<(NodeId, usize)>,
    cursor: Cursor,
}

impl Outline {
    pub fn new(calls: &Calls, root: SymbolId) -> Self {
        let tree = calls.descendants(root);
        let (mut open, mut rows) = (FxHashSet::default(), 1);
        let mut closed = BinaryHeap::from([(tree[ROOT].total, ROOT)]);
        while let Some((total, node)) = closed.pop()
            && rows < FIRST_ROWS
            && total >= tree[ROOT].total / OPEN_SHARE
        {
            open.insert(node);
            rows += tree.children(node).count();
            closed.extend(tree.children(node).map(|child| (tree[child].total, child)));
        }
        let mut outline = Self {
            tree,
            open,
            rows: Vec::new(),
            cursor: Cursor::default(),
        };
        outline.list_rows(calls);
        outline
    }

    pub fn root(&self) -> SymbolId {
        self.tree[ROOT].call.symbol()
    }

    fn node(&self) -> NodeId {
        self.rows[self.cursor.index].0
    }

    /// The symbol under the cursor, with its self and total at that place.
    pub fn pointed(&self) -> (SymbolId, u64, u64) {
        let node = &self.tree[self.node()];
        (node.call.symbol(), node.own, node.total)
    }

    fn list_rows(&mut self, calls: &Calls) {
        self.rows.clear();
        let mut pending = vec![(ROOT, 0)];
        while let Some((node, depth)) = pending.pop() {
            self.rows.push((node, depth));
            if self.open.contains(&node) {
                let children = self.tree.heaviest_children(node, 0, &calls.symbols);
                pending.extend(children.iter().rev().map(|&child| (child, depth + 1)));
            }
        }
    }

    fn is_branch(&self, node: NodeId) -> bool {
        (self.tree.children(node)).any(|child| self.tree[child].total > 0)
    }

    pub fn toggle(&mut self, calls: &Calls) {
        let node = self.node();
        if !self.open.remove(&node) {
            // A chain of only children opens all at once.
            let only_child = |&node: &NodeId| {
                let mut children = self.tree.children(node);
                children.next().filter(|_| children.next().is_none())
            };
            (self.open).extend(std::iter::successors(Some(node), only_child));
        }
        self.list_rows(calls);
    }

    pub fn step(&mut self, motion: Motion, calls: &Calls) {
        let node = self.node();
        match (motion, self.is_branch(node), self.open.contains(&node)) {
            (Motion::Right, true, false) | (Motion::Left, true, true) => self.toggle(calls),
            (Motion::Right, true, true) => self.cursor.index += 1,
            (Motion::Left, ..) => {
                let parent = self.tree[node].parent;
                let row = self.rows.iter().position(|&(node, _)| node == parent);
                self.cursor.index = row.unwrap_or(0);
            }
            _ => self.cursor.step(motion, self.rows.len()),
        }
    }

    pub fn draw(&mut self, list: &List, paint: &Paint, buffer: &mut Buffer) {
        let window = self.cursor.window(self.rows.len(), list.height());
        // The tree slides left, so that the levels around the cursor stay apart.
        let widest = usize::from(list.room()).saturating_sub(NAME_COLUMNS);
        let depths = || self.rows[window.clone()].iter().map(|&(_, depth)| depth);
        let needed = depths().max().unwrap_or(0).saturating_sub(widest);
        let around_cursor = self.rows[self.cursor.index].1.saturating_sub(widest / 2);
        let shift = needed.min(around_cursor.max(depths().min().unwrap_or(0)));
        let row = |index: usize| {
            let (id, depth) = self.rows[index];
            let node = &self.tree[id];
            let mark = match (self.is_branch(id), self.open.contains(&id)) {
                (false, _) => ' ',
                (true, true) => '▾',
                (true, false) => '▸',
            };
            let indent = depth.saturating_sub(shift).min(widest);
            Row {
                symbol: node.call.symbol(),
                own: node.own,
                total: node.total,
                prefix: format!("{:indent$}{mark} ", ""),
                suffix: if node.call.inlined() {
                    " (inlined)"
                } else {
                    ""
                },
            }
        };
        let shown = (window.clone(), self.rows.len(), self.cursor.index);
        list.draw(shown, row, paint, buffer);
    }
}
