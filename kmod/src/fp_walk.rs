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
    pub(crate) bx: u64,
    pub(crate) is_32_bit: bool,
}

/// A user stack, copied one window at a time because each copy has a high fixed cost.
pub(crate) struct Stack<'a, F> {
    /// Address of the window's first word; a multiple of 8.
    base: u64,
    window: &'a [AtomicU64],
    scratch: &'a [AtomicU64],
    /// Copies words from a user address, and returns how many were readable.
    read: F,
}

impl<'a, F: FnMut(u64, &[AtomicU64]) -> usize> Stack<'a, F> {
    /// `window` holds words already copied from `base`. Later windows are read into `scratch`.
    pub(crate) fn new(
        base: u64,
        window: &'a [AtomicU64],
        scratch: &'a [AtomicU64],
        read: F,
    ) -> Self {
        Self {
            base,
            window,
            scratch,
            read,
        }
    }

    /// Returns the saved frame pointer and return address at `frame`, each `SIZE` bytes wide.
    #[inline(always)]
    fn frame_in_window<const SIZE: u64>(&self, frame: u64) -> Option<(u64, u64)> {
        // A frame below the window wraps to an offset far past its end.
        let index = (frame.wrapping_sub(self.base) / 8) as usize;
        if SIZE == 4 && frame % 8 == 0 {
            let both = self.window.get(index)?.load(Relaxed);
            return Some((both & 0xffff_ffff, both >> 32));
        }
        let second = self.window.get(index + 1)?.load(Relaxed);
        let first = self.window.get(index)?.load(Relaxed);
        Some(if SIZE == 4 {
            (first >> 32, second & 0xffff_ffff)
        } else {
            (first, second)
        })
    }

    #[inline(always)]
    fn frame<const SIZE: u64>(&mut self, frame: u64) -> Option<(u64, u64)> {
        if let Some(found) = self.frame_in_window::<SIZE>(frame) {
            return Some(found);
        }
        self.base = frame & !7;
        let words = (self.read)(self.base, self.scratch);
        self.window = self.scratch.get(..words)?;
        self.frame_in_window::<SIZE>(frame)
    }

    /// Writes the instruction pointer and return addresses to `out`. Returns their count and the
    /// `END_*` reason. `may_switch` lets the chain continue on a lower stack, as it does from C
    /// code called by Go.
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
            self.follow::<4>(
                regs.sp & 0xffff_ffff,
                regs.bp & 0xffff_ffff,
                may_switch,
                out,
            )
        } else {
            let floor = regs.sp.saturating_sub(arch::RECORD_BELOW_SP);
            let (count, end) = self.follow::<8>(floor, regs.bp, may_switch, out);
            if arch::HAS_LINK_REGISTER {
                for slot in out.get(1..count).unwrap_or_default() {
                    slot.store(arch::strip_pac(slot.load(Relaxed)), Relaxed);
                }
            }
            (count, end)
        }
    }

    /// Returns whether `frame` looks like a frame record. Code without frame pointers leaves data
    /// pointers in `bp`, and those are usually below the stack too.
    #[cold]
    fn is_frame<const SIZE: u64>(&mut self, frame: u64) -> bool {
        if frame < MIN_STACK_ADDRESS || frame % SIZE != 0 {
            return false;
        }
        // Copy only the two words needed, since this is usually not a stack.
        self.base = frame & !7;
        let two = self.scratch.get(..2).unwrap_or_default();
        self.window = two.get(..(self.read)(self.base, two)).unwrap_or_default();
        let distance = |(next, _): (u64, u64)| next.wrapping_sub(frame);
        let distance = self.frame_in_window::<SIZE>(frame).map(distance);
        distance.is_some_and(|bytes| (2 * SIZE..MAX_FRAME_BYTES).contains(&bytes))
    }

    #[inline(always)]
    fn follow<const SIZE: u64>(
        &mut self,
        sp: u64,
        bp: u64,
        may_switch: bool,
        out: &[AtomicU64],
    ) -> (usize, u8) {
        let mut floor = sp;
        let mut frame = bp;
        let mut count = 1;
        // Start of the lowest stack seen so far, or 0 if stack switches are not allowed.
        let mut lowest = if may_switch { sp } else { 0 };
        loop {
            // No loop is possible: frames ascend, and a stack switch must go below all earlier
            // ones.
            if frame < floor || frame % SIZE != 0 {
                if frame == 0 {
                    return (count, END_OF_CHAIN);
                }
                // Accept a stack switch only from a saved frame pointer, not from the register.
                if count == 1 || frame >= lowest || !self.is_frame::<SIZE>(frame) {
                    return (count, END_NO_PROGRESS);
                }
                lowest = frame;
            }
            let Some(above) = frame.checked_add(2 * SIZE) else {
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
            floor = above;
            frame = next;
            count = count.wrapping_add(1);
            if SIZE == 8 {
                let free = out.get(count..).unwrap_or_default();
                let mut cursor = Cursor { floor, frame };
                count = count.wrapping_add(follow_fast(self.base, self.window, &mut cursor, free));
                Cursor { floor, frame } = cursor;
            }
        }
    }
}

/// The next frame's address, and the end of the previous frame record (`floor`).
struct Cursor {
    floor: u64,
    frame: u64,
}

/// Fast path: follows valid 64-bit frames within the window, and returns their count.
/// [`Stack::follow`] handles the frame that stops it. `cursor.floor` must be the end of a frame
/// record in the window.
///
/// This is most of a sample's cost. It is not inlined, so that all its values stay in registers.
#[inline(never)]
fn follow_fast(base: u64, window: &[AtomicU64], cursor: &mut Cursor, out: &[AtomicU64]) -> usize {
    // Exclude frames whose end address would wrap.
    let usable = window.len().min(((u64::MAX - base) / 8) as usize);
    let Some(returns) = window.get(1..usable) else {
        return 0;
    };
    // The rotation gives a misaligned frame a huge index, as it does a frame below the window.
    let index_of = |frame: u64| frame.wrapping_sub(base).rotate_right(3) as usize;
    let address_of = |index: usize| base.wrapping_add((index as u64).rotate_left(3));
    let cursor_at = |index, last| Cursor {
        floor: address_of(last).wrapping_add(8),
        frame: address_of(index),
    };
    let mut index = index_of(cursor.frame);
    let mut last = index_of(cursor.floor).wrapping_sub(1);
    let mut count = 0usize;
    // Chunking lets the compiler unroll the loop and check for space once per chunk.
    for chunk in out.chunks_exact(8) {
        for (done, slot) in chunk.iter().enumerate() {
            let return_address = match returns.get(index) {
                Some(word) if index > last => word.load(Relaxed),
                _ => 0,
            };
            if return_address == 0 {
                *cursor = cursor_at(index, last);
                return count.wrapping_add(done);
            }
            slot.store(return_address, Relaxed);
            (index, last) = (index_of(window[index].load(Relaxed)), index + 1);
        }
        count = count.wrapping_add(chunk.len());
    }
    *cursor = cursor_at(index, last);
    count
}
