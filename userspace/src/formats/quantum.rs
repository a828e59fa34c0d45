//! Converts weights to integer counts, for formats that have no weights or only small ones.

use crate::profile::Unit;

/// Divides weights by a fixed step, carrying each remainder into the next weight.
pub struct Quantum {
    size: u64,
    unit: Unit,
    carried: u64,
}

impl Quantum {
    /// Uses a step of `min_step`, or a larger one if `total` would exceed `max_count` steps.
    pub fn new(unit: Unit, total: u64, least: u64, most: u64) -> Self {
        let size = total.div_ceil(most).max(least).max(1);
        let carried = size / 2;
        Self {
            size,
            unit,
            carried,
        }
    }

    pub fn take(&mut self, weight: u64) -> u64 {
        let sum = self.carried.saturating_add(weight);
        self.carried = sum % self.size;
        sum / self.size
    }

    /// Returns a note on the weight of one count, unless that is one sample or one event.
    pub fn remark(&self) -> Option<String> {
        let unit = match self.unit {
            Unit::Samples | Unit::Events if self.size == 1 => return None,
            Unit::Samples => "samples",
            Unit::Events => "events",
            Unit::Microseconds => "µs",
        };
        let size = self.size;
        Some(format!(
            "this format has no units: each of its samples represents {size} {unit}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_weights_add_up_instead_of_vanishing() {
        let mut quantum = Quantum::new(Unit::Microseconds, 30_000, 1000, 1_000_000);
        assert_eq!((0..100).map(|_| quantum.take(300)).sum::<u64>(), 30);
    }
}
