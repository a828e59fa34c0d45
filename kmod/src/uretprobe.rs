// SPDX-License-Identifier: GPL-2.0

//! Restores the return addresses that uretprobes replaced with the trampoline address. Runs in IRQ
//! or NMI context. Uses only `core`; tested on the host.
//!
//! Every copy of stack memory is patched, so the frame-pointer walker, the table unwinder and user
//! space all see an unprobed stack. The kernel lists each probed call as a return instance.
//! Instances are matched by stack address, not in order as perf does, because `longjmp` leaves
//! stale instances on the list.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::arch;

/// Limits the VMA lookups per read of stack memory on arm64.
const MAX_CANDIDATES: usize = 256;

/// `struct sysprof_return_instance`: a probed call that has not returned.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct ReturnInstance {
    /// Stack pointer at function entry.
    pub(crate) entry_sp: u64,
    pub(crate) return_address: u64,
}

pub(crate) trait Uretprobes {
    /// The memory page size, to which the trampoline is aligned.
    const PAGE_BYTES: u64;

    /// Returns the pending instances, innermost first. The kernel keeps at most 64.
    fn pending(&self) -> impl Iterator<Item = ReturnInstance>;

    /// Returns whether `address` is the trampoline's. Costs a VMA lookup.
    fn is_trampoline(&self, address: u64) -> bool;

    fn may_be_trampoline(address: u64) -> bool {
        address != 0 && address % Self::PAGE_BYTES == 0
    }

    /// Patches `words`, a stack copy from address `base`, on x86, where the return address is at
    /// the entry `sp`.
    fn restore_pushed(&self, base: u64, words: &[AtomicU64], is_64_bit: bool) {
        let (word_size, mask) = if is_64_bit {
            (8, u64::MAX)
        } else {
            (4, u32::MAX.into())
        };
        for instance in self.pending() {
            let offset = instance.entry_sp.wrapping_sub(base);
            let word = words.get((offset / 8) as usize);
            let Some(word) = word.filter(|_| offset % word_size == 0) else {
                continue;
            };
            let (old, shift) = (word.load(Relaxed), offset % 8 * 8);
            let address = (old >> shift) & mask;
            if Self::may_be_trampoline(address) && self.is_trampoline(address) {
                let restored = (instance.return_address & mask) << shift;
                word.store((old & !(mask << shift)) | restored, Relaxed);
            }
        }
    }

    /// Patches `words` on arm64, where a function may save the link register (LR) anywhere below
    /// its entry `sp`.
    fn restore_saved_lrs(&self, base: u64, words: &[AtomicU64]) {
        let is_candidate = |word: &AtomicU64| {
            let address = arch::strip_pac(word.load(Relaxed));
            Self::may_be_trampoline(address)
        };
        let candidates = (1u64..).zip(words).filter(|(_, word)| is_candidate(word));
        for (count, word) in candidates.take(MAX_CANDIDATES) {
            let word_end = base.wrapping_add(count.wrapping_mul(8));
            word.store(self.restore_lr(word.load(Relaxed), word_end), Relaxed);
        }
    }

    /// Returns the original LR of the innermost function whose entry `sp` is at or above `sp`.
    fn restore_lr(&self, lr: u64, sp: u64) -> u64 {
        let address = arch::strip_pac(lr);
        if !Self::may_be_trampoline(address) || !self.is_trampoline(address) {
            return lr;
        }
        let innermost = self.pending().find(|instance| instance.entry_sp >= sp);
        innermost.map_or(lr, |instance| instance.return_address)
    }
}
