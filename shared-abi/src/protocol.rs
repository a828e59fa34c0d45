// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Both halves of a configured ring's protocol: one writer that never waits, and readers that
//! cannot write.
//!
//! ```text
//! writer of trace n                          reader of trace n
//!   sequence[n % slots] = n + 1                produced > n?
//!   reserved = end of the payload              acquire fence          (pairs with B)
//!   release fence  (A)                         copy slot and payload
//!   write slot and payload                     acquire fence          (pairs with A)
//!   release fence  (B)                         sequence[n % slots] == n + 1?
//!   produced = n + 1                           reserved - payload's start <= capacity?
//! ```
//!
//! B makes trace `n` whole for a reader that has seen it counted. A makes sure that a reader who
//! copied any word of a later trace or payload also sees the announcement, and discards its copy.
//! All accesses are relaxed, with fences between, because the reader's mapping is read-only.

use core::sync::atomic::{fence, AtomicU64, Ordering};

/// A word of shared memory. The model checker substitutes its own.
pub trait Word {
    /// A relaxed load.
    fn get(&self) -> u64;
    /// A relaxed store.
    fn set(&self, value: u64);
    /// A fence.
    fn fence(order: Ordering);
}

impl Word for AtomicU64 {
    #[inline]
    fn get(&self) -> u64 {
        self.load(Ordering::Relaxed)
    }

    #[inline]
    fn set(&self, value: u64) {
        self.store(value, Ordering::Relaxed);
    }

    #[inline]
    fn fence(order: Ordering) {
        fence(order);
    }
}

/// The words of a ring that the protocol uses.
pub trait Shared {
    /// What they are.
    type Word: Word;
    /// How many traces the ring holds.
    const SLOTS: u64;
    /// The next slot to be written.
    fn head(&self) -> &Self::Word;
    /// How many traces have been published.
    fn produced(&self) -> &Self::Word;
    /// One more than the number of the trace that has, or is getting, the slot of trace `number`.
    fn sequence(&self, number: u64) -> &Self::Word;
    /// How many payload bytes have been handed out.
    fn reserved(&self) -> &Self::Word;
    /// The size of the payload ring in bytes: a power of two, or 0.
    fn capacity(&self) -> u64;
}

/// A trace that is being written.
#[must_use]
pub struct Claim {
    /// Its number.
    pub number: u64,
    /// Where its payload starts. Modulo the capacity, it does not cross the ring's end.
    pub payload: u64,
}

impl Claim {
    /// Announces the next trace, with a payload of at most the ring's capacity.
    #[inline]
    pub fn new<R: Shared>(ring: &R, payload_bytes: u64) -> Self {
        let number = ring.produced().get();
        ring.sequence(number).set(number.wrapping_add(1));
        let mut claim = Self { number, payload: 0 };
        claim.reserve(ring, payload_bytes);
        claim
    }

    /// Announces a payload for a trace that was claimed with none. The slot may be written before.
    #[inline]
    pub fn reserve<R: Shared>(&mut self, ring: &R, payload_bytes: u64) {
        let mut payload = ring.reserved().get();
        if payload_bytes != 0 {
            let before_end = ring.capacity() - (payload & ring.capacity().wrapping_sub(1));
            if payload_bytes > before_end {
                payload = payload.wrapping_add(before_end);
            }
            ring.reserved().set(payload.wrapping_add(payload_bytes));
        }
        R::Word::fence(Ordering::Release);
        self.payload = payload;
    }

    /// Publishes the trace.
    #[inline]
    pub fn publish<R: Shared>(self, ring: &R) {
        let produced = self.number.wrapping_add(1);
        R::Word::fence(Ordering::Release);
        ring.produced().set(produced);
        ring.head().set(produced % R::SLOTS);
    }
}

/// A reader's place in one ring. Each trace before `current` was either confirmed or is in `lost`.
#[derive(Debug, Default)]
pub struct Cursor {
    /// The number of the next trace to read.
    pub current: u64,
    /// Traces that were overwritten before they were read.
    pub lost: u64,
}

impl Cursor {
    /// The number of the next trace to copy, if there is one.
    #[inline]
    pub fn peek<R: Shared>(&mut self, ring: &R) -> Option<u64> {
        let waiting = ring.produced().get().saturating_sub(self.current);
        R::Word::fence(Ordering::Acquire);
        let lapped = waiting.saturating_sub(R::SLOTS);
        self.lost += lapped;
        self.current += lapped;
        (waiting != 0).then_some(self.current)
    }

    /// Moves past the trace that [`Self::peek`] gave, and says whether the copy of it is whole.
    /// `payload` is where its payload starts, if any of it was copied.
    #[inline]
    #[must_use]
    pub fn confirm<R: Shared>(&mut self, ring: &R, payload: Option<u64>) -> bool {
        R::Word::fence(Ordering::Acquire);
        let whole = ring.sequence(self.current).get() == self.current + 1
            && payload.is_none_or(|at| ring.reserved().get().wrapping_sub(at) <= ring.capacity());
        self.current += 1;
        self.lost += u64::from(!whole);
        whole
    }
}
