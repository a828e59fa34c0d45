//! Builds table pages, the units in which unwind tables are uploaded to the kernel module. A table
//! page is not a memory page: it holds the unwind rules for 64 kB of a file.
//!
//! The FDEs that compilers typically write are decoded by [`SimpleFdeRows`]. Everything else goes
//! through [`Rule::for_range`].

use std::ops::Range;

use gimli::{CfaRule, RegisterRule, X86_64, constants as dw};
use sysprof_abi::table::{self as abi, Base, TABLE_PAGE_BYTES, X86_64_SIGNAL_FRAME};

use super::rule::{CalleeSavedSlots, CompactRule, Rule};
use super::simple_fde::{Arm64, CfiState, SimpleFdeRows, X86};
use crate::arch::Machine;
use crate::code::address::{ElfAddress, FileOffset};
use crate::code::image::{CfiRow, Image, RowScratch, SimpleFde};

/// A shorter gap between two functions is alignment padding, and isn't looked up.
const MAX_PADDING_BYTES: u64 = 16;

/// Returns the rows (start offset and rule) of the table page at a file offset. The first is at 0.
pub fn table_page(image: &Image, page_offset: u64) -> Vec<abi::Row> {
    let mut page = TablePage {
        rows: vec![abi::Row::new(0, abi::Rule::Stop)],
        last: abi::Row::new(0, abi::Rule::Stop),
        base_address: 0,
        scratch: RowScratch::default(),
    };
    let elf = image.elf().ok().filter(|it| it.is_64_bit);
    let Some((elf, machine)) =
        elf.and_then(|it| Some((it, it.machine.filter(|it| it.word_size() == 8)?)))
    else {
        return page.rows;
    };
    let mut covered_to = page_offset;
    let page_end = page_offset.saturating_add(TABLE_PAGE_BYTES);
    for code in &elf.code {
        let Some(FileOffset(offset)) = ElfAddress(code.start).to_offset(&elf.segments) else {
            continue;
        };
        let start = offset.max(covered_to);
        let end = offset.saturating_add(code.end - code.start).min(page_end);
        if start < end {
            let addresses = code.start + (start - offset)..code.start + (end - offset);
            page.base_address = addresses.start.wrapping_sub(start - page_offset);
            page.add_code(image, machine, addresses.clone());
            if end < page_end {
                page.push(addresses.end, abi::Rule::Stop);
            }
            covered_to = end;
        }
    }
    page.rows
}

struct TablePage {
    rows: Vec<abi::Row>,
    /// The last row with its start set to 0, for comparing rules.
    last: abi::Row,
    /// The ELF address of the table page's first byte, according to the current segment.
    base_address: u64,
    scratch: RowScratch,
}

impl TablePage {
    /// Adds a rule from `address` on, replacing any at that address. Addresses must ascend.
    #[inline(always)]
    fn push(&mut self, address: u64, rule: abi::Rule) {
        let start = address.wrapping_sub(self.base_address) as u16;
        let row = abi::Row::new(0, rule);
        if row != self.last {
            self.last = row;
            self.rows.pop_if(|last| last.start() == start);
            self.rows.push(abi::Row::new(start, rule));
        }
    }

    fn add_code(&mut self, image: &Image, machine: Machine, range: Range<u64>) {
        let mut covered_to = range.start;
        let entries = image.eh_frame().into_iter();
        for (function, simple_fde) in entries.flat_map(|it| it.entries(machine, range.clone())) {
            if function.start.saturating_sub(covered_to) >= MAX_PADDING_BYTES {
                self.add_by_lookup(image, covered_to..function.start);
            } else if covered_to < function.start {
                self.push(covered_to, abi::Rule::Stop);
            }
            let wanted = function.start.max(covered_to)..function.end.min(range.end);
            covered_to = match simple_fde {
                Some(it) if machine.has_link_register() => {
                    self.add_simple_fde::<Arm64>(function.start, it, wanted.clone())
                }
                Some(it) => self.add_simple_fde::<X86>(function.start, it, wanted.clone()),
                None => wanted.start,
            };
            if covered_to < wanted.end {
                self.add_by_lookup(image, covered_to..wanted.end);
                covered_to = wanted.end;
            }
        }
        if covered_to < range.end {
            self.add_by_lookup(image, covered_to..range.end);
        }
    }

    fn add_by_lookup(&mut self, image: &Image, range: Range<u64>) {
        let mut interpreted = Vec::new();
        let range = ElfAddress(range.start)..ElfAddress(range.end);
        let runs = Rule::for_range(image, range, &mut self.scratch, |row| {
            interpreted.push(cfi_row_to_table_rule(&row));
            interpreted.len() as u32 - 1
        });
        for (ElfAddress(address), rule) in runs {
            let rule = match rule {
                Rule::Interpreted(number) => interpreted[number as usize],
                _ => to_table_rule(rule),
            };
            self.push(address, rule);
        }
    }

    /// Decodes the FDE of the function at `address` up to its first unsupported instruction.
    /// Appends the rows for `wanted`, and returns the address that they reach.
    fn add_simple_fde<S: CfiState>(
        &mut self,
        mut address: u64,
        fde: SimpleFde,
        wanted: Range<u64>,
    ) -> u64 {
        let mut rows = SimpleFdeRows::<S>::new(fde);
        let mut covered_to = wanted.start;
        while covered_to < wanted.end {
            let Some((length, rule)) = rows.next() else {
                break;
            };
            address = address.saturating_add(length);
            if address > covered_to {
                self.push(covered_to, rule);
                covered_to = address.min(wanted.end);
            }
        }
        covered_to
    }
}

pub(super) fn to_table_rule(rule: Rule) -> abi::Rule {
    match rule {
        Rule::Compact(CompactRule { row, callee_saved }) => match row.rule() {
            abi::Rule::Offset { base: Base::Bp, .. }
                if callee_saved == CalleeSavedSlots::FRAME_POINTER =>
            {
                abi::Rule::FramePointer
            }
            rule => rule,
        },
        Rule::CgoCall(size) => abi::Rule::LinkGoroutine { size },
        Rule::Outermost => abi::Rule::Outermost,
        // User space must unwind this sample from its first frame, as it needs the whole
        // frame-pointer chain.
        Rule::OnOtherStack => abi::Rule::Restart,
        Rule::Interpreted(_) | Rule::NoCfi | Rule::FramePointer => abi::Rule::Stop,
    }
}

pub(super) fn cfi_row_to_table_rule(row: &CfiRow) -> abi::Rule {
    if let Some(rule) = x86_64_rule(row).filter(|_| row.machine == Machine::X86_64) {
        rule
    } else if needs_other_registers(row) {
        abi::Rule::Restart
    } else {
        abi::Rule::Stop
    }
}

/// Recognises the CFI expressions of a signal trampoline and of a PLT.
fn x86_64_rule(row: &CfiRow) -> Option<abi::Rule> {
    let bytes = |it: &gimli::UnwindExpression<usize>| &row.expressions[it.offset..][..it.length];
    // Decodes `DW_OP_breg7 OFFSET`, which is `sp + OFFSET`.
    let above_sp = |expression: &[u8]| match *expression {
        [0x77, low @ 0x80..=0xff, high @ 0..0x40] => {
            Some(u64::from(low & 0x7f) | u64::from(high) << 7)
        }
        _ => None,
    };
    let slot = |rule: Option<&RegisterRule<usize>>| match rule {
        Some(RegisterRule::Expression(expression)) => above_sp(bytes(expression)),
        _ => None,
    };
    if row.is_signal_frame
        && slot(Some(&row.ip)) == Some(X86_64_SIGNAL_FRAME.ip)
        && slot(row.register(X86_64::RSP)) == Some(X86_64_SIGNAL_FRAME.sp)
        && slot(row.register(X86_64::RBP)) == Some(X86_64_SIGNAL_FRAME.bp)
    {
        return Some(abi::Rule::Signal);
    }
    // sp + 8 + ((ip & 15) >= N) * 8, where `DW_OP_litN` is 0x30 + N.
    if let CfaRule::Expression(expression) = &row.cfa
        && let &[
            0x77,
            8,
            0x80,
            0,
            0x3f,
            0x1a,
            literal @ 0x30..0x40,
            0x2a,
            0x33,
            0x24,
            0x22,
        ] = bytes(expression)
        && row.ip == RegisterRule::Offset(-8)
        && row.registers.is_empty()
    {
        return Some(abi::Rule::Plt {
            pushed_from: literal - 0x30,
        });
    }
    None
}

/// Returns whether a CFI row may need registers other than `sp`, `bp` and `bx`.
fn needs_other_registers(row: &CfiRow) -> bool {
    let dwarf = row.machine.dwarf_numbers();
    let is_other = |register| ![dwarf.ip, dwarf.sp, dwarf.bp, dwarf.bx].contains(&register);
    let mut rules = row.registers.iter().map(|(_, rule)| rule).chain([&row.ip]);
    // The bytes are not decoded, so an operand may be mistaken for `DW_OP_bregN`. That only costs a
    // larger sample.
    let is_other_in_expression = |&byte: &u8| match byte {
        0x70..0x90 => is_other(gimli::Register((byte - 0x70).into())),
        _ => byte == dw::DW_OP_bregx.0,
    };
    matches!(row.cfa, CfaRule::RegisterAndOffset { register, .. } if is_other(register))
        || rules.any(|rule| matches!(*rule, RegisterRule::Register(it) if is_other(it)))
        || row.expressions.iter().any(is_other_in_expression)
}
