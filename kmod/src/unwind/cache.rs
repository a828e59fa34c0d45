// SPDX-License-Identifier: GPL-2.0

//! Per-CPU cache of unwind table rows (packed unwind rules) by address, and the fast unwinding
//! loops that use it. Runs in IRQ or NMI context. Uses only `core`; tested on the host.
//!
//! A key is the address plus a salt that hashes everything else the row depends on. The cache is
//! therefore never flushed: when VMAs or tables change, old entries stop matching, and processes
//! that share a CPU keep their entries. The chance of a false match is 1 in 2^64.

use core::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::abi::table::{Base, Frame, Row, Rule};

const BITS: u32 = 12;
pub(crate) const N_ENTRIES: usize = 1 << BITS;
/// Fibonacci hashing multiplier: 2^64 divided by the golden ratio.
pub(crate) const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Maximum number of buffered stack words that the fast loop uses. The two sentinels below index
/// past any frame in so few words, so the loop's bounds checks also reject the sentinels.
const MAX_BUFFERED_WORDS: usize = 256;
const NOT_FROM_SP: u32 = u32::MAX;
const NOT_SAVED: u8 = u8::MAX;

/// For frames this large, reading only the top of each is cheaper than reading the entire stack.
pub(crate) const LARGE_FRAME_WORDS: u32 = 96;
/// Words at the top of a frame: the return address and all callee-saved registers.
const FRAME_TOP_WORDS: usize = 7;

/// A key and its row, pre-decoded for the fast loop.
#[derive(Default)]
#[repr(C, align(16))]
pub(crate) struct Entry {
    key: AtomicU64,
    /// Frame size in words if the CFA is `sp`-based, or else `NOT_FROM_SP`.
    sp_words: AtomicU32,
    /// Words below the return address at which `bp` (low byte) and `bx` are saved.
    saved_depths: AtomicU16,
    /// Offset of the CFA from `bp`, or 0.
    bp_offset: AtomicU16,
}

pub(crate) struct RuleCache<'a> {
    pub(crate) entries: &'a [Entry; N_ENTRIES],
    /// The original rows. Few steps need them, so they are kept out of the entries' cache lines.
    pub(crate) rows: &'a [AtomicU64; N_ENTRIES],
    pub(crate) salt: u64,
}

/// Returns a key's index in the direct-mapped cache.
#[inline(always)]
fn index_of(key: u64) -> usize {
    // A 32-bit multiplier fits in an immediate operand, which saves a register.
    ((key as u32).wrapping_mul((GOLDEN_RATIO >> 32) as u32) >> (32 - BITS)) as usize
}

impl RuleCache<'_> {
    #[inline(always)]
    pub(crate) fn get(&self, address: u64) -> Option<Row> {
        let key = address.wrapping_add(self.salt);
        let index = index_of(key);
        (self.entries[index].key.load(Relaxed) == key).then(|| Row(self.rows[index].load(Relaxed)))
    }

    #[inline(always)]
    pub(crate) fn put(&self, address: u64, row: Row) {
        let mut sp_words = NOT_FROM_SP;
        let mut bp_offset = 0;
        let mut saved_depths = [NOT_SAVED; 2];
        if let Rule::Offset {
            base,
            offset,
            bp_slot,
            bx_slot,
        } = row.rule()
        {
            // Slots count words down from the CFA, so the return address is in slot 1. Slot 0 means
            // "not saved", and wraps to `NOT_SAVED`.
            saved_depths = [bp_slot.wrapping_sub(1), bx_slot.wrapping_sub(1)];
            match base {
                Base::Sp if offset != 0 && offset % 8 == 0 => sp_words = offset / 8,
                Base::Bp => bp_offset = u16::try_from(offset).unwrap_or(0),
                _ => {}
            }
        }
        let key = address.wrapping_add(self.salt);
        let index = index_of(key);
        let entry = &self.entries[index];
        entry.key.store(key, Relaxed);
        entry.sp_words.store(sp_words, Relaxed);
        entry
            .saved_depths
            .store(u16::from_le_bytes(saved_depths), Relaxed);
        entry.bp_offset.store(bp_offset, Relaxed);
        self.rows[index].store(row.0, Relaxed);
    }

    /// Fast path for repeated [`Row::step`]s. `frame.ip` must be a return address. Continues while
    /// the rows are cached `sp` or `bp` offsets and the frames are in `buffered`, the stack words
    /// read from `base`. Writes the unwound frames to `out` and returns their count. May overwrite
    /// one further word of `out`.
    ///
    /// Most of a sample's time is spent here. Not inlined, so that its values stay in registers.
    #[inline(never)]
    pub(crate) fn unwind_fast(
        &self,
        base: u64,
        buffered: &[AtomicU64],
        frame: &mut Frame,
        out: &[AtomicU64],
    ) -> usize {
        let buffered = buffered.get(..MAX_BUFFERED_WORDS).unwrap_or(buffered);
        // The rotation makes the index huge if an address is misaligned or below the buffer.
        let index_below =
            |cfa: u64| cfa.wrapping_sub(8).wrapping_sub(base).rotate_right(3) as usize;
        // Index of the frame's return address, which is the word below its `sp`.
        let mut index = index_below(frame.sp);
        let wraps = base.checked_add(8 * MAX_BUFFERED_WORDS as u64).is_none();
        if index >= buffered.len() || wraps {
            return 0;
        }
        let entries = self.entries;
        // A caller's row is looked up at the return address minus one.
        let salt = self.salt.wrapping_sub(1);
        let mut ip = frame.ip;
        let mut count = 0;
        while let Some(out_word) = out.get(count) {
            out_word.store(ip, Relaxed);
            let key = ip.wrapping_add(salt);
            let entry = &entries[index_of(key)];
            if entry.key.load(Relaxed) != key {
                break;
            }
            let mut next = index.wrapping_add(entry.sp_words.load(Relaxed) as usize);
            if let Some(word) = buffered.get(next) {
                ip = word.load(Relaxed);
            } else {
                let offset = entry.bp_offset.load(Relaxed);
                next = index_below(frame.bp.wrapping_add(offset.into()));
                match buffered.get(next) {
                    Some(word) if offset != 0 && next > index => ip = word.load(Relaxed),
                    _ => break,
                }
            }
            let saved_depths = entry.saved_depths.load(Relaxed);
            if saved_depths != u16::from_le_bytes([NOT_SAVED; 2]) {
                let frame_words = next.wrapping_sub(index);
                let restore = |depth: u8, register: &mut u64| {
                    // A slot below `sp` has already been popped.
                    if usize::from(depth) < frame_words {
                        if let Some(word) = buffered.get(next.wrapping_sub(depth.into())) {
                            *register = word.load(Relaxed);
                        }
                    }
                };
                restore(saved_depths as u8, &mut frame.bp);
                restore((saved_depths >> 8) as u8, &mut frame.bx);
            }
            index = next;
            count += 1;
        }
        frame.ip = ip;
        frame.sp = base.wrapping_add((index as u64).wrapping_add(1) << 3);
        count
    }

    /// Like [`Self::unwind_fast`] for consecutive large frames, copying only the words each step
    /// needs. `read` copies words from a user address and returns how many were readable.
    #[inline(always)]
    pub(crate) fn unwind_large(
        &self,
        read: &mut impl FnMut(u64, &[AtomicU64]) -> usize,
        frame: &mut Frame,
        out: &[AtomicU64],
    ) -> usize {
        match self.large_entry(frame.ip) {
            Some(first) => self.unwind_large_from(first, read, frame, out),
            None => 0,
        }
    }

    #[inline(always)]
    fn large_entry(&self, return_address: u64) -> Option<&Entry> {
        let key = return_address.wrapping_add(self.salt).wrapping_sub(1);
        let entry = &self.entries[index_of(key)];
        let is_large = (LARGE_FRAME_WORDS..NOT_FROM_SP).contains(&entry.sp_words.load(Relaxed));
        (is_large && entry.key.load(Relaxed) == key).then_some(entry)
    }

    #[inline(never)]
    fn unwind_large_from<'a>(
        &'a self,
        mut entry: &'a Entry,
        read: &mut impl FnMut(u64, &[AtomicU64]) -> usize,
        frame: &mut Frame,
        out: &[AtomicU64],
    ) -> usize {
        let buffer: [AtomicU64; FRAME_TOP_WORDS] = Default::default();
        let mut count = 0;
        while let Some(out_word) = out.get(count) {
            // Convert the depths back to slots below the CFA. `NOT_SAVED` wraps to slot 0.
            let [bp_slot, bx_slot] = entry
                .saved_depths
                .load(Relaxed)
                .to_le_bytes()
                .map(|depth| depth.wrapping_add(1));
            let Some(top) = buffer.get(..usize::from(bp_slot.max(bx_slot).max(1))) else {
                break;
            };
            let Some(cfa) = frame
                .sp
                .checked_add(u64::from(entry.sp_words.load(Relaxed)) << 3)
            else {
                break;
            };
            if read(cfa.wrapping_sub(size_of_val(top) as u64), top) != top.len() {
                break;
            }
            out_word.store(frame.ip, Relaxed);
            count += 1;
            frame.sp = cfa;
            for (slot, register) in [
                (1, &mut frame.ip),
                (bp_slot, &mut frame.bp),
                (bx_slot, &mut frame.bx),
            ] {
                if let Some(word) = top.get(top.len().wrapping_sub(slot.into())) {
                    *register = word.load(Relaxed);
                }
            }
            match self.large_entry(frame.ip) {
                Some(next) => entry = next,
                None => break,
            }
        }
        count
    }
}
