//! The three panes of `view`, as in sysprof 1.x: all functions, and the selected function's callers
//! and descendants.

use std::cmp::Reverse;

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};

use super::drawing::DrawContext;
use super::keys::Motion;
use super::list::{Cursor, List, Row};
use super::search::Search;
use super::tree_pane::TreePane;
use crate::analysis::{CallTree, CallerCost, FunctionCost, SymbolId};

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
    SelfWeight,
    Total,
    Name,
}

#[derive(Default)]
pub struct Panes {
    pub focus: Pane,
    order: Order,
    /// Whether the right pane shows the tree of callers instead of descendants.
    is_inverted: bool,
    all: Vec<FunctionCost>,
    listed: Vec<FunctionCost>,
    cursor: Cursor,
    /// Computed on first use, so that a burst of cursor keys does not build a tree per key.
    related: Option<Related>,
}

/// The callers and descendants panes of the selected function.
struct Related {
    callers: Vec<CallerCost>,
    cursor: Cursor,
    descendants: TreePane,
}

impl Panes {
    /// Reloads the list from `call_tree`, keeping the selected function if it is still present.
    pub fn load(&mut self, call_tree: &CallTree, search: &Search) {
        self.all = call_tree.costs();
        self.related = None;
        self.sort(call_tree, search);
    }

    pub fn next_order(&mut self, call_tree: &CallTree, search: &Search) {
        self.order = match self.order {
            Order::SelfWeight => Order::Total,
            Order::Total => Order::Name,
            Order::Name => Order::SelfWeight,
        };
        self.sort(call_tree, search);
    }

    fn sort(&mut self, call_tree: &CallTree, search: &Search) {
        self.all.sort_by_key(|cost| {
            let weights = match self.order {
                Order::SelfWeight => (cost.self_weight, cost.total),
                Order::Total => (cost.total, cost.self_weight),
                Order::Name => (0, 0),
            };
            let name = &call_tree.symbol(cost.symbol).name;
            (
                cost.symbol != call_tree.root_symbol(),
                Reverse(weights),
                name,
            )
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

    fn related(&mut self, call_tree: &CallTree) -> Option<&mut Related> {
        let selected = self.selected()?;
        (self.related).take_if(|related| related.descendants.root() != selected);
        Some(self.related.get_or_insert_with(|| Related {
            callers: call_tree.callers(selected),
            cursor: Cursor::default(),
            descendants: TreePane::new(
                call_tree,
                if self.is_inverted {
                    call_tree.ancestors(selected, usize::MAX)
                } else {
                    call_tree.descendants(selected)
                },
            ),
        }))
    }

    /// Returns the symbol under the focused pane's cursor, with its self and total weight.
    pub fn under_cursor(&mut self, call_tree: &CallTree) -> Option<(SymbolId, u64, u64)> {
        match self.focus {
            Pane::Functions => {
                let cost = self.listed.get(self.cursor.index)?;
                Some((cost.symbol, cost.self_weight, cost.total))
            }
            Pane::Callers => {
                let related = self.related(call_tree)?;
                let cost = related.callers.get(related.cursor.index)?;
                Some((cost.symbol, cost.self_weight, cost.total))
            }
            Pane::Descendants => self.related(call_tree)?.descendants.under_cursor(),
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

    pub fn step(&mut self, motion: Motion, call_tree: &CallTree) {
        match (self.focus, motion) {
            (Pane::Functions | Pane::Callers, Motion::Right) => self.focus = Pane::Descendants,
            (Pane::Functions, _) => self.cursor.step(motion, self.listed.len()),
            (pane, _) => match self.related(call_tree) {
                Some(related) if pane == Pane::Descendants => {
                    related.descendants.step(motion, call_tree);
                }
                Some(related) => related.cursor.step(motion, related.callers.len()),
                None => {}
            },
        }
    }

    pub fn toggle(&mut self, call_tree: &CallTree) {
        if self.focus == Pane::Descendants
            && let Some(related) = self.related(call_tree)
        {
            related.descendants.toggle(call_tree);
        }
    }

    pub fn draw(&mut self, area: Rect, context: &DrawContext, buffer: &mut Buffer) {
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
            Order::SelfWeight => ("Functions", ["↓Self", "Total"]),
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
        let visible = self.cursor.scroll_into_view(count, functions.height());
        let function = |index: usize| {
            let cost = &self.listed[index];
            Row::new(cost.symbol, cost.self_weight, cost.total)
        };
        functions.draw(
            (visible, count, self.cursor.index),
            function,
            context,
            buffer,
        );
        let Some(related) = self.related(context.call_tree) else {
            for empty in [callers, descendants] {
                empty.draw((0..0, 0, 0), |_| Row::default(), context, buffer);
            }
            return;
        };
        let count = related.callers.len();
        let visible = related.cursor.scroll_into_view(count, callers.height());
        let caller = |index: usize| {
            let cost = &related.callers[index];
            Row::new(cost.symbol, cost.self_weight, cost.total)
        };
        callers.draw(
            (visible, count, related.cursor.index),
            caller,
            context,
            buffer,
        );
        related.descendants.draw(&descendants, context, buffer);
    }
}
