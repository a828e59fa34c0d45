//! Case-insensitive substring search over symbol names, for `view`.

use crate::analysis::{Calls, Kind, SymbolId};

#[derive(Default)]
pub struct Search {
    pub text: String,
    /// Per symbol, whether it matches. Empty if no search is active.
    found: Vec<bool>,
    /// The weight of the stacks that contain a match.
    pub weight: u64,
}

impl Search {
    pub fn new(text: &str, calls: &Calls) -> Self {
        if text.is_empty() {
            return Self::default();
        }
        let wanted = text.to_lowercase();
        let found: Vec<bool> = (calls.symbols.iter())
            .map(|symbol| {
                let names = [symbol.title(), symbol.label(usize::MAX)];
                let holds_it = |name: &String| name.to_lowercase().contains(&wanted);
                symbol.kind != Kind::Everything && names.iter().any(holds_it)
            })
            .collect();
        let (mut inside, mut weight) = (Vec::new(), 0);
        for node in calls.tree.ids().map(|id| &calls.tree[id]) {
            let under_match = inside.get(node.parent as usize) == Some(&true);
            let holds = under_match || found[node.call.symbol() as usize];
            weight += if holds { node.own } else { 0 };
            inside.push(holds);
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

    pub fn marks(&self, symbol: SymbolId) -> bool {
        self.found.get(symbol as usize) == Some(&true)
    }

    pub fn admits(&self, symbol: SymbolId) -> bool {
        !self.is_active() || self.marks(symbol)
    }
}
