//! Colour and width, which only a terminal gets.

use std::fmt::Display;
use std::io::IsTerminal;

use ratatui::crossterm::terminal;

use crate::analysis::{Kind, Symbol};

/// The default is plain text of any width.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    colour: bool,
    width: Option<usize>,
}

impl Style {
    /// What suits a stream, given `NO_COLOR` and `TERM`.
    pub fn of(stream: &impl IsTerminal) -> Self {
        if !stream.is_terminal() {
            return Self::default();
        }
        let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let dumb = std::env::var_os("TERM").is_some_and(|value| value == "dumb");
        let columns = terminal::size().map_or(0, |(columns, _)| usize::from(columns));
        Self {
            colour: !refused && !dumb,
            width: (columns > 0).then_some(columns),
        }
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

    pub fn hot(self, text: impl Display) -> String {
        self.paint(31, text)
    }

    pub fn cold(self, text: impl Display) -> String {
        self.paint(34, text)
    }

    /// `text`, in the colour of the symbol's kind.
    pub fn symbol(self, symbol: &Symbol, text: impl Display) -> String {
        match symbol.kind {
            Kind::User => text.to_string(),
            Kind::Everything | Kind::Process => self.bold(text),
            Kind::Kernel => self.paint(33, text),
            Kind::Jit => self.paint(32, text),
            Kind::Remark => self.dim(text),
            Kind::Sleeping | Kind::Preempted | Kind::Disk => self.paint(36, text),
        }
    }

    /// Shortens `text` to the part of a terminal's line that `taken` columns leave.
    pub fn fit(self, text: String, taken: usize) -> String {
        const LEAST: usize = 24;
        let room = |width: usize| width.saturating_sub(taken).max(LEAST);
        match self.width.map(room) {
            Some(room) => shortened(text, room),
            None => text,
        }
    }
}

/// `text`, ending in `…` if it has more than `room` characters.
pub fn shortened(text: String, room: usize) -> String {
    match text.chars().count() > room {
        true => text.chars().take(room - 1).chain(['…']).collect(),
        false => text,
    }
}
