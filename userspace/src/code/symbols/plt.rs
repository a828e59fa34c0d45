//! Names the stubs through which a file calls functions of other files.

use rustc_hash::FxHashMap;

use super::demangle::demangle;
use crate::code::address::ElfAddress;
use crate::code::image::{Elf, Section};
use crate::profile::Name;

/// What a slot of the global offset table is filled with.
pub enum Target {
    Import(Name),
    /// What the function at this address picks.
    Chosen(ElfAddress),
}

pub struct Slots(FxHashMap<u64, Target>);

impl Slots {
    pub fn read(elf: &Elf) -> Self {
        let tables = [".got", ".got.plt"].map(|name| elf.section(name));
        let mut slots_of: FxHashMap<u32, Vec<u64>> = FxHashMap::default();
        let mut slots = FxHashMap::default();
        for relocation in elf.relocations() {
            if !tables
                .iter()
                .flatten()
                .any(|table| table.contains(relocation.slot))
            {
                continue;
            }
            match relocation.symbol {
                0 => drop(slots.insert(
                    relocation.slot,
                    Target::Chosen(ElfAddress(relocation.addend)),
                )),
                symbol => slots_of.entry(symbol).or_default().push(relocation.slot),
            }
        }
        let mut number = 0;
        elf.symbols(".dynsym", |symbol| {
            if let Some(its_slots) = slots_of.get(&number) {
                let name = demangle(symbol.name);
                slots.extend(
                    its_slots
                        .iter()
                        .map(|&slot| (slot, Target::Import(name.clone()))),
                );
            }
            number += 1;
        });
        Self(slots)
    }

    /// Where the stub that holds `address` goes.
    pub fn target(&self, elf: &Elf, section: &Section, address: ElfAddress) -> Option<&Target> {
        let size = if section.entry_size == 8 { 8 } else { 16 };
        let start = address.0 - (address.0 - section.address) % size;
        let stub = elf
            .contents
            .read(ElfAddress(start).to_offset(&elf.segments)?.0, size)?;
        let got = elf.section(".got.plt").or(elf.section(".got"))?.address;
        self.0.get(&elf.machine?.plt_slot(&stub, start, got)?)
    }
}
