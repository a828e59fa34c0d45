//! Finds a sample's user frames: a raw sample and an address space in, sites of the
//! [`CodeCache`] out. It knows nothing of any profile.
//!
//! A sample brings its callers as a chain of return addresses, which frame pointers or the module's
//! tables led to; or as a copy of the stack, which is unwound here; or as the one and then the other.
//!
//! A thread's next stack mostly has the same outer frames as its last. Those are only counted, so
//! that neither this stage nor the next looks them up again.

mod process_code;

use process_code::ProcessCode;
use rustc_hash::FxHashMap;
use sysprof_abi::FRAME_INTERRUPTED;
use sysprof_abi::table::TABLE_PAGE_BYTES;

use super::event::{RawSample, UnwindEnd};
use super::tracker::Process;
use crate::arch::Registers;
use crate::code::address::Address;
use crate::code::cache::{CodeCache, CodeId, Place};
use crate::code::unwind::{Code, MAX_FRAMES, Rule, SiteId, Stack, Window};
use crate::profile::{StackEnd, Unwinding};

/// The pages of unwind tables that samples went through for lack of one of them, by file and offset.
/// For those that the module is known to have lacked, the time of the last such sample.
pub type WantedPages = FxHashMap<(CodeId, u64), Option<u64>>;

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
    /// Whether samples come both unwound by the module and with a copy from their start.
    pub compares: bool,
    /// Counts since the last time that they were taken.
    pub counts: Unwinding,
    pub wanted_pages: WantedPages,
    /// Whether the sample at hand is of a process for whose sake no tables are wanted.
    pub skips_tables: bool,
    /// The frames at hand, innermost first.
    callers: Vec<SiteId>,
    /// Those of them that the module unwound, if it did not get to the end.
    inner: Vec<SiteId>,
}

impl Unwinder {
    /// Nothing if the sample has no user stack.
    #[inline]
    pub fn unwind(
        &mut self,
        cache: &mut CodeCache,
        process: &Process,
        last: &mut LastCallers,
        (time, sample): (u64, &RawSample),
        words: &[u64],
    ) -> Option<UserFrames<'_>> {
        let mut code = ProcessCode::new(cache, process);
        if let Some(registers) = sample.registers {
            return self.unwind_copy(&mut code, last, (time, sample), registers, words);
        }
        let end = match sample.unwound.end {
            UnwindEnd::Outermost => StackEnd::Whole,
            UnwindEnd::TooDeep => StackEnd::TooDeep,
            UnwindEnd::NoTable | UnwindEnd::Stopped => StackEnd::Broken,
            UnwindEnd::NotTried if sample.chain_is_cut => StackEnd::TooDeep,
            UnwindEnd::NotTried => StackEnd::Unknown,
        };
        let (&ip, return_addresses) = sample.user_chain(words).split_first()?;
        let leaf = code.site_id(ip | FRAME_INTERRUPTED);
        if leaf.is_none() && sample.in_kernel {
            // During `exec` the registers are still those of the program that is gone.
            return None;
        }
        self.counts.user_stacks += 1;
        if matches!(
            sample.unwound.end,
            UnwindEnd::Outermost | UnwindEnd::TooDeep
        ) {
            self.counts.in_kernel += 1;
        }
        let (shared, end) = self.follow_chain(&mut code, last, return_addresses, end);
        Some(UserFrames {
            leaf,
            callers: &self.callers,
            shared,
            end,
        })
    }

    /// Looks up a chain of return addresses that ends as `end` says. Returns how many of them are
    /// shared, and how the stack ends after all.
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
        if changed.is_empty() {
            self.callers.clear();
            return (shared, end);
        }
        if code.site_ids(changed, &mut self.callers) {
            return (shared, end);
        }
        // Code that uses `bp` for something else sent the walk through data, or the record of a
        // mapping was lost. From the first address that is not known as code, none is believed.
        last.is_truncated = false;
        last.addresses.truncate(self.callers.len());
        (0, StackEnd::Unknown)
    }

    /// Unwinds a sample's copy of the stack, which begins where the module stopped.
    #[inline(never)]
    fn unwind_copy(
        &mut self,
        code: &mut ProcessCode<'_>,
        last: &mut LastCallers,
        (time, sample): (u64, &RawSample),
        registers: Registers,
        words: &[u64],
    ) -> Option<UserFrames<'_>> {
        let (_, chain, copy) = sample.parts(words);
        let by_module = sample.unwound_frames(words);
        let inner = if self.compares { &[] } else { by_module };
        let first = Address(match inner {
            [] => registers.ip,
            _ => sample.unwound.address,
        });
        let first = code.site(first);
        let leaf = match inner.first() {
            Some(ip) => code.site_id(ip | FRAME_INTERRUPTED),
            None => first.map(|site| site.id),
        };
        if leaf.is_none() && sample.in_kernel {
            // During `exec` the registers are still those of the program that is gone.
            return None;
        }
        let word = registers.machine.word().into();
        let mut window = Window::new(sample.stack_base, copy, word, sample.unwound.stack_gap);
        if registers.machine.has_link_register() {
            window.address_mask = code.address_mask();
        }
        let stack = Stack {
            registers,
            other_registers: sample.other_registers(words),
            starts_at_caller: !inner.is_empty() && sample.unwound.address != registers.ip,
            window,
            chain,
            chain_is_cut: sample.chain_is_cut,
        };
        self.callers.clear();
        let rule = first.map_or(Rule::FramePointer, |site| site.rule);
        let mut end = stack.unwind(code, rule, &mut self.callers);
        if let [_, inner_callers @ ..] = inner {
            end = self.join(code, inner_callers, first.map(|site| site.id), end);
        }
        self.counts.user_stacks += 1;
        if end == StackEnd::PastWindow {
            self.counts.past_copy += 1;
            self.counts.at_absent_page += u64::from(sample.copy_is_short);
        }
        if self.compares && !by_module.is_empty() {
            self.compare(code, by_module, sample.unwound.end, leaf, end);
        }
        if sample.unwound.end == UnwindEnd::NoTable && !self.skips_tables {
            self.want_pages(code, Address(sample.unwound.address), time, leaf);
        }
        last.set_truncated(matches!(end, StackEnd::TooDeep | StackEnd::PastWindow));
        last.addresses.clear();
        let shared = replace_counting_shared(&mut last.sites, &self.callers);
        Some(UserFrames {
            leaf,
            callers: &self.callers[..self.callers.len() - shared],
            shared,
            end,
        })
    }

    /// Puts the callers that the module found, and the frame at which it stopped, before those
    /// from the copy. Returns how the whole stack ends.
    #[cold]
    fn join(
        &mut self,
        code: &mut ProcessCode<'_>,
        inner: &[u64],
        stop: Option<SiteId>,
        end: StackEnd,
    ) -> StackEnd {
        let is_sound = code.site_ids(inner, &mut self.inner);
        std::mem::swap(&mut self.callers, &mut self.inner);
        let Some(stop) = stop.filter(|_| is_sound) else {
            return StackEnd::Broken;
        };
        self.callers.push(stop);
        self.callers.extend(&self.inner);
        if self.callers.len() < MAX_FRAMES {
            return end;
        }
        self.callers.truncate(MAX_FRAMES - 1);
        StackEnd::TooDeep
    }

    /// Counts whether the module's frames are those that were found here in the same sample.
    #[cold]
    fn compare(
        &mut self,
        code: &mut ProcessCode<'_>,
        by_module: &[u64],
        module_end: UnwindEnd,
        leaf: Option<SiteId>,
        end: StackEnd,
    ) {
        let module_leaf = code.site_id(by_module[0] | FRAME_INTERRUPTED);
        let is_sound = code.site_ids(&by_module[1..], &mut self.inner);
        let (theirs, ours) = (&self.inner, &self.callers);
        let callers_agree = match (module_end, end) {
            // The copy ended first, so its frames are all that can be compared.
            (_, StackEnd::PastWindow) => theirs.starts_with(ours) || ours.starts_with(theirs),
            (UnwindEnd::Outermost, _) => theirs == ours && end == StackEnd::Whole,
            _ => ours.starts_with(theirs),
        };
        self.counts.compared += 1;
        if !(is_sound && module_leaf == leaf && callers_agree) {
            self.counts.differing += 1;
        }
    }

    /// Asks for the page that the module lacked, and for those of all other frames at hand, which
    /// it would stop at next.
    #[cold]
    fn want_pages(
        &mut self,
        code: &ProcessCode<'_>,
        lacking: Address,
        time: u64,
        leaf: Option<SiteId>,
    ) {
        let page = |place: Place| (place.file, place.offset & !(TABLE_PAGE_BYTES - 1));
        for &site in self.callers.iter().chain(&leaf) {
            self.wanted_pages
                .entry(page(code.place_of(site)))
                .or_default();
        }
        if let Some(place) = code.place_at(lacking) {
            self.wanted_pages.insert(page(place), Some(time));
        }
    }
}
