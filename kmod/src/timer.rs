// SPDX-License-Identifier: GPL-2.0

//! Randomises and throttles the interval to the next sample of a `cpu-clock` or `task-clock` perf
//! event. Runs in IRQ context.

use crate::limits;
use crate::sys::context::Context;
use crate::sys::counter::Overflow;

pub(crate) const NSEC_PER_SEC: u64 = 1_000_000_000;

/// Sampling is not throttled up to this combined rate of all sessions, in Hz per CPU: even the
/// slowest samples then leave a CPU most of its time.
const MAX_UNTHROTTLED_RATE: u64 = 2_000;
/// Above that rate, sampling may use at most 1 / `CPU_SHARE_DIVISOR` of a CPU's time.
const CPU_SHARE_DIVISOR: u64 = 4;

/// Returns the interval before a counter's first sample. Inherited counters start with it too.
///
/// It is about 13/24 of a period, the mean time to the next sample from a random instant. A full
/// period would undercount each task by half a sample, and never sample tasks shorter than a
/// period. An idle CPU skips the overflow handler and thus [`rearm`], so its timer repeats this
/// interval. The fraction is slightly off 13/24, as a simple one could keep missing periodic work.
pub(crate) fn first_interval(period: u64) -> u64 {
    period * 54_086 / 100_000
}

/// Sets a counter's next interval, given its mean `period` and the current sample's start time.
/// Returns whether the interval was lengthened to limit overhead.
#[inline]
pub(crate) fn rearm(context: &Context, overflow: &Overflow, period: u64, start: u64) -> bool {
    // Uniform in 0.5 to 1.5 periods, to avoid sampling periodic work in lockstep. The timestamp's
    // low bits supply the randomness, and the multiplications mix them.
    let mixed = start.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let fraction = (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let interval = period / 2 + ((u128::from(fraction) * u128::from(period)) >> 64) as u64;

    let total_rate = limits::total_rate();
    if total_rate > MAX_UNTHROTTLED_RATE {
        // If all samples cost this much, `load` / `NSEC_PER_SEC` is the factor by which sampling
        // exceeds its budget. Lengthen the interval by that factor, up to 100.
        let sample_ns = context.now().saturating_sub(start);
        let load = sample_ns
            .saturating_mul(CPU_SHARE_DIVISOR)
            .saturating_mul(total_rate);
        if load > NSEC_PER_SEC {
            let sixteenths = (load / (NSEC_PER_SEC / 16)).min(100 * 16);
            overflow.set_interval((interval.min(NSEC_PER_SEC) * sixteenths / 16).max(interval));
            return true;
        }
    }
    overflow.set_interval(interval);
    false
}
