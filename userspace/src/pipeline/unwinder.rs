//! Finds a sample's user frames: a raw sample and an address space in, sites of the
//! [`CodeCache`] out. It knows nothing of any profile.
//!
//! A thread's next stack mostly has the same outer frames as its last. Those are only counted, so
//! that neither this stage nor the next looks them up again.

use super::event::RawSample;
use super::tracker::{AddressSpace, Content, Process};
use crate::code::address::Address;
use crate::code::address_cache::SpaceVersion;
use crate::code::cache::CodeCache;
use crate::code::image::{FrameTable, Row};
use crate::code::unwind::{Code, Rule, Site, SiteId, Stack, Window};
use crate::profile::StackEnd;

/// A sample's user frames.
pub struct UserFrames<'a> {
    /// Nothing if no known code is at the instruction pointer.
    pub leaf: Option<SiteId>,
    /// The callers inside the shared ones, innermost first.
    pub callers: &'a [SiteId],
    /// How many of the outermost callers are those of the thread's last frames.
    pub shared: usize,
    pub end: StackEnd,
}

impl UserFrames<'_> {
    /// Whether frames are missing at the outer end for lack of room.
    #[inline]
    pub fn is_truncated(&self) -> bool {
        matches!(self.end, StackEnd::TooDeep | StackEnd::PastWindow)
    }
}

/// The callers in a thread's last frames, innermost first. At most one of the lists is in use.
#[derive(Default)]
pub struct LastCallers {
    /// If they came as a chain.
    addresses: Vec<u64>,
    /// If they were unwound from a copy.
    sites: Vec<SiteId>,
    is_truncated: bool,
}

impl LastCallers {
    /// A truncated stack has another root, and so shares nothing with a whole one.
    #[inline]
    fn set_truncated(&mut self, is_truncated: bool) {
        if self.is_truncated != is_truncated {
            self.is_truncated = is_truncated;
            self.addresses.clear();
            self.sites.clear();
        }
    }
}

/// Makes `new` the `last` list, and returns how many entries at their ends were the same.
#[inline]
fn replace_counting_shared<T: Copy + PartialEq>(last: &mut Vec<T>, new: &[T]) -> usize {
    // This is the usual case, and one comparison of memory.
    if last == new {
        return new.len();
    }
    let pairs = last.iter().rev().zip(new.iter().rev());
    let shared = pairs.take_while(|(old, new)| old == new).count();
    last.clear();
    last.extend_from_slice(new);
    shared
}

#[derive(Default)]
pub struct Unwinder {
    callers: Vec<SiteId>,
}

impl Unwinder {
    /// Nothing if the sample has no user stack.
    #[inline]
    pub fn unwind(
        &mut self,
        cache: &mut CodeCache,
        process: &Process,
        last: &mut LastCallers,
        sample: &RawSample,
        words: &[u64],
    ) -> Option<UserFrames<'_>> {
        let (_, chain, copy) = sample.parts(words);
        let mut code = ProcessCode {
            cache,
            space: &process.space,
            version: process.version,
        };
        let ip = sample
            .registers
            .map(|it| it.ip)
            .or(chain.first().copied())?;
        let leaf = code.site(Address(ip));
        if leaf.is_none() && sample.in_kernel {
            // During `exec` the registers are still those of the program that is gone.
            return None;
        }
        self.callers.clear();
        let (shared, end) = match sample.registers {
            Some(registers) => {
                let stack = Stack {
                    registers,
                    window: Window {
                        base: sample.stack_base,
                        words: copy,
                        word: if registers.is_32_bit { 4 } else { 8 },
                    },
                    chain,
                    chain_is_cut: sample.chain_is_cut,
                };
                let rule = leaf.map_or(Rule::FramePointer, |site| site.rule);
                self.unwind_copy(&mut code, last, &stack, rule)
            }
            None => {
                let end = if sample.chain_is_cut {
                    StackEnd::TooDeep
                } else {
                    StackEnd::Unknown
                };
                self.follow_chain(&mut code, last, &chain[1..], end)
            }
        };
        Some(UserFrames {
            leaf: leaf.map(|site| site.id),
            callers: &self.callers,
            shared,
            end,
        })
    }

    #[inline(never)]
    fn unwind_copy(
        &mut self,
        code: &mut ProcessCode<'_>,
        last: &mut LastCallers,
        stack: &Stack<'_>,
        leaf: Rule,
    ) -> (usize, StackEnd) {
        let end = stack.unwind(code, leaf, &mut self.callers);
        last.set_truncated(matches!(end, StackEnd::TooDeep | StackEnd::PastWindow));
        last.addresses.clear();
        let shared = replace_counting_shared(&mut last.sites, &self.callers);
        self.callers.truncate(self.callers.len() - shared);
        (shared, end)
    }

    /// Looks up a chain of return addresses that ends as `end` says.
    #[inline]
    fn follow_chain(
        &mut self,
        code: &mut ProcessCode<'_>,
        last: &mut LastCallers,
        chain: &[u64],
        end: StackEnd,
    ) -> (usize, StackEnd) {
        last.set_truncated(end == StackEnd::TooDeep);
        last.sites.clear();
        let shared = replace_counting_shared(&mut last.addresses, chain);
        let changed = &chain[..chain.len() - shared];
        if changed.is_empty() || code.find_calls(changed, &mut self.callers) {
            return (shared, end);
        }
        // Code that uses `bp` for something else sent the walk through data: from the first
        // address that is not code, all are noise.
        last.is_truncated = false;
        last.addresses.truncate(self.callers.len());
        (0, StackEnd::Unknown)
    }
}

/// The code of one process at one moment.
struct ProcessCode<'a> {
    cache: &'a mut CodeCache,
    space: &'a AddressSpace,
    version: SpaceVersion,
}

impl ProcessCode<'_> {
    /// Gives `sites` the calls that return to these addresses, as far as they are of code. Says
    /// whether all were.
    #[inline(never)]
    fn find_calls(&mut self, chain: &[u64], sites: &mut Vec<SiteId>) -> bool {
        // Filling in a list of the full length keeps checks of capacity out of the loop.
        sites.resize(chain.len(), SiteId::new(0));
        let mut done = 0;
        loop {
            let known_site = self.known_sites();
            for (slot, &return_address) in sites[done..].iter_mut().zip(&chain[done..]) {
                let Some(site) = known_site(Address::of_call(return_address)) else {
                    break;
                };
                *slot = site.id;
                done += 1;
            }
            drop(known_site);
            let Some(&missed) = chain.get(done) else {
                return true;
            };
            if self.new_site(Address::of_call(missed)).is_none() {
                sites.truncate(done);
                return false;
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn new_site(&mut self, address: Address) -> Option<Site> {
        match self.space.find(address)? {
            (&Content::Code(file), offset) => {
                Some(self.cache.find_site(self.version, address, file, offset))
            }
            (Content::Data(_) | Content::Anonymous, _) => None,
        }
    }
}

impl Code for ProcessCode<'_> {
    #[inline(always)]
    fn site(&mut self, address: Address) -> Option<Site> {
        let known = self.known_sites()(address).copied();
        known.or_else(|| self.new_site(address))
    }

    #[inline(always)]
    fn known_sites<'a>(&'a self) -> impl Fn(Address) -> Option<&'a Site> {
        self.cache.addresses().of_process(self.version)
    }

    fn row(&self, number: u32) -> Option<(&FrameTable, &Row)> {
        self.cache.row(number)
    }
}
