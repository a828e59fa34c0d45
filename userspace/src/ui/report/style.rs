//! Colours and wraps report text, depending on whether the output is a terminal or a pipe.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::IsTerminal;

use ratatui::crossterm::terminal;
use unicode_truncate::{Alignment, UnicodeTruncateStr};
use unicode_width::UnicodeWidthStr;

use crate::analysis::{Kind, Symbol};

/// The default is uncoloured text of unlimited width.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    colour: bool,
    width: Option<usize>,
}

/// The wrapping width used when the output has no width limit.
const DEFAULT_COLUMNS: usize = 100;

impl Style {
    /// Detects a stream's style. Honours `NO_COLOR` and `TERM`, and `COLUMNS` for non-terminals.
    pub fn of(stream: &impl IsTerminal) -> Self {
        if !stream.is_terminal() {
            let columns = std::env::var("COLUMNS").ok();
            return Self::plain(columns.and_then(|it| it.parse().ok()).unwrap_or(0));
        }
        let no_color = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let dumb = std::env::var_os("TERM").is_some_and(|value| value == "dumb");
        Self {
            colour: !no_color && !dumb,
            ..Self::plain(terminal::size().map_or(0, |(columns, _)| columns))
        }
    }

    /// Returns an uncoloured style. 0 columns means unlimited width.
    pub fn plain(columns: u16) -> Self {
        Self {
            colour: false,
            width: (columns > 0).then_some(columns.into()),
        }
    }

    /// Returns the width left after `taken` terminal cells, but always enough for a short name.
    pub fn remaining(self, taken: usize) -> usize {
        const MIN_WIDTH: usize = 16;
        (self.width).map_or(usize::MAX, |width| {
            width.saturating_sub(taken).max(MIN_WIDTH)
        })
    }

    /// Like [`Self::remaining`], but finite even without a width limit, for text that should wrap.
    pub fn wrap_width(self, taken: usize) -> usize {
        let width = Some(self.width.unwrap_or(DEFAULT_COLUMNS));
        Self { width, ..self }.remaining(taken)
    }

    /// Word-wraps a sentence, indenting its continuation lines.
    pub fn wrap(self, sentence: &str) -> String {
        let text = sentence.trim_start();
        let indent = " ".repeat(sentence.len() - text.len());
        let words = text.split(' ').map(String::from);
        let lines = wrap_items(words, " ", self.remaining(indent.len() + 2));
        format!("{indent}{}", lines.join(&format!("\n{indent}  ")))
    }

    pub fn has_colour(self) -> bool {
        self.colour
    }

    fn paint(self, code: u8, text: impl Display) -> String {
        match self.colour {
            true => format!("\x1b[{code}m{text}\x1b[0m"),
            false => text.to_string(),
        }
    }

    pub fn bold(self, text: impl Display) -> String {
        self.paint(1, text)
    }

    pub fn dim(self, text: impl Display) -> String {
        self.paint(2, text)
    }

    pub fn red(self, text: impl Display) -> String {
        self.paint(31, text)
    }

    pub fn blue(self, text: impl Display) -> String {
        self.paint(34, text)
    }

    pub fn symbol(self, symbol: &Symbol, text: impl Display) -> String {
        match symbol.kind {
            Kind::User => text.to_string(),
            Kind::Everything | Kind::Process => self.bold(text),
            Kind::Kernel => self.paint(33, text),
            Kind::Jit => self.paint(32, text),
            Kind::Runtime(_) => self.paint(35, text),
            Kind::Placeholder => self.dim(text),
            Kind::Sleeping | Kind::Preempted | Kind::Disk => self.paint(36, text),
        }
    }

    /// Truncates `text` to the width left after `taken` terminal cells.
    pub fn fit(self, text: String, taken: usize) -> String {
        truncated(text, self.remaining(taken))
    }
}

/// Joins `items` with `separator` into lines of up to `width` terminal cells. A separator that is
/// not just whitespace also starts each continuation line.
pub fn wrap_items(
    items: impl IntoIterator<Item = String>,
    separator: &str,
    width: usize,
) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        match lines.last_mut() {
            Some(line) if line.width() + separator.width() + item.width() <= width => {
                line.extend([separator, &item]);
            }
            Some(_) => lines.push(format!("{}{item}", separator.trim_start())),
            None => lines.push(item),
        }
    }
    lines
}

/// Pads `text` with spaces to `columns` terminal cells. `format!` would count characters instead.
pub fn padded(text: &str, columns: usize) -> Cow<'_, str> {
    text.unicode_pad(columns, Alignment::Left, false)
}

/// Truncates `text` to `width` terminal cells, ending in `…`.
pub fn truncated(text: String, width: usize) -> String {
    match text.width() > width {
        true => format!("{}…", text.unicode_truncate(width - 1).0),
        false => text,
    }
}
