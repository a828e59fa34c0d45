//! Resolves a raw sample's user stack to sites: the [`CodeCache`]'s IDs for instructions. This
//! stage is independent of any profile.
//!
//! A sample carries a chain of return addresses (from frame pointers or the kernel module's unwind
//! tables), a stack copy that is unwound here, or a chain followed by a copy.
//!
//! Consecutive stacks of a thread usually share their outer frames. Shared frames are only counted,
//! so neither the unwinder nor the assembler looks them up again.

mod process_code;

use process_code::ProcessCode;
use rustc_hash::FxHashMap;
use sysprof_abi::FRAME_INTERRUPTED;
use sysprof_abi::table::TABLE_PAGE_BYTES;

use super::event::{RawSample, UnwindEnd};
use super::tracker::Process;
use crate::arch::Registers;
use crate::code::address::Address;
use crate::code::cache::{CodeCache, CodeFileId, CodeOffset};
use crate::code::unwind::{CodeLookup, MAX_FRAMES, Rule, SiteId, StackCopy, UserStack};
use crate::profile::{UnwindStats, UnwindStatus};

/// Table pages (chunks of unwind rules, each for 64 kB of a file) to upload to the kernel module,
/// by file and offset. The value is the timestamp of the last sample whose unwinding stopped for
/// lack of that chunk, or `None` for a prefetch.
pub type TablePageRequests = FxHashMap<(CodeFileId, u64), Option<u64>>;

pub struct UserFrames<'a> {
    /// `None` if the instruction pointer is not in a known code mapping.
    pub leaf: Option<SiteId>,
    /// The callers that are not shared, innermost first.
    pub callers: &'a [SiteId],
    /// Number of outermost callers shared with the thread's previous stack.
    pub shared_depth: usize,
    pub status: UnwindStatus,
}

impl UserFrames<'_> {
    /// Returns whether the frame limit or the end of the stack copy dropped outer frames.
    #[inline]
    pub fn is_truncated(&self) -> bool {
        matches!(
            self.status,
            UnwindStatus::TooDeep | UnwindStatus::PastStackCopy
        )
    }
}

/// The callers in a thread's previous stack, innermost first. At most one list is non-empty.
#[derive(Default)]
pub struct LastCallers {
    /// Used if the sample carried a chain of return addresses.
    addresses: Vec<u64>,
    /// Used if the sample was unwound from a stack copy.
    sites: Vec<SiteId>,
    is_truncated: bool,
}

impl LastCallers {
    /// A truncated stack has a different root, so it shares no frames with a complete one.
    #[inline]
    fn set_truncated(&mut self, is_truncated: bool) {
        if self.is_truncated != is_truncated {
            self.is_truncated = is_truncated;
            self.addresses.clear();
            self.sites.clear();
        }
    }
}

/// Replaces `last` with `new`, and returns the length of their common suffix.
#[inline]
fn replace_counting_shared<T: Copy + PartialEq>(last: &mut Vec<T>, new: &[T]) -> usize {
    // Fast path for the common case: a single `memcmp`.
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
    /// Whether samples carry both the module's frames and a full stack copy, for comparison.
    pub compare_mode: bool,
    /// Statistics since the pipeline last took them.
    pub stats: UnwindStats,
    pub table_requests: TablePageRequests,
    /// Whether the current process's samples must not request table pages.
    pub skips_table_requests: bool,
    /// The current sample's callers, innermost first.
    callers: Vec<SiteId>,
    /// Scratch space for the frames of a stack that the module unwound only in part.
    scratch: Vec<SiteId>,
}

impl Unwinder {
    /// Returns `None` if the sample has no user stack.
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
        let status = match sample.unwound.end {
            UnwindEnd::Outermost => UnwindStatus::Complete,
            UnwindEnd::TooDeep => UnwindStatus::TooDeep,
            UnwindEnd::NoTable | UnwindEnd::Stopped => UnwindStatus::Broken,
            UnwindEnd::NotTried if sample.fp_chain_truncated => UnwindStatus::TooDeep,
            UnwindEnd::NotTried => UnwindStatus::Unknown,
        };
        let (&ip, return_addresses) = sample.user_chain(words).split_first()?;
        let leaf = code.site_id(ip | FRAME_INTERRUPTED);
        if leaf.is_none() && sample.in_kernel {
            // During `exec` the registers still belong to the old program.
            return None;
        }
        self.stats.user_stacks += 1;
        if matches!(
            sample.unwound.end,
            UnwindEnd::Outermost | UnwindEnd::TooDeep
        ) {
            self.stats.in_kernel += 1;
        }
        let (shared_depth, status) = self.resolve_chain(&mut code, last, return_addresses, status);
        Some(UserFrames {
            leaf,
            callers: &self.callers,
            shared_depth,
            status,
        })
    }

    /// Resolves a chain of return addresses. Returns the number of shared frames, and the unwind
    /// status, which becomes `Unknown` if the chain is invalid.
    #[inline]
    fn resolve_chain(
        &mut self,
        code: &mut ProcessCode<'_>,
        last: &mut LastCallers,
        chain: &[u64],
        status: UnwindStatus,
    ) -> (usize, UnwindStatus) {
        last.set_truncated(status == UnwindStatus::TooDeep);
        last.sites.clear();
        let shared = replace_counting_shared(&mut last.addresses, chain);
        let changed = &chain[..chain.len() - shared];
        if changed.is_empty() {
            self.callers.clear();
            return (shared, status);
        }
        if code.site_ids(changed, &mut self.callers) {
            return (shared, status);
        }
        // Either code that uses `bp` as a general register sent the walk through data, or an mmap
        // record was lost. Discard everything from the first address that is not code.
        last.is_truncated = false;
        last.addresses.truncate(self.callers.len());
        (0, UnwindStatus::Unknown)
    }

    /// Unwinds a sample's stack copy, which starts at the frame where the module stopped.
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
        // In compare mode, the stack copy starts at the innermost frame.
        let inner_frames = if self.compare_mode { &[] } else { by_module };
        let copy_start = Address(match inner_frames {
            [] => registers.ip,
            _ => sample.unwound.address,
        });
        let copy_start = code.site_at(copy_start);
        let leaf = match inner_frames.first() {
            Some(ip) => code.site_id(ip | FRAME_INTERRUPTED),
            None => copy_start.map(|site| site.id),
        };
        if leaf.is_none() && sample.in_kernel {
            // During `exec` the registers still belong to the old program.
            return None;
        }
        let word_size = registers.machine.word_size().into();
        let mut copy = StackCopy::new(sample.stack_base, copy, word_size, sample.unwound.stack_gap);
        if registers.machine.has_link_register() {
            copy.address_mask = code.address_mask();
        }
        let stack = UserStack {
            registers,
            other_registers: sample.other_registers(words),
            starts_at_caller: !inner_frames.is_empty() && sample.unwound.address != registers.ip,
            copy,
            chain,
            fp_chain_truncated: sample.fp_chain_truncated,
        };
        self.callers.clear();
        let rule = copy_start.map_or(Rule::FramePointer, |site| site.rule);
        let mut status = stack.unwind(code, rule, &mut self.callers);
        if let [_, inner_callers @ ..] = inner_frames {
            status = self.prepend_module_frames(
                code,
                inner_callers,
                copy_start.map(|site| site.id),
                status,
            );
        }
        self.stats.user_stacks += 1;
        if status == UnwindStatus::PastStackCopy {
            self.stats.past_copy += 1;
            self.stats.at_absent_page += u64::from(sample.stack_copy_ended_early);
        }
        if self.compare_mode && !by_module.is_empty() {
            self.compare_unwinders(code, by_module, sample.unwound.end, leaf, status);
        }
        if sample.unwound.end == UnwindEnd::NoTable && !self.skips_table_requests {
            self.request_table_pages(code, Address(sample.unwound.address), time, leaf);
        }
        last.set_truncated(matches!(
            status,
            UnwindStatus::TooDeep | UnwindStatus::PastStackCopy
        ));
        last.addresses.clear();
        let shared_depth = replace_counting_shared(&mut last.sites, &self.callers);
        Some(UserFrames {
            leaf,
            callers: &self.callers[..self.callers.len() - shared_depth],
            shared_depth,
            status,
        })
    }

    /// Prepends the module's callers, and the frame where it stopped, to the callers unwound from
    /// the stack copy. Returns the unwind status of the combined stack.
    #[cold]
    fn prepend_module_frames(
        &mut self,
        code: &mut ProcessCode<'_>,
        inner_callers: &[u64],
        stop: Option<SiteId>,
        status: UnwindStatus,
    ) -> UnwindStatus {
        let is_valid = code.site_ids(inner_callers, &mut self.scratch);
        std::mem::swap(&mut self.callers, &mut self.scratch);
        let Some(stop) = stop.filter(|_| is_valid) else {
            return UnwindStatus::Broken;
        };
        self.callers.push(stop);
        self.callers.extend(&self.scratch);
        if self.callers.len() < MAX_FRAMES {
            return status;
        }
        self.callers.truncate(MAX_FRAMES - 1);
        UnwindStatus::TooDeep
    }

    /// Compares the module's frames with those unwound here for the same sample, and counts the
    /// result.
    #[cold]
    fn compare_unwinders(
        &mut self,
        code: &mut ProcessCode<'_>,
        by_module: &[u64],
        module_end: UnwindEnd,
        leaf: Option<SiteId>,
        status: UnwindStatus,
    ) {
        let module_leaf = code.site_id(by_module[0] | FRAME_INTERRUPTED);
        let is_valid = code.site_ids(&by_module[1..], &mut self.scratch);
        let (in_module, in_user_space) = (&self.scratch, &self.callers);
        let callers_agree = match (module_end, status) {
            // The stack copy ran out, so only the common prefix can be compared.
            (_, UnwindStatus::PastStackCopy) => {
                in_module.starts_with(in_user_space) || in_user_space.starts_with(in_module)
            }
            (UnwindEnd::Outermost, _) => {
                in_module == in_user_space && status == UnwindStatus::Complete
            }
            _ => in_user_space.starts_with(in_module),
        };
        self.stats.compared += 1;
        if !(is_valid && module_leaf == leaf && callers_agree) {
            self.stats.differing += 1;
        }
    }

    /// Requests the missing table page, and prefetches those of the sample's other frames, where
    /// the module would stop next.
    #[cold]
    fn request_table_pages(
        &mut self,
        code: &ProcessCode<'_>,
        missing: Address,
        time: u64,
        leaf: Option<SiteId>,
    ) {
        let table_page = |pos: CodeOffset| (pos.file, pos.offset & !(TABLE_PAGE_BYTES - 1));
        for &site in self.callers.iter().chain(&leaf) {
            self.table_requests
                .entry(table_page(code.offset_of(site)))
                .or_default();
        }
        if let Some(pos) = code.offset_at(missing) {
            self.table_requests.insert(table_page(pos), Some(time));
        }
    }
}
