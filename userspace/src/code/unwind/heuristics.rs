//! Unwinds x86 code that has no CFI, by stack scanning. `arm64.rs` has the heuristics for arm64.
//!
//! The return address is somewhere above the stack pointer, among stale ones from earlier calls. A
//! candidate is accepted only if the instruction before that address is a call that can reach this
//! function. An indirect call can reach anything, so then the next few frames must be consistent
//! too. Otherwise the stack is truncated: a false caller is worse than none.

use sysprof_abi::table as abi;

use super::frame::{Frame, UnwindError};
use super::rule::{CalleeSavedSlots, CompactRule, Rule};
use super::{CodeLocation, CodeLookup, UserStack};
use crate::arch::{FrameLayout, Registers};
use crate::code::address::{Address, ElfAddress};
use crate::code::image::{Call, Reachability};

/// How many words are scanned above the function's known frame size.
pub const MAX_SCANNED_WORDS: u64 = 256;
/// The lower scan limit for a candidate that follows an indirect call, and so is weaker evidence.
/// Code seldom pushes much more than its known frame size.
const MAX_SCANNED_WORDS_INDIRECT: u64 = 12;
/// Minimum and maximum number of further unwind steps that are taken to confirm a guessed caller.
const MIN_CONFIRMING_STEPS: usize = 3;
const MAX_CONFIRMING_STEPS: usize = 16;

/// Whether a guess that relies on an indirect call is confirmed by unwinding further.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookahead {
    Enabled,
    /// This step is itself part of such a confirmation.
    Disabled,
}

/// Decodes the call before a return address. `None` if there is none, or the code is unreadable.
pub fn call_before(code: &impl CodeLookup, return_address: u64) -> Option<Call> {
    match code.locate(Address::of_call(return_address))? {
        CodeLocation::File(file, call) => file.call_before(ElfAddress(call.0.wrapping_add(1))),
        CodeLocation::Unreadable => None,
    }
}

/// Returns whether the call before `return_address` can reach the function containing `callee`, or
/// `None` if no call precedes it.
pub fn reachability(
    code: &impl CodeLookup,
    return_address: u64,
    callee: Address,
) -> Option<Reachability> {
    let CodeLocation::File(caller, call) = code.locate(Address::of_call(return_address))? else {
        return Some(Reachability::Maybe);
    };
    let call = caller.call_before(ElfAddress(call.0.wrapping_add(1)))?;
    Some(match (call, code.locate(callee)) {
        (Call::Direct(entry), Some(CodeLocation::File(file, callee)))
            if file.is_same_file(caller) =>
        {
            caller.reaches(entry, Some(callee))
        }
        (Call::Direct(entry), _) => caller.reaches(entry, None),
        (Call::Import(name), Some(CodeLocation::File(file, callee))) => {
            file.import_reaches(&name, callee)
        }
        (Call::Import(_) | Call::Indirect | Call::StartsThread | Call::Sigreturn, _) => {
            Reachability::Maybe
        }
    })
}

pub fn may_reach(code: &impl CodeLookup, return_address: u64, callee: Address) -> bool {
    reachability(code, return_address, callee) >= Some(Reachability::Maybe)
}

/// Accepts `caller` if its call reaches `frame`'s function with at least `min_reach` certainty.
pub fn validate_caller(
    code: &impl CodeLookup,
    frame: &Frame,
    caller: Frame,
    min_reach: Reachability,
) -> Result<Frame, UnwindError> {
    let is_accepted = reachability(code, caller.registers.ip, frame.address()) >= Some(min_reach);
    is_accepted.then_some(caller).ok_or(UnwindError::NoCaller)
}

/// Infers a frame's layout by decoding its function's instructions.
pub fn frame_layout(code: &impl CodeLookup, frame: &Frame) -> FrameLayout {
    let Some(CodeLocation::File(file, within)) = code.locate(frame.address()) else {
        return FrameLayout::default();
    };
    file.frame_layout(within)
}

pub fn is_in_file(code: &impl CodeLookup, return_address: u64) -> bool {
    matches!(
        code.locate(Address::of_call(return_address)),
        Some(CodeLocation::File(..))
    )
}

impl UserStack<'_> {
    /// Guesses the caller of readable code that has no CFI.
    #[cold]
    pub(super) fn guess_caller(
        &self,
        code: &mut impl CodeLookup,
        frame: &Frame,
        lookahead: Lookahead,
    ) -> Result<Frame, UnwindError> {
        let stack = &self.copy;
        let Registers { ip, sp, bp, .. } = frame.registers;
        let has_lr = frame.registers.machine.has_link_register();
        // musl's signal trampoline has no CFI.
        if call_before(code, ip) == Some(Call::Sigreturn) {
            let signal = if has_lr {
                abi::Rule::LinkSignal
            } else {
                abi::Rule::Signal
            };
            // The handler has preserved the callee-saved registers.
            let mut rule = CompactRule::new(signal);
            rule.callee_saved = CalleeSavedSlots::NONE;
            return frame.caller(rule, stack);
        }
        if has_lr {
            return self.guess_by_layout(code, frame);
        }
        let callee = frame.address();
        let layout = frame_layout(code, frame);
        let lowest_slot = sp.wrapping_add(layout.depth);
        // `slot` is the stack address that holds the return address.
        let caller_at = |slot: u64| {
            let saved_bp = layout.saved_bp.map(|below| slot.wrapping_sub(below));
            frame.guessed_caller(slot.wrapping_add(stack.word_size), saved_bp, stack)
        };
        let by_frame_pointer =
            || frame.guessed_caller(bp.wrapping_add(2 * stack.word_size), Some(bp), stack);
        let is_bp_usable = bp != Registers::UNKNOWN && layout.has_frame_pointer;
        if layout.is_exact || is_bp_usable {
            let caller = if is_bp_usable {
                by_frame_pointer()
            } else {
                caller_at(lowest_slot)
            };
            match caller {
                Ok(caller) if may_reach(code, caller.registers.ip, callee) => return Ok(caller),
                Err(error @ UnwindError::Unreadable(address)) if stack.ends_before(address) => {
                    return Err(error);
                }
                _ => {}
            }
        }
        // The lowest slot that was rejected or unreadable. It may hold the true return address.
        let mut first_rejected = None;
        for index in 0..MAX_SCANNED_WORDS {
            let slot = lowest_slot.wrapping_add(index * stack.word_size);
            let Ok(caller) = caller_at(slot) else {
                first_rejected.get_or_insert(slot);
                break;
            };
            let candidate = caller.registers.ip;
            let is_accepted = match reachability(code, candidate, callee) {
                None => continue,
                Some(Reachability::Yes) => true,
                // Any pointer into JIT code looks like a return address.
                Some(Reachability::Maybe) if index > 0 && !is_in_file(code, candidate) => continue,
                Some(Reachability::Maybe)
                    if first_rejected.is_none() && index <= MAX_SCANNED_WORDS_INDIRECT =>
                {
                    lookahead == Lookahead::Disabled || self.is_confirmed(code, caller, None)
                }
                Some(Reachability::Maybe | Reachability::No) => false,
            };
            if is_accepted {
                return Ok(caller);
            }
            first_rejected.get_or_insert(slot);
        }
        // The function may have been jumped to with a frame already set up, like V8's builtins.
        let inherited = by_frame_pointer().ok().filter(|caller| {
            first_rejected.is_none_or(|slot| slot > bp)
                && may_reach(code, caller.registers.ip, callee)
        });
        let omitted_slot = first_rejected.filter(|&slot| stack.is_omitted(slot));
        inherited.ok_or(omitted_slot.map_or(UnwindError::NoCaller, UnwindError::Unreadable))
    }

    /// Guesses the caller of JIT code. JIT compilers keep frame pointers, but a trampoline between
    /// two compiled functions only aligns the stack.
    pub(super) fn guess_jit_caller(
        &self,
        code: &mut impl CodeLookup,
        frame: &Frame,
        lookahead: Lookahead,
    ) -> Result<Frame, UnwindError> {
        let stack = &self.copy;
        let Registers { sp, bp, .. } = frame.registers;
        let by_frame_pointer =
            frame.guessed_caller(bp.wrapping_add(2 * stack.word_size), Some(bp), stack);
        let is_plausible = match by_frame_pointer {
            Ok(framed) => may_reach(code, framed.registers.ip, frame.address()),
            Err(UnwindError::Unreadable(address)) => stack.ends_before(address),
            Err(_) => false,
        };
        // Calls align the stack, so the return address can be at `sp` only in an interrupted frame.
        let first_index = u64::from(!frame.is_interrupted);
        let last_index = if is_plausible {
            1
        } else {
            MAX_SCANNED_WORDS_INDIRECT
        };
        for index in first_index..=last_index {
            let slot = sp.wrapping_add(index * stack.word_size);
            let Some(candidate) = stack
                .read(slot)
                .filter(|_| slot != bp.wrapping_add(stack.word_size))
            else {
                break;
            };
            if !is_in_file(code, candidate) {
                continue;
            }
            let Some(reachability) = reachability(code, candidate, frame.address()) else {
                continue;
            };
            let caller = frame.guessed_caller(slot.wrapping_add(stack.word_size), None, stack)?;
            let candidate_bp = Some(bp).filter(|_| is_plausible);
            if reachability != Reachability::No
                && (lookahead == Lookahead::Disabled
                    || self.is_confirmed(code, caller, candidate_bp))
            {
                return Ok(caller);
            }
            break;
        }
        is_plausible
            .then_some(by_frame_pointer?)
            .ok_or(UnwindError::NoCaller)
    }

    /// Confirms a guessed `frame`: returns whether the next few unwind steps from it each find a
    /// call that can reach the callee.
    ///
    /// `candidate_bp` is the frame pointer of the competing guess, in which the function being
    /// unwound has a frame that extends to `candidate_bp`. That frame's locals may hold entire
    /// stale frames, so the check continues until it is past them.
    pub(super) fn is_confirmed(
        &self,
        code: &mut impl CodeLookup,
        mut frame: Frame,
        candidate_bp: Option<u64>,
    ) -> bool {
        let word_size = self.copy.word_size;
        for steps in 0..MAX_CONFIRMING_STEPS {
            let callee = frame;
            let Some(site) = code.site_at(callee.address()) else {
                return false;
            };
            let is_past_candidate = candidate_bp.is_none_or(|bp| callee.registers.sp > bp);
            if self.is_outermost(code, site.rule, &callee)
                || steps >= MIN_CONFIRMING_STEPS && is_past_candidate
            {
                return true;
            }
            match self.caller(code, site.rule, &frame, Lookahead::Disabled) {
                Ok(caller) => frame = caller,
                Err(UnwindError::Unreadable(address)) => {
                    return steps > 0 && self.copy.ends_before(address);
                }
                Err(_) => return false,
            }
            let Registers { ip, sp, .. } = frame.registers;
            if !frame.is_interrupted && !may_reach(code, ip, callee.address()) {
                return false;
            }
            // An unwind step through `candidate_bp` succeeds whichever function owns that frame
            // pointer, so it proves nothing. After such a step, the frame size must match too.
            let uses_candidate_bp =
                candidate_bp.is_some_and(|bp| bp.wrapping_add(2 * word_size) == sp);
            if uses_candidate_bp
                && site.rule.keeps_frame_pointer(word_size as u8)
                && reachability(code, ip, callee.address()) != Some(Reachability::Yes)
            {
                let depth = frame_layout(code, &callee).depth;
                if callee.registers.sp.wrapping_add(depth + word_size) != sp {
                    return false;
                }
            }
        }
        true
    }

    /// Returns whether a frame is its thread's entry function.
    #[inline]
    pub(super) fn is_outermost(&self, code: &impl CodeLookup, rule: Rule, frame: &Frame) -> bool {
        match rule {
            Rule::Outermost => true,
            Rule::NoCfi => call_before(code, frame.registers.ip) == Some(Call::StartsThread),
            _ => false,
        }
    }
}
