//! Colour styles and clipped text drawing for `view`.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use ratatui::text::Span;

use super::search::Search;
use crate::analysis::{CallTree, Kind, SymbolId};

/// The data that every pane needs in order to draw symbols.
pub struct DrawContext<'a> {
    pub call_tree: &'a CallTree,
    pub search: &'a Search,
    pub colour: bool,
}

pub fn coloured(colour: Color, has_colour: bool) -> Style {
    match has_colour {
        true => Style::new().fg(colour),
        false => Style::new(),
    }
}

/// Returns the style of a name in a list, matching the colours of `report`.
pub fn name_style(kind: Kind, has_colour: bool) -> Style {
    match kind {
        Kind::User => Style::new(),
        Kind::Everything | Kind::Process => Style::new().bold(),
        Kind::Kernel => coloured(Color::Yellow, has_colour),
        Kind::Jit => coloured(Color::Green, has_colour),
        Kind::Runtime(_) => coloured(Color::Magenta, has_colour),
        Kind::Placeholder => Style::new().dim(),
        Kind::Sleeping | Kind::Preempted | Kind::Disk => coloured(Color::Cyan, has_colour),
    }
}

impl DrawContext<'_> {
    pub fn accent(&self) -> Style {
        coloured(Color::Cyan, self.colour)
    }

    pub fn warning(&self) -> Style {
        coloured(Color::Red, self.colour).bold()
    }

    pub fn cursor(&self, focused: bool) -> Style {
        match (focused, self.colour) {
            (true, true) => Style::reset().fg(Color::Black).bg(Color::Cyan),
            (true, false) => Style::new().reversed(),
            (false, _) => Style::new().underlined(),
        }
    }

    pub fn name(&self, symbol: SymbolId) -> Style {
        if self.search.is_match(symbol) {
            return coloured(Color::Magenta, self.colour).bold();
        }
        name_style(self.call_tree.symbol(symbol).kind, self.colour)
    }

    /// Returns the style of a flame graph box: the SVG's hues, in the portable 256-colour palette.
    pub fn flame(&self, id: SymbolId) -> Style {
        let symbol = self.call_tree.symbol(id);
        let is_match = self.search.is_match(id);
        if !self.colour {
            let plain = Style::new().underlined();
            return if is_match { plain.bold() } else { plain };
        }
        let shades: &[u8] = match symbol.kind {
            _ if is_match => &[207],
            Kind::User => &[208, 209, 214, 215, 216, 221, 222],
            Kind::Kernel => &[75, 111, 117, 153],
            Kind::Jit => &[114, 120, 150],
            Kind::Runtime(_) => &[79, 80, 86, 122],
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
pub fn draw_text(buffer: &mut Buffer, line: Rect, text: &str, style: Style) -> Rect {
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
