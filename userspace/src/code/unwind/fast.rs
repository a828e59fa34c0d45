//! The inner loop of x86-64 unwinding, which handles nearly all frames and takes most of the time.
//!
//! It applies rules as the general loop does, but skips that loop's checks and its file lookups.
//! That makes a frame ten times cheaper: see "Fast paths" in `docs/benchmarks.md`.

use sysprof_abi::table::{self as abi, Base, Step};

use super::rule::Rule;
use super::{CodeLookup, MAX_FRAMES, SiteId, StackCopy};
use crate::arch::Registers;
use crate::code::address::Address;

/// Frames are buffered on the stack, this many at a time, so the loop never checks a capacity.
const BATCH: usize = 48;

/// Unwinds while each rule is a [`Rule::Compact`] and each caller is in the address cache. Appends
/// the callers' site IDs (instruction IDs), and returns the rule of the last frame reached.
#[inline(never)]
pub fn unwind_fast(
    code: &impl CodeLookup,
    first_rule: Rule,
    &StackCopy { base, words, .. }: &StackCopy<'_>,
    registers: &mut Registers,
    callers: &mut Vec<SiteId>,
) -> Rule {
    // A misaligned address (by the rotation) or one below the stack copy gives a huge index.
    let read = |address: u64| {
        let index = usize::try_from(address.wrapping_sub(base).rotate_right(3)).ok()?;
        words.get(index).copied()
    };
    let known_site = code.cached_sites();
    let mut rule = &first_rule;
    let Registers { ip, sp, bp, bx, .. } = *registers;
    let mut frame = abi::Frame { ip, sp, bp, bx };
    let mut sites = [SiteId(0); BATCH];
    let mut count = 0;
    let capacity = BATCH.min((MAX_FRAMES - 1).saturating_sub(callers.len()));
    while count < capacity
        && let &Rule::Compact(compact) = rule
        // This test lets the compiler drop the stepper's other cases.
        && let abi::Rule::Offset { base: Base::Sp | Base::Bp, .. } = compact.row.rule()
        && let Step::Caller(caller) = compact.row.step(&frame, read)
        && let Some(site) = known_site(Address::of_call(caller.ip))
    {
        (frame.sp, frame.bp, frame.bx) = (caller.sp, caller.bp, caller.bx);
        registers.ip = caller.ip;
        rule = &site.rule;
        sites[count] = site.id;
        count += 1;
    }
    callers.extend_from_slice(&sites[..count]);
    (registers.sp, registers.bp, registers.bx) = (frame.sp, frame.bp, frame.bx);
    *rule
}
