//! The regression checks of `diff --fail-slower` and `--fail-above`. An error fails the command.

use anyhow::{Result, bail, ensure};

use crate::analysis::{Change, Comparison, Coverage, Scale};
use crate::sys::stderr;
use crate::ui::report::diff::{Diff, Recording};
use crate::ui::report::numbers::duration;

/// Fails if the total time rose by more than `limit` percent, and beyond the margin of error.
pub fn check_time(diff: &Diff, limit: f64) -> Result<()> {
    ensure!(
        diff.comparison.scale.is_some(),
        "--fail-slower cannot judge profiles of different events: pick one event with -e"
    );
    let overall = diff.comparison.overall;
    let rise = overall.percent(overall.change());
    if rise <= limit {
        return Ok(());
    }
    let verdict = format!(
        "{} rose by {rise:.1}%, more than the {limit}% allowed",
        diff.subject()
    );
    ensure!(!overall.is_significant(0.0), verdict);
    stderr::print(format!(
        "warning: {verdict}, but within noise: record longer, or more runs"
    ));
    Ok(())
}

/// Fails if the CPU time that no sample covers rose enough to hide a regression. Does nothing if
/// the comparison already includes that time.
pub fn check_unsampled_time(diff: &Diff, limit: f64) -> Result<()> {
    let (comparison, overall) = (diff.comparison, diff.comparison.overall);
    let is_time = comparison.scale == Some(Scale::Microseconds);
    if comparison.is_accounted || !is_time || diff.subject().starts_with("off-cpu") {
        return Ok(());
    }
    let unsampled_ns = |it: &Recording| {
        let Coverage {
            cpu_ns, sampled_ns, ..
        } = it.coverage.as_ref()?;
        Some((cpu_ns - sampled_ns) as f64 * it.unattributed.time_scale.unwrap_or(1.0))
    };
    let mean_unsampled_us = |side: &[Recording]| {
        let sum: Option<f64> = side.iter().map(unsampled_ns).sum();
        Some(sum? / 1e3 / side.len() as f64)
    };
    let [Some(before), Some(after)] = diff.sides.map(mean_unsampled_us) else {
        stderr::print("warning: no CPU time accounting was recorded, so only samples are checked");
        return Ok(());
    };
    let mut coverages = diff.sides[1].iter().flat_map(|it| &it.coverage);
    ensure!(
        coverages.all(|it| it.causes.is_empty())
            || after - before <= overall.noise
            || overall.percent(overall.change() + after - before) <= limit,
        "CPU time without samples rose by {}, and --fail-slower cannot tell how much of it the \
         filters would keep: drop them, or follow `report`'s advice to sample all CPU time",
        duration((after - before) as u64)
    );
    Ok(())
}

/// Fails if a function's share rose significantly, by more than `limit` percentage points.
pub fn check_shares(comparison: &Comparison, limit: f64) -> Result<()> {
    let rise = |change: &Change| {
        [("self", change.self_share), ("total", change.total_share)]
            .into_iter()
            .find(|(_, delta)| delta.is_significant(limit) && delta.change() > limit)
    };
    for change in &comparison.changes_by_share() {
        if let Some((what, delta)) = rise(change) {
            bail!(
                "the {what} share of {} rose by {:.1} points, more than the {limit} allowed",
                change.symbol.full_name(),
                delta.change()
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Filter;
    use crate::formats;
    use crate::ui::report::diff::runs_of;

    /// Builds 1 s of samples, half of which pass the filter, plus unsampled CPU time.
    fn filtered(unsampled_ms: u64) -> Recording {
        let mut profile = formats::folded::read(&b"parse 500\npaint 500\n"[..]).unwrap();
        profile.info.events[0].period_ns = Some(1_000_000);
        profile.info.usage.sampled_ns = 1_000_000_000;
        profile.info.usage.cpu_ns = (1000 + unsampled_ms) * 1_000_000;
        let filter = Filter {
            focus: regex_lite::Regex::new("parse").ok(),
            ..Default::default()
        };
        Recording::new(String::new(), &profile, &filter).unwrap()
    }

    #[test]
    fn a_filtered_check_fails_if_unsampled_time_rises() {
        for (unsampled, passes) in [([0, 1000], false), ([1000, 1010], true), ([1000, 0], true)] {
            let [before, after] = unsampled.map(|it| [filtered(it)]);
            let comparison = Comparison::of_runs(&runs_of(&before), &runs_of(&after));
            let diff = Diff::new([&before, &after], &comparison);
            assert_eq!(
                check_unsampled_time(&diff, 5.0).is_ok(),
                passes,
                "{unsampled:?}"
            );
        }
    }
}
