//! The one clock of all events: the kernel's own `CLOCK_MONOTONIC`.

use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

pub const SECOND: u64 = 1_000_000_000;

/// How far our time namespace is ahead. The kernel stamps events without regard to it.
static NAMESPACE_OFFSET: LazyLock<i64> = LazyLock::new(|| namespace_offset("self"));

/// How far the `CLOCK_MONOTONIC` of `/proc/{process}` is ahead of the kernel's.
pub fn namespace_offset(process: &str) -> i64 {
    // The file is of the namespace that its children get, which need not be its own.
    let namespace = |name: &str| fs::read_link(format!("/proc/{process}/ns/{name}")).ok();
    if namespace("time") != namespace("time_for_children") {
        return 0;
    }
    let offsets = fs::read_to_string(format!("/proc/{process}/timens_offsets"));
    monotonic_offset(&offsets.unwrap_or_default()).unwrap_or(0)
}

/// From a line `monotonic SECONDS NANOSECONDS`, in which only the seconds can be negative.
fn monotonic_offset(offsets: &str) -> Option<i64> {
    let line = offsets
        .lines()
        .find_map(|it| it.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(str::parse::<i64>);
    let seconds = numbers.next()?.ok()?;
    let nanoseconds = numbers.next()?.ok()?;
    seconds.checked_mul(SECOND as i64)?.checked_add(nanoseconds)
}

/// Any clock as this process sees it, in nanoseconds; 0 if there is no such clock.
pub fn clock(id: ClockId) -> u64 {
    clock_gettime(id).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

/// The time on the clock of all events, in nanoseconds.
pub fn now() -> u64 {
    clock(ClockId::CLOCK_MONOTONIC).saturating_add_signed(-*NAMESPACE_OFFSET)
}

/// How far the wall clock is ahead of the events' clock, in nanoseconds.
pub fn wall_clock_offset() -> i64 {
    // Of a few readings, the quickest is one that nothing has interrupted.
    let reading = |_| {
        let before = now();
        let wall = clock(ClockId::CLOCK_REALTIME);
        (now() - before, wall as i64 - before as i64)
    };
    (0..3).map(reading).min().map_or(0, |(_, offset)| offset)
}

/// Whether a record belongs to a later drain than the one that began at `until`.
///
/// What a sample depends on was in its ring before the sample was taken. So a drain that takes
/// only what is older than its own start misses nothing that those samples need.
#[inline]
pub fn is_later(time: u64, until: u64) -> bool {
    // Should the two clocks differ after all, a record must not block its ring. But after a
    // long stall, `until` itself can be that old.
    const ABSURD: u64 = 60 * SECOND;
    time > until && (time - until < ABSURD || time <= now())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_may_be_negative() {
        let offsets = "monotonic          -2 500000000\nboottime            7         0\n";
        assert_eq!(monotonic_offset(offsets), Some(-1_500_000_000));
        assert_eq!(monotonic_offset(""), None);
    }
}
