//! The flame graph in `view`, with the root at the top and each box's heaviest callee leftmost.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Modifier;

use super::drawing::{DrawContext, draw_text};
use super::keys::Motion;
use super::list::Cursor;
use crate::analysis::{CallTree, NodeId, ROOT, SymbolId};

#[derive(Clone, Copy, Debug, Default)]
pub struct Flame {
    /// The node that is zoomed in on: it and its callers span the full width.
    pub zoom: NodeId,
    pub cursor: NodeId,
    scroll: Cursor,
    /// The area at the last draw.
    area: Rect,
}

struct FlameBox {
    node: NodeId,
    depth: usize,
    left: u16,
    width: u16,
}

impl Flame {
    /// Returns the boxes that are at least one column wide, callers first, then left to right.
    fn boxes(&self, call_tree: &CallTree) -> Vec<FlameBox> {
        let (tree, width) = (&call_tree.tree, self.area.width.max(1));
        let mut callers: Vec<NodeId> = tree.ancestry(self.zoom).skip(1).collect();
        callers.reverse();
        let mut boxes: Vec<FlameBox> = (callers.iter().enumerate())
            .map(|(depth, &node)| FlameBox {
                node,
                depth,
                left: 0,
                width,
            })
            .collect();
        let whole = tree[self.zoom].total.max(1);
        let column = |weight: u64| (weight as f64 * f64::from(width) / whole as f64).round() as u16;
        let min_weight = whole / u64::from(width) / 2;
        // Entries are (node, depth, cumulative weight to its left).
        let mut pending = vec![(self.zoom, callers.len(), 0)];
        while let Some((node, depth, start)) = pending.pop() {
            let (left, right) = (column(start), column(start + tree[node].total));
            if left == right {
                continue;
            }
            boxes.push(FlameBox {
                node,
                depth,
                left,
                width: right - left,
            });
            let (first, mut start) = (pending.len(), start);
            for child in tree.heaviest_children(node, min_weight, &call_tree.symbols) {
                pending.push((child, depth + 1, start));
                start += tree[child].total;
            }
            pending[first..].reverse();
        }
        boxes
    }

    /// Moves the cursor to the symbol's heaviest box, unless it is already on that symbol.
    pub fn point_at(&mut self, symbol: SymbolId, call_tree: &CallTree) {
        let tree = &call_tree.tree;
        if tree[self.cursor].call.symbol() != symbol {
            let boxes = tree.ids().filter(|&id| tree[id].call.symbol() == symbol);
            let heaviest = boxes.max_by_key(|&id| (tree[id].total, std::cmp::Reverse(id)));
            (self.zoom, self.cursor) = (ROOT, heaviest.unwrap_or(ROOT));
        }
    }

    pub fn step(&mut self, motion: Motion, call_tree: &CallTree) {
        let tree = &call_tree.tree;
        let callee = |&node: &NodeId| {
            let towards_zoom =
                (tree.ancestry(self.zoom)).find(|&id| id != ROOT && tree[id].parent == node);
            let children = || tree.heaviest_children(node, 0, &call_tree.symbols);
            towards_zoom.or_else(|| children().first().copied())
        };
        let callees = || std::iter::successors(Some(self.cursor), callee);
        let down = |steps: usize| callees().take(steps).last();
        let screen_rows = usize::from(self.area.height) + 1;
        let moved = match motion {
            Motion::Up => Some(tree[self.cursor].parent),
            Motion::PageUp => tree.ancestry(self.cursor).take(screen_rows).last(),
            Motion::First => Some(ROOT),
            Motion::Down => down(2),
            Motion::PageDown => down(screen_rows),
            Motion::Last => down(usize::MAX),
            Motion::Left | Motion::Right => {
                let depth = tree.ancestry(self.cursor).count() - 1;
                let boxes = self.boxes(call_tree).into_iter();
                let level = boxes.filter(|flame_box| flame_box.depth == depth);
                let mut level: Vec<NodeId> = level.map(|flame_box| flame_box.node).collect();
                if motion == Motion::Left {
                    level.reverse();
                }
                level.into_iter().skip_while(|&id| id != self.cursor).nth(1)
            }
        };
        self.cursor = moved.unwrap_or(self.cursor);
    }

    pub fn draw(&mut self, area: Rect, context: &DrawContext, buffer: &mut Buffer) {
        let tree = &context.call_tree.tree;
        self.area = area;
        let mut boxes = self.boxes(context.call_tree);
        if !boxes.iter().any(|flame_box| flame_box.node == self.cursor) {
            // Zoom to the outermost caller under which the cursor's box is wide enough to draw.
            let max_total = (tree[self.cursor].total).saturating_mul(u64::from(area.width / 2));
            let callers = tree.ancestry(self.cursor);
            let candidates = callers.take_while(|&id| tree[id].total <= max_total);
            self.zoom = candidates.last().unwrap_or(self.cursor);
            boxes = self.boxes(context.call_tree);
        }
        let levels = boxes
            .iter()
            .map(|flame_box| flame_box.depth + 1)
            .max()
            .unwrap_or(0);
        let depth = tree.ancestry(self.cursor).count() - 1;
        // First scroll to half a screen below the cursor, so that some of its callees are visible.
        // Then make sure that the cursor itself is.
        for index in [depth + usize::from(area.height / 2), depth] {
            self.scroll.index = index.min(levels.saturating_sub(1));
            self.scroll.scroll_into_view(levels, area.height);
        }
        let visible_levels = self.scroll.scroll_into_view(levels, area.height);
        for flame_box in boxes
            .iter()
            .filter(|flame_box| visible_levels.contains(&flame_box.depth))
        {
            let y = area.y + (flame_box.depth - visible_levels.start) as u16;
            let rect = Rect::new(area.x + flame_box.left, y, flame_box.width, 1);
            let symbol = tree[flame_box.node].call.symbol();
            let mut style = context.flame(symbol);
            if flame_box.node == self.cursor {
                style = style.add_modifier(Modifier::REVERSED | Modifier::BOLD);
            }
            buffer.set_style(rect, style);
            let rest = draw_text(buffer, rect, "▏", style);
            if rest.width > 1 {
                let name = context
                    .call_tree
                    .symbol(symbol)
                    .clipped_label(rest.width.into());
                draw_text(buffer, rest, &name, style);
            }
        }
    }
}
