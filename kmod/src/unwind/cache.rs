// SPDX-License-Identifier: GPL-2.0

//! One CPU's recent rows, by address, and the tight loop that steps by them. It needs `core` alone,
//! and is tested on the host. Interrupt context.
//!
//! A key is the address plus a salt, a hash of all else that the row depends on. So the cache is
//! never emptied: when the mappings or the tables change, old entries just stop matching, and
//! processes that take turns on a CPU keep theirs. A false match has one chance in 2^64.

use core::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::abi::table::{Base, Frame, Row, Rule};

const BITS: u32 = 12;
pub(crate) const N_ENTRIES: usize = 1 << BITS;
/// 2^64 divided by the golden ratio, which spreads nearby keys over a product's high bits.
pub(crate) const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// The tight loop sees no more of a stack than this. No frame in such a window is as large as the two
/// marks below, so the test that a word is inside also tests for them.
const MAX_WINDOW_WORDS: usize = 256;
const NOT_FROM_SP: u32 = u32::MAX;
const NOT_SAVED: u8 = u8::MAX;

/// From this size on, copying a whole frame costs more than a copy of its own for the top of it.
pub(crate) const LARGE_FRAME_WORDS: u32 = 96;
/// The return address, and all the registers that a function can save below it.
const TOP_WORDS: usize = 7;

/// A key, and its row in the form that the tight loop wants.
#[derive(Default)]
#[repr(C, align(16))]
pub(crate) struct Entry {
    key: AtomicU64,
    /// The size of the frame in words, if its CFA is counted from `sp`.
    sp_words: AtomicU32,
    /// How many words below the return address `bp` (the low byte) and `bx` were saved.
    depths: AtomicU16,
    /// The CFA's offset from `bp`, or 0.
    bp_offset: AtomicU16,
}

pub(crate) struct RuleCache<'a> {
    pub(crate) entries: &'a [Entry; N_ENTRIES],
    /// Each entry's row as it came. Few steps need it, so it is kept out of their cache lines.
    pub(crate) rows: &'a [AtomicU64; N_ENTRIES],
    pub(crate) salt: u64,
}

/// A key's one place in the cache.
#[inline(always)]
fn place_of(key: u64) -> usize {
    // In 32 bits, the factor is a part of the instruction and needs no register.
    ((key as u32).wrapping_mul((SPREAD >> 32) as u32) >> (32 - BITS)) as usize
}

impl RuleCache<'_> {
    #[inline(always)]
    pub(crate) fn get(&self, address: u64) -> Option<Row> {
        let key = address.wrapping_add(self.salt);
        let place = place_of(key);
        (self.entries[place].key.load(Relaxed) == key).then(|| Row(self.rows[place].load(Relaxed)))
    }

    #[inline(always)]
    pub(crate) fn put(&self, address: u64, row: Row) {
        let mut sp_words = NOT_FROM_SP;
        let mut bp_offset = 0;
        let mut depths = [NOT_SAVED; 2];
        if let Rule::Offset {
            base,
            offset,
            bp_slot,
            bx_slot,
        } = row.rule()
        {
            // The return address is in slot 1, and slot 0 wraps to `NOT_SAVED`.
            depths = [bp_slot.wrapping_sub(1), bx_slot.wrapping_sub(1)];
            match base {
                Base::Sp if offset != 0 && offset % 8 == 0 => sp_words = offset / 8,
                Base::Bp => bp_offset = u16::try_from(offset).unwrap_or(0),
                _ => {}
            }
        }
        let key = address.wrapping_add(self.salt);
        let place = place_of(key);
        let entry = &self.entries[place];
        entry.key.store(key, Relaxed);
        entry.sp_words.store(sp_words, Relaxed);
        entry.depths.store(u16::from_le_bytes(depths), Relaxed);
        entry.bp_offset.store(bp_offset, Relaxed);
        self.rows[place].store(row.0, Relaxed);
    }

    /// Does what [`Row::step`] would, from the caller `frame` on, for as long as the rows are cached
    /// offsets from `sp` or `bp` and the frames are in `window`, which starts at `base`. Writes the
    /// frames that it steps out of, and returns how many. It may write one place more.
    ///
    /// Most of a sample's cost is here. It is not inlined, so that all its values stay in registers.
    #[inline(never)]
    pub(crate) fn unwind_fast(
        &self,
        base: u64,
        window: &[AtomicU64],
        frame: &mut Frame,
        out: &[AtomicU64],
    ) -> usize {
        let window = window.get(..MAX_WINDOW_WORDS).unwrap_or(window);
        // The rotation turns a misaligned address, like one below the window, into a huge index.
        let index_below =
            |cfa: u64| cfa.wrapping_sub(8).wrapping_sub(base).rotate_right(3) as usize;
        // Where the frame's return address was: the word below its `sp`.
        let mut index = index_below(frame.sp);
        let wraps = base.checked_add(8 * MAX_WINDOW_WORDS as u64).is_none();
        if index >= window.len() || wraps {
            return 0;
        }
        let entries = self.entries;
        // Callers are looked up at the return address less one.
        let salt = self.salt.wrapping_sub(1);
        let mut ip = frame.ip;
        let mut count = 0;
        while let Some(place) = out.get(count) {
            place.store(ip, Relaxed);
            let key = ip.wrapping_add(salt);
            let entry = &entries[place_of(key)];
            if entry.key.load(Relaxed) != key {
                break;
            }
            let mut next = index.wrapping_add(entry.sp_words.load(Relaxed) as usize);
            if let Some(word) = window.get(next) {
                ip = word.load(Relaxed);
            } else {
                let offset = entry.bp_offset.load(Relaxed);
                next = index_below(frame.bp.wrapping_add(offset.into()));
                match window.get(next) {
                    Some(word) if offset != 0 && next > index => ip = word.load(Relaxed),
                    _ => break,
                }
            }
            let depths = entry.depths.load(Relaxed);
            if depths != u16::from_le_bytes([NOT_SAVED; 2]) {
                let frame_words = next.wrapping_sub(index);
                let restore = |depth: u8, register: &mut u64| {
                    // A slot below `sp` has been popped.
                    if usize::from(depth) < frame_words {
                        if let Some(word) = window.get(next.wrapping_sub(depth.into())) {
                            *register = word.load(Relaxed);
                        }
                    }
                };
                restore(depths as u8, &mut frame.bp);
                restore((depths >> 8) as u8, &mut frame.bx);
            }
            index = next;
            count += 1;
        }
        frame.ip = ip;
        frame.sp = base.wrapping_add((index as u64).wrapping_add(1) << 3);
        count
    }

    /// The same for a run of large frames, each from a copy of just the words that the step needs.
    /// `read` fills words from an address on, and returns how many it could read.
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
        let entry = &self.entries[place_of(key)];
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
        let buffer: [AtomicU64; TOP_WORDS] = Default::default();
        let mut count = 0;
        while let Some(place) = out.get(count) {
            // `NOT_SAVED` wraps to slot 0.
            let [bp_slot, bx_slot] = entry
                .depths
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
            place.store(frame.ip, Relaxed);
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
