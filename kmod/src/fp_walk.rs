// SPDX-License-Identifier: GPL-2.0

//! Walks the frame-pointer chain of a user stack. Uses only `core`; tested on the host.
//!
//! ```text
//! higher addresses   | return address |   the caller's frame
//!              .---> | saved bp       | ---> ..
//!              |     | locals         |
//!              |     | return address |   the interrupted function's frame
//!        bp -> `---- | saved bp       |
//!        sp ->       | locals         |
//! ```
//!
//! The sampled program controls every stack value, so all arithmetic on them is checked. This runs
//! in IRQ or NMI context and must not sleep, allocate or panic.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::abi::{END_FULL, END_NO_PROGRESS, END_OF_CHAIN, END_UNREADABLE};
use crate::arch;

/// No stack is below this address. Rejecting small integers in `bp` avoids a page fault.
const MIN_STACK_ADDRESS: u64 = 64 << 10;
/// Maximum distance from a plausible frame to its caller's, after a stack switch.
const MAX_FRAME_BYTES: u64 = 16 << 20;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct UserRegs {
    pub(crate) ip: u64,
    pub(crate) sp: u64,
    pub(crate) bp: u64,
    /// `rbx`, or the link register on arm64.
    pub(crate) bx: u64,
    pub(crate) is_32_bit: bool,
}

/// A user stack, read through a buffer because each read of user memory has a high fixed cost.
pub(crate) struct Stack<'a, F> {
    /// User address of `buffered[0]`; a multiple of 8.
    base: u64,
    /// The stack words that have been read.
    buffered: &'a [AtomicU64],
    scratch: &'a [AtomicU64],
    /// Copies words from a user address, and returns how many were readable.
    read: F,
}

impl<'a, F: FnMut(u64, &[AtomicU64]) -> usize> Stack<'a, F> {
    /// `buffered` holds words already copied from `base`. Later reads go into `scratch`.
    pub(crate) fn new(
        base: u64,
        buffered: &'a [AtomicU64],
        scratch: &'a [AtomicU64],
        read: F,
    ) -> Self {
        Self {
            base,
            buffered,
            scratch,
            read,
        }
    }

    /// Returns the saved frame pointer and return address at `frame`, each `SIZE` bytes wide.
    #[inline(always)]
    fn buffered_frame<const SIZE: u64>(&self, frame: u64) -> Option<(u64, u64)> {
        // A frame below the buffer wraps to an offset far past its end.
        let index = (frame.wrapping_sub(self.base) / 8) as usize;
        if SIZE == 4 && frame % 8 == 0 {
            let both = self.buffered.get(index)?.load(Relaxed);
            return Some((both & 0xffff_ffff, both >> 32));
        }
        let second = self.buffered.get(index + 1)?.load(Relaxed);
        let first = self.buffered.get(index)?.load(Relaxed);
        Some(if SIZE == 4 {
            (first >> 32, second & 0xffff_ffff)
        } else {
            (first, second)
        })
    }

    #[inline(always)]
    fn frame<const SIZE: u64>(&mut self, frame: u64) -> Option<(u64, u64)> {
        if let Some(found) = self.buffered_frame::<SIZE>(frame) {
            return Some(found);
        }
        self.base = frame & !7;
        let words = (self.read)(self.base, self.scratch);
        self.buffered = self.scratch.get(..words)?;
        self.buffered_frame::<SIZE>(frame)
    }

    /// Writes the instruction pointer and return addresses to `out`. Returns their count and the
    /// `END_*` reason; `END_FULL` means that `out` is full and the stack is truncated. `may_switch`
    /// lets the chain continue on a lower stack, as it does from C code called by Go.
    #[inline(always)]
    pub(crate) fn walk(
        mut self,
        regs: &UserRegs,
        may_switch: bool,
        out: &[AtomicU64],
    ) -> (usize, u8) {
        let Some(first) = out.first() else {
            return (0, END_FULL);
        };
        first.store(regs.ip, Relaxed);
        if regs.is_32_bit {
            self.follow_chain::<4>(
                regs.sp & 0xffff_ffff,
                regs.bp & 0xffff_ffff,
                may_switch,
                out,
            )
        } else {
            let min_frame = regs.sp.saturating_sub(arch::FRAME_BELOW_SP);
            let (count, end) = self.follow_chain::<8>(min_frame, regs.bp, may_switch, out);
            if arch::HAS_LINK_REGISTER {
                for slot in out.get(1..count).unwrap_or_default() {
                    slot.store(arch::strip_pac(slot.load(Relaxed)), Relaxed);
                }
            }
            (count, end)
        }
    }

    /// Returns whether `frame` looks like a frame record. Code without frame pointers leaves data
    /// pointers in `bp`. Those are usually below the stack, and so look like a stack switch.
    #[cold]
    fn is_plausible_frame<const SIZE: u64>(&mut self, frame: u64) -> bool {
        if frame < MIN_STACK_ADDRESS || frame % SIZE != 0 {
            return false;
        }
        // Copy only the two words needed, since this is usually not a stack.
        self.base = frame & !7;
        let two_words = self.scratch.get(..2).unwrap_or_default();
        self.buffered = two_words
            .get(..(self.read)(self.base, two_words))
            .unwrap_or_default();
        let distance = |(next, _): (u64, u64)| next.wrapping_sub(frame);
        let distance = self.buffered_frame::<SIZE>(frame).map(distance);
        distance.is_some_and(|bytes| (2 * SIZE..MAX_FRAME_BYTES).contains(&bytes))
    }

    #[inline(always)]
    fn follow_chain<const SIZE: u64>(
        &mut self,
        sp: u64,
        bp: u64,
        may_switch: bool,
        out: &[AtomicU64],
    ) -> (usize, u8) {
        let mut min_frame = sp;
        let mut frame = bp;
        let mut count = 1;
        // Start of the lowest stack seen so far, or 0 if stack switches are not allowed.
        let mut lowest_stack = if may_switch { sp } else { 0 };
        loop {
            // No loop is possible: frames ascend, and a stack switch must go below all earlier
            // ones.
            if frame < min_frame || frame % SIZE != 0 {
                if frame == 0 {
                    return (count, END_OF_CHAIN);
                }
                // Accept a stack switch only from a saved frame pointer, not from the register.
                if count == 1 || frame >= lowest_stack || !self.is_plausible_frame::<SIZE>(frame) {
                    return (count, END_NO_PROGRESS);
                }
                lowest_stack = frame;
            }
            let Some(record_end) = frame.checked_add(2 * SIZE) else {
                return (count, END_UNREADABLE);
            };
            let Some((next, return_address)) = self.frame::<SIZE>(frame) else {
                return (count, END_UNREADABLE);
            };
            if return_address == 0 {
                return (count, END_OF_CHAIN);
            }
            // Check for space last, so that only a real extra frame counts as truncation.
            let Some(slot) = out.get(count) else {
                return (count, END_FULL);
            };
            slot.store(return_address, Relaxed);
            min_frame = record_end;
            frame = next;
            count = count.wrapping_add(1);
            if SIZE == 8 {
                let free = out.get(count..).unwrap_or_default();
                let mut cursor = Cursor { min_frame, frame };
                count =
                    count.wrapping_add(follow_fast(self.base, self.buffered, &mut cursor, free));
                Cursor { min_frame, frame } = cursor;
            }
        }
    }
}

/// The next frame's address, and the lowest valid one: the end of the previous frame record.
struct Cursor {
    min_frame: u64,
    frame: u64,
}

/// Fast path: follows valid 64-bit frames within `buffered`, and returns their count.
/// [`Stack::follow_chain`] handles the frame that stops it. `cursor.min_frame` must be the end of a
/// frame record in `buffered`.
///
/// Most of a sample's time is spent here. Not inlined, so that all its values stay in registers.
#[inline(never)]
fn follow_fast(base: u64, buffered: &[AtomicU64], cursor: &mut Cursor, out: &[AtomicU64]) -> usize {
    // Exclude frames whose end address would wrap.
    let usable = buffered.len().min(((u64::MAX - base) / 8) as usize);
    let Some(return_addresses) = buffered.get(1..usable) else {
        return 0;
    };
    // The rotation makes the index huge if a frame is misaligned or below the buffer.
    let index_of = |frame: u64| frame.wrapping_sub(base).rotate_right(3) as usize;
    let address_of = |index: usize| base.wrapping_add((index as u64).rotate_left(3));
    let cursor_at = |index, previous| Cursor {
        min_frame: address_of(previous).wrapping_add(8),
        frame: address_of(index),
    };
    let mut index = index_of(cursor.frame);
    // Index of the previous frame's return address, which the next frame must be above.
    let mut previous = index_of(cursor.min_frame).wrapping_sub(1);
    let mut count = 0usize;
    // Chunking lets the compiler unroll the loop and check for space once per chunk.
    for chunk in out.chunks_exact(8) {
        for (done, slot) in chunk.iter().enumerate() {
            let return_address = match return_addresses.get(index) {
                Some(word) if index > previous => word.load(Relaxed),
                _ => 0,
            };
            if return_address == 0 {
                *cursor = cursor_at(index, previous);
                return count.wrapping_add(done);
            }
            slot.store(return_address, Relaxed);
            (index, previous) = (index_of(buffered[index].load(Relaxed)), index + 1);
        }
        count = count.wrapping_add(chunk.len());
    }
    *cursor = cursor_at(index, previous);
    count
}
