//! How far a figure can differ between two sets of runs by chance.
//!
//! Sampling gives a variance that can be worked out. Several runs a side also show what else varies,
//! such as the speed of memory. That excess is only an estimate, so it is judged by Student's t.

use std::f64::consts::FRAC_2_PI;

/// A figure before and after: the mean of each side's runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shift {
    pub before: f64,
    pub after: f64,
    /// The largest change that noise explains.
    pub noise: f64,
}

/// What is known of the error that sampling puts into a change.
pub struct Sampling {
    pub variance: f64,
    /// Half of what one sample weighs on each side, since counts are whole numbers.
    pub rounding: f64,
}

impl Shift {
    /// From each run's figure. `z` is how many standard deviations noise may reach.
    pub(super) fn of_runs(before: &[f64], after: &[f64], sampling: Sampling, z: f64) -> Self {
        let mut variance = z * z * sampling.variance;
        let freedom = (before.len() + after.len() - 2) as f64;
        if freedom > 0.0 {
            let of_one_run = (squared_deviations(before) + squared_deviations(after)) / freedom;
            let observed = of_one_run * (1.0 / before.len() as f64 + 1.0 / after.len() as f64);
            variance += student(z, freedom).powi(2) * (observed - sampling.variance).max(0.0);
        }
        Self {
            before: mean(before),
            after: mean(after),
            noise: variance.sqrt() + sampling.rounding,
        }
    }

    pub fn change(&self) -> f64 {
        self.after - self.before
    }

    /// `amount` in percent of the figure before.
    pub fn percent(&self, amount: f64) -> f64 {
        100.0 * amount / self.before
    }

    /// Whether the change is beyond noise, and of at least `least`.
    pub fn is_real(&self, least: f64) -> bool {
        self.change().abs() > self.noise && self.change().abs() >= least
    }
}

pub(super) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn squared_deviations(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum()
}

/// The z for which P(|Z| > z) is `chance`, which must be small.
pub(super) fn deviations(chance: f64) -> f64 {
    // Out here that tail is just under sqrt(2/pi) exp(-z^2/2) / z.
    let chance = chance.max(1e-15);
    let step = |z: f64, _| (2.0 * (FRAC_2_PI.sqrt() / (chance * z)).ln()).sqrt();
    (0..5).fold(3.0, step)
}

/// The t that is exceeded as rarely as `z` is, by Wallace's approximation. It errs on the high side.
fn student(z: f64, freedom: f64) -> f64 {
    let scaled = z * (8.0 * freedom + 3.0) / (8.0 * freedom + 1.0);
    (freedom * (scaled * scaled / freedom).exp_m1()).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quantiles_are_those_of_the_tables() {
        assert!((deviations(0.001) - 3.291).abs() < 0.03);
        for (freedom, t) in [(2.0, 4.303), (4.0, 2.776), (10.0, 2.228)] {
            assert!((student(1.96, freedom) / t - 1.0).abs() < 0.05, "{freedom}");
        }
    }
}
