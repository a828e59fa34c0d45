// SPDX-License-Identifier: GPL-2.0

//! Tests the randomised sampling intervals against a simulated clock.

#[path = "../src/timer.rs"]
mod timer;

mod limits {
    thread_local!(pub static RATE: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

    pub fn total_rate() -> u64 {
        RATE.get()
    }
}

/// Mock of the kernel wrappers.
mod sys {
    pub mod context {
        pub struct Context(pub u64);

        impl Context {
            pub fn now(&self) -> u64 {
                self.0
            }
        }
    }

    pub mod counter {
        #[derive(Default)]
        pub struct Overflow(pub std::cell::Cell<u64>);

        impl Overflow {
            pub fn set_interval(&self, interval: u64) {
                self.0.set(interval);
            }
        }
    }
}

use sys::context::Context;
use sys::counter::Overflow;
use timer::NSEC_PER_SEC as SEC;

const PERIOD: u64 = 2_000_000;
const N_SAMPLES: usize = 100_000;

/// Returns the interval after a sample that took `cost` ns, and whether it was throttled.
fn next_interval(period: u64, start: u64, cost: u64) -> (u64, bool) {
    let overflow = Overflow::default();
    let is_throttled = timer::rearm(&Context(start + cost), &overflow, period, start);
    (overflow.0.get(), is_throttled)
}

/// Returns the sample timestamps of a jitter-free timer whose clock has this resolution.
fn samples(resolution: u64) -> Vec<u64> {
    let after = |&time: &u64| Some(time + next_interval(PERIOD, time - time % resolution, 0).0);
    let times = std::iter::successors(Some(SEC), after);
    times.take(N_SAMPLES).collect()
}

/// Returns the rounded percentage of values in each tenth of a period.
fn deciles(values: impl Iterator<Item = u64>) -> [usize; 10] {
    let mut counts = [0; 10];
    values.for_each(|value| counts[(value * 10 / PERIOD) as usize] += 1);
    counts.map(|count| (100 * count + N_SAMPLES / 2) / N_SAMPLES)
}

#[test]
fn periodic_work_is_sampled_in_all_phases() {
    for resolution in [1, 40, 1000] {
        let phases = samples(resolution).into_iter().map(|time| time % PERIOD);
        assert_eq!(deciles(phases), [10; 10], "{resolution}");
    }
}

#[test]
fn intervals_are_uniform_around_the_period() {
    let times = samples(1);
    let intervals = times.windows(2).map(|pair| pair[1] - pair[0]);
    assert_eq!(deciles(intervals.map(|it| it - PERIOD / 2)), [10; 10]);
    let mean = (times[N_SAMPLES - 1] - times[0]) / (N_SAMPLES as u64 - 1);
    assert!(mean.abs_diff(PERIOD) < PERIOD / 500, "{mean}");
}

#[test]
fn the_first_interval_is_the_mean_wait_from_a_random_moment() {
    let times = samples(1);
    let intervals = times.windows(2).map(|pair| pair[1] - pair[0]);
    let wait = intervals.map(|it| it * it / 2).sum::<u64>() / (times[N_SAMPLES - 1] - times[0]);
    let first = timer::first_interval(PERIOD);
    assert!(first.abs_diff(wait) < PERIOD / 200, "{first} {wait}");
}

#[test]
fn sampling_is_throttled_to_a_quarter_of_a_cpu() {
    let period = SEC / 10_000;
    let (usual, _) = next_interval(period, SEC, 0);
    limits::RATE.set(2000);
    assert_eq!(next_interval(period, SEC, SEC), (usual, false));
    limits::RATE.set(10_000);
    assert_eq!(next_interval(period, SEC, period / 4), (usual, false));
    assert_eq!(next_interval(period, SEC, period), (4 * usual, true));
    assert_eq!(
        next_interval(period, SEC, u64::MAX / 2),
        (100 * usual, true)
    );
}
