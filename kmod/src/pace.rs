// SPDX-License-Identifier: GPL-2.0

//! Chooses the time to a clock's next sample. Interrupt context.

use crate::limits;
use crate::sys::context::Context;
use crate::sys::counter::Overflow;

pub(crate) const SECOND: u64 = 1_000_000_000;

/// Below this total rate, even the slowest samples leave a CPU most of its time.
const HARMLESS_RATE: u64 = 2_000;
/// Above it, sampling gets at most one part in this many of a CPU.
const CPU_PARTS: u64 = 4;

/// A clock's interval until its first sample, with which each descendant of a target starts too.
///
/// It is close to 13/24 of a period, the mean wait for a sample from a random moment: a whole period
/// would cost every task half a sample, and hide all that are shorter. It is far from any simple
/// fraction, because an idle CPU repeats it, and would keep missing work that comes in step.
pub(crate) fn first_interval(period: u64) -> u64 {
    period * 54_086 / 100_000
}

/// Sets the next interval of a clock with this mean `period`, for a sample that began at `began`.
/// Returns whether it had to be stretched to protect the machine.
#[inline]
pub(crate) fn schedule(context: &Context, overflow: &Overflow, period: u64, began: u64) -> bool {
    // Anywhere from a half to one and a half periods, so that periodic work is not sampled in
    // lockstep. The low bits of the time are noise; the multiplications spread them.
    let mixed = began.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let fraction = (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let interval = period / 2 + ((u128::from(fraction) * u128::from(period)) >> 64) as u64;

    let total_rate = limits::total_rate();
    if total_rate > HARMLESS_RATE {
        // The period at which this clock stays within its part, if every sample were like this one.
        let spent = context.now().saturating_sub(began);
        let load = spent.saturating_mul(CPU_PARTS).saturating_mul(total_rate);
        if load > SECOND {
            let stretch = (load / (SECOND / 16)).min(100 * 16);
            overflow.set_interval((interval.min(SECOND) * stretch / 16).max(interval));
            return true;
        }
    }
    overflow.set_interval(interval);
    false
}
