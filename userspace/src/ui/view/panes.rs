//! The three panes of `view`, as in sysprof 1.x: all functions, and the selected function's callers
//! and descendants.

use std::cmp::Reverse;

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};

use super::keys::Motion;
use super::list::{Cursor, List, Row};
use super::outline::Outline;
use super::paint::Paint;
use super::search::Search;
use crate::analysis::{Calls, Cost, FunctionCost, SymbolId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pane {
    #[default]
    Functions,
    Descendants,
    Callers,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Order {
    #[default]
    Own,
    Total,
    Name,
}

#[derive(Default)]
pub struct Panes {
    pub focus: Pane,
    order: Order,
    /// Whether the tree shows callers instead of descendants.
    is_inverted: bool,
    all: Vec<FunctionCost>,
    listed: Vec<FunctionCost>,
    cursor: Cursor,
    /// Computed on first use, so that a burst of cursor keys does not build a tree per key.
    related: Option<Related>,
}

/// The callers and descendants panes of the selected function.
struct Related {
    callers: Vec<Cost>,
    cursor: Cursor,
    descendants: Outline,
}

impl Panes {
    /// Reloads the list from `call_tree`, keeping the selected function if it is still present.
    pub fn load(&mut self, calls: &Calls, search: &Search) {
        self.all = calls.costs();
        self.related = None;
        self.sort(calls, search);
    }

    pub fn next_order(&mut self, calls: &Calls, search: &Search) {
        self.order = match self.order {
            Order::Own => Order::Total,
            Order::Total => Order::Name,
            Order::Name => Order::Own,
        };
        self.sort(calls, search);
    }

    fn sort(&mut self, calls: &Calls, search: &Search) {
        self.all.sort_by_key(|cost| {
            let weights = match self.order {
                Order::Own => (cost.own, cost.total),
                Order::Total => (cost.total, cost.own),
                Order::Name => (0, 0),
            };
            let name = &calls.symbol(cost.symbol).name;
            (cost.symbol != calls.everything(), Reverse(weights), name)
        });
        self.apply_search(search);
    }

    pub fn apply_search(&mut self, search: &Search) {
        let selected = self.selected();
        self.listed.clone_from(&self.all);
        self.listed.retain(|cost| search.is_listed(cost.symbol));
        self.select(selected);
    }

    pub fn selected(&self) -> Option<SymbolId> {
        self.listed.get(self.cursor.index).map(|cost| cost.symbol)
    }

    /// Selects `symbol`, or the first row if it is not listed.
    pub fn select(&mut self, symbol: Option<SymbolId>) {
        let row = (self.listed.iter()).position(|cost| Some(cost.symbol) == symbol);
        self.cursor.index = row.unwrap_or(0);
    }

    fn related(&mut self, calls: &Calls) -> Option<&mut Related> {
        let selected = self.selected()?;
        (self.related).take_if(|related| related.descendants.root() != selected);
        Some(self.related.get_or_insert_with(|| Related {
            callers: calls.callers(selected),
            cursor: Cursor::default(),
            descendants: Outline::new(
                calls,
                if self.is_inverted {
                    calls.ancestors(selected, usize::MAX)
                } else {
                    calls.descendants(selected)
                },
            ),
        }))
    }

    /// Returns the symbol under the focused pane's cursor, with the self and total of that row.
    pub fn under_cursor(&mut self, calls: &Calls) -> Option<(SymbolId, u64, u64)> {
        match self.focus {
            Pane::Functions => {
                let cost = self.listed.get(self.cursor.index)?;
                Some((cost.symbol, cost.own, cost.total))
            }
            Pane::Callers => {
                let related = self.related(calls)?;
                let cost = related.callers.get(related.cursor.index)?;
                Some((cost.symbol, cost.own, cost.total))
            }
            Pane::Descendants => self.related(calls)?.descendants.under_cursor(),
        }
    }

    pub fn cursor_cost(&self) -> Option<&FunctionCost> {
        (self.listed.get(self.cursor.index)).filter(|_| self.focus == Pane::Functions)
    }

    pub fn invert(&mut self) {
        self.is_inverted = !self.is_inverted;
        self.related = None;
    }

    pub fn next_pane(&mut self) {
        self.focus = match self.focus {
            Pane::Functions => Pane::Descendants,
            Pane::Descendants => Pane::Callers,
            Pane::Callers => Pane::Functions,
        };
    }

    pub fn step(&mut self, motion: Motion, calls: &Calls) {
        match (self.focus, motion) {
            (Pane::Functions | Pane::Callers, Motion::Right) => self.focus = Pane::Descendants,
            (Pane::Functions, _) => self.cursor.step(motion, self.listed.len()),
            (pane, _) => match self.related(calls) {
                Some(related) if pane == Pane::Descendants => {
                    related.descendants.step(motion, calls);
                }
                Some(related) => related.cursor.step(motion, related.callers.len()),
                None => {}
            },
        }
    }

    pub fn toggle(&mut self, calls: &Calls) {
        if self.focus == Pane::Descendants
            && let Some(related) = self.related(calls)
        {
            related.descendants.toggle(calls);
        }
    }

    pub fn draw(&mut self, area: Rect, paint: &Paint, buffer: &mut Buffer) {
        let split = |share| [Constraint::Percentage(share), Constraint::Fill(1)];
        let [left, right] = Layout::horizontal(split(45)).areas(area);
        let [upper, lower] = Layout::vertical(split(65)).areas(left);
        let focus = self.focus;
        let list = |pane, title, headings, area| List {
            title,
            headings,
            area,
            focused: pane == focus,
        };
        let plain = ["Self", "Total"];
        let (title, headings) = match self.order {
            Order::Own => ("Functions", ["↓Self", "Total"]),
            Order::Total => ("Functions", ["Self", "↓Total"]),
            Order::Name => ("↓Functions", plain),
        };
        let functions = list(Pane::Functions, title, headings, upper);
        let callers = list(Pane::Callers, "Callers", plain, lower);
        let descendants = if self.is_inverted {
            list(Pane::Descendants, "All callers", ["", "Total"], right)
        } else {
            list(Pane::Descendants, "Descendants", plain, right)
        };

        let count = self.listed.len();
        let window = self.cursor.window(count, functions.height());
        let function = |index: usize| {
            let cost = &self.listed[index];
            Row::new(cost.symbol, cost.own, cost.total)
        };
        functions.draw((window, count, self.cursor.index), function, paint, buffer);
        let Some(related) = self.related(paint.calls) else {
            for empty in [callers, descendants] {
                empty.draw((0..0, 0, 0), |_| Row::default(), paint, buffer);
            }
            return;
        };
        let count = related.callers.len();
        let window = related.cursor.window(count, callers.height());
        let caller = |index: usize| {
            let cost = &related.callers[index];
            Row::new(cost.symbol, cost.own, cost.total)
        };
        callers.draw((window, count, related.cursor.index), caller, paint, buffer);
        related.descendants.draw(&descendants, paint, buffer);
    }
}
