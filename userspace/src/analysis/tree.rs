//! A weighted call tree, stored in one array with parents before their children.

use std::cmp::Reverse;
use std::ops::Index;

use rustc_hash::FxHashMap;

use super::{Symbol, SymbolId};

pub type NodeId = u32;

pub const ROOT: NodeId = 0;

/// The list terminator. The root is never a child or a sibling, so its id is free for this.
const NONE: NodeId = ROOT;

/// Lookups scan this many of a node's newest children, then fall back to a hash map.
const SCANNED_CHILDREN: usize = 8;

/// A symbol, and whether it was inlined into its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call(u32);

impl Call {
    pub fn new(symbol: SymbolId, inlined: bool) -> Self {
        Self(symbol << 1 | u32::from(inlined))
    }

    pub fn symbol(self) -> SymbolId {
        self.0 >> 1
    }

    pub fn inlined(self) -> bool {
        self.0 & 1 == 1
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Node {
    pub call: Call,
    /// The root is its own parent.
    pub parent: NodeId,
    first_child: NodeId,
    next_sibling: NodeId,
    pub self_weight: u64,
    pub total: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Enter(NodeId),
    Leave(NodeId),
}

#[derive(Clone, Debug)]
pub struct Tree {
    nodes: Vec<Node>,
    older_children: FxHashMap<(NodeId, Call), NodeId>,
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}

impl Tree {
    pub(super) fn new(root: SymbolId) -> Self {
        let root = Node {
            call: Call::new(root, false),
            parent: ROOT,
            first_child: NONE,
            next_sibling: NONE,
            self_weight: 0,
            total: 0,
        };
        Self {
            nodes: vec![root],
            older_children: FxHashMap::default(),
        }
    }

    /// Returns the child of `parent` for `call`, inserting it if necessary.
    pub(super) fn child(&mut self, parent: NodeId, call: Call) -> NodeId {
        let mut last_scanned = None;
        for (rank, child) in self.children(parent).take(SCANNED_CHILDREN).enumerate() {
            if self[child].call == call {
                return child;
            }
            last_scanned = (rank + 1 == SCANNED_CHILDREN).then_some(child);
        }
        if let Some(displaced) = last_scanned {
            if let Some(&child) = self.older_children.get(&(parent, call)) {
                return child;
            }
            let key = (parent, self[displaced].call);
            self.older_children.insert(key, displaced);
        }
        let id = self.nodes.len() as NodeId;
        let next_sibling = std::mem::replace(&mut self.nodes[parent as usize].first_child, id);
        self.nodes.push(Node {
            call,
            parent,
            first_child: NONE,
            next_sibling,
            self_weight: 0,
            total: 0,
        });
        id
    }

    pub(super) fn add(&mut self, node: NodeId, weight: u64) {
        self.nodes[node as usize].self_weight += weight;
    }

    /// Computes the totals. Call this after all weight has been added.
    pub(super) fn with_totals(mut self) -> Self {
        for id in (0..self.nodes.len()).rev() {
            let node = &mut self.nodes[id];
            node.total += node.self_weight;
            let (parent, total) = (node.parent, node.total);
            if id != ROOT as usize {
                self.nodes[parent as usize].total += total;
            }
        }
        self.older_children = FxHashMap::default();
        self
    }

    /// Clears self weights, which are meaningless in a tree of callers.
    pub(super) fn without_self(mut self) -> Self {
        self.nodes.iter_mut().for_each(|node| node.self_weight = 0);
        self
    }

    /// Returns all node ids, parents first.
    pub fn ids(&self) -> std::ops::Range<NodeId> {
        0..self.nodes.len() as NodeId
    }

    /// Returns the children in unspecified order.
    pub fn children(&self, parent: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        let present = |id: NodeId| (id != NONE).then_some(id);
        let first = present(self[parent].first_child);
        std::iter::successors(first, move |&id| present(self[id].next_sibling))
    }

    /// Returns the children whose total is at least `min_weight`, heaviest first.
    pub fn heaviest_children(
        &self,
        parent: NodeId,
        min_weight: u64,
        symbols: &[Symbol],
    ) -> Vec<NodeId> {
        let heavy = |&child: &NodeId| self[child].total >= min_weight.max(1);
        let mut children: Vec<_> = self.children(parent).filter(heavy).collect();
        children.sort_by_key(|&child| {
            let Node { call, total, .. } = self[child];
            (Reverse(total), &symbols[call.symbol() as usize].name)
        });
        children
    }

    /// Iterates from `node` up to the root, inclusive.
    pub fn ancestry(&self, node: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        std::iter::successors(Some(node), |&id| (id != ROOT).then(|| self[id].parent))
    }

    /// Traverses the tree depth-first, without recursion.
    pub fn walk(&self) -> impl Iterator<Item = Step> + '_ {
        std::iter::successors(Some(Step::Enter(ROOT)), |&step| match step {
            Step::Enter(id) if self[id].first_child == NONE => Some(Step::Leave(id)),
            Step::Enter(id) => Some(Step::Enter(self[id].first_child)),
            Step::Leave(ROOT) => None,
            Step::Leave(id) if self[id].next_sibling == NONE => Some(Step::Leave(self[id].parent)),
            Step::Leave(id) => Some(Step::Enter(self[id].next_sibling)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_is_found_again_among_many_siblings() {
        let mut tree = Tree::new(0);
        let mut add_all = || -> Vec<_> {
            (1..100)
                .map(|symbol| tree.child(ROOT, Call::new(symbol, false)))
                .collect()
        };
        assert_eq!(add_all(), add_all());
        assert_eq!(tree.children(ROOT).count(), 99);
    }
}
