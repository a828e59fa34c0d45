//! Steps on arm64, where a call leaves its return address in the link register.
//!
//! ```text
//!  CFA ->  | the caller's frame |
//!          | locals             |    GCC and Go put these above the record, LLVM below it
//!          | return address     |    the frame record, which a leaf need not have
//!   bp ->  | saved bp           |
//!   sp ->  | locals             |
//! ```
//!
//! So a frame pointer gives the caller's `ip` and `bp`, but not its `sp`. After such a step `sp` is in
//! doubt, until a frame's own pointer has shown where that frame ends.

use super::chain::called_function;
use super::frame::{Frame, Stuck};
use super::guess::{Lookahead, MAX_SEARCHED_WORDS, frame_shape, is_in_file, may_reach, reach};
use super::rule::Link;
use super::{Code, Located, Stack};
use crate::arch::Registers;
use crate::code::image::Reach;

const RECORD_BYTES: u64 = 16;

impl Stack<'_> {
    /// The caller of a frame, given the CFA and the addresses of what the frame has saved.
    #[inline]
    fn linked_caller(
        &self,
        frame: &Frame,
        cfa: u64,
        link_slot: Option<u64>,
        bp_slot: Option<u64>,
    ) -> Result<Frame, Stuck> {
        let Registers { sp, bp, bx, .. } = frame.registers;
        let return_address = match link_slot {
            // Only an interrupted frame may be empty, so no two steps stay in place.
            _ if cfa < sp || cfa == sp && !frame.is_interrupted => return Err(Stuck::Lost),
            Some(slot) => self.window.need(slot)?,
            None if frame.is_interrupted && bx != Registers::UNKNOWN => bx,
            _ => return Err(Stuck::Lost),
        };
        let saved = |slot| self.window.read(slot).unwrap_or(Registers::UNKNOWN);
        Ok(Frame {
            registers: Registers {
                ip: self.window.unsigned(return_address),
                sp: cfa,
                bp: bp_slot.map_or(bp, saved),
                bx: Registers::UNKNOWN,
                ..frame.registers
            },
            others: frame.others.map(|it| it.map(|_| Registers::UNKNOWN)),
            is_interrupted: false,
            is_bp_in_doubt: false,
            is_sp_in_doubt: false,
        })
    }

    /// The caller by the record at `bp`, which lies `below_cfa` if that is known.
    fn caller_by_record(&self, frame: &Frame, below_cfa: Option<u64>) -> Result<Frame, Stuck> {
        let bp = frame.registers.bp;
        let cfa = bp.checked_add(below_cfa.unwrap_or(RECORD_BYTES));
        let link_slot = bp.wrapping_add(8);
        let caller =
            self.linked_caller(frame, cfa.ok_or(Stuck::Lost)?, Some(link_slot), Some(bp))?;
        Ok(Frame {
            is_sp_in_doubt: below_cfa.is_none(),
            ..caller
        })
    }

    /// The caller of a function that has yet to save the link register, and may have moved `sp`.
    fn caller_by_register(&self, frame: &Frame) -> Result<Frame, Stuck> {
        Ok(Frame {
            is_sp_in_doubt: true,
            ..self.linked_caller(frame, frame.registers.sp, None, None)?
        })
    }

    #[inline]
    pub(super) fn step_by_link(
        &self,
        code: &mut impl Code,
        link: Link,
        frame: &Frame,
        lookahead: Lookahead,
    ) -> Result<Frame, Stuck> {
        let Registers { sp, bp, .. } = frame.registers;
        if link.is_from_bp && bp == Registers::UNKNOWN {
            return self.guess_by_shape(code, frame);
        }
        let cfa = if link.is_from_bp { bp } else { sp }.wrapping_add(link.offset.into());
        let link_slot = (link.saved_at != 0).then(|| cfa.wrapping_sub(link.saved_at.into()));
        let bp_slot = (link_slot.filter(|_| link.saves_bp)).map(|slot| slot.wrapping_sub(8));
        if frame.is_sp_in_doubt && !link.is_from_bp && bp_slot != Some(bp) {
            let shape = frame_shape(code, frame);
            if shape.has_frame_pointer {
                let caller = self.caller_by_record(frame, shape.saved_bp)?;
                return checked(code, frame, caller, Reach::Maybe);
            }
            // If `sp` is too low, the word is one of the callee's locals, and may be a stale address.
            let caller = self.linked_caller(frame, cfa, link_slot, bp_slot)?;
            let is_believed = match reach(code, caller.registers.ip, frame.address()) {
                Some(Reach::Yes) => true,
                Some(Reach::Maybe) => {
                    lookahead == Lookahead::Skipped || self.is_confirmed(code, caller, None)
                }
                Some(Reach::No) | None => false,
            };
            return is_believed.then_some(caller).ok_or(Stuck::Lost);
        }
        let lacks_link = frame.is_interrupted && frame.registers.bx == Registers::UNKNOWN;
        // The search looks ahead itself, and a forged signal frame could lead it back here.
        if link_slot.is_none() && lacks_link && lookahead == Lookahead::Wanted {
            return self.caller_of_leaf(code, frame, cfa).ok_or(Stuck::Lost);
        }
        self.linked_caller(frame, cfa, link_slot, bp_slot)
    }

    /// The caller of a leaf whose link register is not known, as for a thread that `/proc` tells of.
    ///
    /// The caller's own return address is on the stack, after a call that names the caller. That is
    /// believed if the function so named calls the leaf at just one place, if its frame there holds
    /// that very address, and if the frames beyond fit too.
    #[cold]
    fn caller_of_leaf(&self, code: &mut impl Code, leaf: &Frame, cfa: u64) -> Option<Frame> {
        for index in 0..MAX_SEARCHED_WORDS {
            let word = self
                .window
                .unsigned(self.window.read(cfa.wrapping_add(8 * index))?);
            let Some(entry) = called_function(code, word) else {
                continue;
            };
            let Some(Located::File(file, in_file)) = code.locate(entry) else {
                continue;
            };
            let mut callers = Vec::new();
            for after_call in file.return_addresses(in_file) {
                let mut leaf = *leaf;
                leaf.registers.bx = after_call.0.wrapping_add(entry.0.wrapping_sub(in_file.0));
                let caller = self.linked_caller(&leaf, cfa, None, None).ok()?;
                callers.extend(checked(code, &leaf, caller, Reach::Yes));
            }
            callers.retain(|caller| {
                let mut outer = *caller;
                let rule = code.site(caller.address()).map(|site| site.rule);
                rule.is_some_and(|it| self.step(code, it, &mut outer, Lookahead::Skipped).is_ok())
                    && outer.registers.ip == word
            });
            match callers[..] {
                [] => {}
                [caller] => return self.is_confirmed(code, caller, None).then_some(caller),
                _ => return None,
            }
        }
        None
    }

    /// A step out of a file's code, by what its instructions show.
    #[cold]
    pub(super) fn guess_by_shape(&self, code: &impl Code, frame: &Frame) -> Result<Frame, Stuck> {
        let Registers { sp, bp, .. } = frame.registers;
        let shape = frame_shape(code, frame);
        if shape.has_frame_pointer && bp != Registers::UNKNOWN {
            let caller = self.caller_by_record(frame, shape.saved_bp)?;
            return checked(code, frame, caller, Reach::Maybe);
        }
        if shape.is_exact && !frame.is_sp_in_doubt {
            let cfa = sp.wrapping_add(shape.depth);
            let link_slot = shape
                .saved_link
                .map(|below| cfa.wrapping_add_signed(-below));
            let bp_slot = shape.saved_bp.map(|below| cfa.wrapping_sub(below));
            let caller = self.linked_caller(frame, cfa, link_slot, bp_slot)?;
            return checked(code, frame, caller, Reach::Maybe);
        }
        let by_register = self.caller_by_register(frame);
        if let Ok(caller) = by_register.and_then(|it| checked(code, frame, it, Reach::Yes)) {
            return Ok(caller);
        }
        // A function that calls without saving its return address was jumped to with its frame made,
        // as a cold part and V8's builtins are. For any other, `bp` may be an ancestor's.
        let has_inherited = !frame.is_interrupted && shape.saved_link.is_none();
        let least = if has_inherited {
            Reach::Maybe
        } else {
            Reach::Yes
        };
        checked(code, frame, self.caller_by_record(frame, None)?, least)
    }

    /// A step out of code that cannot be read. Compilers of such code keep frame records.
    #[cold]
    pub(super) fn guess_by_record(&self, code: &impl Code, frame: &Frame) -> Result<Frame, Stuck> {
        let by_record = self.caller_by_record(frame, None);
        // Any call that this code has made has left the link register pointing into it. So if that
        // points into a file, and is not in the record at `bp`, the record is a caller's.
        if let Ok(caller) = self.caller_by_register(frame)
            && is_in_file(code, caller.registers.ip)
            && may_reach(code, caller.registers.ip, frame.address())
            && !by_record.is_ok_and(|it| it.registers.ip == caller.registers.ip)
        {
            return Ok(caller);
        }
        checked(code, frame, by_record?, Reach::Maybe)
    }
}

/// `caller`, if its call leads to `frame`'s function with at least this certainty.
fn checked(code: &impl Code, frame: &Frame, caller: Frame, least: Reach) -> Result<Frame, Stuck> {
    let is_believed = reach(code, caller.registers.ip, frame.address()) >= Some(least);
    is_believed.then_some(caller).ok_or(Stuck::Lost)
}
