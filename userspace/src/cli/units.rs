//! Parses durations and sizes with unit suffixes.

use std::time::Duration;

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let units = [
        ("ms", 1e-3),
        ("s", 1.0),
        ("m", 60.0),
        ("h", 3600.0),
        ("d", 86_400.0),
        ("w", 604_800.0),
        ("", 1.0),
    ];
    let seconds = |(unit, scale)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * scale);
    (units.into_iter().find_map(seconds))
        .filter(|seconds| (1e-3..1e9).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected a time above 0, such as 2.5, 500ms or 10m".into())
}

/// Parses a size in bytes. Units are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    (parse_size::Config::new()
        .with_binary()
        .parse_size(text)
        .ok())
    .filter(|bytes| (1..1 << 60).contains(bytes))
    .ok_or_else(|| "expected a size above 0, such as 500M or 2G".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_accepts_every_unit_spelling() {
        for text in ["1536", "1.5k", "1.5KB", "1.5 KiB"] {
            assert_eq!(parse_size(text), Ok(1536), "{text}");
        }
        assert!(
            ["0", "-1M", "M", "inf", "1x"]
                .iter()
                .all(|it| parse_size(it).is_err())
        );
    }
}
