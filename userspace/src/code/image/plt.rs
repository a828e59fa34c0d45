//! Resolves PLT stubs and GOT entries to the functions that they call.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Elf;
use crate::code::address::ElfAddress;

/// The value that the dynamic linker stores in a GOT entry.
pub enum SlotTarget {
    /// The symbol with this mangled name.
    Import(Arc<[u8]>),
    /// The result of the IFUNC resolver at this address.
    Ifunc(ElfAddress),
}

/// The targets of a file's GOT entries, by the entry's address.
pub struct GotSlots(FxHashMap<u64, SlotTarget>);

impl GotSlots {
    pub fn read(elf: &Elf) -> Self {
        let tables = [".got", ".got.plt"].map(|name| elf.section(name));
        let is_in_table = |slot| tables.iter().flatten().any(|table| table.contains(slot));
        let mut slots_of: FxHashMap<u32, Vec<u64>> = FxHashMap::default();
        let mut slots = FxHashMap::default();
        for relocation in elf.relocations().iter().filter(|it| is_in_table(it.slot)) {
            if relocation.symbol == 0 {
                let resolver = ElfAddress(relocation.addend);
                slots.insert(relocation.slot, SlotTarget::Ifunc(resolver));
            } else {
                let symbol_slots = slots_of.entry(relocation.symbol).or_default();
                symbol_slots.push(relocation.slot);
            }
        }
        let mut index = 0;
        elf.symbols(".dynsym", |symbol| {
            if let Some(symbol_slots) = slots_of.get(&index) {
                let name: Arc<[u8]> = symbol.name.into();
                for &slot in symbol_slots {
                    slots.insert(slot, SlotTarget::Import(name.clone()));
                }
            }
            index += 1;
        });
        Self(slots)
    }

    pub fn of_slot(&self, slot: u64) -> Option<&SlotTarget> {
        self.0.get(&slot)
    }

    pub fn of_stub(&self, elf: &Elf, address: ElfAddress) -> Option<&SlotTarget> {
        let section = elf.plt_at(address)?;
        let set = elf.machine?.instructions();
        let plt = section.address..section.address.saturating_add(section.size);
        let Range { start, end } = set.stub_extent(plt, section.entry_size, address.0);
        let stub = elf.read_at(start, end.checked_sub(start)?)?;
        let got = elf.section(".got.plt").or(elf.section(".got"))?.address;
        self.of_slot(set.plt_slot(&stub, start, address.0, got)?)
    }
}
