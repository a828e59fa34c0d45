//! Gives a sample's user frames their place in the profile's tree of stacks.

use super::places::ProcessCode;
use crate::address::Address;
use crate::event::RawSample;
use crate::profile::{EMPTY_STACK, LocationId, StackEnd, StackId, TRUNCATED, UNKNOWN};
use crate::unwind::{Code, Rule, Stack, Window};

/// The callers in a thread's last stack. The next one mostly has the same outer frames, which then
/// need no lookup.
#[derive(Default)]
pub struct Trail {
    /// Innermost first: locations if the stack was unwound, else return addresses.
    keys: Vec<u64>,
    /// Outermost first, starting with the root: the stack that ends at each.
    stacks: Vec<StackId>,
    is_unwound: bool,
}

impl Trail {
    /// How many of the outermost `keys` are as last time; forgets the stacks of the others.
    #[inline(always)]
    fn rewind(&mut self, root: StackId, keys: &[u64], is_unwound: bool) -> usize {
        if self.stacks.first() != Some(&root) || self.is_unwound != is_unwound {
            self.keys.clear();
            self.stacks.clear();
            self.stacks.push(root);
            self.is_unwound = is_unwound;
        }
        if self.keys == keys {
            return keys.len();
        }
        let pairs = self.keys.iter().rev().zip(keys.iter().rev());
        let shared = pairs.take_while(|(old, new)| old == new).count();
        self.stacks.truncate(shared + 1);
        self.keys.clear();
        self.keys.extend_from_slice(keys);
        shared
    }

    /// The stack of the callers that the unwinder found.
    fn of_locations(
        &mut self,
        code: &mut ProcessCode<'_>,
        is_cut: bool,
        callers: &[u64],
    ) -> StackId {
        let shared = self.rewind(root(code, is_cut), callers, true);
        let (mut stack, builder) = (self.stacks[shared], &mut code.places.builder);
        let inwards = callers[..callers.len() - shared].iter().rev();
        self.stacks.extend(inwards.map(|&location| {
            stack = builder.stack(stack, location as LocationId);
            stack
        }));
        self.stacks[callers.len()]
    }

    /// The stack of a frame-pointer chain, or nothing if one of its addresses is not of code.
    #[inline(always)]
    fn of_chain(
        &mut self,
        code: &mut ProcessCode<'_>,
        is_cut: bool,
        chain: &[u64],
    ) -> Option<StackId> {
        let mut done = self.rewind(root(code, is_cut), chain, false);
        if done < chain.len() {
            self.stacks.resize(chain.len() + 1, EMPTY_STACK);
        }
        while done < chain.len() {
            let Some(site) = code.site(Address::of_call(chain[chain.len() - 1 - done])) else {
                self.stacks.clear();
                return None;
            };
            let stack = code.places.builder.stack(self.stacks[done], site.location);
            done += 1;
            self.stacks[done] = stack;
            done += code.retrace(
                stack,
                &chain[..chain.len() - done],
                &mut self.stacks[done + 1..],
            );
        }
        Some(self.stacks[done])
    }
}

#[inline]
fn root(code: &mut ProcessCode<'_>, is_cut: bool) -> StackId {
    if !is_cut {
        return EMPTY_STACK;
    }
    let label = code.places.label(TRUNCATED);
    code.places.builder.stack(EMPTY_STACK, label)
}

/// The user part of a sample's stack. `callers` is scratch space.
#[inline]
pub fn user_stack(
    code: &mut ProcessCode<'_>,
    trail: &mut Trail,
    callers: &mut Vec<u64>,
    sample: &RawSample,
    (chain, words): (&[u64], &[u64]),
) -> (StackId, StackEnd) {
    let Some(ip) = sample.registers.map(|it| it.ip).or(chain.first().copied()) else {
        return (EMPTY_STACK, StackEnd::NoUserStack);
    };
    let (leaf, rule) = match code.site(Address(ip)) {
        Some(site) => (site.location, site.rule),
        // During `exec` the registers are still those of the program that is gone.
        None if sample.in_kernel => return (EMPTY_STACK, StackEnd::NoUserStack),
        None => (code.places.label(UNKNOWN), Rule::FramePointer),
    };
    let (parent, end) = if let Some(registers) = sample.registers {
        let window = Window {
            base: sample.stack_base,
            words,
            word: if registers.is_32_bit { 4 } else { 8 },
        };
        let stack = Stack {
            registers,
            window,
            chain,
            chain_is_cut: sample.chain_is_cut,
        };
        callers.clear();
        let end = stack.unwind(code, rule, callers);
        let is_cut = matches!(end, StackEnd::TooDeep | StackEnd::PastWindow);
        (trail.of_locations(code, is_cut, callers), end)
    } else if let Some(stack) = trail.of_chain(code, sample.chain_is_cut, &chain[1..]) {
        match sample.chain_is_cut {
            true => (stack, StackEnd::TooDeep),
            false => (stack, StackEnd::Unknown),
        }
    } else {
        // Code that uses `bp` for something else sent the walk through data: from the first
        // address that is not code, all are noise.
        let is_code = |address: &&u64| code.site(Address::of_call(**address)).is_some();
        let sound = chain[1..].iter().take_while(is_code).count();
        let stack = trail.of_chain(code, false, &chain[1..=sound]);
        (stack.unwrap_or(EMPTY_STACK), StackEnd::Unknown)
    };
    (code.places.builder.stack(parent, leaf), end)
}
