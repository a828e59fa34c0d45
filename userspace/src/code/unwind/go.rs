//! Derives unwind rules for Go code from the frame sizes in `.gopclntab`.

use std::ops::Range;

use gimli::{CfaRule, RegisterRule};
use sysprof_abi::table::Base;

use super::lookup::RuleList;
use super::rule::{CalleeSavedSlots, CompactRule, Rule};
use crate::arch::Machine;
use crate::code::image::{CfiRow, Elf, GoFunction};

const ASMCGOCALL: &[u8] = b"runtime.asmcgocall";
/// Upper bound on the code size of `asmcgocall`.
const MAX_ASMCGOCALL_BYTES: u64 = 4096;

impl<K: FnMut(CfiRow) -> u32> RuleList<K> {
    /// Appends rules from `range.start` on, and returns their end address. Returns `None` in the
    /// padding after the function.
    pub fn extend_go(
        &mut self,
        elf: &Elf,
        function: &GoFunction<'_>,
        machine: Machine,
        mut range: Range<u64>,
    ) -> Option<u64> {
        if let Some((calls, size)) = cgo_calls(elf, function, machine)
            && let Some(call) = calls.into_iter().find(|it| it.end > range.start)
        {
            if call.start <= range.start {
                self.push(range.start, Rule::CgoCall(size));
                return Some(call.end.min(range.end));
            }
            range.end = range.end.min(call.start);
        }
        let word_size = machine.word_size();
        // Go keeps frame pointers only on 64-bit architectures.
        let has_frame_pointers = word_size == 8;
        let name = function.name();
        let mut next = range.start;
        for (end, size) in function
            .frame_sizes()
            .skip_while(|&(end, _)| end <= range.start)
        {
            // Unwinding stops at an offset of 0, which only a damaged table gives.
            let offset = size.saturating_add(word_size.into()).max(0) as u32;
            let has_frame = size > 0 && has_frame_pointers;
            let rule = match name {
                _ if function.is_outermost() => Rule::Outermost,
                // These never return to the goroutine: they restart the scheduler's stack.
                b"runtime.mcall" | b"runtime.morestack" => Rule::Outermost,
                _ if machine.has_link_register() => self.go_rule_arm64(function, machine, size),
                // These switch stacks and return. They have a frame in Go 1.21 and later.
                b"runtime.systemstack" | b"runtime.asmcgocall"
                    if !has_frame && has_frame_pointers =>
                {
                    if function.frame_sizes().all(|(_, size)| size == 0) {
                        Rule::OnOtherStack
                    } else {
                        Rule::frameless(offset)
                    }
                }
                _ if function.switches_stack() && has_frame => {
                    Rule::offset(Base::Bp, 16, 2, CalleeSavedSlots::FRAME_POINTER)
                }
                _ if function.switches_stack() => Rule::NoCfi,
                // A signal handler injects these as if the interrupted instruction had called them.
                b"runtime.asyncPreempt" | b"runtime.sigpanic" => Rule::Interpreted((self
                    .store_row)(
                    injected_call_row(machine, offset, has_frame),
                )),
                _ if has_frame => {
                    Rule::offset(Base::Sp, offset, 2, CalleeSavedSlots::FRAME_POINTER)
                }
                _ => Rule::frameless(offset),
            };
            self.push(next, rule);
            next = end.min(range.end);
            if next == range.end {
                break;
            }
        }
        (next > range.start).then_some(next)
    }

    /// An arm64 Go frame has its return address at `sp`, and the caller's `bp` one word below.
    fn go_rule_arm64(&mut self, function: &GoFunction<'_>, machine: Machine, size: i32) -> Rule {
        let Ok(size) = u32::try_from(size) else {
            return Rule::NoCfi;
        };
        match function.name() {
            // A signal handler has pushed LR, then set LR to the interrupted `ip`.
            b"runtime.asyncPreempt" | b"runtime.sigpanic" => {
                Rule::Interpreted((self.store_row)(injected_call_row_arm64(machine, size)))
            }
            _ if function.switches_stack() => Rule::NoCfi,
            _ => Rule::Compact(CompactRule::with_frame_record(false, size, size)),
        }
    }
}

/// For `asmcgocall`, returns the address ranges of its calls into C, and its frame size.
fn cgo_calls(
    elf: &Elf,
    function: &GoFunction<'_>,
    machine: Machine,
) -> Option<(Vec<Range<u64>>, u32)> {
    if function.name() != ASMCGOCALL {
        return None;
    }
    let (_, size) = function.frame_sizes().find(|&(_, size)| size > 0)?;
    let Range { start, end } = function.extent;
    let code = elf.read_at(start, end.checked_sub(start)?.min(MAX_ASMCGOCALL_BYTES))?;
    let calls = machine.instruction_set().cgo_calls(&code, start);
    Some((calls, size.unsigned_abs()))
}

/// The arm64 form of [`injected_call_row`], for a frame of `size` bytes.
fn injected_call_row_arm64(machine: Machine, size: u32) -> CfiRow {
    let (dwarf, offset) = (machine.dwarf_numbers(), i64::from(size) + 16);
    let mut row = CfiRow {
        machine,
        cfa: CfaRule::RegisterAndOffset {
            register: dwarf.sp,
            offset,
        },
        ip: RegisterRule::Register(dwarf.bx),
        registers: vec![(dwarf.bx, RegisterRule::Offset(-16))],
        expressions: Vec::new(),
        is_signal_frame: true,
    };
    if size > 0 {
        row.ip = RegisterRule::Offset(-offset);
        row.registers
            .push((dwarf.bp, RegisterRule::Offset(-offset - 8)));
    }
    row
}

/// Builds the CFI row of a Go function whose "return address" is an interrupted instruction.
fn injected_call_row(machine: Machine, offset: u32, saves_bp: bool) -> CfiRow {
    let word_size = i64::from(machine.word_size());
    let bp = (
        machine.dwarf_numbers().bp,
        RegisterRule::Offset(-2 * word_size),
    );
    CfiRow {
        machine,
        cfa: CfaRule::RegisterAndOffset {
            register: machine.dwarf_numbers().sp,
            offset: offset.into(),
        },
        ip: RegisterRule::Offset(-word_size),
        registers: saves_bp.then_some(bp).into_iter().collect(),
        expressions: Vec::new(),
        is_signal_frame: true,
    }
}
