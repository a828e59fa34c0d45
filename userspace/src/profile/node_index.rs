//! Finds a node of the tree of stacks by its parent and location.
//!
//! This lookup is most of what a varied stack costs the recorder. A general hash map takes three
//! times the instructions and the memory, since it stores the keys, which here are in the tree.

use super::{EMPTY_STACK, Node, StackId};

const FIRST_SLOTS: usize = 1 << 12;

/// An open-addressed table of stack ids with linear probing. It is at most half full, so a search
/// soon meets a free slot, which holds [`EMPTY_STACK`].
#[derive(Default)]
pub struct NodeIndex {
    /// None, or a power of two.
    slots: Vec<StackId>,
    /// How many more entries it takes.
    room: usize,
}

impl NodeIndex {
    /// The id of a node in `nodes`, to which it is added if the index does not have it.
    #[inline(always)]
    pub fn intern(&mut self, nodes: &mut Vec<Node>, node: Node) -> StackId {
        let mut slot = self.first_slot(node);
        // A free slot's id is no index of a node, which ends the search too.
        while let Some(&id) = self.slots.get(slot)
            && let Some(&found) = nodes.get(id.index())
        {
            if found == node {
                return id;
            }
            slot = (slot + 1) & (self.slots.len() - 1);
        }
        self.add(nodes, node)
    }

    #[inline(always)]
    fn first_slot(&self, node: Node) -> usize {
        let key = u64::from(node.location.0) << 32 | u64::from(node.parent.0);
        // The high half of the product depends on all bits of the key; scale it to the table.
        let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((hash * self.slots.len() as u64) >> 32) as usize
    }

    #[inline(never)]
    fn add(&mut self, nodes: &mut Vec<Node>, node: Node) -> StackId {
        if self.room == 0 {
            self.grow(nodes);
        }
        let id = StackId::new(nodes.len());
        nodes.push(node);
        self.insert(id, node);
        id
    }

    #[inline]
    fn insert(&mut self, id: StackId, node: Node) {
        let mut slot = self.first_slot(node);
        while self.slots[slot] != EMPTY_STACK {
            slot = (slot + 1) & (self.slots.len() - 1);
        }
        self.slots[slot] = id;
        self.room -= 1;
    }

    #[cold]
    fn grow(&mut self, nodes: &[Node]) {
        let size = FIRST_SLOTS.max(2 * self.slots.len());
        let old = std::mem::replace(&mut self.slots, vec![EMPTY_STACK; size]);
        self.room = size / 2;
        for id in old.into_iter().filter(|&id| id != EMPTY_STACK) {
            self.insert(id, nodes[id.index()]);
        }
    }
}
