//! Lays out and draws the `view` screen.
//!
//! ```text
//! headline
//! activity strip                    (if the samples have timestamps)
//! the three panes, or the flame graph
//! the symbol under the cursor, in full
//! key hints, a message, or an input line
//! ```

use ratatui::Frame;
use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::Span;
use ratatui::widgets::{Block, Clear, Padding, Paragraph, Widget, Wrap};

use super::app::{App, Mode};
use super::drawing::{DrawContext, draw_text};
use super::pager::PagerContent;
use crate::ui::report::numbers::{duration, percent, pluralize, size, with_unit};

const MIN_COLUMNS: u16 = 40;
const MIN_ROWS: u16 = 10;
const POPUP_COLUMNS: u16 = 76;

#[derive(Default)]
pub struct UiState {
    pub colour: bool,
    /// Whether `view` is recording, as opposed to showing a file.
    pub live: bool,
    /// The recording status, shown while there is no profile to display.
    pub status_lines: Vec<String>,
}

impl UiState {
    pub fn of_terminal() -> Self {
        Self {
            colour: crate::ui::report::Style::of(&std::io::stdout()).has_colour(),
            ..Self::default()
        }
    }
}

pub fn draw(app: &mut App, ui_state: &UiState, frame: &mut Frame) {
    let area = frame.area();
    if area.width < MIN_COLUMNS || area.height < MIN_ROWS {
        let request = format!("Make this window at least {MIN_COLUMNS}x{MIN_ROWS}.");
        frame.render_widget(Paragraph::new(request).wrap(Wrap { trim: true }), area);
        return;
    }
    let heights = [1, u16::from(app.strip.has_timestamps())].map(Constraint::Length);
    let (details, (prompt, is_input_line)) = (details(app), prompt(app, ui_state.live));
    // Only the detail area shows a long C++ name in full, so it may take rows from the panes.
    let rows = rows_for(&details, area.width.into()).min(usize::from(area.height / 4));
    let detail = Constraint::Length(rows as u16);
    let line = Constraint::Length(1);
    let [top, strip, body, detail, bottom] =
        Layout::vertical([heights[0], heights[1], Constraint::Fill(1), detail, line]).areas(area);
    app.body = body;
    let buffer = frame.buffer_mut();
    let context = DrawContext {
        call_tree: &app.call_tree,
        search: &app.search,
        colour: ui_state.colour,
    };

    if ui_state.status_lines.is_empty() {
        draw_headline(app, top, &context, buffer);
        let picker = match app.mode {
            Mode::PickingTime(picker) => Some(picker),
            _ => None,
        };
        if app.strip.has_timestamps() {
            (app.strip).draw(strip, (app.filter.time.as_ref(), picker), &context, buffer);
        }
        if app.call_tree.total_weight() == 0 {
            let lines = ["No samples here: widen the time range (a) or the filters.".into()];
            draw_popup("Nothing to show", &lines, body, buffer);
        } else if let Mode::Pager(pager) = &mut app.mode {
            pager.draw(body.union(detail), &context, buffer);
        } else if app.shows_flame_graph {
            app.flame.draw(body, &context, buffer);
        } else {
            app.panes.draw(body, &context, buffer);
        }
        if !matches!(app.mode, Mode::Pager(_)) {
            let lines = Paragraph::new(details).wrap(Wrap { trim: false });
            lines.render(detail, buffer);
        }
    } else {
        draw_popup("sysprof-rs", &ui_state.status_lines, body, buffer);
    }
    if let Mode::Popup(title, lines) = &app.mode {
        draw_popup(title, lines, area, buffer);
    }
    let rest = draw_text(buffer, bottom, &prompt, context.accent());
    if is_input_line {
        frame.set_cursor_position(rest.as_position());
    }
}

/// Draws losses and the time range first, so that a long command line cannot hide them.
fn draw_headline(app: &App, mut line: Rect, context: &DrawContext, buffer: &mut Buffer) {
    let lost = app.profile.info.losses.samples();
    if lost > 0 {
        let text = format!("{} lost. ", pluralize(lost, "sample"));
        line = draw_text(buffer, line, &text, context.warning());
    }
    if let Some(time) = &app.filter.time {
        let text = format!("{}: ", app.strip.describe(time));
        line = draw_text(buffer, line, &text, context.accent());
    }
    if app.filter.mine {
        line = draw_text(buffer, line, "Own functions: ", context.accent());
    }
    // If the headline does not fit, drop the recorded command, which the user already knows.
    let fits = Span::raw(&app.headline).width() <= usize::from(line.width);
    let target = format!("{}: ", app.profile.info.target);
    let stats = match app.headline.strip_prefix(&target) {
        Some(stats) => Some(stats),
        None => app.headline.split_once("…: ").map(|(_, stats)| stats),
    };
    let text = stats.filter(|_| !fits).unwrap_or(&app.headline);
    draw_text(buffer, line, text, Style::new().bold());
}

/// Formats the full name and statistics of the symbol under the cursor.
fn details(app: &mut App) -> String {
    let Some((symbol, self_weight, total)) = app.under_cursor() else {
        return String::new();
    };
    let (call_tree, unit) = (&app.call_tree, app.call_tree.measure.unit);
    let symbol = call_tree.symbol(symbol);
    let mut parts = vec![format!(
        "{} ({}), self {}",
        with_unit(total, unit),
        percent(total, call_tree.total_weight()),
        percent(self_weight, call_tree.total_weight()),
    )];
    if let Some(cost) = app.panes.cursor_cost().filter(|_| !app.shows_flame_graph) {
        let waits = [("asleep", cost.sleeping), ("preempted", cost.preempted)];
        let waits = waits.iter().filter(|(_, time)| *time > 0);
        parts.extend(waits.map(|(state, time)| format!("{} {state}", duration(*time))));
        parts.extend((cost.bytes > 0).then(|| format!("{} read", size(cost.bytes))));
    }
    let name = symbol.full_name() + &symbol.file_suffix();
    format!("{}: {name}", parts.join(", "))
}

/// Returns the bottom line, and whether it is an input line.
fn prompt(app: &App, live: bool) -> (String, bool) {
    let found = || {
        let share = percent(app.search.weight, app.call_tree.total_weight());
        format!(
            "`{}` is on {share} of the stacks. Esc ends the search.",
            app.search.query
        )
    };
    let text = match (&app.mode, &app.message) {
        (Mode::Searching, _) => return (format!("Search: {}", app.search.query), true),
        (Mode::Saving(name), _) => return (format!("Save as: {name}"), true),
        (Mode::Confirming(question, _), _) => return (format!("{question} (y/n) "), true),
        (Mode::Popup(..), _) => "Any key closes this.".into(),
        (Mode::Pager(pager), _) => match pager.content {
            PagerContent::Groups(_) => "↑↓ scroll  p next breakdown  b back".into(),
            PagerContent::Instructions(_) => "↑↓ scroll  L source lines  b back".into(),
            PagerContent::Lines(_) => "↑↓ scroll  d instructions  b back".into(),
            PagerContent::Waits => "↑↓ scroll  b back".into(),
        },
        (Mode::PickingTime(picker), _) => format!(
            "{}  ←→ move  Space mark an end  Enter show  Esc cancel",
            app.strip.describe(&app.strip.time(*picker))
        ),
        (_, Some(message)) => message.clone(),
        _ if app.search.is_active() => found(),
        _ if live => {
            "r start/stop  x reset  w save  Tab pane  / search  f flame  ? help  q quit".into()
        }
        _ if app.shows_flame_graph => {
            "←↓↑→ move  Enter zoom  b back  / search  f panes  t time  ? help  q quit".into()
        }
        _ => "Tab pane  Enter go  b back  / search  f flame  d code  t time  ? help  q quit".into(),
    };
    (text, false)
}

/// Estimates the number of rows that `text` takes when wrapped.
fn rows_for(text: &str, max_width: usize) -> usize {
    match Span::raw(text).width() {
        length if length <= max_width => 1,
        // Word wrapping leaves the end of each row unused.
        length => length.div_ceil(max_width * 3 / 4),
    }
}

fn draw_popup(title: &str, lines: &[String], area: Rect, buffer: &mut Buffer) {
    let width = POPUP_COLUMNS.min(area.width);
    let max_width = usize::from(width) - 4;
    let rows = |line: &String| rows_for(line, max_width);
    let height = (lines.iter().map(rows).sum::<usize>() + 2).min(area.height.into()) as u16;
    let popup = area.centered(Constraint::Length(width), Constraint::Length(height));
    let block = Block::bordered().title(format!(" {title} "));
    Clear.render(popup, buffer);
    Paragraph::new(lines.join("\n"))
        .wrap(Wrap { trim: false })
        .block(block.padding(Padding::horizontal(1)))
        .render(popup, buffer);
}
