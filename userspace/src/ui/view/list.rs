//! A scrollable `view` pane that lists symbols with their self and total weight.

use std::ops::Range;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Modifier, Style};
use ratatui::widgets::{Block, BorderType, Widget};
use unicode_width::UnicodeWidthStr;

use super::drawing::{DrawContext, draw_text};
use super::keys::Motion;
use crate::analysis::SymbolId;
use crate::ui::report::numbers::{percent, percent_or_blank};

const SHARE_COLUMNS: u16 = 14;

#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    pub index: usize,
    top: usize,
    /// The height at the last draw, which is the PageUp and PageDown step.
    height: usize,
}

impl Cursor {
    pub fn step(&mut self, motion: Motion, rows: usize) {
        self.index = motion.apply(self.index, rows.saturating_sub(1), self.height);
    }

    /// Scrolls just enough to show the cursor, and returns the visible rows.
    pub fn scroll_into_view(&mut self, rows: usize, height: u16) -> Range<usize> {
        self.height = usize::from(height).max(1);
        let min_top = (self.index + 1).saturating_sub(self.height);
        let max_top = rows.saturating_sub(self.height);
        self.top = self.top.min(max_top).clamp(min_top, self.index);
        self.top..rows.min(self.top + usize::from(height))
    }
}

#[derive(Default)]
pub struct Row {
    pub symbol: Option<SymbolId>,
    pub self_weight: u64,
    pub total: u64,
    pub prefix: String,
    pub suffix: &'static str,
}

impl Row {
    pub fn new(symbol: SymbolId, self_weight: u64, total: u64) -> Self {
        Self {
            symbol: Some(symbol),
            self_weight,
            total,
            ..Self::default()
        }
    }
}

pub struct List<'a> {
    pub title: &'a str,
    pub headings: [&'a str; 2],
    pub area: Rect,
    pub focused: bool,
}

impl List<'_> {
    pub fn height(&self) -> u16 {
        self.area.height.saturating_sub(2)
    }

    pub fn name_width(&self) -> u16 {
        self.area.width.saturating_sub(SHARE_COLUMNS + 3)
    }

    /// Draws the border and the `visible` rows, out of `count` rows.
    pub fn draw(
        &self,
        (visible, count, cursor): (Range<usize>, usize, usize),
        row: impl Fn(usize) -> Row,
        context: &DrawContext,
        buffer: &mut Buffer,
    ) {
        let (border, border_style) = match self.focused {
            true => (BorderType::Thick, context.accent()),
            false => (BorderType::Plain, Style::new().add_modifier(Modifier::DIM)),
        };
        let mut block = Block::bordered()
            .border_type(border)
            .border_style(border_style);
        if visible.len() < count {
            let position = format!(" {}/{count} ", cursor + 1);
            block = block.title_bottom(ratatui::text::Line::from(position).right_aligned());
        }
        let inner = block.inner(self.area);
        block.render(self.area, buffer);
        let [self_text, total] = self.headings;
        let heading = format!("{self_text:>6} {total:>6}  {} ", self.title);
        let bold = Style::reset().add_modifier(Modifier::BOLD);
        let top = Rect::new(inner.x, self.area.y, inner.width, 1);
        draw_text(buffer, top, &heading, bold);

        let whole = context.call_tree.total_weight();
        for (index, line) in visible.zip(inner.rows()) {
            let row = row(index);
            let (self_text, total) = (
                percent_or_blank(row.self_weight, whole),
                percent(row.total, whole),
            );
            let shares = format!("{self_text:>6} {total:>6}  {}", row.prefix);
            let rest = draw_text(buffer, line, &shares, Style::new());
            if let Some(symbol) = row.symbol {
                let name_width = usize::from(rest.width);
                let name = context.call_tree.symbol(symbol).clipped_label(name_width);
                // Drop the suffix rather than truncate the name.
                let fits = name.width() + row.suffix.len() <= name_width;
                let name = if fits { name + row.suffix } else { name };
                draw_text(buffer, rest, &name, context.name(symbol));
            }
            if index == cursor {
                buffer.set_style(line, context.cursor(self.focused));
            }
        }
    }
}
