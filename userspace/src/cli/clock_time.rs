//! Parses the wall-clock times given to `--since` and `--until`.

use chrono::{DateTime, Datelike, Days, Local, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};

use super::units::parse_duration;

const EXPECTED: &str = "expected a local time such as 03:10, 2026-05-04 or '2026-05-04 03:10:30', \
    one with a zone such as 2026-05-04T03:10:30Z, a time ago such as 15m or 7d, or @SECONDS since 1970";

/// Returns microseconds since the Unix epoch.
pub fn parse_clock_time(text: &str) -> Result<u64, String> {
    parse_at(text, Local::now())
}

fn parse_at<Zone: TimeZone>(text: &str, now: DateTime<Zone>) -> Result<u64, String> {
    let text = text.trim();
    if let Some(time) = parse_absolute(text, &now) {
        return Ok(time.max(0) as u64);
    }
    let instants = |local: NaiveDateTime| {
        let time = now.timezone().from_local_datetime(&local);
        let times = [time.clone().earliest(), time.latest()];
        times.into_iter().flatten().map(|it| it.timestamp_micros())
    };
    let time = if let Some(time) = time_of_day(text) {
        // Use the most recent occurrence of this time of day.
        let days = (0..3).map(|back| now.date_naive() - Days::new(back));
        let times = days.flat_map(|day| instants(day.and_time(time)));
        times.filter(|&it| it <= now.timestamp_micros()).max()
    } else {
        // If the end of DST makes the time ambiguous, use the earlier one.
        instants(local_time(text, now.date_naive()).ok_or(EXPECTED)?).min()
    };
    let time = time.ok_or("this local time does not exist: daylight saving time skipped it")?;
    Ok(time.max(0) as u64)
}

/// Parses the forms that do not depend on the local time zone.
fn parse_absolute<Zone: TimeZone>(text: &str, now: &DateTime<Zone>) -> Option<i64> {
    if text == "now" {
        return Some(now.timestamp_micros());
    }
    // A bare number counts as Unix seconds only if it has 9 or 10 digits. A number of any other
    // length might be milliseconds or a date.
    let bare =
        Some(text).filter(|text| matches!(text.split('.').next().map(str::len), Some(9 | 10)));
    if let Some(Ok(seconds)) = text.strip_prefix('@').or(bare).map(str::parse::<f64>) {
        return seconds
            .is_finite()
            .then_some((seconds * 1e6).round() as i64);
    }
    let ago = text
        .trim_start_matches('-')
        .trim_end_matches("ago")
        .trim_end();
    if ago.ends_with(char::is_alphabetic)
        && let Ok(ago) = parse_duration(ago)
    {
        return Some(now.timestamp_micros() - ago.as_micros() as i64);
    }
    // Also accept the "DATE TIME UTC" form that reports print.
    let text = text.replace(" UTC", "Z").replacen(' ', "T", 1);
    let formats = ["%Y-%m-%dT%H:%M:%S%.f%#z", "%Y-%m-%dT%H:%M%#z"];
    let time = formats
        .iter()
        .find_map(|it| DateTime::parse_from_str(&text, it).ok());
    (time.filter(|time| time.year() >= 1970)).map(|time| time.timestamp_micros())
}

fn time_of_day(text: &str) -> Option<NaiveTime> {
    let mut formats = ["%H:%M:%S%.f", "%H:%M"].into_iter();
    formats.find_map(|format| NaiveTime::parse_from_str(text, format).ok())
}

fn local_time(text: &str, today: NaiveDate) -> Option<NaiveDateTime> {
    let (day, time) = text.split_once([' ', 'T']).unwrap_or((text, "00:00"));
    let day = match day {
        "today" => today,
        "yesterday" => today.pred_opt()?,
        _ => NaiveDate::parse_from_str(day, "%Y-%m-%d").ok()?,
    };
    // `%Y` also accepts a two-digit year, which must be rejected.
    (day.year() >= 1970).then_some(day.and_time(time_of_day(time.trim())?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<String, String> {
        let now = DateTime::parse_from_rfc3339("2026-05-04T12:00:00+02:00").unwrap();
        parse_at(text, now).map(|time| crate::formats::iso_date(time / 1_000_000))
    }

    #[test]
    fn every_form_parses() {
        for (text, time) in [
            ("03:10", "2026-05-04T01:10:00Z"),
            ("23:10:05", "2026-05-03T21:10:05Z"),
            ("yesterday 03:10", "2026-05-03T01:10:00Z"),
            ("2026-05-01", "2026-04-30T22:00:00Z"),
            ("2026-05-01T03:10", "2026-05-01T01:10:00Z"),
            ("2026-05-01T03:10Z", "2026-05-01T03:10:00Z"),
            ("2026-05-01 03:10:30 UTC", "2026-05-01T03:10:30Z"),
            ("2026-05-01T03:10:30.5-01:00", "2026-05-01T04:10:30Z"),
            ("15m", "2026-05-04T09:45:00Z"),
            ("-7d", "2026-04-27T10:00:00Z"),
            ("2h ago", "2026-05-04T08:00:00Z"),
            ("@60", "1970-01-01T00:01:00Z"),
            ("1700000000.5", "2023-11-14T22:13:20Z"),
            ("now", "2026-05-04T10:00:00Z"),
        ] {
            assert_eq!(parse(text).as_deref(), Ok(time), "{text}");
        }
    }

    #[test]
    fn invalid_times_are_rejected() {
        for text in [
            "",
            "10",
            "25:00",
            "2026-02-30",
            "@nan",
            "soon",
            "202605040310",
            "26-05-04",
            "26-05-04T03:10Z",
        ] {
            assert_eq!(parse(text), Err(EXPECTED.into()), "{text}");
        }
    }
}
