//! A file's rules in the form in which the module takes them, a page at a time.
//!
//! A large program has tens of thousands of rows, and a recording pays for each that it sends. So
//! the entries that compilers write for x86-64 are decoded here directly. All else goes the general way,
//! through [`Rule::runs`].

use std::ops::Range;

use gimli::{CfaRule, RegisterRule, X86_64, constants as dw};
use sysprof_abi::table::{self as abi, TABLE_PAGE_BYTES, X86_64_SIGNAL_FRAME};

use super::rule::{Base, Extra, Rule};
use crate::arch::Machine;
use crate::code::address::{ElfAddress, FileOffset};
use crate::code::image::{Image, Row, RowScratch};

/// A gap between two functions that is shorter than this is not looked into: it is padding.
const MAX_PADDING_BYTES: u64 = 16;

/// The rows for the page at a file offset. There is at least one, and it starts the page.
pub fn table_page(image: &Image, page_offset: u64) -> Vec<abi::Row> {
    let mut page = Page {
        rows: vec![abi::Row::new(0, abi::Rule::Stop)],
        last: abi::Row::new(0, abi::Rule::Stop),
        origin: 0,
        scratch: RowScratch::default(),
    };
    let elf = image.elf().ok();
    let Some(elf) = elf.filter(|it| it.machine.is_some_and(|it| it.word() == 8) && it.is_64_bit)
    else {
        return page.rows;
    };
    let mut done = page_offset;
    let page_end = page_offset.saturating_add(TABLE_PAGE_BYTES);
    for code in &elf.code {
        let Some(FileOffset(offset)) = ElfAddress(code.start).to_offset(&elf.segments) else {
            continue;
        };
        let start = offset.max(done);
        let end = offset.saturating_add(code.end - code.start).min(page_end);
        if start < end {
            let addresses = code.start + (start - offset)..code.start + (end - offset);
            page.origin = addresses.start.wrapping_sub(start - page_offset);
            page.add_code(image, addresses.clone());
            if end < page_end {
                page.push(addresses.end, abi::Rule::Stop);
            }
            done = end;
        }
    }
    page.rows
}

struct Page {
    rows: Vec<abi::Row>,
    /// The last row's rule, as a row that starts at 0.
    last: abi::Row,
    /// The address that the page's first byte has by the segment at hand.
    origin: u64,
    scratch: RowScratch,
}

impl Page {
    /// Addresses come in order. A rule replaces an earlier one for the same address.
    #[inline(always)]
    fn push(&mut self, address: u64, rule: abi::Rule) {
        let start = address.wrapping_sub(self.origin) as u16;
        let row = abi::Row::new(0, rule);
        if row != self.last {
            self.last = row;
            self.rows.pop_if(|last| last.start() == start);
            self.rows.push(abi::Row::new(start, rule));
        }
    }

    fn add_code(&mut self, image: &Image, range: Range<u64>) {
        let mut done = range.start;
        let entries = image.frames().into_iter();
        for (function, instructions) in entries.flat_map(|it| it.entries(range.clone())) {
            if function.start.saturating_sub(done) >= MAX_PADDING_BYTES {
                self.add_in_general(image, done..function.start);
            } else if done < function.start {
                self.push(done, abi::Rule::Stop);
            }
            let wanted = function.start.max(done)..function.end.min(range.end);
            done = instructions.map_or(wanted.start, |it| {
                self.add_usual(function.start, it, wanted.clone())
            });
            if done < wanted.end {
                self.add_in_general(image, done..wanted.end);
                done = wanted.end;
            }
        }
        if done < range.end {
            self.add_in_general(image, done..range.end);
        }
    }

    fn add_in_general(&mut self, image: &Image, range: Range<u64>) {
        let mut odd_rules = Vec::new();
        let range = ElfAddress(range.start)..ElfAddress(range.end);
        let runs = Rule::runs(image, range, &mut self.scratch, |row| {
            odd_rules.push(of_odd_row(&row));
            odd_rules.len() as u32 - 1
        });
        for (ElfAddress(address), rule) in runs {
            let rule = match rule {
                Rule::Interpreted(number) => odd_rules[number as usize],
                _ => of_rule(rule),
            };
            self.push(address, rule);
        }
    }

    /// Runs the instructions of the function at `address` for as long as they are of the usual
    /// kinds. Adds the rows for `wanted`, and returns the address that they reach.
    fn add_usual(&mut self, mut address: u64, mut code: &[u8], wanted: Range<u64>) -> u64 {
        let mut state = State::AT_ENTRY;
        let mut remembered = None;
        let mut done = wanted.start;
        while done < wanted.end {
            let Some(length) = state.run_to_next_row(&mut code, &mut remembered) else {
                break;
            };
            address = address.saturating_add(length);
            if address > done {
                self.push(done, state.rule());
                done = address.min(wanted.end);
            }
        }
        done
    }
}

/// The part of a row that the module follows.
#[derive(Clone, Copy)]
struct State {
    base: abi::Base,
    offset: u32,
    bp_slot: u8,
    bx_slot: u8,
}

impl State {
    const AT_ENTRY: Self = Self {
        base: abi::Base::Sp,
        offset: 8,
        bp_slot: 0,
        bx_slot: 0,
    };

    fn rule(self) -> abi::Rule {
        abi::Rule::Offset {
            base: self.base,
            offset: self.offset,
            bp_slot: self.bp_slot,
            bx_slot: self.bx_slot,
        }
    }

    /// Completes a row, and returns how many bytes of code it holds for. Nothing at an instruction
    /// of an unusual kind.
    #[inline]
    fn run_to_next_row(&mut self, code: &mut &[u8], remembered: &mut Option<Self>) -> Option<u64> {
        while let Some(&opcode) = code.split_off_first() {
            // Three instructions have their first operand in the low six bits.
            let operand = opcode & 0x3f;
            match gimli::DwCfa(if opcode >= 0x40 {
                opcode & 0xc0
            } else {
                opcode
            }) {
                dw::DW_CFA_advance_loc => return Some(operand.into()),
                dw::DW_CFA_advance_loc1 => return Some(u8::from_le_bytes(take(code)?).into()),
                dw::DW_CFA_advance_loc2 => return Some(u16::from_le_bytes(take(code)?).into()),
                dw::DW_CFA_advance_loc4 => return Some(u32::from_le_bytes(take(code)?).into()),
                dw::DW_CFA_def_cfa_offset => self.offset = number(code)?,
                dw::DW_CFA_def_cfa_register => self.base = base(number(code)?)?,
                dw::DW_CFA_def_cfa => {
                    self.base = base(number(code)?)?;
                    self.offset = number(code)?;
                }
                dw::DW_CFA_offset => self.save(operand, number(code)?.try_into().ok()?)?,
                dw::DW_CFA_restore => self.save(operand, 0)?,
                dw::DW_CFA_remember_state if remembered.is_none() => *remembered = Some(*self),
                dw::DW_CFA_restore_state => *self = remembered.take()?,
                dw::DW_CFA_GNU_args_size => drop(number(code)?),
                dw::DW_CFA_nop => {}
                _ => return None,
            }
        }
        Some(u64::MAX)
    }

    #[inline]
    fn save(&mut self, register: u8, slot: u8) -> Option<()> {
        match gimli::Register(register.into()) {
            X86_64::RBP => self.bp_slot = slot,
            X86_64::RBX => self.bx_slot = slot,
            X86_64::RSP | X86_64::RA => return None,
            _ => {}
        }
        Some(())
    }
}

fn take<const N: usize>(code: &mut &[u8]) -> Option<[u8; N]> {
    code.split_off(..N)?.try_into().ok()
}

/// An unsigned LEB128 number of up to three bytes.
#[inline]
fn number(code: &mut &[u8]) -> Option<u32> {
    let mut value = 0;
    for shift in [0, 7, 14] {
        let byte = *code.split_off_first()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn base(register: u32) -> Option<abi::Base> {
    match gimli::Register(register.try_into().ok()?) {
        X86_64::RSP => Some(abi::Base::Sp),
        X86_64::RBP => Some(abi::Base::Bp),
        X86_64::RBX => Some(abi::Base::Bx),
        _ => None,
    }
}

pub(super) fn of_rule(rule: Rule) -> abi::Rule {
    let slot = |offset: i16| u8::try_from(offset / -8).ok().filter(|_| offset % 8 == 0);
    match rule {
        Rule::Plain {
            base: Base::Bp,
            extra: Extra::FRAME_POINTER,
            ..
        } => abi::Rule::FramePointer,
        Rule::Plain {
            base,
            offset,
            bp,
            bx,
            ..
        } => {
            let (Ok(offset), Some(bp_slot), Some(bx_slot)) =
                (offset.try_into(), slot(bp), slot(bx))
            else {
                return abi::Rule::Stop;
            };
            let base = match base {
                Base::Sp => abi::Base::Sp,
                Base::Bp => abi::Base::Bp,
                Base::Bx => abi::Base::Bx,
            };
            abi::Rule::Offset {
                base,
                offset,
                bp_slot,
                bx_slot,
            }
        }
        Rule::Linked(link) => abi::Rule::Link {
            is_from_bp: link.is_from_bp,
            offset: link.offset,
            saved_at: link.saved_at,
            saves_bp: link.saves_bp,
        },
        Rule::Signal => abi::Rule::LinkSignal,
        Rule::Outermost => abi::Rule::Outermost,
        // The reader crosses it by the frame-pointer chain of the whole sample.
        Rule::OnOtherStack => abi::Rule::Restart,
        Rule::Interpreted(_) | Rule::Unlisted | Rule::FramePointer => abi::Rule::Stop,
    }
}

pub(super) fn of_odd_row(row: &Row) -> abi::Rule {
    if let Some(rule) = x86_64_rule(row).filter(|_| row.machine == Machine::X86_64) {
        rule
    } else if needs_other_registers(row) {
        abi::Rule::Restart
    } else {
        abi::Rule::Stop
    }
}

/// The rule for the row of a signal trampoline or of a PLT.
fn x86_64_rule(row: &Row) -> Option<abi::Rule> {
    let bytes = |it: &gimli::UnwindExpression<usize>| &row.expressions[it.offset..][..it.length];
    // The offset in `DW_OP_breg7 OFFSET`, which is `sp` plus that.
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

/// Whether the reader may need more than `sp`, `bp` and `bx` for a step by this row.
fn needs_other_registers(row: &Row) -> bool {
    let four = row.machine.dwarf();
    let is_other = |register| ![four.ip, four.sp, four.bp, four.bx].contains(&register);
    let mut rules = row.registers.iter().map(|(_, rule)| rule).chain([&row.ip]);
    // An operand may look like `DW_OP_bregN` too, which costs only a larger sample.
    let is_other_in_expression = |&byte: &u8| match byte {
        0x70..0x90 => is_other(gimli::Register((byte - 0x70).into())),
        _ => byte == dw::DW_OP_bregx.0,
    };
    matches!(row.cfa, CfaRule::RegisterAndOffset { register, .. } if is_other(register))
        || rules.any(|rule| matches!(*rule, RegisterRule::Register(it) if is_other(it)))
        || row.expressions.iter().any(is_other_in_expression)
}
