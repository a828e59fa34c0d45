//! Formats wall-clock times.

use chrono::{DateTime, SecondsFormat};

/// Formats a Unix time in ISO 8601, in UTC. A time after 2106, as in a corrupt file, is clamped.
pub fn iso_date(seconds: u64) -> String {
    let time = DateTime::from_timestamp(seconds.min(u32::MAX.into()) as i64, 0);
    (time.unwrap_or_default()).to_rfc3339_opts(SecondsFormat::Secs, true)
}
