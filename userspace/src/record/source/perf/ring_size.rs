//! Chooses the size of the perf backend's rings and of the stack copy.
//!
//! Every sample occupies the stack copy's full size in the ring, used or not. A small ring with
//! large samples overruns before the drain thread wakes up, so the two sizes shrink together.

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::profile::Setup;
use crate::record::source::memory_budget::{self, MIN_STACK_BYTES};
use crate::sys::page_size;

/// Duration of sampling that a ring should hold.
const RING_MILLISECONDS: u64 = 250;
const MAX_RING_BYTES: usize = 16 << 20;
/// Limit on all rings together, for machines with many CPUs. It never shrinks the stack copy.
const MAX_TOTAL_BYTES: usize = 512 << 20;
const MIN_RING_BYTES: usize = 32 << 10;
const MAX_RECORD_BYTES: usize = 1 << 16;
/// Allowance for a sample without its stack copy. A callchain has at most 127 frames, usually few.
const SAMPLE_OVERHEAD_BYTES: usize = 1 << 10;
/// Scheduling latency of the drain thread that a ring must be able to absorb.
const LATENCY_MILLISECONDS: u64 = 32;
/// Cap on the samples reserved for that latency. At high rates, it is better to lose some samples
/// than to truncate every stack.
const MAX_RESERVED_SAMPLES: u64 = 32;
/// A stack copy size that fits most stacks. To keep this size, up to half of the reserved samples
/// are given up.
const COMMON_STACK_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shortage {
    Memory,
    LockedMemory,
}

pub struct RingSize {
    pub bytes: usize,
    shortage: Option<Shortage>,
    /// Samples per second per CPU.
    rate: u64,
    wanted_stack: u32,
    /// Whether the user chose the stack copy's size. If so, it is kept as long as two samples fit.
    is_stack_fixed: bool,
}

impl RingSize {
    /// Returns the preferred size, before any memory limit is applied.
    pub fn new(rate: u64, wanted_stack: u32, is_stack_fixed: bool) -> Self {
        let samples = (rate * RING_MILLISECONDS / 1000).max(4) as usize;
        let bytes = samples.saturating_mul(record_bytes(wanted_stack));
        let bytes = bytes.clamp(MIN_RING_BYTES, MAX_RING_BYTES);
        Self {
            bytes: bytes.next_power_of_two().max(page_size()),
            shortage: None,
            rate,
            wanted_stack,
            is_stack_fixed,
        }
    }

    /// Shrinks `n_rings` rings to fit in memory, and in the memlock limit minus `locked_bytes`.
    pub fn fit(&mut self, n_rings: usize, locked_bytes: usize) -> Result<()> {
        let lockable = memory_budget::lockable_bytes().saturating_sub(locked_bytes);
        let fits = self.fit_into(n_rings, memory_budget::ring_budget(), lockable);
        ensure!(fits, memory_budget::low_memory_error(n_rings));
        Ok(())
    }

    fn fit_into(&mut self, n_rings: usize, budget: usize, lockable: usize) -> bool {
        // Each ring has a control page.
        let per_ring = |total: usize| (total / n_rings.max(1)).saturating_sub(page_size());
        let per_ring_limit = MAX_TOTAL_BYTES / n_rings.max(1);
        let for_full_stacks = MAX_RESERVED_SAMPLES as usize * MAX_RECORD_BYTES;
        self.limit(per_ring_limit.max(for_full_stacks), None);
        self.limit(per_ring(budget), Some(Shortage::Memory));
        // If even the smallest ring exceeds the memlock limit, `mmap` fails harmlessly.
        self.limit(per_ring(lockable), Some(Shortage::LockedMemory));
        self.bytes <= per_ring(budget)
    }

    fn limit(&mut self, max_bytes: usize, shortage: Option<Shortage>) {
        let max_bytes = 1 << max_bytes.max(MIN_RING_BYTES).max(page_size()).ilog2();
        if max_bytes < self.bytes {
            self.bytes = max_bytes;
            self.shortage = shortage;
        }
    }

    /// Halves the size after `mmap` failed with `error`. Returns false at the minimum size.
    pub fn halve(&mut self, error: &io::Error) -> bool {
        let shortage = match error.raw_os_error() {
            Some(libc::ENOMEM) => Shortage::Memory,
            _ => Shortage::LockedMemory,
        };
        let before = self.bytes;
        self.limit(before / 2, Some(shortage));
        self.bytes < before
    }

    pub fn stack_bytes(&self) -> u32 {
        let samples =
            (self.rate * LATENCY_MILLISECONDS / 1000).clamp(4, MAX_RESERVED_SAMPLES) as usize;
        let max_record = if self.is_stack_fixed {
            self.bytes / 2
        } else {
            let per_sample = self.bytes / samples;
            per_sample.max(COMMON_STACK_BYTES.min(2 * per_sample))
        };
        if self.shortage.is_none() || record_bytes(self.wanted_stack) <= max_record {
            return self.wanted_stack;
        }
        let whole_kilobytes = (max_record / 1024 * 1024) as u32;
        whole_kilobytes.max(MIN_STACK_BYTES).min(self.wanted_stack)
    }

    /// Returns the time in which samples fill a ring.
    pub fn fill_time(&self) -> Duration {
        let samples = self.bytes / record_bytes(self.stack_bytes());
        Duration::from_micros(samples as u64 * 1_000_000 / self.rate.max(1))
    }

    pub fn note_shortage(&self, setup: &mut Setup) {
        setup.short_of_memory = self.shortage == Some(Shortage::Memory);
        setup.short_of_locked_memory = self.shortage == Some(Shortage::LockedMemory);
    }
}

fn record_bytes(stack_bytes: u32) -> usize {
    (stack_bytes as usize + SAMPLE_OVERHEAD_BYTES).min(MAX_RECORD_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::settings::PERF_MAX_STACK_BYTES;

    const UNLIMITED: usize = usize::MAX;

    /// Returns the sizes of a ring and a stack copy in kB, at 1 kHz.
    fn sizes(n_rings: usize, budget: usize, lockable: usize) -> Option<(usize, u32)> {
        let mut size = RingSize::new(1000, PERF_MAX_STACK_BYTES, false);
        let fits = size.fit_into(n_rings, budget, lockable);
        fits.then(|| (size.bytes >> 10, size.stack_bytes().div_ceil(1024)))
    }

    #[test]
    fn many_cpus_do_not_shrink_the_stack_copy() {
        assert_eq!(sizes(2, UNLIMITED, UNLIMITED), Some((16 << 10, 64)));
        assert_eq!(sizes(1024, UNLIMITED, UNLIMITED), Some((2 << 10, 64)));
    }

    #[test]
    fn eight_megabytes_of_memlock_on_32_cpus_hold_32_samples_a_ring() {
        // `perf_event_mlock_kb` adds 516 kB per CPU, of which 140 are locked already.
        let lockable = (8 << 20) + 32 * ((516 - 140) << 10);
        assert_eq!(sizes(32, UNLIMITED, lockable), Some((512, 16)));
    }

    #[test]
    fn rings_never_exceed_the_budget() {
        for budget in (0..40).map(|step| step * step * 30_000) {
            match sizes(12, budget, UNLIMITED) {
                Some((ring, stack)) => {
                    assert!(12 * ring * 1024 <= budget && ring / stack as usize >= 8);
                }
                None => assert!(budget < 12 * (MIN_RING_BYTES + page_size())),
            }
        }
    }

    #[test]
    fn a_chosen_stack_size_is_kept_while_two_samples_fit() {
        let mut size = RingSize::new(1000, PERF_MAX_STACK_BYTES, true);
        assert!(size.fit_into(1, UNLIMITED, 300 << 10));
        assert_eq!(size.stack_bytes(), PERF_MAX_STACK_BYTES);
    }
}
