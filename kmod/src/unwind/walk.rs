// SPDX-License-Identifier: GPL-2.0

//! Walks a user stack using unwind table rows (packed unwind rules). Uses only `core`; tested on
//! the host.
//!
//! This runs in IRQ or NMI context and must not sleep, allocate or panic. Every loop iteration
//! fills one word of the output, which bounds the work.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::cache::{RuleCache, LARGE_FRAME_WORDS};
use crate::abi::table::{Frame, Row, Step};
use crate::abi::FRAME_INTERRUPTED;
use crate::arch;

/// Maximum distance of the callee-saved registers below the return address. A step reads the return
/// address first, so a refill starts this far below it.
const SAVED_BYTES: u64 = 48;
/// After a frame this large the next is probably large too, so filling the buffer would be wasted.
const LARGE_FRAME_BYTES: u64 = LARGE_FRAME_WORDS as u64 * 8;
/// Words read at a time after a large frame.
const SHORT_READ_WORDS: usize = 12;
/// The smallest supported memory page size.
const PAGE_BYTES: u64 = 4096;

/// The reason that a walk ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Outermost,
    Truncated,
    /// User space has not uploaded the rules for this code, or they are stale.
    NoTable,
    /// The rule is `Stop`, or the address is not in file-backed code.
    NoRule,
    /// The rule needs a register that tables do not track.
    Restart,
    /// The process's VMAs are being modified.
    Busy,
    /// A stack word was unreadable, or a step did not move up the stack.
    Broken,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Walked {
    /// Number of frames written. Includes `frame` only if `end` is `Outermost`.
    pub(crate) count: usize,
    pub(crate) end: End,
    /// The frame at which the walk ended.
    pub(crate) frame: Frame,
    /// Address at which `frame`'s row is looked up.
    pub(crate) address: u64,
}

/// A user stack, read through a buffer because each read of user memory has a high fixed cost.
pub(crate) struct Stack<'a, F> {
    /// User address of `buffered[0]`, the first stack word that has been read.
    base: u64,
    buffered: &'a [AtomicU64],
    scratch: &'a [AtomicU64],
    /// Copies words from a user address, and returns how many were readable.
    read: F,
}

#[inline(always)]
fn word_at(base: u64, buffered: &[AtomicU64], address: u64) -> Option<u64> {
    // The rotation makes the index huge if an address is misaligned or below the buffer.
    let index = address.wrapping_sub(base).rotate_right(3) as usize;
    Some(buffered.get(index)?.load(Relaxed))
}

impl<'a, F: FnMut(u64, &[AtomicU64]) -> usize> Stack<'a, F> {
    pub(crate) fn new(scratch: &'a [AtomicU64], read: F) -> Self {
        Self {
            base: 0,
            buffered: &[],
            scratch,
            read,
        }
    }

    /// Reads the word at `address` while unwinding the frame at `sp`.
    #[inline(always)]
    fn read_word(&mut self, address: u64, sp: u64) -> Option<u64> {
        word_at(self.base, self.buffered, address).or_else(|| self.refill(address, sp))
    }

    #[inline(never)]
    fn refill(&mut self, address: u64, sp: u64) -> Option<u64> {
        // Don't start in the page below: it may not be present, and the copy would stop there.
        let below = SAVED_BYTES.min(address % PAGE_BYTES) & !7;
        self.base = address.wrapping_sub(below);
        let into = match self.scratch.get(..SHORT_READ_WORDS) {
            Some(small) if address.wrapping_sub(sp) >= LARGE_FRAME_BYTES => small,
            _ => self.scratch,
        };
        let words = (self.read)(self.base, into);
        self.buffered = into.get(..words).unwrap_or_default();
        word_at(self.base, self.buffered, address)
    }

    /// Unwinds from `frame` into `out`. `find_row` looks up a row on a cache miss.
    #[inline(always)]
    pub(crate) fn unwind(
        mut self,
        mut frame: Frame,
        cache: &RuleCache<'_>,
        mut find_row: impl FnMut(u64) -> Result<Row, End>,
        out: &[AtomicU64],
    ) -> Walked {
        let mut count = 0usize;
        let mut address = frame.ip;
        let mut signal_flag = 0;
        let end = loop {
            let Some(slot) = out.get(count) else {
                break End::Truncated;
            };
            let row = match cache.get(address) {
                Some(row) => row,
                None => match find_row(address) {
                    Ok(row) => {
                        cache.put(address, row);
                        row
                    }
                    Err(end) => break end,
                },
            };
            slot.store(frame.ip | signal_flag, Relaxed);
            match row.step(&frame, |at| self.read_word(at, frame.sp)) {
                Step::Caller(caller) => {
                    frame = caller;
                    count = count.wrapping_add(1);
                    frame.ip = arch::strip_pac(frame.ip);
                    // The fast loops only handle return addresses that a call pushed on the stack.
                    if !arch::HAS_LINK_REGISTER {
                        let free = out.get(count..).unwrap_or_default();
                        let more = cache.unwind_fast(self.base, self.buffered, &mut frame, free);
                        count = count.wrapping_add(more);
                        let free = out.get(count..).unwrap_or_default();
                        let more = cache.unwind_large(&mut self.read, &mut frame, free);
                        count = count.wrapping_add(more);
                    }
                    // Look up the call itself: it may be the last instruction of its function.
                    address = frame.ip.wrapping_sub(1);
                    signal_flag = 0;
                }
                Step::Interrupted(interrupted) => {
                    frame = interrupted;
                    count = count.wrapping_add(1);
                    address = frame.ip;
                    signal_flag = FRAME_INTERRUPTED;
                }
                Step::Outermost => {
                    count = count.wrapping_add(1);
                    break End::Outermost;
                }
                Step::Restart => break End::Restart,
                Step::Stop => break End::NoRule,
                _ => break End::Broken,
            }
        };
        Walked {
            count,
            end,
            frame,
            address,
        }
    }
}
