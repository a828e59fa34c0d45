//! Models how arm64 instructions change the stack frame, for code without CFI such as the vDSO.

use super::decode::{FRAME_POINTER, Instruction, LR, SP, decode_all};
use crate::arch::flow::{self, FrameInstruction, Successor};
use crate::arch::frame_layout::{FrameLayout, FrameLayouts};

/// Updates `saved`, a register's stack slot, for a store or load of that register at `slot` (`None`
/// if unknown). Returns whether the instruction restores the register.
fn track_save<T: Copy + PartialEq>(saved: &mut Option<T>, is_store: bool, slot: Option<T>) -> bool {
    if is_store {
        *saved = saved.or(slot);
        return false;
    }
    saved
        .take_if(|saved| slot.is_none_or(|slot| slot == *saved))
        .is_some()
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

    fn layout_after(&self, mut layout: FrameLayout) -> Option<FrameLayout> {
        // Convert an offset above `sp` to an offset below the CFA.
        let (depth, is_exact) = (layout.depth, layout.is_exact);
        let below_cfa = |offset: i64| is_exact.then_some(depth as i64 - offset);
        let in_frame = |offset: i64| u64::try_from(below_cfa(offset)?).ok();
        match self.1 {
            Instruction::Stack {
                is_store,
                registers,
                offset,
                writeback,
            } => {
                for (register, offset) in registers.into_iter().zip([offset, offset + 8]) {
                    let is_restored = match register {
                        Some(FRAME_POINTER) => {
                            track_save(&mut layout.saved_bp, is_store, in_frame(offset))
                        }
                        Some(LR) => track_save(&mut layout.saved_lr, is_store, below_cfa(offset)),
                        _ => false,
                    };
                    layout.has_frame_pointer &= !is_restored;
                }
                layout.depth = depth.checked_add_signed(-writeback)?;
            }
            Instruction::Add { to, from, amount } => match (to, from) {
                (SP, SP) => layout.depth = depth.checked_add_signed(-amount)?,
                (SP, FRAME_POINTER) if layout.has_frame_pointer => {
                    layout.depth = layout.saved_bp?.checked_add_signed(-amount)?;
                    layout.is_exact = true;
                }
                (SP, _) => layout.is_exact = false,
                (FRAME_POINTER, _) => {
                    let frame_record = in_frame(amount).filter(|_| from == SP);
                    layout.has_frame_pointer = frame_record.is_some()
                        && layout.saved_bp == frame_record
                        && layout.saved_lr == below_cfa(amount + 8);
                }
                _ => {}
            },
            // Go loads the frame pointer when it switches stacks.
            Instruction::Load {
                to: FRAME_POINTER, ..
            } => layout.has_frame_pointer = false,
            Instruction::SetsSp => layout.is_exact = false,
            // A call with LR unsaved: the function never returns, or keeps LR in another register.
            Instruction::Call(_) if layout.saved_lr.is_none() => layout.is_exact = false,
            _ => {}
        }
        Some(layout)
    }

    fn allows_depth(&self, depth: u64) -> bool {
        self.1 != Instruction::Return || depth == 0
    }
}

pub fn frame_layouts(code: &[u8], address: u64) -> FrameLayouts {
    let instructions: Vec<_> = decode_all(code, address).collect();
    flow::compute_layouts(&instructions, address.saturating_add(code.len() as u64))
}
