//! Selects the call tree nodes that a flame graph draws, to bound its size.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashSet;

use super::{NodeId, ROOT, Tree};

/// Boxes narrower than 1/N of the root are omitted. That is a tenth of a pixel when not zoomed.
const RESOLUTION: u64 = 10_000;
/// Deep, varied stacks can have millions of boxes above that width. This many are 8 MB of SVG.
const MAX_BOXES: usize = 50_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Omitted {
    pub count: usize,
    /// The total of the widest omitted node, in percent of the root's total.
    pub widest_percent: f64,
    /// Whether nodes that were wide enough to draw were omitted because of [`MAX_BOXES`].
    pub hit_box_limit: bool,
}

impl Tree {
    /// Returns the nodes to draw, widest first and then shallowest first. Parents therefore precede
    /// their children, and every prefix of the list is a tree.
    pub fn flame_boxes(&self) -> Vec<NodeId> {
        let min_weight = self.min_box_weight();
        let mut candidates = BinaryHeap::from([(self[ROOT].total, Reverse((0u32, ROOT)))]);
        let mut boxes = Vec::new();
        while boxes.len() < MAX_BOXES
            && let Some((_, Reverse((depth, node)))) = candidates.pop()
        {
            boxes.push(node);
            let wide = self
                .children(node)
                .filter(|&id| self[id].total >= min_weight);
            candidates.extend(wide.map(|id| (self[id].total, Reverse((depth + 1, id)))));
        }
        boxes
    }

    pub fn omitted_from(&self, boxes: &FxHashSet<NodeId>) -> Option<Omitted> {
        let children = boxes.iter().flat_map(|&node| self.children(node));
        let missing = children.filter(|child| !boxes.contains(child));
        let widest = missing
            .map(|id| self[id].total)
            .max()
            .filter(|&it| it > 0)?;
        Some(Omitted {
            count: self.ids().filter(|&id| self[id].total > 0).count() - boxes.len(),
            widest_percent: 100.0 * widest as f64 / self[ROOT].total as f64,
            hit_box_limit: widest >= self.min_box_weight(),
        })
    }

    fn min_box_weight(&self) -> u64 {
        (self[ROOT].total / RESOLUTION).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Call;

    /// Builds a tree of linear call chains, each given as (length, weight).
    fn chains(chains: &[(usize, u64)]) -> Tree {
        let mut tree = Tree::new(0);
        for (symbol, &(length, weight)) in (1..).zip(chains) {
            let leaf = (0..length).fold(ROOT, |node, _| tree.child(node, Call::new(symbol, false)));
            tree.add(leaf, weight);
        }
        tree.with_totals()
    }

    fn omitted(tree: &Tree) -> Option<Omitted> {
        tree.omitted_from(&tree.flame_boxes().into_iter().collect())
    }

    #[test]
    fn narrow_boxes_are_omitted_and_counted() {
        assert_eq!(omitted(&chains(&[(3, 9_999), (2, 1)])), None);
        let expected = Omitted {
            count: 2,
            widest_percent: 0.001,
            hit_box_limit: false,
        };
        assert_eq!(omitted(&chains(&[(3, 99_999), (2, 1)])), Some(expected));
    }

    #[test]
    fn the_box_limit_keeps_wide_stacks_and_all_roots() {
        let mut all = vec![(1000, 1); 100];
        all.push((2000, 100));
        let tree = chains(&all);
        let boxes = tree.flame_boxes();
        let count = |total| boxes.iter().filter(|&&id| tree[id].total == total).count();
        assert_eq!((boxes.len(), count(100)), (MAX_BOXES, 2000));
        assert!(tree.children(ROOT).all(|root| boxes.contains(&root)));
        let expected = Omitted {
            count: 102_001 - MAX_BOXES,
            widest_percent: 0.5,
            hit_box_limit: true,
        };
        assert_eq!(omitted(&tree), Some(expected));
    }
}
