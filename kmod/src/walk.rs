// SPDX-License-Identifier: GPL-2.0

//! The frame-pointer walk over a user stack. It needs `core` alone, and is tested on the host.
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
//! Every value on the stack is the program's to choose, so all arithmetic on them is checked.
//! This runs in interrupt context: nothing here sleeps, allocates or panics.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::abi::{END_FULL, END_NO_PROGRESS, END_OF_CHAIN, END_UNREADABLE};
use crate::arch;

/// No stack lies below this, so small numbers that are left in `bp` cost no page fault.
const LOWEST_STACK: u64 = 64 << 10;
/// After a switch of stacks, a true frame has its caller's within this distance.
const LARGEST_FRAME: u64 = 16 << 20;

/// The user registers of a sampled thread.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct UserRegs {
    pub(crate) ip: u64,
    pub(crate) sp: u64,
    pub(crate) bp: u64,
    pub(crate) bx: u64,
    pub(crate) is_32_bit: bool,
}

/// A user stack, seen through one window at a time: a copy costs far more than a word of it does.
pub(crate) struct Stack<'a, F> {
    /// The address of the window's first word, a multiple of 8.
    base: u64,
    window: &'a [AtomicU64],
    scratch: &'a [AtomicU64],
    /// Fills words from an address on, and returns how many it could read.
    read: F,
}

impl<'a, F: FnMut(u64, &[AtomicU64]) -> usize> Stack<'a, F> {
    /// `window` is what has been copied from `base` on already; later windows go into `scratch`.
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

    /// The saved frame pointer and the return address at `frame`, each of `SIZE` bytes.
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

    /// Writes the instruction pointer and the return addresses to `out`. Returns how many there
    /// are, and which of the ABI's `END_*` stopped the walk. With `may_switch` the chain may go on
    /// to a lower stack, as that of C code does when Go has called it.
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
                for place in out.get(1..count).unwrap_or_default() {
                    place.store(arch::unsigned(place.load(Relaxed)), Relaxed);
                }
            }
            (count, end)
        }
    }

    /// Whether there seems to be a frame at an address. Code without frame pointers leaves pointers
    /// to data in `bp`, which mostly lies below the stack too.
    #[cold]
    fn is_frame<const SIZE: u64>(&mut self, frame: u64) -> bool {
        if frame < LOWEST_STACK || frame % SIZE != 0 {
            return false;
        }
        // Two words are all that this needs, and mostly there is no stack here to walk.
        self.base = frame & !7;
        let two = self.scratch.get(..2).unwrap_or_default();
        self.window = two.get(..(self.read)(self.base, two)).unwrap_or_default();
        let distance = |(next, _): (u64, u64)| next.wrapping_sub(frame);
        let distance = self.frame_in_window::<SIZE>(frame).map(distance);
        distance.is_some_and(|bytes| (2 * SIZE..LARGEST_FRAME).contains(&bytes))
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
        // Where the lowest stack so far begins; 0 if the walk is to stay on one.
        let mut lowest = if may_switch { sp } else { 0 };
        loop {
            // Callers lie above their callees, so a chain that only climbs cannot loop. Nor can one
            // whose every switch goes lower than it has ever been.
            if frame < floor || frame % SIZE != 0 {
                if frame == 0 {
                    return (count, END_OF_CHAIN);
                }
                // A switch is believed of a saved frame pointer only, not of the register.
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
            // Only now is it known that there is a frame which does not fit.
            let Some(place) = out.get(count) else {
                return (count, END_FULL);
            };
            place.store(return_address, Relaxed);
            floor = above;
            frame = next;
            count = count.wrapping_add(1);
            if SIZE == 8 {
                let room = out.get(count..).unwrap_or_default();
                let mut link = Link { floor, frame };
                count = count.wrapping_add(follow_fast(self.base, self.window, &mut link, room));
                Link { floor, frame } = link;
            }
        }
    }
}

/// The next frame, and the end of the one before it.
struct Link {
    floor: u64,
    frame: u64,
}

/// Follows 64-bit frames for as long as they are plainly sound and in the window, and returns how
/// many. Whatever stops it is left for [`Stack::follow`] to judge. The link's `floor` is the end of
/// a frame in the window.
///
/// Most of a sample's cost is here. It is not inlined, so that all its values stay in registers.
#[inline(never)]
fn follow_fast(base: u64, window: &[AtomicU64], link: &mut Link, out: &[AtomicU64]) -> usize {
    // A frame whose end would wrap around is not to be found here.
    let usable = window.len().min(((u64::MAX - base) / 8) as usize);
    let Some(returns) = window.get(1..usable) else {
        return 0;
    };
    // The rotation turns a misaligned frame, like one below the window, into a huge index.
    let index_of = |frame: u64| frame.wrapping_sub(base).rotate_right(3) as usize;
    let address_of = |index: usize| base.wrapping_add((index as u64).rotate_left(3));
    let link_at = |index, last| Link {
        floor: address_of(last).wrapping_add(8),
        frame: address_of(index),
    };
    let (mut index, mut last) = (index_of(link.frame), index_of(link.floor).wrapping_sub(1));
    let mut count = 0usize;
    // In groups, so that the compiler unrolls the loop and tests for room once in each.
    for group in out.chunks_exact(8) {
        for (done, place) in group.iter().enumerate() {
            let return_address = match returns.get(index) {
                Some(word) if index > last => word.load(Relaxed),
                _ => 0,
            };
            if return_address == 0 {
                *link = link_at(index, last);
                return count.wrapping_add(done);
            }
            place.store(return_address, Relaxed);
            (index, last) = (index_of(window[index].load(Relaxed)), index + 1);
        }
        count = count.wrapping_add(group.len());
    }
    *link = link_at(index, last);
    count
}
