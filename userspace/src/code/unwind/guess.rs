//! Unwinds x86 code that has no CFI, by stack scanning. `arm64.rs` has the heuristics for arm64.
//!
//! The return address is somewhere above the stack pointer, among stale ones from earlier calls. A
//! word is accepted only if the call before it can reach this function. An indirect call can reach
//! anything, so then the next few frames must be consistent too. Otherwise the stack is truncated:
//! a false caller is worse than none.

use sysprof_abi::table as abi;

use super::frame::{Frame, Stuck};
use super::rule::{CompactRule, Rule};
use super::{Code, Located, Stack};
use crate::arch::{FrameShape, Registers};
use crate::code::address::{Address, ElfAddress};
use crate::code::image::{Call, Reach};

/// How many words are scanned above the function's known frame size.
pub const MAX_SEARCHED_WORDS: u64 = 256;
/// The same limit for an indirect call. Code seldom pushes more than its known frame size.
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
pub fn call_before(code: &impl Code, return_address: u64) -> Option<Call> {
    match code.locate(Address::of_call(return_address))? {
        Located::File(file, call) => file.call_before(ElfAddress(call.0.wrapping_add(1))),
        Located::Unreadable => None,
    }
}

/// Returns whether the call before `return_address` can reach the function containing `callee`, or
/// `None` if no call precedes it.
pub fn reach(code: &impl Code, return_address: u64, callee: Address) -> Option<Reach> {
    let Located::File(caller, call) = code.locate(Address::of_call(return_address))? else {
        return Some(Reach::Maybe);
    };
    let call = caller.call_before(ElfAddress(call.0.wrapping_add(1)))?;
    Some(match (call, code.locate(callee)) {
        (Call::Direct(entry), Some(Located::File(file, callee)))
            if file.is_of_same_file(caller) =>
        {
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

pub fn may_reach(code: &impl Code, return_address: u64, callee: Address) -> bool {
    reach(code, return_address, callee) >= Some(Reach::Maybe)
}

/// Accepts `caller` if its call reaches `frame`'s function with at least this certainty.
pub fn checked(
    code: &impl Code,
    frame: &Frame,
    caller: Frame,
    least: Reach,
) -> Result<Frame, Stuck> {
    let is_believed = reach(code, caller.registers.ip, frame.address()) >= Some(least);
    is_believed.then_some(caller).ok_or(Stuck::Lost)
}

/// Infers a frame's layout by decoding its function's instructions.
pub fn frame_shape(code: &impl Code, frame: &Frame) -> FrameShape {
    let Some(Located::File(file, within)) = code.locate(frame.address()) else {
        return FrameShape::default();
    };
    file.frame_shape(within)
}

pub fn is_in_file(code: &impl Code, return_address: u64) -> bool {
    matches!(
        code.locate(Address::of_call(return_address)),
        Some(Located::File(..))
    )
}

impl Stack<'_> {
    /// Guesses the caller of readable code that has no CFI.
    #[cold]
    pub(super) fn guess(
        &self,
        code: &mut impl Code,
        frame: &Frame,
        lookahead: Lookahead,
    ) -> Result<Frame, Stuck> {
        let window = &self.window;
        let Registers { ip, sp, bp, .. } = frame.registers;
        let has_link = frame.registers.machine.has_link_register();
        // musl's signal trampoline has no CFI.
        if call_before(code, ip) == Some(Call::Sigreturn) {
            let signal = if has_link {
                abi::Rule::LinkSignal
            } else {
                abi::Rule::Signal
            };
            return frame.caller(CompactRule::new(signal), window);
        }
        if has_link {
            return self.guess_by_shape(code, frame);
        }
        let callee = frame.address();
        let shape = frame_shape(code, frame);
        let least = sp.wrapping_add(shape.depth);
        // `slot` is where the return address is.
        let caller_at = |slot: u64| {
            let saved_bp = shape.saved_bp.map(|below| slot.wrapping_sub(below));
            frame.guessed_caller(slot.wrapping_add(window.word), saved_bp, window)
        };
        let by_frame_pointer =
            || frame.guessed_caller(bp.wrapping_add(2 * window.word), Some(bp), window);
        let is_bp_usable = bp != Registers::UNKNOWN && shape.has_frame_pointer;
        if shape.is_exact || is_bp_usable {
            let caller = if is_bp_usable {
                by_frame_pointer()
            } else {
                caller_at(least)
            };
            match caller {
                Ok(caller) if may_reach(code, caller.registers.ip, callee) => return Ok(caller),
                Err(stuck @ Stuck::Unreadable(address)) if window.ends_before(address) => {
                    return Err(stuck);
                }
                _ => {}
            }
        }
        // The lowest slot that was rejected or unreadable. It may hold the true return address.
        let mut passed = None;
        for index in 0..MAX_SEARCHED_WORDS {
            let slot = least.wrapping_add(index * window.word);
            let Ok(caller) = caller_at(slot) else {
                passed.get_or_insert(slot);
                break;
            };
            let word = caller.registers.ip;
            let is_believed = match reach(code, word, callee) {
                None => continue,
                Some(Reach::Yes) => true,
                // Any pointer into JIT code looks like a return address.
                Some(Reach::Maybe) if index > 0 && !is_in_file(code, word) => continue,
                Some(Reach::Maybe) if passed.is_none() && index <= MAX_PUSHED_WORDS => {
                    lookahead == Lookahead::Skipped || self.is_confirmed(code, caller, None)
                }
                Some(Reach::Maybe | Reach::No) => false,
            };
            if is_believed {
                return Ok(caller);
            }
            passed.get_or_insert(slot);
        }
        // A function may also be jumped to with its frame already set up, as V8's builtins are.
        let inherited = by_frame_pointer().ok().filter(|caller| {
            passed.is_none_or(|slot| slot > bp) && may_reach(code, caller.registers.ip, callee)
        });
        let in_gap = passed.filter(|&slot| window.is_in_gap(slot));
        inherited.ok_or(in_gap.map_or(Stuck::Lost, Stuck::Unreadable))
    }

    /// Guesses the caller of JIT code. JIT compilers keep frame pointers, but a trampoline between
    /// two compiled functions only aligns the stack.
    pub(super) fn guess_generated(
        &self,
        code: &mut impl Code,
        frame: &Frame,
        lookahead: Lookahead,
    ) -> Result<Frame, Stuck> {
        let window = &self.window;
        let Registers { sp, bp, .. } = frame.registers;
        let by_frame_pointer =
            frame.guessed_caller(bp.wrapping_add(2 * window.word), Some(bp), window);
        let is_plausible = match by_frame_pointer {
            Ok(framed) => may_reach(code, framed.registers.ip, frame.address()),
            Err(Stuck::Unreadable(address)) => window.ends_before(address),
            Err(_) => false,
        };
        // Only an interrupted function can have its return address at `sp`: calls align the stack.
        let first = u64::from(!frame.is_interrupted);
        let last = if is_plausible { 1 } else { MAX_PUSHED_WORDS };
        for index in first..=last {
            let slot = sp.wrapping_add(index * window.word);
            let Some(word) = window
                .read(slot)
                .filter(|_| slot != bp.wrapping_add(window.word))
            else {
                break;
            };
            if !is_in_file(code, word) {
                continue;
            }
            let Some(reach) = reach(code, word, frame.address()) else {
                continue;
            };
            let caller = frame.guessed_caller(slot.wrapping_add(window.word), None, window)?;
            let rival = Some(bp).filter(|_| is_plausible);
            if reach != Reach::No
                && (lookahead == Lookahead::Skipped || self.is_confirmed(code, caller, rival))
            {
                return Ok(caller);
            }
            break;
        }
        is_plausible.then_some(by_frame_pointer?).ok_or(Stuck::Lost)
    }

    /// Returns whether each of the next few frames, from `frame` outwards, is called by its caller.
    ///
    /// `rival_bp` is a frame pointer that may belong to the function being unwound. That function's
    /// locals may hold entire stale frames, so the check continues until it is past them.
    pub(super) fn is_confirmed(
        &self,
        code: &mut impl Code,
        mut frame: Frame,
        rival: Option<u64>,
    ) -> bool {
        let word = self.window.word;
        for steps in 0..MAX_CONFIRMING_STEPS {
            let callee = frame;
            let Some(site) = code.site(callee.address()) else {
                return false;
            };
            let is_past_rival = rival.is_none_or(|bp| callee.registers.sp > bp);
            if self.is_outermost(code, site.rule, &callee)
                || steps >= MIN_CONFIRMING_STEPS && is_past_rival
            {
                return true;
            }
            match self.caller(code, site.rule, &frame, Lookahead::Skipped) {
                Ok(caller) => frame = caller,
                Err(Stuck::Unreadable(address)) => {
                    return steps > 0 && self.window.ends_before(address);
                }
                Err(_) => return false,
            }
            let Registers { ip, sp, .. } = frame.registers;
            if !frame.is_interrupted && !may_reach(code, ip, callee.address()) {
                return false;
            }
            // This step takes `rival_bp` as its own frame pointer. That always succeeds for a
            // function with a frame pointer, so the frame size must match too.
            let claims_rival = rival.is_some_and(|bp| bp.wrapping_add(2 * word) == sp);
            if claims_rival
                && site.rule.keeps_frame_pointer(word as u8)
                && reach(code, ip, callee.address()) != Some(Reach::Yes)
            {
                let depth = frame_shape(code, &callee).depth;
                if callee.registers.sp.wrapping_add(depth + word) != sp {
                    return false;
                }
            }
        }
        true
    }

    /// Returns whether a frame is its thread's entry function.
    #[inline]
    pub(super) fn is_outermost(&self, code: &impl Code, rule: Rule, frame: &Frame) -> bool {
        match rule {
            Rule::Outermost => true,
            Rule::Unlisted => call_before(code, frame.registers.ip) == Some(Call::StartsThread),
            _ => false,
        }
    }
}
