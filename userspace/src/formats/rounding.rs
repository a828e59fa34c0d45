//! Converts weights to integer counts, for formats that have no weights or only small ones.

use crate::profile::Unit;

/// Converts weights to counts of `step`, carrying each remainder into the next weight.
pub struct WeightRounder {
    step: u64,
    unit: Unit,
    carried: u64,
}

impl WeightRounder {
    /// Uses a step of `min_step`, or a larger one if `total` would exceed `max_count` steps.
    pub fn new(unit: Unit, total: u64, min_step: u64, max_count: u64) -> Self {
        let step = total.div_ceil(max_count).max(min_step).max(1);
        let carried = step / 2;
        Self {
            step,
            unit,
            carried,
        }
    }

    pub fn round(&mut self, weight: u64) -> u64 {
        let sum = self.carried.saturating_add(weight);
        self.carried = sum % self.step;
        sum / self.step
    }

    /// Returns a note on how much weight one count represents, unless it is one sample or event.
    pub fn note(&self) -> Option<String> {
        let unit = match self.unit {
            Unit::Samples | Unit::Events if self.step == 1 => return None,
            Unit::Samples => "samples",
            Unit::Events => "events",
            Unit::Microseconds => "µs",
        };
        let step = self.step;
        Some(format!(
            "this format has no units: each of its samples represents {step} {unit}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_weights_add_up_instead_of_vanishing() {
        let mut rounder = WeightRounder::new(Unit::Microseconds, 30_000, 1000, 1_000_000);
        assert_eq!((0..100).map(|_| rounder.round(300)).sum::<u64>(), 30);
    }
}
