//! Formats the lines of `top`'s table, for both the interactive screen and plain output.

use unicode_truncate::{Alignment, UnicodeTruncateStr};
use unicode_width::UnicodeWidthStr;

use super::ranking::{Ranking, Row};
use crate::ui::report::numbers::with_commas;

/// The name column's width in plain output. A longer name shifts the File column on its own row
/// only.
pub const NAME_COLUMNS: usize = 44;

#[derive(Clone, Default)]
pub struct Status {
    pub target: String,
    pub backend: String,
    pub rate: u64,
    pub lost: u64,
    pub warning: Option<String>,
}

pub fn status_line(status: &Status, ranking: &Ranking) -> String {
    let (target, backend) = (&status.target, &status.backend);
    format!(
        "{} samples/s, {:.1}% kernel, {} lost, {backend} backend, {target}",
        with_commas(status.rate),
        100.0 * ranking.kernel_share,
        with_commas(status.lost),
    )
}

fn width(ranking: &Ranking, column: usize) -> usize {
    ranking.columns[column].event.width().max(6) + 2
}

/// Formats the headings. With several events, `*` marks the sort column.
pub fn column_headings(ranking: &Ranking, sort_column: usize, name_columns: usize) -> String {
    let mut line = String::new();
    for (index, column) in ranking.columns.iter().enumerate() {
        let mark = if index == sort_column && ranking.columns.len() > 1 {
            "*"
        } else {
            ""
        };
        let title = format!("{mark}{}", column.event);
        line += &title.unicode_pad(width(ranking, index), Alignment::Right, false);
    }
    format!(
        "{line} {:>8}  {:name_columns$}  File",
        "Samples", "Function"
    )
}

pub fn number_cells(ranking: &Ranking, row: &Row, sort_column: usize) -> String {
    let mut line = String::new();
    for (index, &share) in row.shares.iter().enumerate() {
        let cell = if share > 0.0 {
            format!("{:.1}%", 100.0 * share)
        } else {
            "-".into()
        };
        line += &format!("{cell:>0$}", width(ranking, index));
    }
    let samples = with_commas(ranking.sample_count(row, sort_column).round() as u64);
    format!("{line} {samples:>8}  ")
}
