//! Case-insensitive substring search over symbol names, for `view`.

use crate::analysis::{CallTree, Kind, SymbolId};

#[derive(Default)]
pub struct Search {
    pub text: String,
    /// Per symbol, whether it matches. Empty if no search is active.
    found: Vec<bool>,
    /// The weight of the stacks that contain a match.
    pub weight: u64,
}

impl Search {
    pub fn new(text: &str, call_tree: &CallTree) -> Self {
        if text.is_empty() {
            return Self::default();
        }
        let wanted = text.to_lowercase();
        let found: Vec<bool> = (call_tree.symbols.iter())
            .map(|symbol| {
                let names = [symbol.full_name(), symbol.label(usize::MAX)];
                let contains_it = |name: &String| name.to_lowercase().contains(&wanted);
                symbol.kind != Kind::Everything && names.iter().any(contains_it)
            })
            .collect();
        let (mut has_match_on_path, mut weight) = (Vec::new(), 0);
        for node in call_tree.tree.ids().map(|id| &call_tree.tree[id]) {
            let under_match = has_match_on_path.get(node.parent as usize) == Some(&true);
            let has_match = under_match || found[node.call.symbol() as usize];
            weight += if has_match { node.self_weight } else { 0 };
            has_match_on_path.push(has_match);
        }
        Self {
            text: text.into(),
            found,
            weight,
        }
    }

    pub fn is_active(&self) -> bool {
        !self.text.is_empty()
    }

    pub fn is_match(&self, symbol: SymbolId) -> bool {
        self.found.get(symbol as usize) == Some(&true)
    }

    pub fn is_listed(&self, symbol: SymbolId) -> bool {
        !self.is_active() || self.is_match(symbol)
    }
}
