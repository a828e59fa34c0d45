//! Models how arm64 instructions change the stack frame, for code without CFI such as the vDSO.

use super::decode::{FRAME_POINTER, Instruction, LINK, SP, decode_all};
use crate::arch::flow::{self, FrameInstruction, Successor};
use crate::arch::frame_shape::{FrameShape, FrameShapes};

/// Tracks a register's save or restore at `slot`, if known. Returns whether it was restored.
fn follow<T: Copy + PartialEq>(saved: &mut Option<T>, is_store: bool, slot: Option<T>) -> bool {
    if is_store {
        *saved = saved.or(slot);
        return false;
    }
    saved
        .take_if(|saved| slot.is_none_or(|slot| slot == *saved))
        .is_some()
}

/// Returns the layout after `instruction`, or `None` if it pops more than was pushed.
fn after(mut shape: FrameShape, instruction: Instruction) -> Option<FrameShape> {
    // Convert an offset above `sp` to an offset below the CFA.
    let (depth, is_exact) = (shape.depth, shape.is_exact);
    let below_cfa = |offset: i64| is_exact.then_some(depth as i64 - offset);
    let in_frame = |offset: i64| u64::try_from(below_cfa(offset)?).ok();
    match instruction {
        Instruction::Stack {
            is_store,
            registers,
            offset,
            step,
        } => {
            for (register, offset) in registers.into_iter().zip([offset, offset + 8]) {
                let is_restored = match register {
                    Some(FRAME_POINTER) => follow(&mut shape.saved_bp, is_store, in_frame(offset)),
                    Some(LINK) => follow(&mut shape.saved_link, is_store, below_cfa(offset)),
                    _ => false,
                };
                shape.has_frame_pointer &= !is_restored;
            }
            shape.depth = depth.checked_add_signed(-step)?;
        }
        Instruction::Add { to, from, amount } => match (to, from) {
            (SP, SP) => shape.depth = depth.checked_add_signed(-amount)?,
            (SP, FRAME_POINTER) if shape.has_frame_pointer => {
                shape.depth = shape.saved_bp?.checked_add_signed(-amount)?;
                shape.is_exact = true;
            }
            (SP, _) => shape.is_exact = false,
            (FRAME_POINTER, _) => {
                let record = in_frame(amount).filter(|_| from == SP);
                shape.has_frame_pointer = record.is_some()
                    && shape.saved_bp == record
                    && shape.saved_link == below_cfa(amount + 8);
            }
            _ => {}
        },
        // Go loads the frame pointer when it switches stacks.
        Instruction::Load {
            to: FRAME_POINTER, ..
        } => shape.has_frame_pointer = false,
        Instruction::SetsSp => shape.is_exact = false,
        // The call clobbers LR: the function never returns, or keeps LR in another register.
        Instruction::Call(_) if shape.saved_link.is_none() => shape.is_exact = false,
        _ => {}
    }
    Some(shape)
}

impl FrameInstruction for (u64, Instruction) {
    fn address(&self) -> u64 {
        self.0
    }

    fn successor(&self) -> Successor {
        match self.1 {
            Instruction::Call(_) => Successor::AfterCall,
            Instruction::Jump(Some(target)) => Successor::Jump(target),
            Instruction::Jump(None) => Successor::IndirectJump,
            Instruction::ConditionalJump(target) => Successor::NextOrJump(target),
            Instruction::Return | Instruction::Trap => Successor::Nowhere,
            _ => Successor::Next,
        }
    }

    fn after(&self, before: FrameShape) -> Option<FrameShape> {
        after(before, self.1)
    }

    fn allows_depth(&self, depth: u64) -> bool {
        self.1 != Instruction::Return || depth == 0
    }
}

pub fn frame_shapes(code: &[u8], address: u64) -> FrameShapes {
    let instructions: Vec<_> = decode_all(code, address).collect();
    flow::follow(&instructions, address.saturating_add(code.len() as u64))
}
