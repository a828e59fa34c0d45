//! Looks up addresses in an ELF file's symbol tables.

use std::ops::Range;

use super::aliases::{Alias, display_name};
use crate::code::address::ElfAddress;
use crate::code::image::Elf;
use crate::profile::Name;

/// Number of preceding symbols searched for one that encloses the address.
const MAX_NESTED_SYMBOLS: usize = 16;
/// The demangler's length limit.
const MAX_NAME_BYTES: usize = 16 << 10;
/// Limit on the total size of copied names, which may overlap in the string table.
const MAX_STRTAB_BYTES: usize = 1 << 30;

struct Symbol {
    start: u64,
    /// For a label (a symbol without a size), the end of its section.
    end: u64,
    kind: Kind,
    /// Sort key among aliases: (is_local, number of leading underscores, name length). The lowest
    /// is shown, since that is the name that a programmer would call.
    rank: (bool, u8, u16),
    is_weak: bool,
    name: Range<u32>,
    demangled: Option<Name>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Sized,
    /// No size, in a complete symbol table, so it extends to the next symbol.
    Label,
    /// No size, in a table that omits most symbols, such as `.dynsym`, or the target of a jump
    /// thunk. Only an FDE can give its extent.
    NeedsFde,
}

#[derive(Default)]
pub struct SymbolTable {
    symbols: Vec<Symbol>,
    strtab: Vec<u8>,
}

impl SymbolTable {
    /// Adds the code symbols of `.symtab` or `.dynsym`. Returns whether there were any.
    pub fn add(&mut self, elf: &Elf, table: &str) -> bool {
        let before = self.symbols.len();
        elf.symbols(table, |symbol| {
            // Skip mapping symbols, local labels, and mold's symbols for PLT stubs.
            let is_skipped = matches!(symbol.name, [] | [b'$', ..] | [b'.', b'L', ..]);
            let Some(section) = symbol
                .code_section
                .filter(|section| !is_skipped && !section.is_plt())
            else {
                return;
            };
            let section_end = section.address.saturating_add(section.size);
            let (end, kind) = match (symbol.size, table) {
                (0, ".dynsym") => (section_end, Kind::NeedsFde),
                (0, _) => (section_end, Kind::Label),
                (size, _) => (symbol.address.saturating_add(size), Kind::Sized),
            };
            let alias = Alias {
                name: symbol.name,
                is_weak: symbol.is_weak,
            };
            self.push(alias, symbol.address..end, kind, symbol.is_local);
        });
        self.sort();
        self.symbols.len() > before
    }

    fn push(&mut self, alias: Alias, range: Range<u64>, kind: Kind, is_local: bool) {
        let Alias { name, is_weak } = alias;
        let name = &name[..name.len().min(MAX_NAME_BYTES)];
        let (from, to) = (self.strtab.len(), self.strtab.len() + name.len());
        if to > MAX_STRTAB_BYTES {
            return;
        }
        self.strtab.extend_from_slice(name);
        let underscores = name.iter().take(8).take_while(|&&it| it == b'_').count();
        let length = memchr::memchr(b'@', name).unwrap_or(name.len());
        self.symbols.push(Symbol {
            start: range.start,
            end: range.end,
            kind,
            rank: (is_local, underscores as u8, length as u16),
            is_weak,
            name: from as u32..to as u32,
            demangled: None,
        });
    }

    fn name(&self, symbol: &Symbol) -> &[u8] {
        &self.strtab[symbol.name.start as usize..symbol.name.end as usize]
    }

    fn sort(&mut self) {
        (self.symbols).sort_unstable_by_key(|it| (it.start, it.kind, it.rank, it.name.start));
    }

    /// For each function that is a single jump, also assigns its name to the jump's target.
    pub fn follow_jumps(&mut self, target: impl Fn(Range<u64>) -> Option<u64>) {
        for index in 0..self.symbols.len() {
            let symbol = &self.symbols[index];
            if let Some(target) = target(symbol.start..symbol.end) {
                let (name, is_local) = (self.name(symbol).to_vec(), symbol.rank.0);
                let alias = Alias {
                    name: &name,
                    is_weak: false,
                };
                self.push(alias, target..u64::MAX, Kind::NeedsFde, is_local);
            }
        }
        self.sort();
    }

    pub fn clear_demangled(&mut self) {
        for symbol in &mut self.symbols {
            symbol.demangled = None;
        }
    }

    /// Returns the symbol at an address. `fde_range` returns the range of the FDE that covers it.
    pub fn find(
        &mut self,
        ElfAddress(address): ElfAddress,
        fde_range: impl FnOnce() -> Option<Range<u64>>,
    ) -> Option<Name> {
        let after = self
            .symbols
            .partition_point(|symbol| symbol.start <= address);
        let near = || (after.saturating_sub(MAX_NESTED_SYMBOLS)..after).rev();
        let contains = |symbol: &Symbol| address < symbol.end;
        let sized =
            near().find(|&at| self.symbols[at].kind == Kind::Sized && contains(&self.symbols[at]));
        let start = self.symbols[sized.or(near().next())?].start;
        let first_alias = self.symbols.partition_point(|symbol| symbol.start < start);
        let aliases = &self.symbols[first_alias..after];
        // A label at a function's start does not extend past the function's end.
        let has_size = aliases[0].kind == Kind::Sized;
        let index =
            (aliases.iter()).position(|it| contains(it) && (it.kind == Kind::Sized) == has_size)?;
        let symbol = &aliases[index];
        let is_match = has_size
            || match fde_range() {
                Some(fde_range) => fde_range.start <= start,
                None => symbol.kind == Kind::Label,
            };
        if is_match && symbol.demangled.is_none() {
            let is_same_code = |it: &&Symbol| it.kind == Kind::Sized && it.end == symbol.end;
            let others = aliases[index + 1..].iter().filter(is_same_code);
            let name = display_name(std::iter::once(symbol).chain(others).map(|it| Alias {
                name: self.name(it),
                is_weak: it.is_weak,
            }));
            self.symbols[first_alias + index].demangled = name;
        }
        self.symbols[first_alias + index]
            .demangled
            .clone()
            .filter(|_| is_match)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(address: u64, fde_range: Option<Range<u64>>) -> Option<String> {
        let mut table = SymbolTable::default();
        let strong = |name: &'static [u8]| Alias {
            name,
            is_weak: false,
        };
        table.push(strong(b"__libc_malloc"), 10..20, Kind::Sized, false);
        table.push(strong(b"malloc"), 10..20, Kind::Sized, false);
        table.push(strong(b"m"), 10..20, Kind::Sized, true);
        table.push(strong(b"text_start"), 10..100, Kind::Label, false);
        table.push(strong(b"outer"), 30..50, Kind::Sized, false);
        table.push(strong(b"inner_label"), 35..100, Kind::Label, true);
        table.push(strong(b"assembly"), 60..100, Kind::Label, false);
        table.push(strong(b"exported"), 80..100, Kind::NeedsFde, false);
        table.sort();
        table
            .find(ElfAddress(address), || fde_range)
            .map(String::from)
    }

    #[test]
    fn the_public_alias_is_preferred() {
        assert_eq!(find(19, None).unwrap(), "malloc");
    }

    #[test]
    fn a_function_wins_over_a_label_inside_it() {
        assert_eq!(find(40, None).unwrap(), "outer");
    }

    #[test]
    fn an_unsized_symbol_extends_to_the_next_function() {
        assert_eq!(find(75, None).unwrap(), "assembly");
        assert_eq!(find(85, Some(80..90)).unwrap(), "exported");
    }

    #[test]
    fn a_neighbouring_symbol_is_never_used() {
        assert_eq!(find(5, None), None);
        assert_eq!(find(20, None), None);
        assert_eq!(find(75, Some(70..80)), None);
        assert_eq!(find(85, None), None);
    }
}
