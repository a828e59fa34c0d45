//! The interactive screen of `top`: state, key handling and drawing.

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, List, ListState, Paragraph};
use unicode_width::UnicodeWidthStr;

use super::ranking::{Detail, Ranking, Row};
use super::text::{self, Status};
use crate::analysis::{CpuMode, Kind, Symbol};
use crate::ui::report::padded;
use crate::ui::view::{coloured, edit_line, name_style};

const KEYS: &str =
    "Enter details  s sort  / filter  k kernel  u user  p pause  r reset  w save  q quit";
const SHORT_KEYS: &str =
    "Enter details  s sort  / filter  k/u CPU mode  p pause  r reset  w save  q quit";

/// An action that a key press requests from the main loop.
#[derive(PartialEq)]
pub enum Request {
    Quit,
    Reset,
    Save,
    /// The filter changed, so the ranking must be recomputed.
    Recompute,
}

#[derive(Default)]
pub struct State {
    pub sort_column: usize,
    pub min_samples: f64,
    pub cpu_mode: Option<CpuMode>,
    pub is_paused: bool,
    pub has_colour: bool,
    pub message: Option<String>,
    /// The function whose details are shown instead of the table.
    pub opened: Option<Symbol>,
    /// The selection follows this function as rows move. `None` selects the first row.
    selected: Option<Symbol>,
    filter: String,
    is_typing: bool,
}

impl State {
    fn rows<'a>(&self, ranking: &'a Ranking) -> (Vec<&'a Row>, usize) {
        let wanted = self.filter.to_lowercase();
        let mut rows = ranking.sorted(self.sort_column, self.min_samples);
        rows.retain(|row| {
            [&row.symbol.name, &row.symbol.file]
                .iter()
                .any(|it| it.to_lowercase().contains(&wanted))
        });
        let index = rows
            .iter()
            .position(|row| Some(&row.symbol) == self.selected.as_ref());
        (rows, index.unwrap_or(0))
    }

    pub fn press(&mut self, key: KeyEvent, ranking: &Ranking) -> Option<Request> {
        self.message = None;
        let (rows, index) = self.rows(ranking);
        let at = |index: usize| Some(rows.get(index).or(rows.last())?.symbol.clone());
        let columns = ranking.columns.len();
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return Some(Request::Quit);
            }
            KeyCode::Char(_) | KeyCode::Backspace if self.is_typing => {
                edit_line(&mut self.filter, key)
            }
            KeyCode::Char(_) if key.modifiers.contains(KeyModifiers::CONTROL) => {}
            KeyCode::Enter if self.is_typing => self.is_typing = false,
            KeyCode::Esc | KeyCode::Enter | KeyCode::Backspace if self.opened.is_some() => {
                self.opened = None
            }
            KeyCode::Esc => (self.filter, self.is_typing, self.selected) = Default::default(),
            KeyCode::Enter => self.opened = at(index),
            KeyCode::Char('/') => (self.is_typing, self.opened) = (true, None),
            KeyCode::Up => self.selected = at(index.saturating_sub(1)),
            KeyCode::Down => self.selected = at(index + 1),
            KeyCode::PageUp => self.selected = at(index.saturating_sub(20)),
            KeyCode::PageDown => self.selected = at(index + 20),
            KeyCode::Home => self.selected = None,
            KeyCode::Char('s') | KeyCode::Right => {
                self.sort_column = (self.sort_column + 1) % columns
            }
            KeyCode::Left => self.sort_column = (self.sort_column + columns - 1) % columns,
            KeyCode::Char('p' | ' ') => self.is_paused = !self.is_paused,
            KeyCode::Char(key @ ('k' | 'u')) => {
                let cpu_mode = Some(if key == 'k' {
                    CpuMode::Kernel
                } else {
                    CpuMode::User
                });
                self.cpu_mode = cpu_mode.filter(|_| self.cpu_mode != cpu_mode);
                return Some(Request::Recompute);
            }
            KeyCode::Char('r') => return Some(Request::Reset),
            KeyCode::Char('w') => return Some(Request::Save),
            KeyCode::Char('q') => return Some(Request::Quit),
            _ => {}
        }
        None
    }

    pub fn draw(&self, frame: &mut Frame, status: &Status, ranking: &Ranking, detail: &Detail) {
        let one = Constraint::Length(1);
        let [header, flags_area, body, footer] =
            Layout::vertical([one, one, Constraint::Fill(1), one]).areas(frame.area());
        let title = Line::from(text::status_line(status, ranking));
        frame.render_widget(title.style(Style::new().bold()), header);
        let flags = [
            self.is_paused.then(|| "[paused] ".into()),
            self.cpu_mode.map(|cpu_mode| match cpu_mode {
                CpuMode::Kernel => "[kernel only] ".into(),
                CpuMode::User => "[user only] ".into(),
            }),
            (!self.filter.is_empty()).then(|| format!("[filter: {}] ", self.filter)),
        ];
        let mut line = Line::from_iter(flags.into_iter().flatten());
        if let Some(warning) = &status.warning {
            let red = coloured(Color::Red, self.has_colour);
            line.push_span(Span::styled(warning, red.bold()));
        }
        frame.render_widget(line, flags_area);
        match &self.opened {
            Some(symbol) => draw_detail(frame, body, symbol, detail),
            None => self.draw_table(frame, body, ranking),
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

    fn draw_table(&self, frame: &mut Frame, area: Rect, ranking: &Ranking) {
        // Width of the File column, in terminal cells.
        const FILE_COLUMNS: usize = 18;
        let [heading, body] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(area);
        let numbers_width = text::column_headings(ranking, self.sort_column, 0).width()
            - "Function".len()
            - "File".len();
        let name_width = usize::from(area.width)
            .saturating_sub(numbers_width + FILE_COLUMNS)
            .max(16);
        let title = Line::from(text::column_headings(ranking, self.sort_column, name_width));
        frame.render_widget(title.style(Style::new().bold()), heading);
        let (rows, index) = self.rows(ranking);
        if rows.is_empty() {
            return frame.render_widget(Line::from("  No samples to show yet."), body);
        }
        let line = |row: &&Row| {
            let name = row.symbol.clipped_label(name_width);
            let style = match row.symbol.kind {
                kind @ (Kind::Kernel | Kind::Jit | Kind::Runtime(_)) => {
                    name_style(kind, self.has_colour)
                }
                _ => Style::new(),
            };
            Line::from_iter([
                Span::raw(text::number_cells(ranking, row, self.sort_column)),
                Span::styled(format!("{}  ", padded(&name, name_width)), style),
                Span::styled(row.symbol.file.to_string(), Style::new().dim()),
            ])
        };
        let shown = rows.iter().take(index + usize::from(body.height));
        let list = List::new(shown.map(line)).highlight_style(Style::new().reversed());
        let mut state = ListState::default().with_selected(Some(index));
        frame.render_stateful_widget(list, body, &mut state);
    }
}

fn draw_detail(frame: &mut Frame, area: Rect, symbol: &Symbol, detail: &Detail) {
    let (one, half) = (Constraint::Length(1), Constraint::Fill(1));
    // `positions` lists the function's hot source lines or addresses.
    let [title, callers, positions] = Layout::vertical([one, half, half]).areas(area);
    let name = format!("{}  {}", symbol.full_name(), symbol.file);
    frame.render_widget(Line::from(name).style(Style::new().bold()), title);
    for (area, title, list) in [
        (callers, " Called from ", &detail.callers),
        (positions, " Hot lines or addresses ", &detail.positions),
    ] {
        let line =
            |(text, share): &(String, f64)| Line::from(format!("{:6.1}%  {text}", 100.0 * share));
        let lines: Vec<_> = list.iter().take(area.height.into()).map(line).collect();
        let block = Block::bordered().title(title);
        frame.render_widget(Paragraph::new(lines).block(block), area);
    }
}
