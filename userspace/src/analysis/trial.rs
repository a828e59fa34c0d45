//! Decides from paired runs whether command B is slower than command A.
//!
//! The result is looked at after every pair, so an ordinary confidence interval would be wrong far
//! more often than it claims. This uses a *confidence sequence* for the mean log ratio instead, which
//! holds at all sample sizes at once: the t-test with a Gaussian mixture, by Wang and Ramdas
//! ("Anytime-valid t-tests and confidence sequences for Gaussian means with unknown variance").

use super::{mean, std_dev};

/// The probability that an interval ever excludes the true change.
const ALPHA: f64 = 0.05;
/// The mixture's precision. It favours changes of a few standard deviations, to decide those fast.
const PRECISION: f64 = 0.25;
/// Fewer pairs may agree by chance, if a command's time has several modes.
pub const MIN_PAIRS: usize = 5;
/// A change in CPU time is judged relative to at least this part of the elapsed time, and these many
/// seconds. Otherwise noise in a negligible amount would decide.
const MIN_CPU_SHARE: f64 = 0.1;
const MIN_CPU_SECONDS: f64 = 0.005;

/// One run's times in seconds.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Timing {
    pub elapsed: f64,
    pub user: f64,
    pub system: f64,
    /// The part of `elapsed` in which other load kept the command from running, if known.
    pub waiting_for_cpu: Option<f64>,
}

impl Timing {
    pub fn cpu(&self) -> f64 {
        self.user + self.system
    }
}

/// B's change from A in percent, with its confidence interval.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Estimate {
    pub percent: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    fn of(pairs: impl Iterator<Item = [f64; 2]>) -> Self {
        const MICROSECOND: f64 = 1e-6;
        let ratio = |[a, b]: [f64; 2]| (b.max(MICROSECOND) / a.max(MICROSECOND)).ln();
        let ratios: Vec<f64> = pairs.map(ratio).collect();
        let n = ratios.len() as f64;
        let variance = std_dev(&ratios).powi(2) * (n - 1.0) / n;
        let q = (ALPHA * ALPHA * PRECISION / (n + PRECISION)).powf(1.0 / n);
        let radius = match q * (n + PRECISION) - PRECISION {
            ..=0.0 => f64::INFINITY,
            divisor => (variance * (n + PRECISION) * (1.0 - q) / divisor).sqrt(),
        };
        let percent = |offset: f64| 100.0 * (mean(&ratios) + offset).exp_m1();
        Self {
            percent: percent(0.0),
            low: percent(-radius),
            high: percent(radius),
        }
    }

    pub fn is_significant(&self) -> bool {
        self.low > 0.0 || self.high < 0.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Elapsed time or CPU time rose by more than the limit.
    Slower,
    /// Neither did.
    NotSlower,
    Undecided,
}

#[derive(Default)]
pub struct Trial {
    /// A's run, then B's. Not empty.
    pub pairs: Vec<[Timing; 2]>,
}

impl Trial {
    /// Returns the means of A and B.
    pub fn means(&self, value: impl Fn(&Timing) -> f64) -> [f64; 2] {
        let values = |side: usize| self.pairs.iter().map(|it| value(&it[side])).collect();
        [0, 1].map(values).map(|values: Vec<f64>| mean(&values))
    }

    /// Returns each pair's elapsed times, less the wait for a CPU if both are known. That wait
    /// reflects the machine's load.
    fn elapsed_times(&self) -> impl Iterator<Item = [f64; 2]> + '_ {
        self.pairs.iter().map(|[a, b]| {
            let (wait_a, wait_b) = a.waiting_for_cpu.zip(b.waiting_for_cpu).unwrap_or_default();
            [a.elapsed - wait_a, b.elapsed - wait_b]
        })
    }

    pub fn mean_elapsed(&self) -> [f64; 2] {
        let sum = |side: usize| self.elapsed_times().map(|it| it[side]).sum::<f64>();
        [0, 1].map(|side| sum(side) / self.pairs.len() as f64)
    }

    pub fn elapsed(&self) -> Estimate {
        Estimate::of(self.elapsed_times())
    }

    /// Returns the seconds that are added to both CPU times, so that small ones count for less.
    pub fn cpu_padding(&self) -> f64 {
        let [elapsed, cpu] = [self.mean_elapsed()[0], self.means(Timing::cpu)[0]];
        ((MIN_CPU_SHARE * elapsed).max(MIN_CPU_SECONDS) - cpu).max(0.0)
    }

    pub fn cpu(&self) -> Estimate {
        let padding = self.cpu_padding();
        Estimate::of((self.pairs.iter()).map(|pair| pair.map(|it| it.cpu() + padding)))
    }

    /// `limit` is the allowed rise in percent.
    pub fn verdict(&self, limit: f64) -> Verdict {
        let both = [self.elapsed(), self.cpu()];
        if both.iter().any(|it| it.low > limit) {
            Verdict::Slower
        } else if both.iter().all(|it| it.high <= limit) {
            Verdict::NotSlower
        } else {
            Verdict::Undecided
        }
    }

    /// Returns whether a profile needs waits (off-CPU intervals) to explain the times.
    pub fn needs_waits(&self) -> bool {
        let [elapsed, cpu] = [self.mean_elapsed(), self.means(Timing::cpu)];
        let change = |[a, b]: [f64; 2]| (b - a).abs();
        match (self.elapsed().is_significant(), self.cpu().is_significant()) {
            (true, _) => change(cpu) < change(elapsed) / 2.0,
            (false, true) => false,
            (false, false) => cpu[0] < elapsed[0] / 2.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(seconds: f64) -> Timing {
        Timing {
            elapsed: seconds,
            user: seconds,
            ..Timing::default()
        }
    }

    /// Counts the verdicts `wanted` in 400 trials of up to 100 pairs, with a limit of 5%.
    fn count(wanted: Verdict, noise: f64, factor: f64) -> usize {
        let mut random = fastrand::Rng::with_seed(7);
        let mut jitter = || (noise * (0..12).map(|_| random.f64() - 0.5).sum::<f64>()).exp();
        let mut decide = || {
            let mut trial = Trial::default();
            while trial.pairs.len() < MIN_PAIRS
                || trial.pairs.len() < 100 && trial.verdict(5.0) == Verdict::Undecided
            {
                trial.pairs.push([jitter(), factor * jitter()].map(busy));
            }
            trial.verdict(5.0)
        };
        (0..400).filter(|_| decide() == wanted).count()
    }

    #[test]
    fn looking_after_every_pair_keeps_the_error_rate_even_at_the_limit() {
        assert!(count(Verdict::Slower, 0.1, 1.05) <= 10);
        assert!(count(Verdict::NotSlower, 0.1, 1.05) <= 10);
        assert!(count(Verdict::Slower, 0.1, 1.0) <= 2);
    }

    #[test]
    fn a_change_away_from_the_limit_is_decided() {
        assert!(count(Verdict::Slower, 0.1, 1.15) >= 390);
        assert!(count(Verdict::NotSlower, 0.05, 1.0) >= 390);
    }

    fn verdict(a: Timing, b: Timing) -> Verdict {
        let pairs = vec![[a, b]; MIN_PAIRS];
        Trial { pairs }.verdict(5.0)
    }

    #[test]
    fn sleep_and_kernel_time_count_but_load_and_negligible_cpu_time_do_not() {
        let a = busy(1.0);
        let sleeps = Timing { elapsed: 1.2, ..a };
        assert_eq!(verdict(a, sleeps), Verdict::Slower);
        assert_eq!(verdict(a, Timing { system: 0.2, ..a }), Verdict::Slower);
        let waiting = |run, time| Timing {
            waiting_for_cpu: Some(time),
            ..run
        };
        assert_eq!(
            verdict(waiting(a, 0.0), waiting(sleeps, 0.2)),
            Verdict::NotSlower
        );
        let asleep = |user| Timing { user, ..a };
        assert_eq!(verdict(asleep(0.001), asleep(0.002)), Verdict::NotSlower);
        assert_eq!(verdict(asleep(0.001), asleep(0.02)), Verdict::Slower);
    }
}
