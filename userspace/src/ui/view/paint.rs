//! Colour styles and clipped text drawing for `view`.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Modifier, Style};
use ratatui::text::Span;

use super::search::Search;
use crate::analysis::{Calls, Kind, SymbolId};

pub struct Paint<'a> {
    pub calls: &'a Calls,
    pub search: &'a Search,
    pub colour: bool,
}

impl Paint<'_> {
    fn coloured(&self, colour: Color) -> Style {
        match self.colour {
            true => Style::new().fg(colour),
            false => Style::new(),
        }
    }

    pub fn accent(&self) -> Style {
        self.coloured(Color::Cyan)
    }

    pub fn warning(&self) -> Style {
        self.coloured(Color::Red).add_modifier(Modifier::BOLD)
    }

    pub fn cursor(&self, focused: bool) -> Style {
        match (focused, self.colour) {
            (true, true) => Style::reset().fg(Color::Black).bg(Color::Cyan),
            (true, false) => Style::new().add_modifier(Modifier::REVERSED),
            (false, _) => Style::new().add_modifier(Modifier::UNDERLINED),
        }
    }

    /// Returns the style of a name in a list, matching the colours of `report`.
    pub fn name(&self, symbol: SymbolId) -> Style {
        match self.calls.symbol(symbol).kind {
            _ if self.search.is_match(symbol) => {
                self.coloured(Color::Magenta).add_modifier(Modifier::BOLD)
            }
            Kind::User => Style::new(),
            Kind::Everything | Kind::Process => Style::new().add_modifier(Modifier::BOLD),
            Kind::Kernel => self.coloured(Color::Yellow),
            Kind::Jit => self.coloured(Color::Green),
            Kind::Python => self.coloured(Color::Magenta),
            Kind::Placeholder => Style::new().add_modifier(Modifier::DIM),
            Kind::Sleeping | Kind::Preempted | Kind::Disk => self.coloured(Color::Cyan),
        }
    }

    /// Returns the style of a flame graph box: the SVG's hues, in the portable 256-colour palette.
    pub fn flame(&self, id: SymbolId) -> Style {
        let symbol = self.calls.symbol(id);
        let marked = self.search.is_match(id);
        if !self.colour {
            let bold = if marked {
                Modifier::BOLD
            } else {
                Modifier::empty()
            };
            return Style::new().add_modifier(Modifier::UNDERLINED | bold);
        }
        let shades: &[u8] = match symbol.kind {
            _ if marked => &[207],
            Kind::User => &[208, 209, 214, 215, 216, 221, 222],
            Kind::Kernel => &[75, 111, 117, 153],
            Kind::Jit => &[114, 120, 150],
            Kind::Python => &[79, 80, 86, 122],
            Kind::Sleeping | Kind::Preempted | Kind::Disk => &[147, 183],
            Kind::Everything | Kind::Process | Kind::Placeholder => &[250],
        };
        let shade = shades[crc32fast::hash(symbol.name.as_bytes()) as usize % shades.len()];
        Style::new()
            .fg(Color::Indexed(16))
            .bg(Color::Indexed(shade))
    }
}

/// Draws `text` at the start of `line`, truncated with `…` if needed. Returns the unused area.
pub fn put(buffer: &mut Buffer, line: Rect, text: &str, style: Style) -> Rect {
    let width = usize::from(line.width);
    if line.is_empty() {
        return line;
    }
    let fits = Span::raw(text).width() <= width;
    let (mut end, _) = buffer.set_stringn(line.x, line.y, text, width - usize::from(!fits), style);
    if !fits {
        (end, _) = buffer.set_stringn(end, line.y, "…", 1, style);
    }
    Rect::new(end, line.y, line.right() - end, 1)
}
