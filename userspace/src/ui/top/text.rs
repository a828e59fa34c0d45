//! Formats the lines of `top`'s table, for both the interactive screen and plain output.

use unicode_width::UnicodeWidthStr;

use super::board::{Board, Row};
use crate::ui::report::numbers::grouped;

/// A longer name shifts the File column on its own row only.
pub const NAME_COLUMNS: usize = 44;

#[derive(Clone, Default)]
pub struct Status {
    pub target: String,
    pub backend: String,
    pub rate: u64,
    pub lost: u64,
    pub warning: Option<String>,
}

pub fn header(status: &Status, board: &Board) -> String {
    let Status {
        target, backend, ..
    } = status;
    format!(
        "{} samples/s, {:.1}% kernel, {} lost, {backend} backend, {target}",
        grouped(status.rate),
        100.0 * board.kernel_share,
        grouped(status.lost),
    )
}

fn width(board: &Board, column: usize) -> usize {
    board.columns[column].event.width().max(6) + 2
}

/// Formats the headings. With several events, `*` marks the sort column.
pub fn heading(board: &Board, sorted: usize, name_columns: usize) -> String {
    let mut line = String::new();
    for (index, column) in board.columns.iter().enumerate() {
        let mark = if index == sorted && board.columns.len() > 1 {
            "*"
        } else {
            ""
        };
        line += &format!(
            "{:>1$}",
            format!("{mark}{}", column.event),
            width(board, index)
        );
    }
    format!(
        "{line} {:>8}  {:name_columns$}  File",
        "Samples", "Function"
    )
}

pub fn figures(board: &Board, row: &Row, sorted: usize) -> String {
    let mut line = String::new();
    for (index, &share) in row.shares.iter().enumerate() {
        let cell = if share > 0.0 {
            format!("{:.1}%", 100.0 * share)
        } else {
            "-".into()
        };
        line += &format!("{cell:>0$}", width(board, index));
    }
    format!(
        "{line} {:>8}  ",
        grouped(board.count(row, sorted).round() as u64)
    )
}
