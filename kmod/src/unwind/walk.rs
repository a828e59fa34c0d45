// SPDX-License-Identifier: GPL-2.0

//! The walk over a user stack by unwind tables. It needs `core` alone, and is tested on the host.
//!
//! It runs in interrupt context: nothing here sleeps, allocates or panics, and each turn of a loop
//! uses up a place in the trace.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::cache::{RuleCache, LARGE_FRAME_WORDS};
use crate::abi::table::{Frame, Row, Step};
use crate::abi::FRAME_INTERRUPTED;
use crate::arch;

/// A step reads the return address first, and then saved registers up to this far below it.
const SAVED_BYTES: u64 = 48;
/// After a frame of this size the next is likely as large, and copying what lies between is waste.
const LARGE_FRAME_BYTES: u64 = LARGE_FRAME_WORDS as u64 * 8;
/// What is copied then.
const SMALL_WINDOW_WORDS: usize = 12;
/// The smallest page.
const PAGE_BYTES: u64 = 4096;

/// Why a walk ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Outermost,
    Full,
    NoTable,
    /// The row says `Stop`, or there is no file's code at the address.
    NoRule,
    Restart,
    Busy,
    Broken,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Walked {
    /// How many frames were written. After `Outermost` they include `frame`; otherwise it is next.
    pub(crate) count: usize,
    pub(crate) end: End,
    pub(crate) frame: Frame,
    /// The instruction at which `frame`'s row is looked up.
    pub(crate) address: u64,
}

/// A user stack, seen through one window at a time.
pub(crate) struct Stack<'a, F> {
    /// The address of the window's first word.
    base: u64,
    window: &'a [AtomicU64],
    scratch: &'a [AtomicU64],
    /// Fills words from an address on, and returns how many it could read.
    read: F,
}

#[inline(always)]
fn word_at(base: u64, window: &[AtomicU64], address: u64) -> Option<u64> {
    // The rotation turns a misaligned address, like one below the window, into a huge index.
    let index = address.wrapping_sub(base).rotate_right(3) as usize;
    Some(window.get(index)?.load(Relaxed))
}

impl<'a, F: FnMut(u64, &[AtomicU64]) -> usize> Stack<'a, F> {
    pub(crate) fn new(scratch: &'a [AtomicU64], read: F) -> Self {
        Self {
            base: 0,
            window: &[],
            scratch,
            read,
        }
    }

    /// The word at an address, for a step out of the frame at `sp`.
    #[inline(always)]
    fn word(&mut self, address: u64, sp: u64) -> Option<u64> {
        word_at(self.base, self.window, address).or_else(|| self.move_window(address, sp))
    }

    #[inline(never)]
    fn move_window(&mut self, address: u64, sp: u64) -> Option<u64> {
        // The page below may never have been touched, and a copy ends at such a page.
        let below = SAVED_BYTES.min(address % PAGE_BYTES) & !7;
        self.base = address.wrapping_sub(below);
        let into = match self.scratch.get(..SMALL_WINDOW_WORDS) {
            Some(small) if address.wrapping_sub(sp) >= LARGE_FRAME_BYTES => small,
            _ => self.scratch,
        };
        let words = (self.read)(self.base, into);
        self.window = into.get(..words).unwrap_or_default();
        word_at(self.base, self.window, address)
    }

    /// Writes the frames from `frame` outwards to `out`. `find` gives the row for an address that is
    /// not in the cache.
    #[inline(always)]
    pub(crate) fn unwind(
        mut self,
        mut frame: Frame,
        cache: &RuleCache<'_>,
        mut find: impl FnMut(u64) -> Result<Row, End>,
        out: &[AtomicU64],
    ) -> Walked {
        let mut count = 0usize;
        let mut address = frame.ip;
        let mut mark = 0;
        let end = loop {
            let Some(place) = out.get(count) else {
                break End::Full;
            };
            let row = match cache.get(address) {
                Some(row) => row,
                None => match find(address) {
                    Ok(row) => {
                        cache.put(address, row);
                        row
                    }
                    Err(end) => break end,
                },
            };
            place.store(frame.ip | mark, Relaxed);
            match row.step(&frame, |at| self.word(at, frame.sp)) {
                Step::Caller(caller) => {
                    frame = caller;
                    count = count.wrapping_add(1);
                    frame.ip = arch::unsigned(frame.ip);
                    // The tight loops know only of return addresses that a call has pushed.
                    if !arch::HAS_LINK_REGISTER {
                        let room = out.get(count..).unwrap_or_default();
                        let more = cache.unwind_fast(self.base, self.window, &mut frame, room);
                        count = count.wrapping_add(more);
                        let room = out.get(count..).unwrap_or_default();
                        let more = cache.unwind_large(&mut self.read, &mut frame, room);
                        count = count.wrapping_add(more);
                    }
                    // A call may be its function's last instruction, so it is not looked up by
                    // what follows it.
                    address = frame.ip.wrapping_sub(1);
                    mark = 0;
                }
                Step::Interrupted(interrupted) => {
                    frame = interrupted;
                    count = count.wrapping_add(1);
                    address = frame.ip;
                    mark = FRAME_INTERRUPTED;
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
