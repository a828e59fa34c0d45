//! Formats counts, percentages, durations and sizes for display.

use crate::profile::Unit;

/// `1,234,567`
pub fn with_commas(number: u64) -> String {
    let digits = number.to_string();
    let mut text = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// `1 sample`, `2 samples`
pub fn pluralize(number: u64, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", with_commas(number))
}

/// Formats as `12.3%`. Never rounds up to `100.0%`.
pub fn percent(part: u64, whole: u64) -> String {
    let share = 100.0 * part as f64 / whole.max(1) as f64;
    format!("{:.1}%", if part < whole { share.min(99.9) } else { share })
}

pub fn percent_or_blank(part: u64, whole: u64) -> String {
    match part {
        0 => String::new(),
        _ => percent(part, whole),
    }
}

pub fn duration(microseconds: u64) -> String {
    match microseconds {
        0..1_000 => format!("{microseconds} µs"),
        1_000..1_000_000 => format!("{:.1} ms", microseconds as f64 / 1e3),
        _ => format!("{:.2} s", microseconds as f64 / 1e6),
    }
}

pub fn size(bytes: u64) -> String {
    let decimals = if bytes < bytesize::GIB { 1 } else { 2 };
    format!("{:.decimals$}", bytesize::ByteSize(bytes).display().iec())
}

/// Formats a weight for a table, where the heading ([`unit_name`]) says what it counts.
pub fn weight_cell(weight: u64, unit: Unit) -> String {
    match unit {
        Unit::Microseconds => duration(weight),
        Unit::Samples | Unit::Events => with_commas(weight),
    }
}

pub fn with_unit(weight: u64, unit: Unit) -> String {
    match unit {
        Unit::Samples => pluralize(weight, "sample"),
        Unit::Events => pluralize(weight, "event"),
        Unit::Microseconds => duration(weight),
    }
}

pub fn unit_name(unit: Unit) -> &'static str {
    match unit {
        Unit::Samples => "Samples",
        Unit::Events => "Events",
        Unit::Microseconds => "Time",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_are_grouped_in_threes() {
        let texts = [0, 999, 1_000, 12_345_678].map(with_commas);
        assert_eq!(texts, ["0", "999", "1,000", "12,345,678"]);
    }

    #[test]
    fn nearly_all_is_not_rounded_up_to_all() {
        assert_eq!(percent(99_999, 100_000), "99.9%");
        assert_eq!(percent(7, 7), "100.0%");
    }
}
