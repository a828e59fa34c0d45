//! Unwinds x86 code that has no CFI, by stack scanning. `arm64.rs` has the heuristics for arm64.
//!
//! The return address is somewhere above the stack pointer, among stale ones from earlier calls. A
//! candidate is accepted only if the instruction before that address is a call that can reach this
//! function. An indirect call can reach anything, so then the next few frames must be consistent
//! too. Otherwise the stack is truncated: a false caller is worse than none.

use sysprof_abi::table as abi;

use super::frame::{Frame, UnwindError};
use super::rule::{CompactRule, Rule};
use super::{CodeLookup, Located, UserStack};
use crate::arch::{FrameLayout, Registers};
use crate::code::address::{Address, ElfAddress};
use crate::code::image::{Call, Reach};

/// How many words are scanned above the function's known frame size.
pub const MAX_SCANNED_WORDS: u64 = 256;
/// The lower scan limit for a candidate that follows an indirect call, and so is weaker evidence.
/// Code seldom pushes much more than its known frame size.
const MAX_PUSHED_WORDS: u64 = 12;
/// Minimum and maximum number of further unwind steps that confirm a guess.
const MIN_CONFIRMING_STEPS: usize = 3;
const MAX_CONFIRMING_STEPS: usize = 16;

/// Whether a guess that relies on an indirect call is confirmed by unwinding further.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookahead {
    Wanted,
    /// This step is itself part of such a confirmation.
    Skipped,
}

/// Decodes the call before a return address. `None` if there is none, or the code is unreadable.
pub fn call_before(code: &impl CodeLookup, return_address: u64) -> Option<Call> {
    match code.locate(Address::of_call(return_address))? {
        Located::File(file, call) => file.call_before(ElfAddress(call.0.wrapping_add(1))),
        Located::Unreadable => None,
    }
}

/// Returns whether the call before `return_address` can reach the function containing `callee`, or
/// `None` if no call precedes it.
pub fn reach(code: &impl CodeLookup, return_address: u64, callee: Address) -> Option<Reach> {
    let Located::File(caller, call) = code.locate(Address::of_call(return_address))? else {
        return Some(Reach::Maybe);
    };
    let call = caller.call_before(ElfAddress(call.0.wrapping_add(1)))?;
    Some(match (call, code.locate(callee)) {
        (Call::Direct(entry), Some(Located::File(file, callee))) if file.is_same_file(caller) => {
            caller.reaches(entry, Some(callee))
        }
        (Call::Direct(entry), _) => caller.reaches(entry, None),
        (Call::Import(name), Some(Located::File(file, callee))) => {
            file.import_reaches(&name, callee)
        }
        (Call::Import(_) | Call::Indirect | Call::StartsThread | Call::Sigreturn, _) => {
            Reach::Maybe
        }
    })
}

pub fn may_reach(code: &impl CodeLookup, return_address: u64, callee: Address) -> bool {
    reach(code, return_address, callee) >= Some(Reach::Maybe)
}

/// Accepts `caller` if its call reaches `frame`'s function with a certainty of at least
/// `min_reach`.
pub fn checked(
    code: &impl CodeLookup,
    frame: &Frame,
    caller: Frame,
    min_reach: Reach,
) -> Result<Frame, UnwindError> {
    let is_accepted = reach(code, caller.registers.ip, frame.address()) >= Some(min_reach);
    is_accepted.then_some(caller).ok_or(UnwindError::NoCaller)
}

/// Infers a frame's layout by decoding its function's instructions.
pub fn frame_layout(code: &impl CodeLookup, frame: &Frame) -> FrameLayout {
    let Some(Located::File(file, within)) = code.locate(frame.address()) else {
        return FrameLayout::default();
    };
    file.frame_layout(within)
}

pub fn is_in_file(code: &impl CodeLookup, return_address: u64) -> bool {
    matches!(
        code.locate(Address::of_call(return_address)),
        Some(Located::File(..))
    )
}

impl UserStack<'_> {
    /// Guesses the caller of readable code that has no CFI.
    #[cold]
    pub(super) fn guess(
        &self,
        code: &mut impl CodeLookup,
        frame: &Frame,
        lookahead: Lookahead,
    ) -> Result<Frame, UnwindError> {
        let stack = &self.copy;
        let Registers { ip, sp, bp, .. } = frame.registers;
        let has_link = frame.registers.machine.has_link_register();
        // musl's signal trampoline has no CFI.
        if call_before(code, ip) == Some(Call::Sigreturn) {
            let signal = if has_link {
                abi::Rule::LinkSignal
            } else {
                abi::Rule::Signal
            };
            return frame.caller(CompactRule::new(signal), stack);
        }
        if has_link {
            return self.guess_by_layout(code, frame);
        }
        let callee = frame.address();
        let layout = frame_layout(code, frame);
        let lowest_slot = sp.wrapping_add(layout.depth);
        // `slot` is the stack address that holds the return address.
        let caller_at = |slot: u64| {
            let saved_bp = layout.saved_bp.map(|below| slot.wrapping_sub(below));
            frame.guessed_caller(slot.wrapping_add(stack.word), saved_bp, stack)
        };
        let by_frame_pointer =
            || frame.guessed_caller(bp.wrapping_add(2 * stack.word), Some(bp), stack);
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
            let slot = lowest_slot.wrapping_add(index * stack.word);
            let Ok(caller) = caller_at(slot) else {
                first_rejected.get_or_insert(slot);
                break;
            };
            let word = caller.registers.ip;
            let is_accepted = match reach(code, word, callee) {
                None => continue,
                Some(Reach::Yes) => true,
                // Any pointer into JIT code looks like a return address.
                Some(Reach::Maybe) if index > 0 && !is_in_file(code, word) => continue,
                Some(Reach::Maybe) if first_rejected.is_none() && index <= MAX_PUSHED_WORDS => {
                    lookahead == Lookahead::Skipped || self.is_confirmed(code, caller, None)
                }
                Some(Reach::Maybe | Reach::No) => false,
            };
            if is_accepted {
                return Ok(caller);
            }
            first_rejected.get_or_insert(slot);
        }
        // A function may also be jumped to with its frame already set up, as V8's builtins are.
        let inherited = by_frame_pointer().ok().filter(|caller| {
            first_rejected.is_none_or(|slot| slot > bp)
                && may_reach(code, caller.registers.ip, callee)
        });
        let in_gap = first_rejected.filter(|&slot| stack.is_in_gap(slot));
        inherited.ok_or(in_gap.map_or(UnwindError::NoCaller, UnwindError::Unreadable))
    }

    /// Guesses the caller of JIT code. JIT compilers keep frame pointers, but a trampoline between
    /// two compiled functions only aligns the stack.
    pub(super) fn guess_jit(
        &self,
        code: &mut impl CodeLookup,
        frame: &Frame,
        lookahead: Lookahead,
    ) -> Result<Frame, UnwindError> {
        let stack = &self.copy;
        let Registers { sp, bp, .. } = frame.registers;
        let by_frame_pointer =
            frame.guessed_caller(bp.wrapping_add(2 * stack.word), Some(bp), stack);
        let is_plausible = match by_frame_pointer {
            Ok(framed) => may_reach(code, framed.registers.ip, frame.address()),
            Err(UnwindError::Unreadable(address)) => stack.ends_before(address),
            Err(_) => false,
        };
        // Only an interrupted function can have its return address at `sp`: calls align the stack.
        let first = u64::from(!frame.is_interrupted);
        let last = if is_plausible { 1 } else { MAX_PUSHED_WORDS };
        for index in first..=last {
            let slot = sp.wrapping_add(index * stack.word);
            let Some(word) = stack
                .read(slot)
                .filter(|_| slot != bp.wrapping_add(stack.word))
            else {
                break;
            };
            if !is_in_file(code, word) {
                continue;
            }
            let Some(reach) = reach(code, word, frame.address()) else {
                continue;
            };
            let caller = frame.guessed_caller(slot.wrapping_add(stack.word), None, stack)?;
            let rival_bp = Some(bp).filter(|_| is_plausible);
            if reach != Reach::No
                && (lookahead == Lookahead::Skipped || self.is_confirmed(code, caller, rival_bp))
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
        rival_bp: Option<u64>,
    ) -> bool {
        let word = self.copy.word;
        for steps in 0..MAX_CONFIRMING_STEPS {
            let callee = frame;
            let Some(site) = code.site(callee.address()) else {
                return false;
            };
            let is_past_rival = rival_bp.is_none_or(|bp| callee.registers.sp > bp);
            if self.is_outermost(code, site.rule, &callee)
                || steps >= MIN_CONFIRMING_STEPS && is_past_rival
            {
                return true;
            }
            match self.caller(code, site.rule, &frame, Lookahead::Skipped) {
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
            // Unwinding through `candidate_bp` succeeds whichever function it belongs to, so it
            // proves nothing. If this step did so, also require the frame size to match.
            let claims_rival = rival_bp.is_some_and(|bp| bp.wrapping_add(2 * word) == sp);
            if claims_rival
                && site.rule.keeps_frame_pointer(word as u8)
                && reach(code, ip, callee.address()) != Some(Reach::Yes)
            {
                let depth = frame_layout(code, &callee).depth;
                if callee.registers.sp.wrapping_add(depth + word) != sp {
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
