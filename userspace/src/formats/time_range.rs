//! Wall-clock time ranges, and clipping a profile to one.

use std::ops::Range;

use super::iso_date;
use crate::profile::{Copier, Info, Profile};

/// A half-open range in microseconds since the epoch. `None` is unbounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeRange {
    pub since: Option<u64>,
    pub until: Option<u64>,
}

impl TimeRange {
    pub fn is_unbounded(self) -> bool {
        self == Self::default()
    }

    pub fn overlaps(self, other: Self) -> bool {
        let [until, other_until] = [self.until, other.until].map(|it| it.unwrap_or(u64::MAX));
        self.since.max(other.since).unwrap_or(0) < until.min(other_until)
    }

    /// Returns the intersection with a recording, relative to its start. It may be empty.
    pub(super) fn relative_to(self, info: &Info) -> Range<u64> {
        let relative = |time: u64| time.saturating_sub(info.start_time());
        self.since.map_or(0, relative)..self.until.map_or(u64::MAX, relative).min(info.duration)
    }

    pub(super) fn covers(self, info: &Info) -> bool {
        self.relative_to(info) == (0..info.duration)
    }

    /// Clips a profile to the range, shortening any off-CPU interval that crosses a bound. The
    /// samples must have timestamps.
    pub(super) fn clip(self, mut profile: Profile) -> Profile {
        let Range { start, end } = self.relative_to(&profile.info);
        // A sample's timestamp may be slightly past the end of its recording.
        let limit = if end == profile.info.duration {
            u64::MAX
        } else {
            end
        };
        profile.clip(&(start..limit));
        profile.rebase_times(start);
        let info = &mut profile.info;
        // Losses and CPU time have no timestamps, so prorate them.
        let share = end.saturating_sub(start) as f64 / info.duration.max(1) as f64;
        let losses = &mut info.losses;
        for lost in [
            &mut losses.overrun,
            &mut losses.dropped,
            &mut losses.nested,
            &mut losses.backlog,
        ] {
            *lost = (*lost as f64 * share).ceil() as u64;
        }
        info.usage.scale(share);
        info.set_start_time(info.start_time().saturating_add(start));
        info.duration = end.saturating_sub(start);
        Copier::new(&profile).with_all_samples().builder.profile
    }
}

impl std::fmt::Display for TimeRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const SECOND: u64 = 1_000_000;
        // Show microseconds if both bounds fall within the same second.
        let same_second =
            (self.since.zip(self.until)).is_some_and(|(a, b)| a / SECOND == b / SECOND);
        let date = |time: u64| match iso_date(time / SECOND) {
            date if same_second => date.replace('Z', &format!(".{:06}Z", time % SECOND)),
            date => date,
        };
        match (self.since.map(date), self.until.map(date)) {
            (Some(since), Some(until)) => write!(f, "from {since} to {until}"),
            (Some(since), None) => write!(f, "since {since}"),
            (None, Some(until)) => write!(f, "before {until}"),
            (None, None) => write!(f, "of any time"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::TimeRange;

    #[test]
    fn bounds_within_one_second_show_microseconds() {
        let text = |since, until| {
            let [since, until] = [since, until].map(Some);
            TimeRange { since, until }.to_string()
        };
        assert_eq!(
            text(1_250_000, 1_750_000),
            "from 1970-01-01T00:00:01.250000Z to 1970-01-01T00:00:01.750000Z"
        );
        assert_eq!(
            text(1_250_000, 9_750_000),
            "from 1970-01-01T00:00:01Z to 1970-01-01T00:00:09Z"
        );
    }
}
