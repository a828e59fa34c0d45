//! The loop that takes nearly all steps. Most of the cost of unwinding is here.

use super::rule::{Base, Rule};
use super::{Code, MAX_FRAMES, SiteId, Window};
use crate::arch::Registers;
use crate::code::address::Address;

/// Frames are gathered on the stack, this many at a time, so the loop never checks a capacity.
const BATCH: usize = 48;

/// Takes 64-bit steps for as long as they are of the commonest kind, plainly sound and to a known
/// site, and returns the rule that stopped it. Each step is the one that `Frame::step_to` takes.
#[inline(never)]
pub fn unwind_fast(
    code: &impl Code,
    first: Rule,
    &Window { base, words, .. }: &Window<'_>,
    registers: &mut Registers,
    callers: &mut Vec<SiteId>,
) -> Rule {
    // The rotation turns a misaligned offset, like one below the copy, into a huge index.
    let read = |offset: u64| {
        let index = usize::try_from(offset.rotate_right(3)).ok()?;
        words.get(index).copied()
    };
    let known_site = code.known_sites();
    let mut rule = &first;
    // These two count from the copy's start, which saves a subtraction for each read.
    let mut sp = registers.sp.wrapping_sub(base);
    let mut bp = registers.bp.wrapping_sub(base);
    let mut sites = [SiteId(0); BATCH];
    let mut count = 0;
    let room = BATCH.min((MAX_FRAMES - 1).saturating_sub(callers.len()));
    while count < room
        && let &Rule::Plain {
            base: from @ (Base::Sp | Base::Bp),
            offset,
            bp: saved_bp,
            bx: saved_bx,
            ..
        } = rule
        && let cfa = if from == Base::Sp { sp } else { bp }.wrapping_add_signed(offset.into())
        && cfa > sp
        && let Some(ip) = read(cfa.wrapping_sub(8))
        && let Some(site) = known_site(Address::of_call(ip))
    {
        if saved_bp != 0
            && let Some(value) = read(cfa.wrapping_add_signed(saved_bp.into()))
        {
            bp = value.wrapping_sub(base);
        }
        if saved_bx != 0
            && let Some(value) = read(cfa.wrapping_add_signed(saved_bx.into()))
        {
            registers.bx = value;
        }
        registers.ip = ip;
        sp = cfa;
        rule = &site.rule;
        sites[count] = site.id;
        count += 1;
    }
    callers.extend_from_slice(&sites[..count]);
    registers.sp = sp.wrapping_add(base);
    registers.bp = bp.wrapping_add(base);
    *rule
}
