//! Works out the frame of an x86 function that has no unwind rows, by following its instructions
//! from its entry along every branch.

use std::collections::VecDeque;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::functions::instructions;
use crate::arch::frame_shape::{FrameShape, FrameShapes};

fn is_sp(register: Register) -> bool {
    matches!(register, Register::RSP | Register::ESP)
}

fn is_bp(register: Register) -> bool {
    matches!(register, Register::RBP | Register::EBP)
}

impl FrameShape {
    /// The shape after an instruction. Nothing if that takes more off the stack than was put there.
    fn after(mut self, instruction: &Instruction, word: u64) -> Option<Self> {
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        // As a signed number of the processor's width.
        let signed = |value: u64| i64::from(value as i32);
        match instruction.mnemonic() {
            Mnemonic::Push | Mnemonic::Pushfd | Mnemonic::Pushfq => {
                self.depth += word;
                if is_bp(to) && self.is_exact {
                    self.saved_bp.get_or_insert(self.depth);
                }
            }
            Mnemonic::Pop | Mnemonic::Popfd | Mnemonic::Popfq => {
                if is_bp(to) && self.saved_bp == Some(self.depth) {
                    (self.saved_bp, self.has_frame_pointer) = (None, false);
                }
                self.depth = self.depth.checked_sub(word)?;
            }
            Mnemonic::Leave if self.has_frame_pointer => self = Self::AT_ENTRY,
            Mnemonic::Leave => return None,
            // 32-bit code calls the next instruction to learn its own address.
            Mnemonic::Call if instruction.near_branch_target() == instruction.next_ip() => {
                self.depth += word;
            }
            Mnemonic::Mov if is_bp(to) && is_sp(from) => {
                self.has_frame_pointer = self.depth == word && self.saved_bp == Some(word);
            }
            Mnemonic::Call | Mnemonic::Cmp | Mnemonic::Test => {}
            _ if !is_sp(to) => {}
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
                            && (is_bp(from)
                                || mnemonic == Mnemonic::Lea && base.is_some_and(is_bp)) =>
                    {
                        (self.depth, self.is_exact) = (word, true);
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

struct Flow {
    word: u64,
    instructions: Vec<Instruction>,
    shapes: Vec<Option<FrameShape>>,
    /// At the deepest jump through a register: a `switch`, whose cases no direct jump leads to.
    at_switch: Option<FrameShape>,
    /// The paths disagree with each other or with the ABI. So the code is entered with a frame
    /// already made, as a function's cold part is, or pushes in a loop.
    is_inconsistent: bool,
}

impl Flow {
    /// Gives a shape to all that can be reached from the instruction at `first`.
    fn follow(&mut self, first: usize, shape: FrameShape) {
        let word = self.word;
        // Each entry says whether it follows a call. Those come last, as a call may never return.
        let mut pending = VecDeque::from([(first, shape, false)]);
        while let Some((index, shape, follows_call)) = pending.pop_front() {
            let Some(instruction) = self.instructions.get(index) else {
                continue;
            };
            if let Some(known) = self.shapes[index] {
                self.is_inconsistent |= !follows_call && known.depth != shape.depth;
                continue;
            }
            self.shapes[index] = Some(shape);
            let after = shape.after(instruction, word);
            let breaks_abi = match instruction.mnemonic() {
                Mnemonic::Ret => shape.depth != 0,
                Mnemonic::Call => word == 8 && shape.depth % 16 != 8,
                _ => false,
            };
            self.is_inconsistent |= after.is_none() || shape.is_exact && breaks_abi;
            let after = after.unwrap_or_default();
            let target = instruction.near_branch_target();
            let jump = self
                .instructions
                .binary_search_by_key(&target, Instruction::ip);
            match instruction.mnemonic() {
                Mnemonic::Call => {
                    pending.push_back((index + 1, after, true));
                    continue;
                }
                Mnemonic::Jmp
                    if matches!(instruction.op0_kind(), OpKind::Register | OpKind::Memory) =>
                {
                    if self.at_switch.is_none_or(|it| it.depth < after.depth) {
                        self.at_switch = Some(after);
                    }
                }
                Mnemonic::Jmp | Mnemonic::Ret | Mnemonic::Ud2 | Mnemonic::Hlt => {}
                _ => pending.push_front((index + 1, after, false)),
            }
            if let Ok(target) = jump {
                pending.push_front((target, after, false));
            }
        }
    }
}

/// `code` is a function from its entry at `address` on.
pub fn shapes(bits: u32, code: &[u8], address: u64) -> FrameShapes {
    let instructions: Vec<_> = instructions(bits, code, address).collect();
    let mut flow = Flow {
        word: (bits / 8).into(),
        shapes: vec![None; instructions.len()],
        instructions,
        at_switch: None,
        is_inconsistent: false,
    };
    flow.follow(0, FrameShape::AT_ENTRY);
    for index in 0..flow.shapes.len() {
        if let (None, Some(shape)) = (flow.shapes[index], flow.at_switch) {
            flow.follow(index, shape);
        }
    }
    let end = address.saturating_add(code.len() as u64);
    let addresses = flow.instructions.iter().map(Instruction::ip);
    FrameShapes::new(addresses.zip(flow.shapes), end, !flow.is_inconsistent)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The depth before each instruction, or nothing where it is not exact.
    fn depths(instructions: &[&[u8]]) -> Vec<Option<u64>> {
        let shapes = shapes(64, &instructions.concat(), 0x100);
        let mut address = 0x100;
        let depth = |bytes: &&[u8]| {
            let shape = shapes.at(address);
            address += bytes.len() as u64;
            shape.is_exact.then_some(shape.depth)
        };
        instructions.iter().map(depth).collect()
    }

    const PUSH_BX: &[u8] = &[0x53];
    const POP_BX: &[u8] = &[0x5b];
    const RET: &[u8] = &[0xc3];
    const CALL: &[u8] = &[0xe8, 0, 0x10, 0, 0];

    #[test]
    fn an_early_return_and_a_tail_call_have_no_frame() {
        let (over_it_all, tail_call): (&[u8], &[u8]) = (&[0x74, 12], &[0xe9, 0, 0x10, 0, 0]);
        let found = depths(&[over_it_all, PUSH_BX, CALL, POP_BX, tail_call, RET]);
        assert_eq!(found, [0, 0, 8, 8, 0, 0].map(Some));
    }

    #[test]
    fn the_cases_of_a_switch_have_its_frame() {
        let found = depths(&[PUSH_BX, &[0xff, 0xe0], POP_BX, RET]);
        assert_eq!(found, [0, 8, 8, 0].map(Some));
    }

    #[test]
    fn code_that_is_entered_with_a_frame_is_never_exact() {
        assert_eq!(depths(&[CALL, POP_BX, RET]), [None; 3]);
    }

    #[test]
    fn only_the_frame_pointer_finds_an_aligned_frame() {
        let code: [&[u8]; 6] = [
            &[0x55],
            &[0x48, 0x89, 0xe5],
            &[0x48, 0x83, 0xe4, 0xc0],
            CALL,
            &[0xc9],
            RET,
        ];
        assert_eq!(
            depths(&code),
            [Some(0), Some(8), Some(8), None, None, Some(0)]
        );
        let at_call = shapes(64, &code.concat(), 0).at(8);
        assert_eq!(
            (at_call.has_frame_pointer, at_call.saved_bp),
            (true, Some(8))
        );
    }
}
