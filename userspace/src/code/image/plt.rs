//! Resolves PLT stubs and GOT entries to the functions that they call.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Elf;
use crate::code::address::ElfAddress;

/// The value that the dynamic linker stores in a GOT entry.
pub enum GotTarget {
    /// The symbol with this mangled name.
    Import(Arc<[u8]>),
    /// The result of the IFUNC resolver at this address.
    Ifunc(ElfAddress),
}

/// The targets of a file's GOT entries, by the entry's address.
pub struct Got(FxHashMap<u64, GotTarget>);

impl Got {
    pub fn read(elf: &Elf) -> Self {
        let tables = [".got", ".got.plt"].map(|name| elf.section(name));
        let is_in_table = |entry| tables.iter().flatten().any(|table| table.contains(entry));
        let mut by_symbol: FxHashMap<u32, Vec<u64>> = FxHashMap::default();
        let mut targets = FxHashMap::default();
        for relocation in elf
            .relocations()
            .iter()
            .filter(|it| is_in_table(it.address))
        {
            if relocation.symbol == 0 {
                let resolver = ElfAddress(relocation.addend);
                targets.insert(relocation.address, GotTarget::Ifunc(resolver));
            } else {
                let entries = by_symbol.entry(relocation.symbol).or_default();
                entries.push(relocation.address);
            }
        }
        let mut index = 0;
        elf.symbols(".dynsym", |symbol| {
            if let Some(entries) = by_symbol.get(&index) {
                let name: Arc<[u8]> = symbol.name.into();
                for &entry in entries {
                    targets.insert(entry, GotTarget::Import(name.clone()));
                }
            }
            index += 1;
        });
        Self(targets)
    }

    pub fn target_of_entry(&self, entry: u64) -> Option<&GotTarget> {
        self.0.get(&entry)
    }

    pub fn target_of_stub(&self, elf: &Elf, address: ElfAddress) -> Option<&GotTarget> {
        let section = elf.plt_at(address)?;
        let isa = elf.machine?.instruction_set();
        let plt = section.address..section.address.saturating_add(section.size);
        let Range { start, end } = isa.stub_extent(plt, section.entry_size, address.0);
        let stub = elf.read_at(start, end.checked_sub(start)?)?;
        let got = elf.section(".got.plt").or(elf.section(".got"))?.address;
        self.target_of_entry(isa.plt_got_entry(&stub, start, address.0, got)?)
    }
}
