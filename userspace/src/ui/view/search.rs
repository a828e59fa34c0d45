//! Case-insensitive substring search over symbol names, for `view`.

use crate::analysis::{CallTree, Kind, SymbolId};

#[derive(Default)]
pub struct Search {
    pub query: String,
    /// Per symbol, whether it matches. Empty if no search is active.
    matches: Vec<bool>,
    /// The weight of the stacks that contain a match.
    pub weight: u64,
}

impl Search {
    pub fn new(query: &str, call_tree: &CallTree) -> Self {
        if query.is_empty() {
            return Self::default();
        }
        let wanted = query.to_lowercase();
        let matches: Vec<bool> = (call_tree.symbols.iter())
            .map(|symbol| {
                let names = [symbol.full_name(), symbol.label(usize::MAX)];
                let contains_it = |name: &String| name.to_lowercase().contains(&wanted);
                symbol.kind != Kind::Everything && names.iter().any(contains_it)
            })
            .collect();
        let (mut has_match_on_path, mut weight) = (Vec::new(), 0);
        for node in call_tree.tree.ids().map(|id| &call_tree.tree[id]) {
            let under_match = has_match_on_path.get(node.parent as usize) == Some(&true);
            let has_match = under_match || matches[node.call.symbol() as usize];
            weight += if has_match { node.self_weight } else { 0 };
            has_match_on_path.push(has_match);
        }
        Self {
            query: query.into(),
            matches,
            weight,
        }
    }

    pub fn is_active(&self) -> bool {
        !self.query.is_empty()
    }

    pub fn is_match(&self, symbol: SymbolId) -> bool {
        self.matches.get(symbol as usize) == Some(&true)
    }

    pub fn is_listed(&self, symbol: SymbolId) -> bool {
        !self.is_active() || self.is_match(symbol)
    }
}
