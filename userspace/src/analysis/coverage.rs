//! Computes coverage, the share of the target's CPU time that samples account for, and estimates
//! why the rest was not sampled.

use crate::profile::Info;

/// The minimum CPU time for reporting coverage, in multiples of the measurement's resolution: a
/// sampling period, plus a tick if the kernel accounts CPU time by ticks.
const MIN_RESOLUTION_MULTIPLE: u64 = 20;
/// The longest scheduler tick (`HZ=100`).
const TICK_NS: u64 = 10_000_000;
/// The smallest unsampled share that is reported.
const MIN_UNSAMPLED_SHARE: f64 = 0.1;
/// A cause is reported only if it explains at least a quarter of the unsampled time.
const MIN_CAUSE_ONE_IN: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnsampledCause {
    /// The time was spent in the kernel, which the user is not permitted to sample.
    Kernel,
    /// The kernel detached perf's per-thread counters, for example at process teardown: see
    /// [`crate::profile::Usage::detached_ns`].
    Detached,
    /// Threads exited before a full sampling period had elapsed.
    ShortThreads,
    Throttled,
    /// The sampling timer fired late and skipped the missed periods.
    LateTimer,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Coverage {
    pub cpu_ns: u64,
    /// At most `cpu_ns`.
    pub sampled_ns: u64,
    pub period_ns: u64,
    /// Largest first. Empty unless the shortfall exceeds sampling error.
    pub causes: Vec<UnsampledCause>,
}

impl Coverage {
    /// Returns `None` if there is no CPU time accounting, or too little CPU time for an estimate.
    pub fn of(info: &Info) -> Option<Self> {
        let period_ns = info.events.iter().find_map(|event| event.period_ns)?;
        let mut resolution_ns = period_ns.max(1);
        if info.setup.accounted_by_ticks {
            resolution_ns = resolution_ns.saturating_add(TICK_NS);
        }
        let cpu_ns = info.usage.cpu_ns;
        if cpu_ns / resolution_ns < MIN_RESOLUTION_MULTIPLE {
            return None;
        }
        let mut coverage = Self {
            cpu_ns,
            sampled_ns: info.usage.sampled_ns.min(cpu_ns),
            period_ns,
            causes: Vec::new(),
        };
        // A count of n samples has a standard error of sqrt(n). Convert that to nanoseconds.
        let noise = (cpu_ns as f64 * resolution_ns as f64).sqrt();
        let unsampled_ns = cpu_ns - coverage.sampled_ns;
        if unsampled_ns as f64 > (3.0 * noise).max(MIN_UNSAMPLED_SHARE * cpu_ns as f64) {
            coverage.causes = causes(info, unsampled_ns, period_ns);
        }
        Some(coverage)
    }

    pub fn share(&self) -> f64 {
        self.sampled_ns as f64 / self.cpu_ns as f64
    }
}

/// Apportions the unsampled time among its causes, measured causes first.
fn causes(info: &Info, unsampled_ns: u64, period_ns: u64) -> Vec<UnsampledCause> {
    let Info { setup, usage, .. } = info;
    let mut estimates = Vec::new();
    let mut detached_ns = usage.detached_ns;
    if setup.user_only {
        estimates.push((UnsampledCause::Kernel, usage.kernel_ns));
        // Process teardown is already included in the kernel time.
        detached_ns = detached_ns.saturating_sub(usage.kernel_ns);
    }
    if setup.clock_per_thread {
        estimates.push((UnsampledCause::Detached, detached_ns));
        // A thread leaves up to one period unsampled per CPU that it ran on, usually one or two.
        let per_cpu_ns = usage.threads_started.saturating_mul(period_ns);
        estimates.push((UnsampledCause::ShortThreads, per_cpu_ns.saturating_mul(2)));
    }
    // Assign the remainder. A `kernel_ns` of 0 may mean that the target has no such accounting.
    let rest = if setup.user_only && usage.kernel_ns == 0 {
        UnsampledCause::Kernel
    } else if info.losses.throttles > 0 {
        UnsampledCause::Throttled
    } else {
        UnsampledCause::LateTimer
    };
    estimates.push((rest, unsampled_ns));

    let mut unexplained_ns = unsampled_ns;
    for (_, estimate) in &mut estimates {
        *estimate = unexplained_ns.min(*estimate);
        unexplained_ns -= *estimate;
    }
    estimates.retain(|&(_, estimate)| estimate >= unsampled_ns / MIN_CAUSE_ONE_IN);
    estimates.sort_by_key(|&(_, estimate)| std::cmp::Reverse(estimate));
    estimates.into_iter().map(|(cause, _)| cause).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{EventKind, Unit};

    const MS: u64 = 1_000_000;

    fn info(cpu_ms: u64, sampled_ms: u64) -> Info {
        let mut info = Info::default();
        info.events
            .push(EventKind::count("cpu", Unit::Samples, Some(MS)));
        info.setup.clock_per_thread = true;
        info.usage.cpu_ns = cpu_ms * MS;
        info.usage.sampled_ns = sampled_ms * MS;
        info
    }

    fn causes(info: &Info) -> Vec<UnsampledCause> {
        Coverage::of(info).unwrap().causes
    }

    #[test]
    fn sampling_error_and_short_runs_are_not_reported() {
        assert_eq!(Coverage::of(&info(10, 0)), None);
        assert_eq!(causes(&info(100, 80)), []);
        assert_eq!(Coverage::of(&info(100, 104)).unwrap().share(), 1.0);
    }

    #[test]
    fn a_cause_is_reported_only_if_it_explains_the_shortfall() {
        let mut info = info(1000, 400);
        info.usage.threads_started = 8;
        assert_eq!(causes(&info), [UnsampledCause::LateTimer]);
        info.usage.threads_started = 2500;
        assert_eq!(causes(&info), [UnsampledCause::ShortThreads]);
        info.usage.kernel_ns = 400 * MS;
        assert_eq!(causes(&info), [UnsampledCause::ShortThreads]);
        info.setup.user_only = true;
        assert_eq!(
            causes(&info),
            [UnsampledCause::Kernel, UnsampledCause::ShortThreads]
        );
    }

    #[test]
    fn a_shortfall_must_exceed_a_tenth_and_three_standard_errors() {
        for (cpu_ms, sampled_ms) in [(100, 70), (10_000, 9000)] {
            assert_eq!(causes(&info(cpu_ms, sampled_ms)), []);
            let short = info(cpu_ms, sampled_ms - 1);
            assert_eq!(causes(&short), [UnsampledCause::LateTimer]);
        }
    }

    #[test]
    fn coverage_needs_a_clock_and_twenty_periods_or_ticks() {
        let has_coverage = |cpu_ms, by_ticks| {
            let mut info = info(cpu_ms, 0);
            info.setup.accounted_by_ticks = by_ticks;
            Coverage::of(&info).is_some()
        };
        assert_eq!([19, 20].map(|it| has_coverage(it, false)), [false, true]);
        assert_eq!([219, 220].map(|it| has_coverage(it, true)), [false, true]);
        let mut info = info(1000, 400);
        info.events[0].period_ns = None;
        assert_eq!(Coverage::of(&info), None);
    }

    #[test]
    fn teardown_and_short_threads_affect_only_per_thread_clocks() {
        let mut info = info(1000, 400);
        info.usage.detached_ns = 200 * MS;
        info.usage.threads_started = 2500;
        let expected = [UnsampledCause::ShortThreads, UnsampledCause::Detached];
        assert_eq!(causes(&info), expected);
        info.setup.clock_per_thread = false;
        assert_eq!(causes(&info), [UnsampledCause::LateTimer]);
        info.losses.throttles = 1;
        assert_eq!(causes(&info), [UnsampledCause::Throttled]);
    }

    #[test]
    fn teardown_is_kernel_time_in_a_user_only_recording() {
        let mut info = info(1000, 400);
        info.setup.user_only = true;
        info.usage.kernel_ns = 300 * MS;
        info.usage.detached_ns = 300 * MS;
        assert_eq!(
            causes(&info),
            [UnsampledCause::Kernel, UnsampledCause::LateTimer]
        );
    }
}
