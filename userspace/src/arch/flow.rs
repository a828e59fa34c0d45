//! Follows a function's instructions from its entry along every branch, to give each its frame.

use std::collections::VecDeque;

use super::frame_shape::{FrameShape, FrameShapes};

/// Where execution goes after an instruction.
#[derive(Clone, Copy)]
pub enum Successor {
    Next,
    /// To the next, if the call returns.
    AfterCall,
    Jump(u64),
    NextOrJump(u64),
    /// Through a register or memory, as a `switch` does.
    IndirectJump,
    Nowhere,
}

/// An instruction, as far as it bears on the frame.
pub trait FrameInstruction {
    fn address(&self) -> u64;

    fn successor(&self) -> Successor;

    /// The shape after it. Nothing if it takes more off the stack than was put there.
    fn after(&self, before: FrameShape) -> Option<FrameShape>;

    /// Whether the ABI lets it run with so many bytes on the stack.
    fn allows_depth(&self, depth: u64) -> bool;
}

struct Flow<'a, I> {
    instructions: &'a [I],
    shapes: Vec<Option<FrameShape>>,
    /// At the deepest indirect jump. No direct jump leads to the cases of a `switch`.
    at_switch: Option<FrameShape>,
    /// The paths agree with each other and with the ABI. If not, the code is entered with a frame
    /// already made, as a function's cold part is, or pushes in a loop.
    is_consistent: bool,
}

impl<I: FrameInstruction> Flow<'_, I> {
    /// Gives a shape to all that can be reached from the instruction at `first`.
    fn follow(&mut self, first: usize, shape: FrameShape) {
        // Each entry says whether it follows a call. Those come last, as a call may never return.
        let mut pending = VecDeque::from([(first, shape, false)]);
        while let Some((index, shape, follows_call)) = pending.pop_front() {
            let Some(instruction) = self.instructions.get(index) else {
                continue;
            };
            if let Some(known) = self.shapes[index] {
                self.is_consistent &= follows_call || known.depth == shape.depth;
                continue;
            }
            self.shapes[index] = Some(shape);
            let after = instruction.after(shape);
            let keeps_abi = !shape.is_exact || instruction.allows_depth(shape.depth);
            self.is_consistent &= after.is_some() && keeps_abi;
            let after = after.unwrap_or_default();
            let successor = instruction.successor();
            match successor {
                Successor::Next | Successor::NextOrJump(_) => {
                    pending.push_front((index + 1, after, false));
                }
                Successor::AfterCall => pending.push_back((index + 1, after, true)),
                Successor::IndirectJump => {
                    if self.at_switch.is_none_or(|it| it.depth < after.depth) {
                        self.at_switch = Some(after);
                    }
                }
                Successor::Jump(_) | Successor::Nowhere => {}
            }
            if let Successor::Jump(target) | Successor::NextOrJump(target) = successor
                && let Ok(index) = self.instructions.binary_search_by_key(&target, I::address)
            {
                pending.push_front((index, after, false));
            }
        }
    }
}

/// `instructions` are a function from its entry up to `end`.
pub fn follow<I: FrameInstruction>(instructions: &[I], end: u64) -> FrameShapes {
    let mut flow = Flow {
        instructions,
        shapes: vec![None; instructions.len()],
        at_switch: None,
        is_consistent: true,
    };
    flow.follow(0, FrameShape::AT_ENTRY);
    for index in 0..instructions.len() {
        if let (None, Some(shape)) = (flow.shapes[index], flow.at_switch) {
            flow.follow(index, shape);
        }
    }
    let addresses = instructions.iter().map(I::address);
    FrameShapes::new(addresses.zip(flow.shapes), end, flow.is_consistent)
}
