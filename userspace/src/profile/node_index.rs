//! Hash index from (parent, location) to a node of the stack tree.
//!
//! This lookup dominates the recorder's cost when stacks vary. A general hash map takes three times
//! the instructions and memory because it stores the keys, which are already in the tree.

use super::{EMPTY_STACK, Node, StackId};

const INITIAL_SLOTS: usize = 1 << 12;

/// An open-addressing table of stack ids with linear probing. The load factor is at most 1/2, so
/// probe sequences are short. A free slot holds [`EMPTY_STACK`].
#[derive(Default)]
pub struct NodeIndex {
    /// The length is zero or a power of two.
    slots: Vec<StackId>,
    /// Number of insertions left before the table must grow.
    growth_left: usize,
}

impl NodeIndex {
    /// Returns the id of `node`, appending it to `nodes` if it is not in the index.
    #[inline(always)]
    pub fn intern(&mut self, nodes: &mut Vec<Node>, node: Node) -> StackId {
        let mut slot = self.first_slot(node);
        // `EMPTY_STACK` is out of bounds for `nodes`, so a free slot also ends the loop.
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
        if self.growth_left == 0 {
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
        self.growth_left -= 1;
    }

    #[cold]
    fn grow(&mut self, nodes: &[Node]) {
        let size = INITIAL_SLOTS.max(2 * self.slots.len());
        let old = std::mem::replace(&mut self.slots, vec![EMPTY_STACK; size]);
        self.growth_left = size / 2;
        for id in old.into_iter().filter(|&id| id != EMPTY_STACK) {
            self.insert(id, nodes[id.index()]);
        }
    }
}
