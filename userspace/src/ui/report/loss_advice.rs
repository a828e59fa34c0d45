//! Explains why samples were lost or never taken, and suggests remedies.

use itertools::Itertools;

use super::numbers::{duration, percent, pluralize};
use crate::analysis::{Coverage, UnsampledCause};
use crate::profile::{Info, Profile, Unit};
use crate::record::settings::MIN_STACK_BYTES;

/// Above this rate in Hz, the kernel module itself throttles sampling that costs too much.
const SELF_THROTTLE_HZ: u32 = 2000;
/// Children's CPU time is reported if it reaches both this and a tenth of the target's CPU time.
const NOTABLE_CHILDREN_NS: u64 = 20_000_000;
/// The shortest recording that is reported as idle: in less, even a busy target may get no samples.
const MIN_IDLE_MICROSECONDS: u64 = 100_000;
/// A target is reported as idle if it ran for less than this part of the time.
const BUSY_ONE_IN: u64 = 4;

const MORE_LOCKED_MEMORY: &str = "raise `ulimit -l` or kernel.perf_event_mlock_kb, or run as root";
const MORE_MEMORY: &str = "free some memory, or pick CPUs with -C";

/// Offers the module, unless the recorded kernel cannot load it.
pub fn module_remedy(info: &Info) -> Option<&'static str> {
    (!info.setup.lacks_module).then_some("use the module")
}

/// Formats `CAUSE: REMEDY, or REMEDY`.
pub fn with_remedies<const N: usize>(cause: &str, remedies: [Option<&str>; N]) -> String {
    match &*remedies.into_iter().flatten().join(", or ") {
        "" => cause.into(),
        remedies => format!("{cause}: {remedies}"),
    }
}

/// Returns how to make each sample smaller, unless it is as small as it gets.
fn smaller_samples(info: &Info) -> Option<&'static str> {
    match info.setup.stack_bytes {
        0 => None,
        1..=MIN_STACK_BYTES => Some("shrink the samples with --unwind fp"),
        _ => Some("shrink the samples with --stack-size or --unwind fp"),
    }
}

/// Returns one message per kind of loss in the recording.
pub fn losses(info: &Info) -> Vec<String> {
    let Info { losses, setup, .. } = info;
    let mut lines = Vec::new();
    let mut warn_of_skew = |advice: String| {
        let line = format!("Shares may be skewed by the lost samples: {advice}.");
        if !lines.contains(&line) {
            lines.push(line);
        }
    };
    if losses.overrun > 0 {
        warn_of_skew(match (larger_rings(info), count_based_advice(info)) {
            (Some(larger), None) => format!("the rings were small; {larger}"),
            (Some(larger), Some(fewer)) => format!("{fewer}; for larger rings, {larger}"),
            (None, _) => fewer_samples(info),
        });
    }
    if losses.backlog > 0 {
        warn_of_skew(fewer_samples(info));
    }
    if losses.dropped > 0 {
        lines.push(format!(
            "The kernel dropped {} although the ring had room, as some kernels do at high \
             rates: {}.",
            pluralize(losses.dropped, "sample"),
            fewer_samples(info)
        ));
    }
    if losses.side_band > 0 {
        let records = pluralize(losses.side_band, "record");
        let line = if has_off_cpu(info) && !setup.is_unknown() {
            format!(
                "{records} of switches, mappings and processes lost: some waits are missing, and \
                 some frames may have no symbol"
            )
        } else {
            format!("{records} of mappings and processes lost: some frames may have no symbol")
        };
        lines.push(match larger_rings(info) {
            Some(larger) => format!("{line}; {larger}."),
            None => format!("{line}."),
        });
    }
    if losses.wakes > 0 {
        let records = pluralize(losses.wakes, "record");
        let cause = format!("{records} of wake-ups lost, so some waits have no waker");
        lines.push(with_remedies(&cause, [smaller_samples(info)]) + ".");
    }
    if losses.throttles > 0 {
        let times = pluralize(losses.throttles, "time");
        let cause = why_throttled(info);
        lines.push(format!("The kernel throttled sampling {times}{cause}."));
    }
    lines
}

/// Returns advice on getting larger ring buffers, if they had to be shrunk to fit in memory.
pub fn larger_rings(info: &Info) -> Option<&'static str> {
    if info.setup.short_of_locked_memory {
        return Some(MORE_LOCKED_MEMORY);
    }
    info.setup.short_of_memory.then_some(MORE_MEMORY)
}

fn has_off_cpu(info: &Info) -> bool {
    info.events.iter().any(|event| event.is_interval())
}

/// Returns the remedy for too many samples, if some event's sample count does not depend on `-F`.
fn count_based_advice(info: &Info) -> Option<String> {
    if info.setup.has_period {
        return Some("take fewer samples with a larger -c".into());
    }
    let cause = if has_off_cpu(info) {
        "off-cpu takes a sample at every context switch"
    } else if info.events.iter().any(|event| &*event.name == "disk") {
        "disk takes a sample for every read"
    } else {
        return None;
    };
    let cheaper = smaller_samples(info).map_or(String::new(), |it| format!("{it}, or "));
    Some(format!("{cause}, so {cheaper}record fewer threads"))
}

fn fewer_samples(info: &Info) -> String {
    let are_clocks = info.events.iter().all(|event| event.unit == Unit::Samples);
    match count_based_advice(info) {
        Some(advice) => advice,
        // An imported profile does not record whether `-F` or `-c` was used.
        None if info.setup.is_unknown() && !are_clocks => {
            "record at a lower rate (-F), or with a longer period (-c)".into()
        }
        None => "record at a lower rate (-F)".into(),
    }
}

/// Returns the end of the sentence about throttling: its cause or remedy. The kernel throttles a
/// counter that overflows too often within one tick.
fn why_throttled(info: &Info) -> String {
    let setup = &info.setup;
    let self_throttles = &*info.backend == "module" && setup.rate > SELF_THROTTLE_HZ;
    if setup.is_unknown() || setup.has_period || self_throttles {
        format!(": {}", fewer_samples(info))
    } else if setup.rate > setup.max_rate / 2 && setup.max_rate > 0 {
        format!(
            ": lower -F, or raise kernel.perf_event_max_sample_rate from {}",
            setup.max_rate
        )
    } else if info.events.iter().any(|event| event.unit == Unit::Events) {
        ", while it adjusted the period to reach the rate, or after it lowered its maximum rate: \
         set a fixed period with -c"
            .into()
    } else {
        ", as it does at any rate on a tickless CPU (idle, or nohz_full): each pause ends at the \
         next tick, and a higher kernel.perf_event_max_sample_rate makes them rarer"
            .into()
    }
}

/// Reports the amount of unsampled CPU time, with its causes and remedies.
pub fn unsampled_time(info: &Info, coverage: &Coverage) -> Vec<String> {
    let time = |nanoseconds: u64| duration(nanoseconds / 1000);
    let unsampled_ns = coverage.cpu_ns - coverage.sampled_ns;
    // Beside the waits of a mostly idle target, a little CPU time does not matter.
    let is_negligible = has_off_cpu(info) && unsampled_ns / 1000 < info.duration / 50;
    if coverage.causes.is_empty() || is_negligible {
        return Vec::new();
    }
    let amount = format!(
        "{} of the target's {} of CPU time ({}) has no samples.",
        time(unsampled_ns),
        time(coverage.cpu_ns),
        percent(unsampled_ns, coverage.cpu_ns),
    );
    let system_wide = match info.setup.user_only {
        true => "as root with -a",
        false => "with -a",
    };
    let explain = |cause: &UnsampledCause| match cause {
        // A note stored with the recording already explains how to get permission.
        UnsampledCause::Kernel => {
            "The target spends time in the kernel, which this user may not sample.".into()
        }
        UnsampledCause::Detached => format!(
            "{} went to the teardown of processes or to set-user-id programs, where perf's \
             counters do not follow: record {system_wide}.",
            time(info.usage.detached_ns.min(unsampled_ns))
        ),
        UnsampledCause::ShortThreads => {
            let cause = format!(
                "It started {}, and perf samples each only after a whole period ({}), so short \
                 threads and processes are missed",
                pluralize(info.usage.threads_started, "thread"),
                time(coverage.period_ns)
            );
            let all = format!("record {system_wide}");
            let faster = (info.setup.max_rate == 0 || info.setup.rate < info.setup.max_rate)
                .then_some("raise -F");
            with_remedies(&cause, [module_remedy(info), Some(&all), faster]) + "."
        }
        UnsampledCause::Throttled => "Sampling was paused while the kernel throttled it.".into(),
        UnsampledCause::LateTimer => {
            "The sampling timer came late, as it does in a virtual machine on \
            a busy host, and in kernel code that disables IRQs: a lower -F misses less."
                .to_owned()
        }
    };
    let causes = coverage.causes.iter().map(explain);
    std::iter::once(amount).chain(causes).collect()
}

/// Returns a hint if the target was idle, or its work was done by unrecorded children.
pub fn idle_target(profile: &Profile) -> Option<String> {
    let info = &profile.info;
    let usage = &info.usage;
    if usage.children_ns >= NOTABLE_CHILDREN_NS.max(usage.cpu_ns / 10) {
        return Some(format!(
            "The target's pre-existing children used {} of CPU time, and the target {}. \
             They are not recorded: add --children.",
            duration(usage.children_ns / 1000),
            duration(usage.cpu_ns / 1000)
        ));
    }
    let has_clock = info.events.iter().any(|event| event.period_ns.is_some());
    if !has_clock || has_off_cpu(info) || info.setup.is_unknown() {
        return None;
    }
    let cpu_us = usage.cpu_ns / 1000;
    let is_accounted = cpu_us > 0 || profile.samples.is_empty();
    if !is_accounted
        || info.duration < MIN_IDLE_MICROSECONDS
        || cpu_us >= info.duration / BUSY_ONE_IN
    {
        return None;
    }
    if info.setup.has_cpu_list {
        let advice = "The target hardly ran on the CPUs selected with -C.";
        return profile.samples.is_empty().then(|| advice.into());
    }
    // Most of a machine, or of a day, is idle for no fault of any program.
    let is_focused = !info.is_system_wide() && info.gaps.is_none();
    is_focused.then(|| {
        format!(
            "The target was {} idle: it ran for {} in {}. To see what it waits for, use `record -e \
             wall`, then `report -f waits`.",
            percent(info.duration - cpu_us, info.duration),
            duration(cpu_us),
            duration(info.duration)
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::EventKind;

    /// Returns the loss advice for a 1 kHz recording of one event, modified by `change`.
    fn advice(event: &str, unit: Unit, change: impl Fn(&mut Info)) -> String {
        let mut info = Info::default();
        info.events.push(match event {
            "off-cpu" => EventKind::interval(event),
            _ => EventKind::count(event, unit, None),
        });
        info.setup.rate = 1000;
        info.setup.max_rate = 100_000;
        info.setup.stack_bytes = 8192;
        change(&mut info);
        losses(&info).concat()
    }

    #[track_caller]
    fn assert_mentions(advice: &str, cause: &str) {
        assert!(advice.contains(cause) && !advice.contains("-F"), "{advice}");
    }

    #[test]
    fn a_lower_rate_is_advised_only_if_it_reduces_samples() {
        let overrun = |info: &mut Info| info.losses.overrun = 5;
        assert!(advice("cpu", Unit::Samples, overrun).contains("-F"));
        let waits = advice("off-cpu", Unit::Microseconds, overrun);
        assert_mentions(&waits, "every context switch");
        let faults = advice("faults", Unit::Events, |info| {
            info.losses.overrun = 5;
            info.setup.has_period = true;
        });
        assert_mentions(&faults, "larger -c");
        let locked = advice("cpu", Unit::Samples, |info| {
            info.losses.overrun = 5;
            info.setup.short_of_locked_memory = true;
        });
        assert_mentions(&locked, "ulimit -l");
    }

    #[test]
    fn throttling_far_below_the_limit_implies_a_tickless_cpu() {
        let tickless = advice("cpu", Unit::Samples, |info| info.losses.throttles = 3);
        assert_mentions(&tickless, "tickless");
        let at_limit = advice("cpu", Unit::Samples, |info| {
            info.losses.throttles = 3;
            info.setup.max_rate = 1000;
        });
        assert!(at_limit.contains("perf_event_max_sample_rate from 1000"));
    }
}
