//! Computes the stack frame layout at each instruction of a function without CFI, by following its
//! control flow from the entry point.

use std::collections::VecDeque;

use super::frame_layout::{FrameLayout, FrameLayouts};

#[derive(Clone, Copy)]
pub enum Successor {
    Next,
    /// The next instruction, if the call returns.
    AfterCall,
    Jump(u64),
    NextOrJump(u64),
    /// A jump through a register or memory, as in a `switch`.
    IndirectJump,
    Nowhere,
}

/// An instruction's effect on control flow and on the stack frame.
pub trait FrameInstruction {
    fn address(&self) -> u64;

    fn successor(&self) -> Successor;

    /// Returns the layout after this instruction, or `None` if it pops more than was pushed.
    fn layout_after(&self, before: FrameLayout) -> Option<FrameLayout>;

    /// Returns whether the ABI allows this instruction at a stack depth of `depth` bytes.
    fn allows_depth(&self, depth: u64) -> bool;
}

struct LayoutPropagator<'a, I> {
    instructions: &'a [I],
    layouts: Vec<Option<FrameLayout>>,
    /// The layout at the deepest indirect jump. It is applied to `switch` cases, which no direct
    /// jump leads to.
    at_switch: Option<FrameLayout>,
    /// Whether all paths agree with each other and with the ABI. If not, the code pushes in a loop
    /// or is entered with a frame already set up, like a function's cold part.
    is_consistent: bool,
}

impl<I: FrameInstruction> LayoutPropagator<'_, I> {
    /// Propagates a layout to every instruction reachable from index `start`.
    fn propagate(&mut self, start: usize, layout: FrameLayout) {
        // Instructions after a call are visited last, since the call may never return.
        let mut pending = VecDeque::from([(start, layout, false)]);
        while let Some((index, layout, follows_call)) = pending.pop_front() {
            let Some(instruction) = self.instructions.get(index) else {
                continue;
            };
            if let Some(known) = self.layouts[index] {
                self.is_consistent &= follows_call || known.depth == layout.depth;
                continue;
            }
            self.layouts[index] = Some(layout);
            let after = instruction.layout_after(layout);
            let obeys_abi = !layout.is_exact || instruction.allows_depth(layout.depth);
            self.is_consistent &= after.is_some() && obeys_abi;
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

/// Computes a function's frame layouts. `instructions` run from its entry point to `end`.
pub fn compute_layouts<I: FrameInstruction>(instructions: &[I], end: u64) -> FrameLayouts {
    let mut flow = LayoutPropagator {
        instructions,
        layouts: vec![None; instructions.len()],
        at_switch: None,
        is_consistent: true,
    };
    flow.propagate(0, FrameLayout::AT_ENTRY);
    for index in 0..instructions.len() {
        if let (None, Some(layout)) = (flow.layouts[index], flow.at_switch) {
            flow.propagate(index, layout);
        }
    }
    let addresses = instructions.iter().map(I::address);
    FrameLayouts::new(addresses.zip(flow.layouts), end, flow.is_consistent)
}
