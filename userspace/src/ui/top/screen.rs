//! The interactive screen of `top`: state, key handling and drawing.

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, List, ListState, Paragraph};
use unicode_width::UnicodeWidthStr;

use super::board::{Board, Detail, Row};
use super::text::{self, Status};
use crate::analysis::{Kind, Space, Symbol};
use crate::ui::report::padded;
use crate::ui::view::edit;

const KEYS: &str =
    "Enter details  s sort  / filter  k kernel  u user  p pause  r reset  w save  q quit";
const SHORT_KEYS: &str =
    "Enter details  s sort  / filter  k/u space  p pause  r reset  w save  q quit";

/// An action that a key press requests from the main loop.
#[derive(PartialEq)]
pub enum Request {
    Quit,
    Reset,
    Save,
    /// The filter changed, so the ranking must be recomputed.
    Recount,
}

#[derive(Default)]
pub struct State {
    pub sorted: usize,
    pub least: f64,
    pub space: Option<Space>,
    pub is_paused: bool,
    pub has_colour: bool,
    pub message: Option<String>,
    pub opened: Option<Symbol>,
    /// The selection follows this function as rows move. `None` selects the first row.
    selected: Option<Symbol>,
    filter: String,
    is_typing: bool,
}

impl State {
    fn rows<'a>(&self, board: &'a Board) -> (Vec<&'a Row>, usize) {
        let wanted = self.filter.to_lowercase();
        let mut rows = board.sorted(self.sorted, self.least);
        rows.retain(|row| {
            [&row.symbol.name, &row.symbol.file]
                .iter()
                .any(|it| it.to_lowercase().contains(&wanted))
        });
        let place = rows
            .iter()
            .position(|row| Some(&row.symbol) == self.selected.as_ref());
        (rows, place.unwrap_or(0))
    }

    pub fn press(&mut self, key: KeyEvent, board: &Board) -> Option<Request> {
        self.message = None;
        let (rows, place) = self.rows(board);
        let at = |place: usize| {
            rows.get(place)
                .or(rows.last())
                .map(|row| row.symbol.clone())
        };
        let columns = board.columns.len();
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return Some(Request::Quit);
            }
            KeyCode::Char(_) | KeyCode::Backspace if self.is_typing => edit(&mut self.filter, key),
            KeyCode::Char(_) if key.modifiers.contains(KeyModifiers::CONTROL) => {}
            KeyCode::Enter if self.is_typing => self.is_typing = false,
            KeyCode::Esc | KeyCode::Enter | KeyCode::Backspace if self.opened.is_some() => {
                self.opened = None
            }
            KeyCode::Esc => (self.filter, self.is_typing, self.selected) = Default::default(),
            KeyCode::Enter => self.opened = at(place),
            KeyCode::Char('/') => (self.is_typing, self.opened) = (true, None),
            KeyCode::Up => self.selected = at(place.saturating_sub(1)),
            KeyCode::Down => self.selected = at(place + 1),
            KeyCode::PageUp => self.selected = at(place.saturating_sub(20)),
            KeyCode::PageDown => self.selected = at(place + 20),
            KeyCode::Home => self.selected = None,
            KeyCode::Char('s') | KeyCode::Right => self.sorted = (self.sorted + 1) % columns,
            KeyCode::Left => self.sorted = (self.sorted + columns - 1) % columns,
            KeyCode::Char('p' | ' ') => self.is_paused = !self.is_paused,
            KeyCode::Char(key @ ('k' | 'u')) => {
                let space = Some(if key == 'k' {
                    Space::Kernel
                } else {
                    Space::User
                });
                self.space = space.filter(|_| self.space != space);
                return Some(Request::Recount);
            }
            KeyCode::Char('r') => return Some(Request::Reset),
            KeyCode::Char('w') => return Some(Request::Save),
            KeyCode::Char('q') => return Some(Request::Quit),
            _ => {}
        }
        None
    }

    fn coloured(&self, colour: Color) -> Style {
        if self.has_colour {
            Style::new().fg(colour)
        } else {
            Style::new()
        }
    }

    pub fn draw(&self, frame: &mut Frame, status: &Status, board: &Board, detail: &Detail) {
        let one = Constraint::Length(1);
        let [header, remark, body, footer] =
            Layout::vertical([one, one, Constraint::Fill(1), one]).areas(frame.area());
        frame.render_widget(
            Line::from(text::header(status, board)).style(Style::new().bold()),
            header,
        );
        let remarks = [
            self.is_paused.then(|| "[paused] ".into()),
            self.space.map(|space| {
                format!(
                    "[{} only] ",
                    if space == Space::Kernel {
                        "kernel"
                    } else {
                        "user"
                    }
                )
            }),
            (!self.filter.is_empty()).then(|| format!("[filter: {}] ", self.filter)),
        ];
        let mut line = Line::from_iter(remarks.into_iter().flatten());
        line.extend(
            status
                .warning
                .as_ref()
                .map(|text| Span::styled(text, self.coloured(Color::Red).bold())),
        );
        frame.render_widget(line, remark);
        match &self.opened {
            Some(symbol) => draw_detail(frame, body, symbol, detail),
            None => self.draw_table(frame, body, board),
        }
        let keys = if usize::from(footer.width) < KEYS.len() {
            SHORT_KEYS
        } else {
            KEYS
        };
        let hint = match &self.message {
            _ if self.is_typing => format!("Filter: {}_", self.filter),
            Some(message) => message.clone(),
            None if self.opened.is_some() => "Esc back  p pause  q quit".into(),
            None => keys.into(),
        };
        frame.render_widget(Line::from(hint), footer);
    }

    fn draw_table(&self, frame: &mut Frame, area: Rect, board: &Board) {
        const FILE_COLUMNS: usize = 18;
        let [heading, body] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(area);
        let taken = text::heading(board, self.sorted, 0).width() - "Function".len() - "File".len();
        let room = usize::from(area.width)
            .saturating_sub(taken + FILE_COLUMNS)
            .max(16);
        let title = Line::from(text::heading(board, self.sorted, room));
        frame.render_widget(title.style(Style::new().bold()), heading);
        let (rows, place) = self.rows(board);
        if rows.is_empty() {
            return frame.render_widget(Line::from("  No samples to show yet."), body);
        }
        let line = |row: &&Row| {
            let name = row.symbol.label_within(room);
            let style = match row.symbol.kind {
                Kind::Kernel => self.coloured(Color::Yellow),
                Kind::Jit => self.coloured(Color::Green),
                Kind::Python => self.coloured(Color::Magenta),
                _ => Style::new(),
            };
            Line::from_iter([
                Span::raw(text::figures(board, row, self.sorted)),
                Span::styled(format!("{}  ", padded(&name, room)), style),
                Span::styled(row.symbol.file.to_string(), Style::new().dim()),
            ])
        };
        let shown = rows.iter().take(place + usize::from(body.height));
        let list = List::new(shown.map(line)).highlight_style(Style::new().reversed());
        frame.render_stateful_widget(
            list,
            body,
            &mut ListState::default().with_selected(Some(place)),
        );
    }
}

fn draw_detail(frame: &mut Frame, area: Rect, symbol: &Symbol, detail: &Detail) {
    let [title, callers, places] = Layout::vertical([
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Fill(1),
    ])
    .areas(area);
    let name = format!("{}  {}", symbol.title(), symbol.file);
    frame.render_widget(Line::from(name).style(Style::new().bold()), title);
    for (area, title, list) in [
        (callers, " Called from ", &detail.callers),
        (places, " Hot lines or addresses ", &detail.places),
    ] {
        let line =
            |(text, share): &(String, f64)| Line::from(format!("{:6.1}%  {text}", 100.0 * share));
        let lines: Vec<_> = list.iter().take(area.height.into()).map(line).collect();
        frame.render_widget(
            Paragraph::new(lines).block(Block::bordered().title(title)),
            area,
        );
    }
}
