//! Models the effect of x86 instructions on the stack frame, for unwinding code without CFI.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::functions::instructions;
use crate::arch::flow::{self, FrameInstruction, Successor};
use crate::arch::frame_layout::{FrameLayout, FrameLayouts};

fn is_sp(register: Register) -> bool {
    matches!(register, Register::RSP | Register::ESP)
}

fn is_bp(register: Register) -> bool {
    matches!(register, Register::RBP | Register::EBP)
}

impl FrameLayout {
    /// Returns the layout after `instruction`, or `None` if it pops more than was pushed.
    fn apply_x86(mut self, instruction: &Instruction, word_size: u64) -> Option<Self> {
        let (dest, source) = (instruction.op0_register(), instruction.op1_register());
        // Sign-extend from 32 bits.
        let signed = |value: u64| i64::from(value as i32);
        match instruction.mnemonic() {
            Mnemonic::Push | Mnemonic::Pushfd | Mnemonic::Pushfq => {
                self.depth += word_size;
                if is_bp(dest) && self.is_exact {
                    self.saved_bp.get_or_insert(self.depth);
                }
            }
            Mnemonic::Pop | Mnemonic::Popfd | Mnemonic::Popfq => {
                if is_bp(dest) && self.saved_bp == Some(self.depth) {
                    (self.saved_bp, self.has_frame_pointer) = (None, false);
                }
                self.depth = self.depth.checked_sub(word_size)?;
            }
            Mnemonic::Leave if self.has_frame_pointer => self = Self::AT_ENTRY,
            Mnemonic::Leave => return None,
            // 32-bit PIC code calls the next instruction to get its own address.
            Mnemonic::Call if instruction.near_branch_target() == instruction.next_ip() => {
                self.depth += word_size;
            }
            Mnemonic::Mov if is_bp(dest) && is_sp(source) => {
                self.has_frame_pointer =
                    self.depth == word_size && self.saved_bp == Some(word_size);
            }
            Mnemonic::Call | Mnemonic::Cmp | Mnemonic::Test => {}
            _ if !is_sp(dest) => {}
            mnemonic => {
                let displacement = signed(instruction.memory_displacement64());
                let base = Some(instruction.memory_base())
                    .filter(|_| instruction.memory_index() == Register::None);
                let growth = match (mnemonic, instruction.try_immediate(1).map(signed)) {
                    (Mnemonic::Sub, Ok(bytes)) => bytes,
                    (Mnemonic::Add, Ok(bytes)) => -bytes,
                    (Mnemonic::Lea, _) if base.is_some_and(is_sp) => -displacement,
                    (Mnemonic::Lea | Mnemonic::Mov, _)
                        if self.has_frame_pointer
                            && (is_bp(source)
                                || mnemonic == Mnemonic::Lea && base.is_some_and(is_bp)) =>
                    {
                        (self.depth, self.is_exact) = (word_size, true);
                        -displacement
                    }
                    _ => {
                        self.is_exact = false;
                        0
                    }
                };
                self.depth = self.depth.checked_add_signed(growth)?;
            }
        }
        Some(self)
    }
}

/// An instruction and the address size in bytes.
struct X86Instruction(Instruction, u64);

impl FrameInstruction for X86Instruction {
    fn address(&self) -> u64 {
        self.0.ip()
    }

    fn successor(&self) -> Successor {
        let is_indirect = matches!(self.0.op0_kind(), OpKind::Register | OpKind::Memory);
        match (self.0.mnemonic(), self.0.near_branch_target()) {
            (Mnemonic::Call, _) => Successor::AfterCall,
            (Mnemonic::Jmp, _) if is_indirect => Successor::IndirectJump,
            (Mnemonic::Jmp, target) => Successor::Jump(target),
            (Mnemonic::Ret | Mnemonic::Ud2 | Mnemonic::Hlt, _) => Successor::Nowhere,
            (_, 0) => Successor::Next,
            (_, target) => Successor::NextOrJump(target),
        }
    }

    fn layout_after(&self, before: FrameLayout) -> Option<FrameLayout> {
        before.apply_x86(&self.0, self.1)
    }

    fn allows_depth(&self, depth: u64) -> bool {
        match self.0.mnemonic() {
            Mnemonic::Ret => depth == 0,
            // The x86-64 ABI aligns `sp` to 16 bytes at a call; the return address takes 8.
            Mnemonic::Call => self.1 != 8 || depth % 16 == 8,
            _ => true,
        }
    }
}

pub fn layouts(bits: u32, code: &[u8], address: u64) -> FrameLayouts {
    let instructions =
        instructions(bits, code, address).map(|it| X86Instruction(it, (bits / 8).into()));
    let end = address.saturating_add(code.len() as u64);
    flow::compute_layouts(&instructions.collect::<Vec<_>>(), end)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the stack depth before each instruction, or `None` where it is inexact.
    fn depths(instructions: &[&[u8]]) -> Vec<Option<u64>> {
        let layouts = layouts(64, &instructions.concat(), 0x100);
        let mut address = 0x100;
        let depth = |bytes: &&[u8]| {
            let layout = layouts.at(address);
            address += bytes.len() as u64;
            layout.is_exact.then_some(layout.depth)
        };
        instructions.iter().map(depth).collect()
    }

    const PUSH_BX: &[u8] = &[0x53];
    const POP_BX: &[u8] = &[0x5b];
    const RET: &[u8] = &[0xc3];
    const CALL: &[u8] = &[0xe8, 0, 0x10, 0, 0];

    #[test]
    fn an_early_return_and_a_tail_call_have_no_frame() {
        let (jump_to_ret, tail_call): (&[u8], &[u8]) = (&[0x74, 12], &[0xe9, 0, 0x10, 0, 0]);
        let found = depths(&[jump_to_ret, PUSH_BX, CALL, POP_BX, tail_call, RET]);
        assert_eq!(found, [0, 0, 8, 8, 0, 0].map(Some));
    }

    #[test]
    fn switch_cases_inherit_the_layout_at_the_jump() {
        let found = depths(&[PUSH_BX, &[0xff, 0xe0], POP_BX, RET]);
        assert_eq!(found, [0, 8, 8, 0].map(Some));
    }

    #[test]
    fn code_that_is_entered_with_a_frame_is_never_exact() {
        assert_eq!(depths(&[CALL, POP_BX, RET]), [None; 3]);
    }

    #[test]
    fn a_realigned_stack_needs_the_frame_pointer() {
        let (push_bp, mov_sp_bp, leave) = (&[0x55], &[0x48, 0x89, 0xe5], &[0xc9]);
        let align_sp = &[0x48, 0x83, 0xe4, 0xc0];
        let code: [&[u8]; 6] = [push_bp, mov_sp_bp, align_sp, CALL, leave, RET];
        let expected = [Some(0), Some(8), Some(8), None, None, Some(0)];
        assert_eq!(depths(&code), expected);
        let at_call = layouts(64, &code.concat(), 0).at(8);
        assert!(at_call.has_frame_pointer);
        assert_eq!(at_call.saved_bp, Some(8));
    }
}
