//! Continues unwinding along the frame-pointer chain (the return addresses that the kernel
//! collected by following `bp`) when the caller's frame isn't in the sample's stack copy, because
//! it is above the copy or on another stack.

use sysprof_abi::table as abi;

use super::frame::{Frame, UnwindError};
use super::heuristics::{call_before, frame_layout, may_reach};
use super::{CodeLocation, CodeLookup, MAX_FRAMES, Rule, SiteId, UserStack};
use crate::code::address::Address;
use crate::code::image::Call;
use crate::profile::UnwindStatus;

impl UserStack<'_> {
    /// Appends the chain's frames beyond `frame`, for as long as each function keeps a frame
    /// pointer.
    #[cold]
    pub(super) fn continue_by_chain(
        &self,
        code: &mut impl CodeLookup,
        mut rule: Rule,
        mut frame: Frame,
        error: UnwindError,
        callers: &mut Vec<SiteId>,
    ) -> UnwindStatus {
        let frame_pointers =
            std::iter::successors(Some(self.registers.bp), |&at| self.copy.read(at));
        let position =
            (frame_pointers.take(self.chain.len())).position(|bp| bp == frame.registers.bp);
        let rest = position.map_or(&[][..], |position| &self.chain[position + 1..]);
        let before = callers.len();
        let mut rest = rest.iter().copied().peekable();
        while let Some(&return_address) = rest.peek() {
            let address = if rule == Rule::OnOtherStack {
                // The chain skips this function's caller. But the next return address follows a
                // call to that caller, so the call's target identifies it.
                frame.is_interrupted = true;
                called_function(code, return_address)
            } else {
                let is_caller = is_next_in_chain(code, rule, &frame, return_address);
                rest.next();
                frame.is_interrupted = false;
                frame.registers.ip = return_address;
                is_caller.then(|| frame.address())
            };
            let Some(site) = address.and_then(|address| code.site_at(address)) else {
                break;
            };
            if callers.len() + 1 >= MAX_FRAMES {
                return UnwindStatus::TooDeep;
            }
            callers.push(site.id);
            // The rule at a function's entry doesn't show the frame that its prologue sets up.
            rule = if frame.is_interrupted {
                Rule::with_frame_pointer()
            } else {
                site.rule
            };
        }
        let is_past_copy =
            matches!(error, UnwindError::Unreadable(at) if self.copy.ends_before(at));
        if callers.len() == before {
            if is_past_copy {
                UnwindStatus::PastStackCopy
            } else {
                UnwindStatus::Broken
            }
        } else if self.is_outermost(code, rule, &frame) {
            UnwindStatus::Complete
        } else if !self.fp_chain_truncated {
            UnwindStatus::Unknown
        } else if callers.len() + 1 == MAX_FRAMES {
            UnwindStatus::TooDeep
        } else {
            UnwindStatus::PastStackCopy
        }
    }
}

/// Returns whether the chain's next return address is the one that `frame` returns to. If the
/// frame's function has no frame pointer, the chain may skip any number of frames here.
fn is_next_in_chain(
    code: &impl CodeLookup,
    rule: Rule,
    frame: &Frame,
    return_address: u64,
) -> bool {
    match rule {
        Rule::FramePointer => may_reach(code, return_address, frame.address()),
        Rule::NoCfi | Rule::CgoCall(_) => {
            frame_layout(code, frame).has_frame_pointer
                && may_reach(code, return_address, frame.address())
        }
        // GCC's arm64 CFI is relative to `sp` even in a function with a frame pointer.
        Rule::Compact(compact) => match compact.row.rule() {
            abi::Rule::Link {
                is_from_bp,
                saves_bp,
                ..
            } => saves_bp && (is_from_bp || frame_layout(code, frame).has_frame_pointer),
            _ => rule.keeps_frame_pointer(frame.registers.machine.word_size()),
        },
        _ => false,
    }
}

/// Returns the target of the direct call that precedes a return address.
pub fn called_function(code: &impl CodeLookup, return_address: u64) -> Option<Address> {
    let call = Address::of_call(return_address);
    match (call_before(code, return_address)?, code.locate(call)?) {
        (Call::Direct(entry), CodeLocation::File(_, in_file)) => Some(Address(
            call.0.wrapping_sub(in_file.0).wrapping_add(entry.0),
        )),
        _ => None,
    }
}
