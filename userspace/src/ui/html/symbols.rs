//! Numbers the HTML report's symbols. A function has the same number on both sides of a comparison
//! and in their difference, so that it stays selected when the user changes sides.

use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use serde_json::{Value, json};

use super::columns::{Interner, intern};
use crate::analysis::{CallTree, Kind, Symbol, SymbolId, source_paths};
use crate::profile::{File, FunctionId, Name, Profile};
use crate::ui::report::why_no_lines;

const MAX_NAME_WIDTH: usize = 100;

/// A symbol's name, its kind, and its file if both sides have that.
type Key = (Name, Kind, Option<Name>);

#[derive(Default)]
pub struct Numbering {
    /// A file that only one side has may be the other side's under a new name.
    shared_files: FxHashSet<Name>,
    /// Whether each side has a single process name, so that those match even if they differ.
    is_one_program: bool,
    /// The `usize` tells apart one side's symbols that have the same key.
    numbers: Interner<(Key, usize)>,
}

impl Numbering {
    pub fn of_sides(sides: [&Profile; 2]) -> Self {
        let [before, after] =
            sides.map(|it| FxHashSet::from_iter(it.files.iter().map(File::short_name)));
        Self {
            shared_files: &before & &after,
            is_one_program: (sides.iter())
                .all(|it| it.threads.iter().map(|it| &it.process).all_equal()),
            ..Self::default()
        }
    }

    fn key(&self, symbol: &Symbol) -> Key {
        if self.is_one_program && symbol.kind == Kind::Process {
            return (Name::default(), symbol.kind, None);
        }
        let file = self.shared_files.get(&symbol.file).cloned();
        (symbol.name.clone(), symbol.kind, file)
    }

    /// Numbers a symbol that neither side has.
    pub fn add(&mut self, symbol: &Symbol) -> u64 {
        let key = self.key(symbol);
        intern(&mut self.numbers, (key, 0))
    }
}

/// The symbols that one recording uses. Symbol 0 is the root of its call tree.
pub struct SymbolTable<'a> {
    call_tree: &'a CallTree,
    numbering: &'a mut Numbering,
    numbers: IndexMap<SymbolId, u64, FxBuildHasher>,
    namesakes: FxHashMap<Key, usize>,
}

/// A symbol of a recording, with its number and its total weight.
pub struct Numbered {
    pub symbol: Symbol,
    pub number: u64,
    pub total: u64,
}

impl<'a> SymbolTable<'a> {
    pub fn new(call_tree: &'a CallTree, numbering: &'a mut Numbering) -> Self {
        let mut table = Self {
            call_tree,
            numbering,
            numbers: IndexMap::default(),
            namesakes: FxHashMap::default(),
        };
        table.number(call_tree.root_symbol());
        table
    }

    pub fn number(&mut self, id: SymbolId) -> u64 {
        *self.numbers.entry(id).or_insert_with(|| {
            let key = self.numbering.key(self.call_tree.symbol(id));
            let count = self.namesakes.entry(key.clone()).or_default();
            *count += 1;
            intern(&mut self.numbering.numbers, (key, *count - 1))
        })
    }

    pub fn encode(&self, profile: &Profile) -> Value {
        let (sources, why_no_lines) = (source_paths(profile), why_no_lines(profile));
        let encode = |(&id, &number): (&SymbolId, &u64)| {
            let mut symbol = encode_symbol(self.call_tree.symbol(id), number);
            match sources.get(id as usize) {
                Some(Some(path)) => symbol["source"] = json!(path),
                _ => symbol["whyNoLines"] = json!(why_no_lines(FunctionId(id))),
            }
            symbol
        };
        self.numbers.iter().map(encode).collect()
    }

    pub fn into_numbered(self) -> Vec<Numbered> {
        let costs = self.call_tree.costs().into_iter();
        let totals = FxHashMap::from_iter(costs.map(|it| (it.symbol, it.total)));
        let numbered = |(id, number)| Numbered {
            symbol: self.call_tree.symbol(id).clone(),
            number,
            total: totals.get(&id).copied().unwrap_or(0),
        };
        self.numbers.into_iter().map(numbered).collect()
    }
}

pub fn encode_symbol(symbol: &Symbol, number: u64) -> Value {
    let kind = match symbol.kind {
        Kind::Everything => "everything",
        Kind::Process => "process",
        Kind::User => "user",
        Kind::Kernel => "kernel",
        Kind::Jit => "jit",
        Kind::Runtime(_) => "python",
        Kind::Placeholder => "placeholder",
        Kind::Sleeping => "sleeping",
        Kind::Preempted => "preempted",
        Kind::Disk => "disk",
    };
    json!({
        "number": number,
        "name": symbol.full_name(),
        "short": symbol.label(MAX_NAME_WIDTH),
        "file": symbol.file,
        "kind": kind,
        "isWait": symbol.kind.is_wait(),
        "isUserSpace": symbol.kind.is_user_space(),
        "isRuntime": matches!(symbol.kind, Kind::Runtime(_)),
        "isOwn": symbol.is_own,
    })
}
