//! Merges the selected samples into one tree: everything, its processes, their functions.

use rustc_hash::FxHashMap;

use super::short_name::shorten;
use super::{Call, Kind, Measure, NodeId, ROOT, Selection, Step, Symbol, SymbolId, Tree};
use crate::profile::{EMPTY_STACK, Name, StackId};

/// Which functions count as the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// Functions of one name in different files stay apart.
    Function,
    /// The name alone decides, as in folded text; user and kernel still stay apart.
    Name,
}

/// The call tree of a selection. It borrows nothing, so it can outlive the profile.
#[derive(Clone, Debug)]
pub struct Calls {
    pub symbols: Vec<Symbol>,
    pub tree: Tree,
    pub measure: Measure,
    pub samples: u64,
    /// Bytes read from disk, by the node at which their stacks end.
    pub bytes: FxHashMap<NodeId, u64>,
    /// By node: whether an ancestor has the same symbol.
    recursive: Vec<bool>,
}

impl Calls {
    pub fn new(selection: &Selection, grouping: Grouping) -> Self {
        let profile = selection.profile;
        let mut symbols = Symbol::of_functions(profile);
        let canonical = canonical_ids(&symbols, grouping);
        let everything = symbols.len() as SymbolId;
        symbols.push(Symbol::without_file(
            Kind::Everything,
            Name::new("[everything]"),
        ));
        let mut tree = Tree::new(everything);

        let mut processes = FxHashMap::default();
        let mut process_of = |name: &Name| {
            *processes.entry(name.clone()).or_insert_with(|| {
                symbols.push(Symbol::without_file(Kind::Process, name.clone()));
                symbols.len() as SymbolId - 1
            })
        };
        let owners: Vec<SymbolId> = (profile.threads.iter())
            .map(|thread| match &*thread.process {
                "" => everything,
                _ => process_of(&thread.process),
            })
            .collect();

        // Taking one process at a time lets a flat array remember where each stack went.
        let mut picked: Vec<_> = selection.samples().collect();
        picked.sort_unstable_by_key(|(sample, _)| owners[sample.thread.index()]);
        let mut placed = vec![(SymbolId::MAX, ROOT); profile.stacks.len()];
        let mut pending: Vec<StackId> = Vec::new();
        let mut bytes = FxHashMap::default();
        let mut samples = 0u64;
        for (sample, weight) in picked {
            let owner = owners[sample.thread.index()];
            let mut stack = sample.stack;
            while stack != EMPTY_STACK && placed[stack.index()].0 != owner {
                pending.push(stack);
                stack = profile.stacks[stack].parent;
            }
            let mut node = match placed.get(stack.index()) {
                Some(&(_, node)) => node,
                None if owner == everything => ROOT,
                None => tree.child(ROOT, Call::new(owner, false)),
            };
            while let Some(stack) = pending.pop() {
                for frame in selection.frames(profile.stacks[stack].location) {
                    let symbol = canonical[frame.function.index()];
                    node = tree.child(node, Call::new(symbol, frame.inlined));
                }
                placed[stack.index()] = (owner, node);
            }
            tree.add(node, weight);
            samples = samples.saturating_add(selection.count(sample));
            if sample.bytes > 0 {
                let sum: &mut u64 = bytes.entry(node).or_default();
                *sum = sum.saturating_add(sample.bytes);
            }
        }
        let tree = tree.summed();
        Self {
            recursive: find_recursion(&tree, symbols.len()),
            symbols,
            tree,
            measure: selection.measure.clone(),
            samples,
            bytes,
        }
    }

    /// Like [`Self::new`], for people: with short names, unless the filter asks for full ones.
    pub fn readable(selection: &Selection, grouping: Grouping) -> Self {
        if selection.filter().full_names {
            return Self::new(selection, grouping);
        }
        let short_names = || {
            let mut symbols = Symbol::of_functions(selection.profile);
            shorten(&mut symbols);
            symbols
        };
        // Thousands of C++ names take about as long as the tree does, so the two run side by side.
        std::thread::scope(|scope| {
            let helper = std::thread::Builder::new().spawn_scoped(scope, short_names);
            let mut calls = Self::new(selection, grouping);
            let symbols = helper.ok().and_then(|helper| helper.join().ok());
            let symbols = symbols.unwrap_or_else(short_names);
            calls.symbols.splice(..symbols.len(), symbols);
            calls
        })
    }

    /// The weight of all that was selected.
    pub fn weight(&self) -> u64 {
        self.tree[ROOT].total
    }

    pub fn everything(&self) -> SymbolId {
        self.tree[ROOT].call.symbol()
    }

    pub fn symbol(&self, id: SymbolId) -> &Symbol {
        &self.symbols[id as usize]
    }

    pub fn symbol_at(&self, node: NodeId) -> &Symbol {
        self.symbol(self.tree[node].call.symbol())
    }

    /// Whether the node's function is also among its callers.
    pub fn is_recursive(&self, node: NodeId) -> bool {
        self.recursive[node as usize]
    }

    /// All that `symbol` calls, wherever it was called from, as a tree with `symbol` at its root.
    ///
    /// Recursion is folded: a call to a function that is already on the path goes back up to it.
    pub fn descendants(&self, symbol: SymbolId) -> Tree {
        let mut folded = Tree::new(symbol);
        let mut placed: Vec<Option<NodeId>> = Vec::with_capacity(self.recursive.len());
        for id in self.tree.ids() {
            let node = &self.tree[id];
            let callee = node.call.symbol();
            let place = match placed.get(node.parent as usize) {
                Some(&Some(parent)) => {
                    // Two `[unknown]` frames need not be one function.
                    let folds = self.is_recursive(id) && self.symbol(callee).kind != Kind::Remark;
                    let same = |&earlier: &NodeId| folded[earlier].call.symbol() == callee;
                    let earlier = folds.then(|| folded.ancestry(parent).find(same)).flatten();
                    Some(earlier.unwrap_or_else(|| folded.child(parent, node.call)))
                }
                _ => (callee == symbol).then_some(ROOT),
            };
            if let Some(place) = place {
                folded.add(place, node.own);
            }
            placed.push(place);
        }
        folded.summed()
    }

    /// The callers of `symbol`, their callers and so on to `depth`, as a tree with `symbol` at its root.
    ///
    /// Each node's total is the part of the symbol's that came that way. Of a recursion only the
    /// outermost call counts, so that no weight counts twice.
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
        inverted.summed().without_self()
    }
}

/// For each symbol, the first one that counts as the same.
fn canonical_ids(symbols: &[Symbol], grouping: Grouping) -> Vec<SymbolId> {
    let mut first = FxHashMap::default();
    let ids = (0..).zip(symbols).map(|(id, symbol)| match grouping {
        Grouping::Function => id,
        Grouping::Name => *first.entry((&symbol.name, symbol.kind)).or_insert(id),
    });
    ids.collect()
}

fn find_recursion(tree: &Tree, symbols: usize) -> Vec<bool> {
    let mut recursive = vec![false; tree.ids().len()];
    let mut on_path = vec![0u32; symbols];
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
