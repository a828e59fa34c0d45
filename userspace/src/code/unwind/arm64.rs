//! Unwinding on arm64, where a call leaves its return address in the link register (LR). Registers
//! have their x86 names: `bp` is x29, and `bx` holds LR. `abi::Rule::Link` is the arm64 unwind
//! rule.
//!
//! ```text
//!  CFA ->  | the caller's frame |
//!          | locals             |    GCC and Go put these above the record, LLVM below it
//!          | return address     |    the frame record, which a leaf need not have
//!   bp ->  | saved bp           |
//!   sp ->  | locals             |
//! ```
//!
//! So a frame pointer gives the caller's `ip` and `bp`, but not its `sp`. After such a step `sp` is
//! only a lower bound, until a later frame pointer and frame size give it exactly.

use sysprof_abi::table as abi;

use super::chain::called_function;
use super::frame::{Frame, UnwindError};
use super::heuristics::{
    Lookahead, MAX_SCANNED_WORDS, frame_layout, is_in_file, may_reach, reachability,
    validate_caller,
};
use super::rule::CompactRule;
use super::{CodeLocation, CodeLookup, UserStack};
use crate::arch::Registers;
use crate::code::image::Reachability;

const FRAME_RECORD_BYTES: u64 = 16;

impl UserStack<'_> {
    /// Follows the frame record at `bp`. `below_cfa` is its distance below the CFA, if known.
    fn caller_by_frame_record(
        &self,
        frame: &Frame,
        below_cfa: Option<u64>,
    ) -> Result<Frame, UnwindError> {
        let offset = below_cfa.unwrap_or(FRAME_RECORD_BYTES).try_into();
        let offset = offset
            .ok()
            .filter(|&it: &u32| it > 8)
            .ok_or(UnwindError::NoCaller)?;
        let caller = frame.caller(
            CompactRule::with_frame_record(true, offset, offset - 8),
            &self.copy,
        )?;
        Ok(Frame {
            is_sp_inexact: below_cfa.is_none(),
            ..caller
        })
    }

    /// Returns the caller of a function that hasn't saved LR yet, but may have moved `sp`.
    fn caller_by_lr(&self, frame: &Frame) -> Result<Frame, UnwindError> {
        Ok(Frame {
            is_sp_inexact: true,
            ..frame.caller(CompactRule::leaf(0), &self.copy)?
        })
    }

    #[inline]
    pub(super) fn caller_arm64(
        &self,
        code: &mut impl CodeLookup,
        rule: CompactRule,
        frame: &Frame,
        lookahead: Lookahead,
    ) -> Result<Frame, UnwindError> {
        let Registers { sp, bp, .. } = frame.registers;
        let abi::Rule::Link {
            is_from_bp,
            offset,
            saved_at,
            saves_bp,
        } = rule.row.rule()
        else {
            return frame.caller(rule, &self.copy);
        };
        if is_from_bp && bp == Registers::UNKNOWN {
            return self.guess_by_layout(code, frame);
        }
        let cfa = if is_from_bp { bp } else { sp }.wrapping_add(offset.into());
        let bp_slot = saves_bp.then(|| cfa.wrapping_sub(u64::from(saved_at) + 8));
        if frame.is_sp_inexact && !is_from_bp && bp_slot != Some(bp) {
            let layout = frame_layout(code, frame);
            if layout.has_frame_pointer {
                let caller = self.caller_by_frame_record(frame, layout.saved_bp)?;
                return validate_caller(code, frame, caller, Reachability::Maybe);
            }
            // If `sp` is too low, the value read as the return address is one of the callee's
            // locals, and may be a stale return address.
            let caller = frame.caller(rule, &self.copy)?;
            let is_accepted = match reachability(code, caller.registers.ip, frame.address()) {
                Some(Reachability::Yes) => true,
                Some(Reachability::Maybe) => {
                    lookahead == Lookahead::Disabled || self.is_confirmed(code, caller, None)
                }
                Some(Reachability::No) | None => false,
            };
            return is_accepted.then_some(caller).ok_or(UnwindError::NoCaller);
        }
        let is_lr_unknown = frame.is_interrupted && frame.registers.bx == Registers::UNKNOWN;
        // `caller_of_leaf` confirms its result by unwinding further (lookahead), so it must not run
        // during a lookahead: forged signal frames could make the two recurse.
        if saved_at == 0 && is_lr_unknown && lookahead == Lookahead::Enabled {
            return self
                .caller_of_leaf(code, rule, frame, cfa)
                .ok_or(UnwindError::NoCaller);
        }
        frame.caller(rule, &self.copy)
    }

    /// Finds the caller of a leaf whose LR is unknown, as for a blocked thread read from `/proc`.
    ///
    /// The caller's own return address is on the stack, and the direct call before it identifies
    /// the caller. A candidate is accepted if it calls the leaf from exactly one call site, if
    /// unwinding from that call site yields that return address, and if the next frames are
    /// consistent too.
    #[cold]
    fn caller_of_leaf(
        &self,
        code: &mut impl CodeLookup,
        rule: CompactRule,
        leaf: &Frame,
        cfa: u64,
    ) -> Option<Frame> {
        for index in 0..MAX_SCANNED_WORDS {
            let candidate = self
                .copy
                .strip_pac(self.copy.read(cfa.wrapping_add(8 * index))?);
            let Some(entry) = called_function(code, candidate) else {
                continue;
            };
            let Some(CodeLocation::File(file, in_file)) = code.locate(entry) else {
                continue;
            };
            let mut callers = Vec::new();
            for after_call in file.return_addresses(in_file) {
                let mut leaf = *leaf;
                leaf.registers.bx = after_call.0.wrapping_add(entry.0.wrapping_sub(in_file.0));
                let caller = leaf.caller(rule, &self.copy).ok()?;
                callers.extend(validate_caller(code, &leaf, caller, Reachability::Yes));
            }
            callers.retain(|caller| {
                let rule = code.site_at(caller.address()).map(|site| site.rule);
                let outer =
                    rule.and_then(|it| self.caller(code, it, caller, Lookahead::Disabled).ok());
                outer.is_some_and(|it| it.registers.ip == candidate)
            });
            match callers[..] {
                [] => {}
                [caller] => return self.is_confirmed(code, caller, None).then_some(caller),
                _ => return None,
            }
        }
        None
    }

    /// Guesses the caller of readable code that has no CFI, from its decoded frame layout.
    #[cold]
    pub(super) fn guess_by_layout(
        &self,
        code: &impl CodeLookup,
        frame: &Frame,
    ) -> Result<Frame, UnwindError> {
        let Registers { sp, bp, .. } = frame.registers;
        let layout = frame_layout(code, frame);
        if layout.has_frame_pointer && bp != Registers::UNKNOWN {
            let caller = self.caller_by_frame_record(frame, layout.saved_bp)?;
            return validate_caller(code, frame, caller, Reachability::Maybe);
        }
        if layout.is_exact && !frame.is_sp_inexact {
            let cfa = sp.wrapping_add(layout.depth);
            // Registers may be saved anywhere in the frame: restore them, then unwind as a leaf.
            let mut leaf = *frame;
            if let Some(below) = layout.saved_lr {
                leaf.registers.bx = self.copy.try_read(cfa.wrapping_add_signed(-below))?;
            }
            if let Some(below) = layout.saved_bp {
                let saved = self.copy.read(cfa.wrapping_sub(below));
                leaf.registers.bp = saved.unwrap_or(Registers::UNKNOWN);
            }
            let depth = layout.depth.try_into().map_err(|_| UnwindError::NoCaller)?;
            let caller = leaf.caller(CompactRule::leaf(depth), &self.copy)?;
            return validate_caller(code, frame, caller, Reachability::Maybe);
        }
        let by_lr = self.caller_by_lr(frame);
        if let Ok(caller) = by_lr.and_then(|it| validate_caller(code, frame, it, Reachability::Yes))
        {
            return Ok(caller);
        }
        // A function that makes a call without saving LR was jumped to with its frame set up, as
        // cold parts and V8's builtins are. In any other function, `bp` may be an ancestor's.
        let inherits_frame = !frame.is_interrupted && layout.saved_lr.is_none();
        let min_reach = if inherits_frame {
            Reachability::Maybe
        } else {
            Reachability::Yes
        };
        validate_caller(
            code,
            frame,
            self.caller_by_frame_record(frame, None)?,
            min_reach,
        )
    }

    /// Guesses the caller of JIT code, relying on JIT compilers to write frame records.
    #[cold]
    pub(super) fn guess_by_frame_record(
        &self,
        code: &impl CodeLookup,
        frame: &Frame,
    ) -> Result<Frame, UnwindError> {
        let by_frame_record = self.caller_by_frame_record(frame, None);
        // Any call from this code would have left LR pointing into it. So if LR points into a file
        // and differs from the record at `bp`, this function is a leaf, and the frame record
        // belongs to a caller.
        if let Ok(caller) = self.caller_by_lr(frame)
            && is_in_file(code, caller.registers.ip)
            && may_reach(code, caller.registers.ip, frame.address())
            && !by_frame_record.is_ok_and(|it| it.registers.ip == caller.registers.ip)
        {
            return Ok(caller);
        }
        validate_caller(code, frame, by_frame_record?, Reachability::Maybe)
    }
}
