//! Finds the spikes in a series of weights: the few runs of buckets that are far above the median.

use std::ops::Range;

const MAX_SPIKES: usize = 5;
/// A bucket extends a spike if it is this many times the usual weight, and above its noise.
const EXTEND_RATIO: f64 = 1.25;
/// The least ratio of a spike's mean to the median.
const MIN_RATIO: f64 = 1.5;
/// The least excess over the usual weight: in standard errors, plus a number of samples.
const MIN_STANDARD_ERRORS: f64 = 5.0;
const MIN_SAMPLES: f64 = 10.0;

/// Returns the spikes, largest first. A bucket is `None` if it was not recorded.
pub fn spikes(buckets: &[Option<f64>], weight_per_sample: f64) -> Vec<Range<usize>> {
    let mut recorded: Vec<f64> = buckets.iter().flatten().copied().collect();
    recorded.sort_by(f64::total_cmp);
    let Some(&median) = recorded.get(recorded.len() / 2) else {
        return Vec::new();
    };
    // If most buckets are empty, only the mean keeps stray samples from joining into a spike.
    let usual = median.max(super::mean(&recorded));
    let deviation = |buckets: f64| (buckets * usual * weight_per_sample).sqrt();
    let level = (EXTEND_RATIO * usual)
        .max(usual + deviation(1.0))
        .max(weight_per_sample);
    let mut unused = buckets.to_vec();
    let mut found: Vec<(Range<usize>, f64)> = Vec::new();
    for _ in 0..=MAX_SPIKES {
        let run = best_run(&unused, level);
        let sum: f64 = unused[run.clone()]
            .iter_mut()
            .filter_map(Option::take)
            .sum();
        let expected = usual * run.len() as f64;
        let noise = MIN_STANDARD_ERRORS * deviation(run.len() as f64);
        if sum >= MIN_RATIO * median * run.len() as f64
            && sum - expected > noise + MIN_SAMPLES * weight_per_sample
        {
            found.push((run, sum - expected));
        }
    }
    found.sort_by(|a, b| b.1.total_cmp(&a.1));
    // Among many alike, or beside a much larger one, a spike does not stand out.
    let commonplace = found.get(MAX_SPIKES).map_or(0.0, |it| 2.0 * it.1);
    let least = commonplace.max(found.first().map_or(0.0, |it| it.1 / 10.0));
    found.retain(|it| it.1 >= least);
    found.into_iter().map(|(run, _)| run).collect()
}

/// Returns the run with the largest sum above `level`, by Kadane's algorithm.
fn best_run(buckets: &[Option<f64>], level: f64) -> Range<usize> {
    let (mut best, mut best_sum) = (0..0, 0.0);
    let (mut start, mut sum) = (0, 0.0);
    for (index, bucket) in buckets.iter().enumerate() {
        sum += bucket.map_or(f64::NEG_INFINITY, |weight| weight - level);
        if sum <= 0.0 {
            (start, sum) = (index + 1, 0.0);
        } else if sum > best_sum {
            (best, best_sum) = (start..index + 1, sum);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a day at 19 Hz in buckets of a second. `load` is the share of one CPU.
    fn day(load: impl Fn(usize) -> f64) -> Vec<Range<usize>> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bucket = |at| Some((0..19).filter(|_| random.f64() < load(at)).count() as f64);
        spikes(&(0..86_400).map(&mut bucket).collect::<Vec<_>>(), 1.0)
    }

    #[test]
    fn thirteen_seconds_of_a_tripled_load_stand_out_of_a_day() {
        for calm in [0.005, 0.3] {
            let found = day(|at| {
                if (5000..5013).contains(&at) {
                    0.9
                } else {
                    calm
                }
            });
            let is_storm = |it: &Range<usize>| it.start.abs_diff(5000) + it.end.abs_diff(5013) < 6;
            assert!(matches!(&found[..], [only] if is_storm(only)), "{found:?}");
        }
    }

    #[test]
    fn noise_and_regular_bursts_do_not() {
        for calm in [0.0, 0.005, 0.05, 0.3, 1.0] {
            assert_eq!(day(|_| calm), []);
        }
        assert_eq!(day(|at| if at % 3600 < 20 { 1.0 } else { 0.1 }), []);
    }
}
