//! Looks up unwind rules in `.eh_frame`, `.gopclntab` and `.debug_frame`, and supplies rules for
//! entry points, PLT stubs and signal trampolines that have no CFI.

use std::ops::Range;

use gimli::RegisterRule;
use sysprof_abi::table as abi;

use super::rule::{CompactRule, Rule};
use crate::arch::Machine;
use crate::code::address::ElfAddress;
use crate::code::image::{CfiRow, Elf, Image, RowScratch, VDSO};
use crate::code::symbols::installed_debug_file;

/// Upper bound on the size of the start-up code at a file's entry point.
const ENTRY_CODE_BYTES: u64 = 128;

impl Rule {
    /// Returns the rule for one instruction. If its CFI row fits no compact rule, `store_row` must
    /// save the row and return a number for [`Rule::Interpreted`].
    pub fn find(
        image: &Image,
        address: ElfAddress,
        scratch: &mut RowScratch,
        store_row: impl FnMut(CfiRow) -> u32,
    ) -> Self {
        let next = ElfAddress(address.0.saturating_add(1));
        let for_range = Self::for_range(image, address..next, scratch, store_row);
        for_range.first().map_or(Self::NoCfi, |&(_, rule)| rule)
    }

    /// Returns the rules for a range of code, each with its start address. The first starts at
    /// `range.start`, and consecutive rules differ.
    pub fn for_range(
        image: &Image,
        range: Range<ElfAddress>,
        scratch: &mut RowScratch,
        store_row: impl FnMut(CfiRow) -> u32,
    ) -> Vec<(ElfAddress, Self)> {
        let elf = image.elf().ok();
        let Some((elf, machine)) = elf.and_then(|elf| Some((elf, elf.machine?))) else {
            return vec![(range.start, Self::FramePointer)];
        };
        let mut list = RuleList {
            rules: Vec::new(),
            store_row,
        };
        let mut next = range.start.0;
        while next < range.end.0 {
            next = list.extend(image, elf, machine, next..range.end.0, scratch);
        }
        list.rules
    }
}

/// Accumulates the result of [`Rule::for_range`].
pub(super) struct RuleList<K> {
    rules: Vec<(ElfAddress, Rule)>,
    pub store_row: K,
}

impl<K: FnMut(CfiRow) -> u32> RuleList<K> {
    pub fn push(&mut self, start: u64, rule: Rule) {
        if self.rules.last().is_none_or(|&(_, last)| last != rule) {
            self.rules.push((ElfAddress(start), rule));
        }
    }

    fn push_row(&mut self, start: u64, row: CfiRow) {
        let rule = if row.ip == RegisterRule::Undefined {
            Rule::Outermost
        } else {
            Rule::compact(&row).unwrap_or_else(|| Rule::Interpreted((self.store_row)(row)))
        };
        self.push(start, rule);
    }

    /// Appends rules from `range.start` on, and returns their end address. The sections are tried
    /// in priority order. If one has no rule at `range.start`, the later ones are used only up to
    /// the next function that it covers.
    fn extend(
        &mut self,
        image: &Image,
        elf: &Elf,
        machine: Machine,
        mut range: Range<u64>,
        scratch: &mut RowScratch,
    ) -> u64 {
        let start = range.start;
        if let Some(table) = image.eh_frame() {
            let push = |start, row| self.push_row(start, row);
            if let Some(end) = table.rows(machine, range.clone(), scratch, push) {
                return end;
            }
            // A signal handler returns to the first byte of its trampoline, but callers are looked
            // up one byte earlier.
            let next = table.next_function(ElfAddress(start));
            if next == start + 1 {
                let mut next_row = None;
                let only_first = next..next.saturating_add(1);
                table.rows(machine, only_first, scratch, |_, row| next_row = Some(row));
                if let Some(row) = next_row.filter(|row| row.is_signal_frame) {
                    self.push_row(start, row);
                    return next;
                }
            }
            range.end = range.end.min((next - 1).max(start + 1));
        }
        if let Some(table) = image.go_table() {
            let function = table.function(ElfAddress(start));
            if let Some(end) =
                function.and_then(|it| self.extend_go(elf, &it, machine, range.clone()))
            {
                return end;
            }
            range.end = range
                .end
                .min(table.next_function(ElfAddress(start)).max(start + 1));
        }
        if let Some(table) = image.debug_frame(|| installed_debug_file(&image.path, elf)) {
            let push = |start, row| self.push_row(start, row);
            if let Some(end) = table.rows(machine, range.clone(), scratch, push) {
                return end;
            }
            range.end = range.end.min(table.next_function(ElfAddress(start)));
        }
        // The entry points of the dynamic linker and of musl have no CFI.
        let entry_function = image
            .eh_frame()
            .and_then(|it| it.function_before(ElfAddress(elf.entry)));
        let has_no_cfi =
            elf.entry != 0 && !entry_function.is_some_and(|it| it.contains(&elf.entry));
        let entry = has_no_cfi.then_some((elf.entry, ENTRY_CODE_BYTES, Rule::Outermost));
        // lld and mold write no CFI for PLT stubs, and no linker does on arm64.
        let plts = elf.sections.iter().filter(|it| it.is_plt());
        let lazy_stubs = plts
            .clone()
            .filter(|it| machine.has_link_register() && start.wrapping_sub(it.address) < it.size)
            .map(|it| {
                let code = elf.read_at(it.address, 8).unwrap_or_default();
                let pushed = machine.instruction_set().lazy_stub_frame(&code, it.address);
                (
                    pushed.start,
                    pushed.end - pushed.start,
                    Rule::Compact(CompactRule::leaf(16)),
                )
            });
        let stubs = plts.map(|it| (it.address, it.size, Rule::at_entry(machine)));
        // The rule starts one byte early, because callers are looked up at the return address - 1.
        let signal = Rule::Compact(CompactRule::new(abi::Rule::LinkSignal));
        let trampoline = vdso_trampoline(image, elf, machine).map(|it| (it - 1, 9, signal));
        let mut rule = Rule::NoCfi;
        // Each candidate is (address, size, rule).
        let known = entry
            .into_iter()
            .chain(trampoline)
            .chain(lazy_stubs)
            .chain(stubs);
        for (address, size, known_rule) in known {
            if start < address {
                range.end = range.end.min(address);
            } else if start - address < size {
                range.end = range.end.min(address.saturating_add(size));
                rule = known_rule;
                break;
            }
        }
        self.push(start, rule);
        range.end
    }
}

/// Returns the address of the signal trampoline in arm64's vDSO.
fn vdso_trampoline(image: &Image, elf: &Elf, machine: Machine) -> Option<u64> {
    if !machine.has_link_register() || image.path.as_os_str() != VDSO {
        return None;
    }
    let mut found = None;
    elf.symbols(".dynsym", |symbol| {
        if symbol.name == b"__kernel_rt_sigreturn" && symbol.address != 0 {
            found = Some(symbol.address);
        }
    });
    found
}
