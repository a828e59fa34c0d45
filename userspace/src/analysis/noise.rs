//! Computes the margin of error ("noise" in reports) of the change between two sets of runs.
//!
//! Sampling variance is known analytically. With several runs per side, there may be additional
//! run-to-run variance, from memory speed for example. That part is only estimated, so its margin
//! uses Student's t instead of z.

use std::f64::consts::FRAC_2_PI;

/// A measurement before and after, each the mean of that side's runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delta {
    pub before: f64,
    pub after: f64,
    /// The margin of error of the change: the half-width of its confidence interval.
    pub noise: f64,
}

pub struct SamplingError {
    pub variance: f64,
    /// Continuity correction: half the weight of one sample on each side.
    pub continuity: f64,
}

impl Delta {
    /// Takes one measurement per run. `z` is the critical value, in standard errors.
    pub(super) fn of_runs(before: &[f64], after: &[f64], sampling: SamplingError, z: f64) -> Self {
        let mut margin_squared = z * z * sampling.variance;
        let dof = (before.len() + after.len() - 2) as f64;
        if dof > 0.0 {
            let pooled = (squared_deviations(before) + squared_deviations(after)) / dof;
            let observed = pooled * (1.0 / before.len() as f64 + 1.0 / after.len() as f64);
            margin_squared += critical_t(z, dof).powi(2) * (observed - sampling.variance).max(0.0);
        }
        Self {
            before: mean(before),
            after: mean(after),
            noise: margin_squared.sqrt() + sampling.continuity,
        }
    }

    pub fn change(&self) -> f64 {
        self.after - self.before
    }

    pub fn percent(&self, change: f64) -> f64 {
        100.0 * change / self.before
    }

    pub fn is_significant(&self, min_change: f64) -> bool {
        self.change().abs() > self.noise && self.change().abs() >= min_change
    }
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Returns the sample standard deviation, or 0 for a single value.
pub fn std_dev(values: &[f64]) -> f64 {
    (squared_deviations(values) / (values.len() as f64 - 1.0).max(1.0)).sqrt()
}

fn squared_deviations(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum()
}

/// Returns the z for which P(|Z| > z) = `alpha`. Valid only for small `alpha`.
pub(super) fn critical_z(alpha: f64) -> f64 {
    // For large z, the tail probability is just under sqrt(2/pi) exp(-z^2/2) / z.
    let alpha = alpha.max(1e-15);
    let step = |z: f64, _| (2.0 * (FRAC_2_PI.sqrt() / (alpha * z)).ln()).sqrt();
    (0..5).fold(3.0, step)
}

/// Returns the t with the same tail probability as `z`, by Wallace's approximation (errs high).
fn critical_t(z: f64, dof: f64) -> f64 {
    let scaled = z * (8.0 * dof + 3.0) / (8.0 * dof + 1.0);
    (dof * (scaled * scaled / dof).exp_m1()).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_match_published_tables() {
        assert!((critical_z(0.001) - 3.291).abs() < 0.03);
        for (dof, t) in [(2.0, 4.303), (4.0, 2.776), (10.0, 2.228)] {
            assert!((critical_t(1.96, dof) / t - 1.0).abs() < 0.05, "{dof}");
        }
    }
}
