//! The event clock: the kernel's `CLOCK_MONOTONIC`, without any time namespace offset.

use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

pub const SECOND: u64 = 1_000_000_000;

/// Offset of this process's time namespace. The kernel's event timestamps do not include it.
static NAMESPACE_OFFSET: LazyLock<i64> = LazyLock::new(|| namespace_offset("self"));

/// Returns how far `CLOCK_MONOTONIC` in `/proc/{process}` is ahead of the kernel's, in nanoseconds.
pub fn namespace_offset(process: &str) -> i64 {
    // `timens_offsets` describes the namespace for children, which may not be the process's own.
    let namespace = |name: &str| fs::read_link(format!("/proc/{process}/ns/{name}")).ok();
    if namespace("time") != namespace("time_for_children") {
        return 0;
    }
    let offsets = fs::read_to_string(format!("/proc/{process}/timens_offsets"));
    monotonic_offset(&offsets.unwrap_or_default()).unwrap_or(0)
}

/// Parses the line `monotonic SECONDS NANOSECONDS`. Only the seconds can be negative.
fn monotonic_offset(offsets: &str) -> Option<i64> {
    let line = offsets
        .lines()
        .find_map(|it| it.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(str::parse::<i64>);
    let seconds = numbers.next()?.ok()?;
    let nanoseconds = numbers.next()?.ok()?;
    seconds.checked_mul(SECOND as i64)?.checked_add(nanoseconds)
}

/// Reads a clock in this process's time namespace, in nanoseconds. Returns 0 if it does not exist.
pub fn read(id: ClockId) -> u64 {
    clock_gettime(id).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

/// Returns the current timestamp on the event clock, in nanoseconds.
pub fn now() -> u64 {
    read(ClockId::CLOCK_MONOTONIC).saturating_add_signed(-*NAMESPACE_OFFSET)
}

/// Returns how far the wall clock is ahead of the event clock, in nanoseconds.
pub fn wall_clock_offset() -> i64 {
    // Use the fastest of a few readings, which is unlikely to have been interrupted.
    let reading = |_| {
        let before = now();
        let wall = read(ClockId::CLOCK_REALTIME);
        (now() - before, wall as i64 - before as i64)
    };
    (0..3).map(reading).min().map_or(0, |(_, offset)| offset)
}

/// Returns whether a record with timestamp `time` must be left in its ring for a later drain.
///
/// The side-band records that a sample depends on are written before the sample. So a drain that
/// takes only records older than its own start sees every record that its samples need.
#[inline]
pub fn should_defer(time: u64, drain_start: u64) -> bool {
    // A timestamp in the far future means that the clocks disagree, and must not block the ring.
    // After a long stall, a valid one can also be far past `drain_start`, so check `now()` too.
    const MAX_SKEW: u64 = 60 * SECOND;
    time > drain_start && (time - drain_start < MAX_SKEW || time <= now())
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
