//! Defines the *measure* that a view shows: which of the profile's events (such as `cpu` or
//! `cycles`) are summed, and in what unit.

use anyhow::{Result, bail};

use crate::profile::{Info, Name, Profile, Sample, Unit};

pub const WALL: &str = "wall";

/// A single event, or `wall`: the sum of `cpu` and `off-cpu`, in microseconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Measure {
    pub name: Name,
    pub unit: Unit,
    /// The CPU time per unit of weight, if the event is a clock.
    pub period_ns: Option<u64>,
    /// The weight multiplier of each event. Zero excludes the event.
    factors: Vec<u64>,
}

impl Measure {
    /// Returns all measures of a profile, in order of preference for the default.
    pub fn all(info: &Info) -> Vec<Self> {
        itertools::chain(Self::wall(info), Self::of_events(info)).collect()
    }

    pub fn of_events(info: &Info) -> impl Iterator<Item = Self> {
        info.events.iter().enumerate().map(|(index, event)| Self {
            name: event.name.clone(),
            unit: event.unit,
            period_ns: event.period_ns,
            factors: (0..=index).map(|other| u64::from(other == index)).collect(),
        })
    }

    pub(super) fn wall(info: &Info) -> Option<Self> {
        let find = |name: &str| info.events.iter().position(|event| &*event.name == name);
        let (on, off) = (find("cpu")?, find("off-cpu")?);
        let mut factors = vec![0; info.events.len()];
        factors[on] = (info.events[on].period_ns?.saturating_add(500) / 1000).max(1);
        factors[off] = 1;
        Some(Self {
            name: Name::new(WALL),
            unit: Unit::Microseconds,
            period_ns: None,
            factors,
        })
    }

    /// Finds a measure by name (`cycles` matches `cycles:pp`). Defaults to the first with samples.
    pub fn pick(profile: &Profile, name: Option<&str>) -> Result<Self> {
        let mut all = Self::all(&profile.info);
        let has_samples = |measure: &Self| {
            let mut samples = profile.samples.iter();
            samples.any(|it| {
                measure
                    .weigh(it)
                    .is_some_and(|weight| weight > 0 || it.bytes > 0)
            })
        };
        let matches_base_name = |measure: &Self| measure.name.split([':', '/']).next() == name;
        let index = match name {
            None => (all.iter().position(has_samples)).or((!all.is_empty()).then_some(0)),
            Some(name) => (all.iter().position(|measure| &*measure.name == name))
                .or_else(|| all.iter().position(matches_base_name)),
        };
        let Some(index) = index else {
            let names: Vec<&str> = all.iter().map(|measure| &*measure.name).collect();
            bail!(
                "the profile has no event `{}`; it has: {}",
                name.unwrap_or_default(),
                names.join(", ")
            );
        };
        Ok(all.swap_remove(index))
    }

    pub fn has_cpu_time(&self) -> bool {
        self.period_ns.is_some() || &*self.name == WALL
    }

    /// Returns the largest weight of a single clock sample.
    pub(super) fn max_factor(&self) -> u64 {
        self.factors.iter().copied().max().unwrap_or(1)
    }

    /// Returns the sample's weight in this measure, or `None` if its event is excluded.
    pub fn weigh(&self, sample: &Sample) -> Option<u64> {
        let factor = *self.factors.get(usize::from(sample.event))?;
        (factor != 0).then(|| sample.weight.saturating_mul(factor))
    }
}
