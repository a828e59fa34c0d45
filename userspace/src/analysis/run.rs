//! One recording of a comparison, and the time in it that no function's samples stand for.

use super::{Calls, Grouping, Kind, Selection, WALL};

#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// Grouped by name, since two builds may differ in all else.
    pub calls: &'a Calls,
    pub account: Account,
}

/// Times are in microseconds.
#[derive(Clone, Copy, Default)]
pub struct Account {
    /// The samples that were lost, as a fraction of those that were kept.
    pub lost: f64,
    /// The kernel's count of CPU time, less what samples and losses stand for; below 0 by chance.
    /// `None` without that count, or if a filter has left out samples.
    pub unsampled: Option<f64>,
    /// The time for which threads were preempted, if waits are measured. It is not in the calls.
    pub preempted: Option<f64>,
    pub sleeping: f64,
    pub threads: usize,
}

impl Account {
    /// With the calls that go with it.
    pub fn of(selection: &Selection) -> (Calls, Self) {
        let profile = selection.profile;
        let (measure, usage) = (&selection.measure, &profile.info.usage);
        let kept: f64 = profile.samples.iter().map(|it| f64::from(it.count)).sum();
        let selected: u64 = selection.samples().map(|(_, weight)| weight).sum();
        let is_accounted = usage.cpu_ns > 0
            && (measure.period_ns.is_some() || &*measure.name == WALL)
            && selection.filter().space.is_none()
            && selected == selection.unfiltered_weight();
        let calls = Calls::new(&selection.without_preemption(), Grouping::Name);
        let is_sleep = |&id: &_| calls.symbol_at(id).kind == Kind::Sleeping;
        let sleeps = calls.tree.ids().filter(is_sleep);
        let has_waits = [WALL, "off-cpu"].contains(&&*measure.name);
        let account = Self {
            lost: profile.info.losses.samples() as f64 / kept.max(1.0),
            unsampled: is_accounted.then(|| (usage.cpu_ns as f64 - usage.sampled_ns as f64) / 1e3),
            preempted: has_waits.then(|| selected.saturating_sub(calls.weight()) as f64),
            sleeping: sleeps.map(|id| calls.tree[id].own as f64).sum(),
            threads: profile.threads.len(),
        };
        (calls, account)
    }
}
