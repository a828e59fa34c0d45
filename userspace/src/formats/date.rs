//! Date formatting.

/// Formats seconds since the epoch as an ISO 8601 date and time in UTC.
pub fn iso_date(seconds: u64) -> String {
    let seconds = seconds.min(u32::MAX.into());
    let (mut days, mut year, mut month) = (seconds / 86_400, 1970u64, 1);
    loop {
        let leap = year.is_multiple_of(4) && year != 2100;
        let length = match month {
            2 => 28 + u64::from(leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            break;
        }
        days -= length;
        (year, month) = (year + month / 12, month % 12 + 1);
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!(
        "{year}-{month:02}-{:02}T{hour:02}:{minute:02}:{second:02}Z",
        days + 1
    )
}
