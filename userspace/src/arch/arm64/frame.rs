//! Works out the frame of an arm64 function that has no unwind rows, as those of the vDSO, by
//! following its instructions from its entry along every branch.

use std::collections::VecDeque;

use super::decode::{FRAME_POINTER, Instruction, LINK, SP, decode_all};
use crate::arch::frame_shape::{FrameShape, FrameShapes};

/// Notes a store or a load of a register at `slot`, if that is known. Says whether the register has
/// its caller's value back.
fn follow<T: Copy + PartialEq>(saved: &mut Option<T>, is_store: bool, slot: Option<T>) -> bool {
    if is_store {
        *saved = saved.or(slot);
        return false;
    }
    saved
        .take_if(|saved| slot.is_none_or(|slot| slot == *saved))
        .is_some()
}

/// The shape after an instruction. Nothing if that takes more off the stack than was put there.
fn after(mut shape: FrameShape, instruction: Instruction) -> Option<FrameShape> {
    // How far below the CFA an address is that lies so far above `sp`.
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
        // Go does so when it switches stacks.
        Instruction::Load {
            to: FRAME_POINTER, ..
        } => shape.has_frame_pointer = false,
        Instruction::SetsSp => shape.is_exact = false,
        // The return address is lost: the function never returns, or keeps it in another register.
        Instruction::Call(_) if shape.saved_link.is_none() => shape.is_exact = false,
        _ => {}
    }
    Some(shape)
}

struct Flow {
    address: u64,
    instructions: Vec<Instruction>,
    shapes: Vec<Option<FrameShape>>,
    /// At the deepest jump through a register: a `switch`, whose cases no direct jump leads to.
    at_switch: Option<FrameShape>,
    /// Unless so, the code is entered with a frame already made, as a function's cold part is.
    is_consistent: bool,
}

impl Flow {
    /// Gives a shape to all that can be reached from the instruction at `first`.
    fn follow(&mut self, first: usize, shape: FrameShape) {
        // Each entry says whether it follows a call. Those come last, as a call may never return.
        let mut pending = VecDeque::from([(first, shape, false)]);
        while let Some((index, shape, follows_call)) = pending.pop_front() {
            let Some(&instruction) = self.instructions.get(index) else {
                continue;
            };
            if let Some(known) = self.shapes[index] {
                self.is_consistent &= follows_call || known.depth == shape.depth;
                continue;
            }
            self.shapes[index] = Some(shape);
            let after = after(shape, instruction);
            self.is_consistent &= after.is_some();
            let after = after.unwrap_or_default();
            let index_of = |target: u64| (target.wrapping_sub(self.address) / 4) as usize;
            match instruction {
                Instruction::Call(_) => pending.push_back((index + 1, after, true)),
                Instruction::Jump(Some(to)) => pending.push_front((index_of(to), after, false)),
                Instruction::ConditionalJump(to) => {
                    pending.push_front((index + 1, after, false));
                    pending.push_front((index_of(to), after, false));
                }
                Instruction::Jump(None) => {
                    if self.at_switch.is_none_or(|it| it.depth < after.depth) {
                        self.at_switch = Some(after);
                    }
                }
                Instruction::Return => self.is_consistent &= !shape.is_exact || shape.depth == 0,
                Instruction::Trap => {}
                _ => pending.push_front((index + 1, after, false)),
            }
        }
    }
}

/// `code` is a function from its entry at `address` on.
pub fn frame_shapes(code: &[u8], address: u64) -> FrameShapes {
    let (addresses, instructions): (Vec<_>, Vec<_>) = decode_all(code, address).unzip();
    let mut flow = Flow {
        address,
        shapes: vec![None; instructions.len()],
        instructions,
        at_switch: None,
        is_consistent: true,
    };
    flow.follow(0, FrameShape::AT_ENTRY);
    for index in 0..flow.shapes.len() {
        if let (None, Some(shape)) = (flow.shapes[index], flow.at_switch) {
            flow.follow(index, shape);
        }
    }
    let end = address.saturating_add(code.len() as u64);
    let shapes = addresses.into_iter().zip(flow.shapes);
    FrameShapes::new(shapes, end, flow.is_consistent)
}
