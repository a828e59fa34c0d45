//! The key bindings of `view` and their help text.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    First,
    Last,
}

impl Motion {
    /// Returns `row` moved vertically, within `0..=last`. PageUp and PageDown move by `height`.
    pub fn apply(self, row: usize, last: usize, height: usize) -> usize {
        let row = match self {
            Self::Up => row.saturating_sub(1),
            Self::Down => row + 1,
            Self::PageUp => row.saturating_sub(height),
            Self::PageDown => row + height,
            Self::First => 0,
            Self::Last => last,
            Self::Left | Self::Right => row,
        };
        row.min(last)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Move(Motion),
    NextPane,
    PreviousPane,
    Enter,
    Toggle,
    Back,
    Cancel,
    Search,
    Sort,
    Flame,
    Invert,
    Instructions,
    Lines,
    Groups,
    Waits,
    Mine,
    Time,
    AllTime,
    Event,
    Info,
    Help,
    Save,
    Record,
    Reset,
    Quit,
}

pub const HELP: [(&str, &str); 20] = [
    ("↑ ↓ j k", "move; also PgUp, PgDn, Home, End"),
    ("Tab", "next pane: functions, descendants, callers"),
    ("Enter", "go to that function; in the flame graph, zoom"),
    (
        "← → Space",
        "close or open a branch; in the flame graph, move",
    ),
    ("Backspace b", "go back to the previous view"),
    ("/", "search the names; Esc ends the search"),
    ("s", "sort by self, total or name"),
    ("f", "switch between the panes and the flame graph"),
    (
        "c",
        "switch between descendants and the tree of all callers",
    ),
    (
        "d L",
        "show the function's instructions (d) or source lines (L)",
    ),
    (
        "p",
        "group by process; press again for thread, time, library, …",
    ),
    ("W", "show where threads block, and who held them up"),
    ("m", "switch between all functions and only your own"),
    (
        "t",
        "select a time range: ← → move, Space marks, Enter applies",
    ),
    ("a", "clear the time range"),
    ("e", "show the next event"),
    ("i", "show this profile's details and quality"),
    ("w", "save, as .sysprof, .html, .svg or any other export"),
    (
        "r x",
        "live mode only: start or stop (r), discard samples (x)",
    ),
    ("q", "quit"),
];

pub fn command(key: KeyEvent) -> Option<Command> {
    if key.modifiers.contains(KeyModifiers::CONTROL) {
        return Some(match key.code {
            KeyCode::Char('c') => Command::Quit,
            KeyCode::Char('f') => Command::Search,
            KeyCode::Char('h') => Command::Back,
            KeyCode::Char('d') => Command::Move(Motion::PageDown),
            KeyCode::Char('u') => Command::Move(Motion::PageUp),
            _ => return None,
        });
    }
    Some(match key.code {
        KeyCode::Up | KeyCode::Char('k') => Command::Move(Motion::Up),
        KeyCode::Down | KeyCode::Char('j') => Command::Move(Motion::Down),
        KeyCode::Left | KeyCode::Char('h') => Command::Move(Motion::Left),
        KeyCode::Right | KeyCode::Char('l') => Command::Move(Motion::Right),
        KeyCode::PageUp => Command::Move(Motion::PageUp),
        KeyCode::PageDown => Command::Move(Motion::PageDown),
        KeyCode::Home | KeyCode::Char('g') => Command::Move(Motion::First),
        KeyCode::End | KeyCode::Char('G') => Command::Move(Motion::Last),
        KeyCode::Tab => Command::NextPane,
        KeyCode::BackTab => Command::PreviousPane,
        KeyCode::Enter => Command::Enter,
        KeyCode::Char(' ') => Command::Toggle,
        KeyCode::Backspace | KeyCode::Char('b') => Command::Back,
        KeyCode::Esc => Command::Cancel,
        KeyCode::Char('/') => Command::Search,
        KeyCode::Char('s') => Command::Sort,
        KeyCode::Char('f') => Command::Flame,
        KeyCode::Char('c') => Command::Invert,
        KeyCode::Char('d') => Command::Instructions,
        KeyCode::Char('L') => Command::Lines,
        KeyCode::Char('p') => Command::Groups,
        KeyCode::Char('W') => Command::Waits,
        KeyCode::Char('m') => Command::Mine,
        KeyCode::Char('t') => Command::Time,
        KeyCode::Char('a') => Command::AllTime,
        KeyCode::Char('e') => Command::Event,
        KeyCode::Char('i') => Command::Info,
        KeyCode::Char('?') | KeyCode::F(1) => Command::Help,
        KeyCode::Char('w') => Command::Save,
        KeyCode::Char('r') => Command::Record,
        KeyCode::Char('x') => Command::Reset,
        KeyCode::Char('q') => Command::Quit,
        _ => return None,
    })
}

/// Applies an editing key (not Enter or Esc) to an input line.
pub fn edit_line(text: &mut String, key: KeyEvent) {
    match (key.modifiers.contains(KeyModifiers::CONTROL), key.code) {
        (true, KeyCode::Char('u')) => text.clear(),
        (true, KeyCode::Char('h')) | (_, KeyCode::Backspace) => drop(text.pop()),
        (false, KeyCode::Char(c)) if !c.is_control() => text.push(c),
        _ => {}
    }
}
