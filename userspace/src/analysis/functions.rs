//! Computes self and total weight per function, and a function's callers, from the call tree.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::{CallTree, Kind, NodeId, ROOT, Step, SymbolId};

/// The part of a function's self and total weight that is due to one caller, `symbol`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallerCost {
    pub symbol: SymbolId,
    pub self_weight: u64,
    pub total: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FunctionCost {
    pub symbol: SymbolId,
    /// Includes waits (off-CPU intervals), which are charged to the innermost user-space function
    /// instead of to scheduler frames.
    pub self_weight: u64,
    pub total: u64,
    /// The off-CPU parts of `self_weight`.
    pub sleeping: u64,
    pub preempted: u64,
    /// Bytes read from disk by this function or, if the symbol is a data file, from that file.
    pub bytes: u64,
}

impl CallTree {
    /// Returns the cost of every symbol on a selected stack, by descending self weight, then total.
    /// Unlike [`Self::functions`], this includes processes and the root.
    pub fn costs(&self) -> Vec<FunctionCost> {
        let empty = |symbol| FunctionCost {
            symbol,
            ..FunctionCost::default()
        };
        let mut costs: Vec<_> = (0..self.symbols.len() as SymbolId).map(empty).collect();
        let index = |node: NodeId| self.tree[node].call.symbol() as usize;
        for id in self.tree.ids() {
            let node = &self.tree[id];
            if !self.is_recursive(id) {
                costs[index(id)].total += node.total;
            }
            if node.self_weight > 0 {
                let cost = &mut costs[index(self.self_node(id))];
                cost.self_weight += node.self_weight;
                match self.symbol_at(id).kind {
                    Kind::Sleeping => cost.sleeping += node.self_weight,
                    Kind::Preempted => cost.preempted += node.self_weight,
                    _ => {}
                }
            }
        }
        for (&leaf, &bytes) in &self.bytes {
            let charged = self.self_node(leaf);
            for node in std::iter::once(leaf).chain((charged != leaf).then_some(charged)) {
                let sum = &mut costs[index(node)].bytes;
                *sum = sum.saturating_add(bytes);
            }
        }
        costs.retain(|cost| cost.total > 0 || cost.bytes > 0);
        costs.sort_by_key(|cost| {
            let symbol = self.symbol(cost.symbol);
            (
                Reverse((cost.self_weight, cost.total)),
                &symbol.name,
                &symbol.file,
            )
        });
        costs
    }

    /// Returns the cost of each function, hottest first. Self weights sum to
    /// [`Self::total_weight`].
    pub fn functions(&self) -> Vec<FunctionCost> {
        let mut costs = self.costs();
        // A process has self weight only from samples with an empty stack.
        costs.retain(|cost| {
            let kind = self.symbol(cost.symbol).kind;
            cost.self_weight > 0 || !matches!(kind, Kind::Everything | Kind::Process)
        });
        costs
    }

    /// Returns the self weight of each own function that has any once its library calls count
    /// too, as with [`super::Filter::mine`]. Heaviest first.
    pub fn own_weights(&self) -> Vec<(SymbolId, u64)> {
        let mut weights = vec![0; self.symbols.len()];
        // Per node: the innermost own function on its path. Parents precede their children.
        let mut nearest: Vec<Option<SymbolId>> = Vec::with_capacity(self.tree.ids().len());
        for id in self.tree.ids() {
            let node = &self.tree[id];
            let own = Some(node.call.symbol()).filter(|&it| self.symbol(it).is_own);
            let own = own.or_else(|| *nearest.get(node.parent as usize)?);
            if let Some(symbol) = own {
                weights[symbol as usize] += node.self_weight;
            }
            nearest.push(own);
        }
        let mut weights: Vec<_> = (0..).zip(weights).filter(|it| it.1 > 0).collect();
        weights.sort_by_key(|&(symbol, weight)| (Reverse(weight), &self.symbol(symbol).name));
        weights
    }

    /// Returns the direct callers of `symbol`, each with its part of the symbol's weights.
    pub fn callers(&self, symbol: SymbolId) -> Vec<CallerCost> {
        // The `u32` is the number of times that this caller calls `symbol` on the current path.
        // Only the outermost of those calls adds to the total.
        let mut callers: FxHashMap<SymbolId, (CallerCost, u32)> = FxHashMap::default();
        let caller_of = |id: NodeId| {
            let node = &self.tree[id];
            (id != ROOT && node.call.symbol() == symbol)
                .then(|| self.tree[node.parent].call.symbol())
        };
        for step in self.tree.walk() {
            let (Step::Enter(id) | Step::Leave(id)) = step;
            let node = &self.tree[id];
            if let Some(caller) = caller_of(id) {
                let (cost, depth) = callers.entry(caller).or_default();
                cost.symbol = caller;
                if step == Step::Leave(id) {
                    *depth -= 1;
                } else {
                    cost.total += if *depth == 0 { node.total } else { 0 };
                    *depth += 1;
                }
            }
            if step == Step::Enter(id)
                && node.self_weight > 0
                && let Some(caller) = caller_of(self.self_node(id))
            {
                callers.entry(caller).or_default().0.self_weight += node.self_weight;
            }
        }
        let mut costs: Vec<_> = callers.into_values().map(|(cost, _)| cost).collect();
        costs.retain(|cost| cost.total > 0);
        costs.sort_by_key(|cost| {
            let name = &self.symbol(cost.symbol).name;
            (Reverse((cost.total, cost.self_weight)), name, cost.symbol)
        });
        costs
    }

    /// Returns the node that receives the self weight of the stacks ending at `leaf`.
    fn self_node(&self, leaf: NodeId) -> NodeId {
        if !self.symbol_at(leaf).kind.is_wait() {
            return leaf;
        }
        let in_user_space = |&node: &NodeId| self.symbol_at(node).kind.is_user_space();
        (self.tree.ancestry(leaf).find(in_user_space)).unwrap_or(self.tree[leaf].parent)
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use crate::analysis::call_tree::of_folded;
    use crate::analysis::{CallTree, Grouping, ROOT, SymbolId};

    fn call_tree(text: &str) -> CallTree {
        of_folded(text, Grouping::Function)
    }

    fn name(call_tree: &CallTree, symbol: SymbolId) -> &str {
        &call_tree.symbol(symbol).name
    }

    fn id(call_tree: &CallTree, name: &str) -> SymbolId {
        let position = call_tree.symbols.iter().position(|s| &*s.name == name);
        position.unwrap() as SymbolId
    }

    fn cost(call_tree: &CallTree, name: &str) -> (u64, u64) {
        let costs = call_tree.functions();
        let cost = costs.iter().find(|cost| cost.symbol == id(call_tree, name));
        (cost.unwrap().self_weight, cost.unwrap().total)
    }

    #[test]
    fn a_recursive_function_counts_once_in_its_total() {
        let call_tree = call_tree("main;f;g;f;g;f 5\nmain;f;g 2\nmain 1\n");
        assert_eq!(cost(&call_tree, "f"), (5, 7));
        assert_eq!(cost(&call_tree, "g"), (2, 7));
        assert_eq!(cost(&call_tree, "main"), (1, 8));
    }

    #[test]
    fn a_caller_counts_once_for_each_stack() {
        let call_tree = call_tree("main;f;g;f;g;f 5\nmain;f 2\nother;f;h 1\n");
        let callers: Vec<_> = (call_tree.callers(id(&call_tree, "f")).iter())
            .map(|cost| (name(&call_tree, cost.symbol), cost.self_weight, cost.total))
            .collect();
        assert_eq!(callers, [("main", 2, 7), ("g", 5, 5), ("other", 0, 1)]);
    }

    #[test]
    fn descendants_merge_call_sites_and_fold_recursion() {
        let call_tree = call_tree("a;f;g;f;h 5\nb;f;h 2\nb;f;g 1\nb 9\n");
        let tree = call_tree.descendants(id(&call_tree, "f"));
        let children: Vec<_> = (tree.heaviest_children(ROOT, 0, &call_tree.symbols).iter())
            .map(|&node| (name(&call_tree, tree[node].call.symbol()), tree[node].total))
            .collect();
        assert_eq!((tree[ROOT].total, tree.ids().len()), (8, 3));
        assert_eq!(children, [("h", 7), ("g", 1)]);
    }

    #[test]
    fn ancestors_go_to_any_depth_and_count_a_recursion_once() {
        let call_tree = call_tree("main;a;f;g;f 5\nmain;b;a;f 2\nmain;b;f 1\n");
        let paths = |depth| {
            let tree = call_tree.ancestors(id(&call_tree, "f"), depth);
            let name_at = |node| name(&call_tree, tree[node].call.symbol());
            let path = |node| tree.ancestry(node).map(name_at).join(";");
            let line = |node| format!("{} {}", path(node), tree[node].total);
            tree.ids().map(line).sorted().collect_vec()
        };
        assert_eq!(paths(1), ["a;f 7", "b;f 1", "f 8"]);
        assert!(paths(usize::MAX).contains(&"main;b;a;f 2".to_string()));
    }

    #[test]
    fn waits_count_as_self_of_the_innermost_user_function() {
        let call_tree = call_tree("main;nap;schedule_[k];[sleeping] 30\nmain;nap;[preempted] 4\n");
        let nap = call_tree.functions()[0];
        assert_eq!(nap.symbol, id(&call_tree, "nap"));
        assert_eq!((nap.self_weight, nap.sleeping, nap.preempted), (34, 30, 4));
        assert_eq!(cost(&call_tree, "schedule"), (0, 30));
    }
}
