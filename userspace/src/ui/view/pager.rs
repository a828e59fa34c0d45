//! A full-screen, scrollable text report in `view`: groups, disassembly, source lines or waits
//! (off-CPU intervals).

use anyhow::Result;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Modifier, Style};

use super::drawing::{DrawContext, draw_text};
use super::keys::Motion;
use crate::analysis::{CallTree, GroupBy, Selection, SymbolId};
use crate::code::symbols::SearchOptions;
use crate::ui::report::{self, Format, HOTTEST_MARK, Options, Report};

const MAX_GROUPS: usize = 1000;
const MAX_WAIT_SITES: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PagerContent {
    Groups(GroupBy),
    Instructions(SymbolId),
    Lines(SymbolId),
    Waits,
}

pub struct Pager {
    pub content: PagerContent,
    lines: Vec<String>,
    top: usize,
    /// The height at the last draw.
    height: usize,
}

impl Pager {
    pub fn new(
        content: PagerContent,
        selection: &Selection,
        call_tree: &CallTree,
        search: &SearchOptions,
        area: Rect,
    ) -> Result<Self> {
        let mut options = Options {
            style: report::Style::plain(area.width),
            read_source: report::read_source,
            search: search.clone(),
            min_percent: Some(0.0),
            ..Options::default()
        };
        match content {
            PagerContent::Groups(by) => {
                options.by = Some(by);
                options.limit = (by != GroupBy::Time).then_some(MAX_GROUPS);
            }
            PagerContent::Instructions(_) => options.format = Format::Annotate,
            PagerContent::Lines(_) => options.format = Format::Lines,
            PagerContent::Waits => {
                options.format = Format::Waits;
                options.limit = Some(MAX_WAIT_SITES);
            }
        }
        let mut report = Report::new(selection, call_tree, &options)?;
        if let PagerContent::Instructions(symbol) | PagerContent::Lines(symbol) = content {
            report = report.for_symbol(symbol);
        }
        let mut text = Vec::new();
        report.write_body(&mut text)?;
        let text = String::from_utf8(text)?;
        let lines: Vec<String> = text.trim_end().lines().map(String::from).collect();
        let height = usize::from(area.height);
        let hottest = lines.iter().position(|line| line.contains(HOTTEST_MARK));
        let off_screen = hottest.filter(|&line| line >= height);
        Ok(Self {
            content,
            top: off_screen.map_or(0, |line| (line - height / 2).min(lines.len() - height)),
            lines,
            height,
        })
    }

    pub fn step(&mut self, motion: Motion) {
        let last_top = self.lines.len().saturating_sub(self.height);
        self.top = motion.apply(self.top, last_top, self.height);
    }

    pub fn draw(&mut self, area: Rect, context: &DrawContext, buffer: &mut Buffer) {
        self.height = area.height.into();
        // The column headings do not scroll.
        let headings = match self.content {
            PagerContent::Waits => 0,
            PagerContent::Groups(_) => 1,
            PagerContent::Instructions(_) | PagerContent::Lines(_) => 2,
        };
        let numbers = (0..headings).chain(self.top + headings..);
        let lines = numbers.map_while(|number| Some((number, self.lines.get(number)?)));
        for ((number, line), row) in lines.zip(area.rows()) {
            let style = match number {
                0 => Style::new().add_modifier(Modifier::BOLD),
                _ if line.contains(HOTTEST_MARK) => context.warning(),
                _ => Style::new(),
            };
            draw_text(buffer, row, line, style);
        }
    }
}
