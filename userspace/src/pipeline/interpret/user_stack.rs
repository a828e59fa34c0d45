//! Gives a sample's user frames their place in the profile's tree of stacks.

use super::places::ProcessCode;
use crate::code::address::Address;
use crate::code::unwind::{Code, Rule, Stack, Window};
use crate::pipeline::event::RawSample;
use crate::profile::{Builder, EMPTY_STACK, LocationId, StackEnd, StackId, TRUNCATED, UNKNOWN};

/// The callers in a thread's last stack. The next one mostly has the same outer frames, which then
/// need no lookup.
#[derive(Default)]
pub struct Trail {
    /// Innermost first: locations if the stack was unwound, else return addresses.
    keys: Vec<u64>,
    /// Outermost first, starting with the root: a depth, and the stack that is so deep. Up to the
    /// next of these, each frame adds one to the stack's number.
    runs: Vec<(usize, StackId)>,
    is_unwound: bool,
}

impl Trail {
    /// The stack of `keys`, if they are as last time.
    #[inline(always)]
    fn again(&self, root: StackId, keys: &[u64], is_unwound: bool) -> Option<StackId> {
        let (&(depth, stack), is_alike) = (self.runs.last()?, self.is_alike(root, is_unwound));
        (is_alike && self.keys == keys).then(|| stack.after(keys.len() - depth))
    }

    #[inline(always)]
    fn is_alike(&self, root: StackId, is_unwound: bool) -> bool {
        self.runs.first() == Some(&(0, root)) && self.is_unwound == is_unwound
    }

    /// Takes `keys` for the last ones, and returns how many of the outermost are unchanged.
    fn rewind(&mut self, root: StackId, keys: &[u64], is_unwound: bool) -> usize {
        if !self.is_alike(root, is_unwound) {
            self.keys.clear();
            self.runs.clear();
            self.runs.push((0, root));
            self.is_unwound = is_unwound;
        }
        let pairs = self.keys.iter().rev().zip(keys.iter().rev());
        let shared = pairs.take_while(|(old, new)| old == new).count();
        while self.runs.pop_if(|&mut (depth, _)| depth > shared).is_some() {}
        self.keys.clear();
        self.keys.extend_from_slice(keys);
        shared
    }

    /// Adds the frames that [`Self::rewind`] found changed, and returns the stack of all.
    fn descend(&mut self, builder: &mut Builder, mut locations: &[u64]) -> StackId {
        let (depth, stack) = self.runs[self.runs.len() - 1];
        let mut stack = stack.after(self.keys.len() - locations.len() - depth);
        while let [inner @ .., outermost] = locations {
            stack = builder.stack(stack, LocationId(*outermost as u32));
            self.runs.push((self.keys.len() - inner.len(), stack));
            let followed = builder.follow(stack, inner);
            stack = stack.after(followed);
            locations = &inner[..inner.len() - followed];
        }
        stack
    }

    /// The stack of the callers that the unwinder found.
    fn of_locations(
        &mut self,
        code: &mut ProcessCode<'_>,
        is_cut: bool,
        callers: &[u64],
    ) -> StackId {
        let root = root(code, is_cut);
        self.again(root, callers, true).unwrap_or_else(|| {
            let shared = self.rewind(root, callers, true);
            self.descend(&mut code.places.builder, &callers[..callers.len() - shared])
        })
    }

    /// The stack of a frame-pointer chain, and whether that was sound to its end.
    #[inline(never)]
    fn of_chain(
        &mut self,
        code: &mut ProcessCode<'_>,
        root: StackId,
        chain: &[u64],
        callers: &mut Vec<u64>,
    ) -> (StackId, bool) {
        let changed = chain.len() - self.rewind(root, chain, false);
        code.calls(&chain[..changed], callers);
        if callers.len() == changed {
            return (self.descend(&mut code.places.builder, callers), true);
        }
        // Code that uses `bp` for something else sent the walk through data: from the first
        // address that is not code, all are noise.
        self.runs.clear();
        self.rewind(EMPTY_STACK, &chain[..callers.len()], false);
        (self.descend(&mut code.places.builder, callers), false)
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
    } else {
        let root = root(code, sample.chain_is_cut);
        let (stack, is_sound) = match trail.again(root, &chain[1..], false) {
            Some(stack) => (stack, true),
            None => trail.of_chain(code, root, &chain[1..], callers),
        };
        match sample.chain_is_cut && is_sound {
            true => (stack, StackEnd::TooDeep),
            false => (stack, StackEnd::Unknown),
        }
    };
    (code.places.builder.stack(parent, leaf), end)
}
