//! The activity strip in `view`: a histogram of weight over time, with a time range picker.

use std::ops::Range;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Modifier, Style};

use super::drawing::{DrawContext, draw_text};
use super::keys::Motion;
use crate::analysis::Selection;
use crate::ui::report::numbers::duration;

/// The number of equal time slices in the histogram. It is far above any terminal's width, so that
/// all columns cover a similar number of slices.
const SLICES: usize = 1 << 14;
const BARS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
const LABEL_COLUMNS: u16 = 10;
const JUMP_COLUMNS: u64 = 10;

#[derive(Default)]
pub struct ActivityStrip {
    slices: Vec<f64>,
    /// In microseconds. 0 if the profile has no timestamps.
    duration: u64,
    /// The width at the last draw.
    columns: u64,
}

/// A time range being selected, in columns.
#[derive(Clone, Copy, Debug, Default)]
pub struct RangePicker {
    cursor: u64,
    anchor: Option<u64>,
}

impl RangePicker {
    pub fn toggle_anchor(&mut self) {
        self.anchor = self.anchor.xor(Some(self.cursor));
    }

    fn columns(self) -> Range<u64> {
        let anchor = self.anchor.unwrap_or(self.cursor);
        anchor.min(self.cursor)..anchor.max(self.cursor) + 1
    }
}

fn rescale(value: u64, from: u64, to: u64) -> u64 {
    let scaled = u128::from(value) * u128::from(to) / u128::from(from.max(1));
    scaled.try_into().unwrap_or(u64::MAX)
}

impl ActivityStrip {
    pub fn new(selection: &Selection) -> Self {
        let duration = selection.profile.info.duration;
        let mut differences = vec![0.0; SLICES + 1];
        for (sample, weight) in selection.samples() {
            let slice =
                |time| rescale(time, duration, SLICES as u64).min(SLICES as u64 - 1) as usize;
            let length = if selection.is_wait(sample) { weight } else { 0 };
            let first = slice(sample.time);
            let last = slice(sample.time.saturating_add(length.saturating_sub(1)));
            // Spread an off-CPU interval evenly over its slices, using a difference array.
            let level = weight as f64 / (last + 1 - first) as f64;
            differences[first] += level;
            differences[last + 1] -= level;
        }
        let mut level = 0.0;
        let slices = differences[..SLICES].iter().map(|difference| {
            level += difference;
            // Discard the rounding residue where the differences should cancel.
            if level > 1e-3 { level } else { 0.0 }
        });
        let slices = slices.collect();
        Self {
            slices,
            duration,
            columns: 1,
        }
    }

    pub fn has_timestamps(&self) -> bool {
        self.duration > 0
    }

    /// Returns a picker positioned at the start of the current time range.
    pub fn picker(&self, time: Option<&Range<u64>>) -> RangePicker {
        let start = time.map_or(0, |time| time.start);
        let column = rescale(start, self.duration, self.columns);
        RangePicker {
            cursor: column.min(self.columns - 1),
            anchor: None,
        }
    }

    pub fn step(&self, picker: &mut RangePicker, motion: Motion) {
        let cursor = match motion {
            Motion::Left => picker.cursor.saturating_sub(1),
            Motion::Right => picker.cursor + 1,
            Motion::Up | Motion::PageUp => picker.cursor.saturating_sub(JUMP_COLUMNS),
            Motion::Down | Motion::PageDown => picker.cursor + JUMP_COLUMNS,
            Motion::First => 0,
            Motion::Last => self.columns,
        };
        picker.cursor = cursor.min(self.columns - 1);
    }

    /// Returns the picker's time range in microseconds. The last column is open-ended.
    pub fn time(&self, picker: RangePicker) -> Range<u64> {
        let Range { start, end } = picker.columns();
        let time = |column| rescale(column, self.columns, self.duration);
        time(start)..if end < self.columns {
            time(end)
        } else {
            u64::MAX
        }
    }

    pub fn describe(&self, time: &Range<u64>) -> String {
        let end = time.end.min(self.duration.max(time.start));
        format!("{} to {}", duration(time.start), duration(end))
    }

    pub fn draw(
        &mut self,
        line: Rect,
        (time, picker): (Option<&Range<u64>>, Option<RangePicker>),
        context: &DrawContext,
        buffer: &mut Buffer,
    ) {
        let dim = Style::new().add_modifier(Modifier::DIM);
        let mut rest = draw_text(buffer, line, "0 ", dim);
        self.columns = u64::from(rest.width.saturating_sub(LABEL_COLUMNS).max(1));
        let edge = |column| rescale(column, self.columns, SLICES as u64) as usize;
        let weights: Vec<f64> = (0..self.columns)
            .map(|column| self.slices[edge(column)..edge(column + 1)].iter().sum())
            .collect();
        let peak = weights.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        for (column, weight) in (0..).zip(weights) {
            let height = (weight / peak * 8.0).ceil() as usize;
            let middle = rescale(2 * column + 1, 2 * self.columns, self.duration);
            let style = match picker {
                Some(picker) if picker.columns().contains(&column) => {
                    context.warning().add_modifier(Modifier::UNDERLINED)
                }
                _ if time.is_none_or(|time| time.contains(&middle)) => context.accent(),
                _ => dim,
            };
            // Mark the ends of the range with a thin bar: a full block would hide the background
            // and underline.
            let is_end = picker.is_some_and(|p| column == p.cursor || Some(column) == p.anchor);
            rest = draw_text(buffer, rest, if is_end { "┃" } else { BARS[height] }, style);
        }
        draw_text(buffer, rest, &format!(" {}", duration(self.duration)), dim);
    }
}
