// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The lock-free protocol of a per-CPU ring: one writer that never waits and overwrites old traces,
//! and consumers with a read-only mapping. A trace is one sample in a ring slot. Its payload
//! (variable-length data) is in a separate ring of bytes.
//!
//! ```text
//! writer of trace n                          consumer of trace n
//!   sequence[n % slots] = n + 1                produced > n?
//!   reserved = end of the payload              acquire fence          (pairs with B)
//!   release fence  (A)                         copy slot and payload
//!   write slot and payload                     acquire fence          (pairs with A)
//!   release fence  (B)                         sequence[n % slots] == n + 1?
//!   produced = n + 1                           reserved - payload's start <= capacity?
//! ```
//!
//! Fence B makes all of trace `n` visible to a consumer that has seen `produced > n`. Fence A
//! ensures that a consumer that copied any word of a later trace or payload also sees the new
//! `sequence` or `reserved`, and discards its copy. All accesses are relaxed and ordered by fences,
//! because the consumer's mapping is read-only.

use core::sync::atomic::{fence, AtomicU64, Ordering};

/// A word of shared memory. The loom tests substitute their own type.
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

/// The shared words of a ring that the protocol uses.
pub trait Shared {
    /// The atomic word type.
    type Word: Word;
    /// Number of trace slots in the ring.
    const SLOTS: u64;
    /// Index of the next slot to be written.
    fn head(&self) -> &Self::Word;
    /// Number of traces published.
    fn produced(&self) -> &Self::Word;
    /// Sequence word of trace `number`'s slot: the number of the last trace to claim it, plus one.
    fn sequence(&self, number: u64) -> &Self::Word;
    /// Total payload bytes reserved.
    fn reserved(&self) -> &Self::Word;
    /// Size of the payload ring in bytes: a power of two, or 0.
    fn capacity(&self) -> u64;
}

/// A trace that is being written.
#[must_use]
pub struct Claim {
    /// The trace's number.
    pub number: u64,
    /// Start of the payload, before reduction modulo the capacity. A payload never wraps around.
    pub payload: u64,
}

impl Claim {
    /// Claims the next slot and `payload_bytes` of payload, which must not exceed the capacity.
    #[inline]
    pub fn new<R: Shared>(ring: &R, payload_bytes: u64) -> Self {
        let number = ring.produced().get();
        ring.sequence(number).set(number.wrapping_add(1));
        let mut claim = Self { number, payload: 0 };
        claim.reserve(ring, payload_bytes);
        claim
    }

    /// Reserves a payload for a trace that was claimed without one. The trace's slot may be written
    /// before this call.
    #[inline]
    pub fn reserve<R: Shared>(&mut self, ring: &R, payload_bytes: u64) {
        let mut payload = ring.reserved().get();
        if payload_bytes != 0 {
            let bytes_to_end = ring.capacity() - (payload & ring.capacity().wrapping_sub(1));
            if payload_bytes > bytes_to_end {
                payload = payload.wrapping_add(bytes_to_end);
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

/// A consumer's position in one ring. Each trace before `current` was confirmed or counted in
/// `lost`.
#[derive(Debug, Default)]
pub struct Cursor {
    /// Number of the next trace to read.
    pub current: u64,
    /// Count of traces that were overwritten before they were read.
    pub lost: u64,
}

impl Cursor {
    /// Returns the number of the next trace to copy, if any.
    #[inline]
    pub fn peek<R: Shared>(&mut self, ring: &R) -> Option<u64> {
        let pending = ring.produced().get().saturating_sub(self.current);
        R::Word::fence(Ordering::Acquire);
        let overwritten = pending.saturating_sub(R::SLOTS);
        self.lost += overwritten;
        self.current += overwritten;
        (pending != 0).then_some(self.current)
    }

    /// Advances past the trace from [`Self::peek`], and returns whether the copy of it is intact.
    /// `payload` is the payload's start, if any of the payload was copied.
    #[inline]
    #[must_use]
    pub fn confirm<R: Shared>(&mut self, ring: &R, payload: Option<u64>) -> bool {
        R::Word::fence(Ordering::Acquire);
        let intact = ring.sequence(self.current).get() == self.current + 1
            && payload.is_none_or(|at| ring.reserved().get().wrapping_sub(at) <= ring.capacity());
        self.current += 1;
        self.lost += u64::from(!intact);
        intact
    }
}
