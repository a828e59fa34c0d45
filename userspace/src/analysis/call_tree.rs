//! Merges the selected samples into one call tree: the root, then processes, then functions.

use rustc_hash::FxHashMap;

use super::short_name::shorten;
use super::{Call, Kind, Measure, NodeId, ROOT, Selection, Step, Symbol, SymbolId, Tree};
use crate::profile::{EMPTY_STACK, Name, StackId};

/// The rule for when two frames count as the same function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// Same name and same file.
    Function,
    /// Same name, as in folded stacks. User and kernel functions remain distinct.
    Name,
}

/// The call tree of a selection. It borrows nothing, so it can outlive the profile.
#[derive(Clone, Debug)]
pub struct CallTree {
    pub symbols: Vec<Symbol>,
    pub tree: Tree,
    pub measure: Measure,
    pub samples: u64,
    /// Bytes read from disk, by leaf node.
    pub bytes: FxHashMap<NodeId, u64>,
    /// Per node: whether an ancestor has the same symbol.
    recursive: Vec<bool>,
}

impl CallTree {
    pub fn new(selection: &Selection, grouping: Grouping) -> Self {
        let profile = selection.profile;
        let mut symbols = Symbol::of_functions(selection);
        let canonical = canonical_ids(&symbols, grouping);
        let root_symbol = symbols.len() as SymbolId;
        symbols.push(Symbol::without_file(
            Kind::Everything,
            Name::new("[everything]"),
        ));
        let mut tree = Tree::new(root_symbol);

        let mut processes = FxHashMap::default();
        let mut process_of = |name: &Name| {
            *processes.entry(name.clone()).or_insert_with(|| {
                symbols.push(Symbol::without_file(Kind::Process, name.clone()));
                symbols.len() as SymbolId - 1
            })
        };
        let process_symbols: Vec<SymbolId> = (profile.threads.iter())
            .map(|thread| match &*thread.process {
                "" => root_symbol,
                _ => process_of(&thread.process),
            })
            .collect();

        // A stack has a different tree node in each process. Handling one process at a time lets
        // one flat array cache those nodes.
        let mut selected: Vec<_> = selection.samples().collect();
        selected.sort_unstable_by_key(|(sample, _)| process_symbols[sample.thread.index()]);
        let mut node_map = vec![(SymbolId::MAX, ROOT); profile.stacks.len()];
        let mut pending: Vec<StackId> = Vec::new();
        let mut bytes = FxHashMap::default();
        let mut samples = 0u64;
        for (sample, sample_weight) in selected {
            let process_symbol = process_symbols[sample.thread.index()];
            let mut stack = sample.stack;
            while stack != EMPTY_STACK && node_map[stack.index()].0 != process_symbol {
                pending.push(stack);
                stack = profile.stacks[stack].parent;
            }
            let mut node = match node_map.get(stack.index()) {
                Some(&(_, node)) => node,
                None if process_symbol == root_symbol => ROOT,
                None => tree.child(ROOT, Call::new(process_symbol, false)),
            };
            while let Some(stack) = pending.pop() {
                for frame in selection.frames(profile.stacks[stack].location) {
                    let symbol = canonical[frame.function.index()];
                    node = tree.child(node, Call::new(symbol, frame.inlined));
                }
                node_map[stack.index()] = (process_symbol, node);
            }
            tree.add(node, sample_weight);
            samples = samples.saturating_add(selection.count(sample));
            if sample.bytes > 0 {
                let sum: &mut u64 = bytes.entry(node).or_default();
                *sum = sum.saturating_add(sample.bytes);
            }
        }
        let tree = tree.with_totals();
        Self {
            recursive: find_recursion(&tree, symbols.len()),
            symbols,
            tree,
            measure: selection.measure.clone(),
            samples,
            bytes,
        }
    }

    /// Like [`Self::new`], but shortens names unless the filter sets `full_names`.
    pub fn for_display(selection: &Selection, grouping: Grouping) -> Self {
        if selection.filter().full_names {
            return Self::new(selection, grouping);
        }
        let short_names = || {
            let mut symbols = Symbol::of_functions(selection);
            shorten(&mut symbols);
            symbols
        };
        // Shortening thousands of C++ names takes as long as building the tree: run them in
        // parallel.
        std::thread::scope(|scope| {
            let helper = std::thread::Builder::new().spawn_scoped(scope, short_names);
            let mut call_tree = Self::new(selection, grouping);
            let symbols = helper.ok().and_then(|helper| helper.join().ok());
            let symbols = symbols.unwrap_or_else(short_names);
            call_tree.symbols.splice(..symbols.len(), symbols);
            call_tree
        })
    }

    pub fn total_weight(&self) -> u64 {
        self.tree[ROOT].total
    }

    pub fn root_symbol(&self) -> SymbolId {
        self.tree[ROOT].call.symbol()
    }

    pub fn symbol(&self, id: SymbolId) -> &Symbol {
        &self.symbols[id as usize]
    }

    pub fn symbol_at(&self, node: NodeId) -> &Symbol {
        self.symbol(self.tree[node].call.symbol())
    }

    pub fn is_recursive(&self, node: NodeId) -> bool {
        self.recursive[node as usize]
    }

    /// Returns the merged tree of everything that `symbol` calls, rooted at `symbol`.
    ///
    /// Recursion is collapsed: a call to a function already on the path maps to that ancestor.
    pub fn descendants(&self, symbol: SymbolId) -> Tree {
        let mut merged = Tree::new(symbol);
        let mut node_map: Vec<Option<NodeId>> = Vec::with_capacity(self.recursive.len());
        for id in self.tree.ids() {
            let node = &self.tree[id];
            let callee = node.call.symbol();
            let target = match node_map.get(node.parent as usize) {
                Some(&Some(parent)) => {
                    // Two `[unknown]` frames may be different functions.
                    let collapses =
                        self.is_recursive(id) && self.symbol(callee).kind != Kind::Placeholder;
                    let same = |&earlier: &NodeId| merged[earlier].call.symbol() == callee;
                    let earlier = collapses
                        .then(|| merged.ancestry(parent).find(same))
                        .flatten();
                    Some(earlier.unwrap_or_else(|| merged.child(parent, node.call)))
                }
                _ => (callee == symbol).then_some(ROOT),
            };
            if let Some(target) = target {
                merged.add(target, node.self_weight);
            }
            node_map.push(target);
        }
        merged.with_totals()
    }

    /// Returns the inverted tree of the callers of `symbol`, up to `depth` levels.
    ///
    /// A node's total is the part of the symbol's total reached through that path. Only the
    /// outermost call of a recursion counts, so no weight is counted twice.
    pub fn ancestors(&self, symbol: SymbolId, depth: usize) -> Tree {
        let mut inverted = Tree::new(symbol);
        let is_outermost =
            |&id: &NodeId| self.tree[id].call.symbol() == symbol && !self.is_recursive(id);
        for id in self.tree.ids().filter(is_outermost) {
            let callers = self.tree.ancestry(id).skip(1).filter(|&it| it != ROOT);
            let last = (callers.take(depth)).fold(ROOT, |callee, caller| {
                inverted.child(callee, self.tree[caller].call)
            });
            inverted.add(last, self.tree[id].total);
        }
        inverted.with_totals().without_self()
    }
}

#[cfg(test)]
pub(super) fn of_folded(text: &str, grouping: Grouping) -> CallTree {
    let profile = crate::formats::folded::read(text.as_bytes()).unwrap();
    let selection = Selection::new(&profile, &Default::default()).unwrap();
    CallTree::new(&selection, grouping)
}

/// Maps each symbol to the first symbol that is equal to it under `grouping`.
fn canonical_ids(symbols: &[Symbol], grouping: Grouping) -> Vec<SymbolId> {
    let mut first_ids = FxHashMap::default();
    let ids = (0..).zip(symbols).map(|(id, symbol)| match grouping {
        Grouping::Function => id,
        Grouping::Name => *first_ids.entry((&symbol.name, symbol.kind)).or_insert(id),
    });
    ids.collect()
}

fn find_recursion(tree: &Tree, n_symbols: usize) -> Vec<bool> {
    let mut recursive = vec![false; tree.ids().len()];
    let mut on_path = vec![0u32; n_symbols];
    for step in tree.walk() {
        match step {
            Step::Enter(id) => {
                let count = &mut on_path[tree[id].call.symbol() as usize];
                recursive[id as usize] = *count > 0;
                *count += 1;
            }
            Step::Leave(id) => on_path[tree[id].call.symbol() as usize] -= 1,
        }
    }
    recursive
}
