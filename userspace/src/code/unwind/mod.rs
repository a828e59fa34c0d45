//! Finds a sample's user frames from its registers, its copy of the stack and its frame-pointer
//! chain.
//!
//! Each step uses the unwind tables where the code has them, and the frame pointer where it has
//! none. Past the end of the copy, the chain that the kernel walked takes over for as long as the
//! functions on it keep frame pointers.

mod rule;
mod window;

pub use rule::Rule;
use rule::{Base, Stuck};
pub use window::Window;

use crate::arch::Registers;
use crate::code::address::Address;
use crate::code::image::{FrameTable, Row};
use crate::profile::StackEnd;

/// The most user frames in a stack.
pub const MAX_FRAMES: usize = 512;

/// Assembly with no rows has seldom pushed more words than this.
const MAX_PUSHED: u64 = 12;

/// An instruction that a sample has been in or returns to, for as long as its file is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SiteId(pub u32);

impl SiteId {
    #[inline]
    pub fn new(index: usize) -> Self {
        Self(index as u32)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What is known of an instruction.
#[derive(Clone, Copy)]
pub struct Site {
    pub id: SiteId,
    pub rule: Rule,
}

/// The code of the sampled process.
pub trait Code {
    /// Nothing if there is no code at the address.
    fn site(&mut self, address: Address) -> Option<Site>;
    /// Finds the sites that it takes no work to find.
    fn known_sites<'a>(&'a self) -> impl Fn(Address) -> Option<&'a Site>;
    /// The row of a [`Rule::Interpreted`].
    fn row(&self, number: u32) -> Option<(&FrameTable, &Row)>;
}

pub struct Stack<'a> {
    pub registers: Registers,
    pub window: Window<'a>,
    /// The instruction pointer, then the return addresses that the frame pointers led to.
    pub chain: &'a [u64],
    pub chain_is_cut: bool,
}

impl Stack<'_> {
    /// Appends the callers of `leaf`, the site at the instruction pointer, innermost first.
    pub fn unwind(&self, code: &mut impl Code, leaf: Rule, callers: &mut Vec<SiteId>) -> StackEnd {
        if leaf != Rule::Unlisted {
            return self.follow(code, leaf, callers);
        }
        // Hand-written code, such as `clone` and much of GMP, keeps no frame pointer either. A
        // guess at what it has pushed is believed only if tables lead from there to the very end.
        let guess = |code: &mut _, pushed: u64, callers: &mut Vec<SiteId>| {
            callers.clear();
            let rule = Rule::Plain {
                base: Base::Sp,
                offset: ((pushed + 1) * self.window.word) as i32,
                bp: 0,
                bx: 0,
            };
            self.follow(code, rule, callers) == StackEnd::Whole && callers.len() > 1
        };
        if guess(code, 0, callers) {
            return StackEnd::Whole;
        }
        callers.clear();
        let end = self.follow(code, leaf, callers);
        if !callers.is_empty() {
            return end;
        }
        if (1..=MAX_PUSHED).any(|pushed| guess(code, pushed, callers)) {
            return StackEnd::Whole;
        }
        callers.clear();
        end
    }

    fn follow(&self, code: &mut impl Code, mut rule: Rule, callers: &mut Vec<SiteId>) -> StackEnd {
        let (mut registers, window) = (self.registers, &self.window);
        loop {
            if window.word == 8 {
                rule = unwind_fast(code, rule, window, &mut registers, callers);
            }
            let mut was_interrupted = false;
            let step = match rule {
                Rule::Plain {
                    base,
                    offset,
                    bp,
                    bx,
                } => {
                    let base = match base {
                        Base::Sp => registers.sp,
                        Base::Bp => registers.bp,
                        Base::Bx => registers.bx,
                    };
                    let cfa = base.wrapping_add_signed(offset.into());
                    rule::step_to(cfa, (bp, bx), window, &mut registers)
                }
                Rule::Outermost => return StackEnd::Whole,
                Rule::Interpreted(number) => {
                    code.row(number).map_or(Err(Stuck::Lost), |(table, row)| {
                        was_interrupted = row.is_signal_frame;
                        rule::step_by_row(table, row, window, &mut registers)
                    })
                }
                // A null frame pointer ends a chain, but says nothing of code that keeps none.
                Rule::Unlisted | Rule::FramePointer if registers.bp == 0 => {
                    return StackEnd::Unknown;
                }
                Rule::Unlisted | Rule::FramePointer => {
                    let (cfa, word) = (
                        registers.bp.wrapping_add(2 * window.word),
                        window.word as i16,
                    );
                    rule::step_to(cfa, (-2 * word, 0), window, &mut registers)
                }
            };
            if let Err(stuck) = step {
                return self.go_on_by_chain(code, rule, registers.bp, stuck, callers);
            }
            let address = match was_interrupted {
                true => Address(registers.ip),
                false => Address::of_call(registers.ip),
            };
            let Some(site) = code.site(address) else {
                return dead_end(registers.ip);
            };
            if callers.len() + 1 == MAX_FRAMES {
                return StackEnd::TooDeep;
            }
            callers.push(site.id);
            rule = site.rule;
        }
    }

    /// Continues from a frame whose caller is not in the copy.
    #[cold]
    fn go_on_by_chain(
        &self,
        code: &mut impl Code,
        mut rule: Rule,
        bp: u64,
        stuck: Stuck,
        callers: &mut Vec<SiteId>,
    ) -> StackEnd {
        let otherwise = match stuck {
            Stuck::Unreadable(address) if self.window.ends_before(address) => StackEnd::PastWindow,
            _ => StackEnd::Broken,
        };
        let frames = std::iter::successors(Some(self.registers.bp), |&at| self.window.read(at));
        let place = frames.take(self.chain.len()).position(|frame| frame == bp);
        let rest = place
            .filter(|_| rule.keeps_frame_pointer())
            .map(|place| &self.chain[place + 1..]);
        let Some(rest) = rest.filter(|rest| !rest.is_empty()) else {
            return otherwise;
        };
        for &return_address in rest {
            // The link out of a function that keeps no frame pointer may skip any number of frames.
            let site = rule
                .keeps_frame_pointer()
                .then(|| code.site(Address::of_call(return_address)));
            let Some(Some(site)) = site else {
                break;
            };
            if callers.len() + 1 == MAX_FRAMES {
                return StackEnd::TooDeep;
            }
            callers.push(site.id);
            rule = site.rule;
        }
        match rule {
            Rule::Outermost => StackEnd::Whole,
            _ if self.chain_is_cut && callers.len() + 1 == MAX_FRAMES => StackEnd::TooDeep,
            _ if self.chain_is_cut => StackEnd::PastWindow,
            _ => StackEnd::Unknown,
        }
    }
}

/// How a stack ends whose next address is not of code.
fn dead_end(ip: u64) -> StackEnd {
    if ip == 0 {
        StackEnd::Unknown
    } else {
        StackEnd::Broken
    }
}

/// Takes 64-bit steps for as long as they are of the commonest kind, plainly sound and to a known
/// site, and returns the rule that stopped it. Most of the cost of unwinding is here.
#[inline(never)]
fn unwind_fast(
    code: &impl Code,
    first: Rule,
    &Window { base, words, .. }: &Window<'_>,
    registers: &mut Registers,
    callers: &mut Vec<SiteId>,
) -> Rule {
    // The rotation turns a misaligned offset, like one below the copy, into a huge index.
    let read = |offset: u64| {
        words
            .get(usize::try_from(offset.rotate_right(3)).ok()?)
            .copied()
    };
    let (known_site, mut rule) = (code.known_sites(), &first);
    // These two count from the copy's start.
    let (mut sp, mut bp) = (
        registers.sp.wrapping_sub(base),
        registers.bp.wrapping_sub(base),
    );
    let (mut locations, mut count) = ([SiteId(0); 48], 0);
    let room = locations.len().min(MAX_FRAMES - 1 - callers.len());
    while count < room
        && let &Rule::Plain {
            base: from @ (Base::Sp | Base::Bp),
            offset,
            bp: saved_bp,
            bx: saved_bx,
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
        (registers.ip, sp, rule) = (ip, cfa, &site.rule);
        locations[count] = site.id;
        count += 1;
    }
    callers.extend_from_slice(&locations[..count]);
    (registers.sp, registers.bp) = (sp.wrapping_add(base), bp.wrapping_add(base));
    *rule
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BASE: u64 = 0x7000;
    const FRAMED: Rule = Rule::Plain {
        base: Base::Bp,
        offset: 16,
        bp: -16,
        bx: 0,
    };
    const FRAMELESS: Rule = Rule::Plain {
        base: Base::Sp,
        offset: 8,
        bp: 0,
        bx: 0,
    };

    /// Function `n` is at `0x100 * (n + 1)` and has the `n`th rule.
    struct Functions(Vec<Site>);

    impl Code for Functions {
        fn site(&mut self, address: Address) -> Option<Site> {
            self.known_sites()(address).copied()
        }

        fn known_sites<'a>(&'a self) -> impl Fn(Address) -> Option<&'a Site> {
            |address| self.0.get((address.0 / 0x100).checked_sub(1)? as usize)
        }

        fn row(&self, _: u32) -> Option<(&FrameTable, &Row)> {
            None
        }
    }

    fn unwind(rules: &[Rule], bp: u64, words: &[u64], chain: &[u64]) -> (Vec<u64>, StackEnd) {
        let stack = Stack {
            registers: Registers {
                ip: 0x110,
                sp: BASE,
                bp,
                ..Registers::default()
            },
            window: Window {
                base: BASE,
                words,
                word: 8,
            },
            chain,
            chain_is_cut: false,
        };
        let mut callers = Vec::new();
        let sites = (0..).zip(rules).map(|(id, &rule)| Site {
            id: SiteId(id),
            rule,
        });
        let end = stack.unwind(&mut Functions(sites.collect()), rules[0], &mut callers);
        (callers.iter().map(|id| id.0.into()).collect(), end)
    }

    #[test]
    fn a_frameless_leaf_keeps_the_caller_that_the_chain_skips() {
        let rules = [FRAMELESS, FRAMED, Rule::Outermost];
        let found = unwind(&rules, BASE + 8, &[0x210, 0, 0x310], &[0x110, 0x310]);
        assert_eq!(found, (vec![1, 2], StackEnd::Whole));
    }

    #[test]
    fn a_call_at_the_very_end_of_a_function_belongs_to_it() {
        let rules = [FRAMELESS, Rule::Outermost, FRAMED];
        assert_eq!(unwind(&rules, 0, &[0x300], &[]), (vec![1], StackEnd::Whole));
    }

    #[test]
    fn generated_code_is_crossed_by_its_frame_pointer() {
        let rules = [Rule::FramePointer, FRAMELESS, Rule::Outermost];
        let found = unwind(&rules, BASE + 8, &[9, 0, 0x210, 0x310], &[]);
        assert_eq!(found, (vec![1, 2], StackEnd::Whole));
    }

    #[test]
    fn the_chain_takes_over_past_the_copy_until_a_function_keeps_no_frame_pointer() {
        let (words, chain) = ([BASE + 0x900, 0x210], [0x110, 0x210, 0x310, 0x410]);
        let found = unwind(
            &[FRAMED, FRAMED, FRAMED, Rule::Outermost],
            BASE,
            &words,
            &chain,
        );
        assert_eq!(found, (vec![1, 2, 3], StackEnd::Whole));
        let found = unwind(&[FRAMED, FRAMED, FRAMELESS, FRAMED], BASE, &words, &chain);
        assert_eq!(found, (vec![1, 2], StackEnd::Unknown));
        let found = unwind(&[FRAMED, FRAMELESS, FRAMED, FRAMED], BASE, &words, &chain);
        assert_eq!(found, (vec![1], StackEnd::PastWindow));
    }

    #[test]
    fn a_guess_about_assembly_must_lead_to_the_outermost_frame() {
        let rules = [Rule::Unlisted, FRAMELESS, Rule::Outermost];
        let found = unwind(&rules, 5, &[1, 2, 0x210, 0x310], &[]);
        assert_eq!(found, (vec![1, 2], StackEnd::Whole));
        assert_eq!(
            unwind(&rules, 5, &[1, 2, 0x210, 3], &[]),
            (vec![], StackEnd::Broken)
        );
    }

    #[test]
    fn a_stack_is_too_deep_only_when_a_frame_does_not_fit() {
        for (depth, end) in [(512, StackEnd::Whole), (513, StackEnd::TooDeep)] {
            let mut words = vec![0x110; depth - 2];
            words.push(0x210);
            let found = unwind(&[FRAMELESS, Rule::Outermost], 0, &words, &[]);
            assert_eq!((found.0.len() + 1, found.1), (MAX_FRAMES, end));
        }
    }

    proptest! {
        #[test]
        fn garbage_ends_within_the_limit(
            bp in prop_oneof![BASE..BASE + 200, any::<u64>()],
            words in prop::collection::vec(prop_oneof![0x100..0x500u64, BASE..BASE + 200, any::<u64>()], 0..30),
        ) {
            let rules = [Rule::Unlisted, FRAMED, FRAMELESS, Rule::FramePointer];
            prop_assert!(unwind(&rules, bp, &words, &words).0.len() < MAX_FRAMES);
        }
    }
}
