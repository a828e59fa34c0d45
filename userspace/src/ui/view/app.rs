//! The state of the `view` UI and its key handling. This module does no terminal I/O.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use ratatui::crossterm::event::{KeyCode, KeyEvent};
use ratatui::layout::Rect;

use super::flame::Flame;
use super::keys::{self, Command};
use super::pager::{Pager, PagerContent};
use super::panes::{Pane, Panes};
use super::search::Search;
use super::strip::{ActivityStrip, RangePicker};
use crate::analysis::{CallTree, Filter, GroupBy, Grouping, Measure, Quality, Selection, SymbolId};
use crate::code::symbols;
use crate::profile::Profile;
use crate::ui::report;

/// An action that a key press requests from the main loop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    Save(PathBuf),
    StartOrStop,
    Reset,
    Quit,
}

pub enum Mode {
    Browsing,
    Searching,
    /// The file name typed so far.
    Saving(String),
    PickingTime(RangePicker),
    /// A question, and the request that `y` confirms.
    Confirming(String, Request),
    /// A pop-up's title and paragraphs. Any key closes it.
    Popup(&'static str, Vec<String>),
    Pager(Pager),
}

/// The view state that the Back key restores.
struct HistoryEntry {
    filter: Filter,
    selected: Option<SymbolId>,
    focus: Pane,
    search: String,
    flame: Flame,
    shows_flame_graph: bool,
}

pub struct App {
    pub profile: Profile,
    pub filter: Filter,
    pub call_tree: CallTree,
    pub headline: String,
    pub strip: ActivityStrip,
    pub search: Search,
    pub panes: Panes,
    pub flame: Flame,
    pub shows_flame_graph: bool,
    pub mode: Mode,
    /// A status message, shown until the next key press.
    pub message: Option<String>,
    /// The search paths for binaries and debug files.
    pub debug_files: symbols::SearchOptions,
    /// The area in which the panes were last drawn, used to lay out a [`Pager`].
    pub body: Rect,
    history: Vec<HistoryEntry>,
}

impl App {
    pub fn new(profile: Profile, filter: Filter) -> Result<Self> {
        let (call_tree, headline) = analyse(&profile, &filter)?;
        let mut app = Self {
            strip: activity_strip(&profile, &filter)?,
            profile,
            filter,
            call_tree,
            headline,
            search: Search::default(),
            panes: Panes::default(),
            flame: Flame::default(),
            shows_flame_graph: false,
            mode: Mode::Browsing,
            message: None,
            debug_files: symbols::SearchOptions::default(),
            body: Rect::default(),
            history: Vec::new(),
        };
        app.panes.load(&app.call_tree, &app.search);
        Ok(app)
    }

    pub fn selection(&self) -> Result<Selection<'_>> {
        Selection::new(&self.profile, &self.filter)
    }

    /// Returns the symbol under the cursor, with the self and total weight of that row or box.
    pub fn under_cursor(&mut self) -> Option<(SymbolId, u64, u64)> {
        if !self.shows_flame_graph {
            return self.panes.under_cursor(&self.call_tree);
        }
        let node = &self.call_tree.tree[self.flame.cursor];
        Some((node.call.symbol(), node.self_weight, node.total))
    }

    pub fn press(&mut self, key: KeyEvent) -> Result<Option<Request>> {
        self.message = None;
        let command = keys::command(key);
        if command == Some(Command::Quit) && key.code != KeyCode::Char('q') {
            return Ok(Some(Request::Quit));
        }
        match (std::mem::replace(&mut self.mode, Mode::Browsing), key.code) {
            (Mode::Browsing, _) => {
                return command.map_or(Ok(None), |command| self.execute(command));
            }
            (Mode::Confirming(_, request), KeyCode::Char('y' | 'Y')) => return Ok(Some(request)),
            (Mode::Confirming(..) | Mode::Popup(..), _) => {}
            (Mode::Searching, KeyCode::Esc) => self.back()?,
            (Mode::Searching, KeyCode::Enter | KeyCode::Down | KeyCode::Tab) => {}
            (Mode::Searching, _) => {
                let mut text = self.search.query.clone();
                keys::edit_line(&mut text, key);
                self.set_search(&text);
                self.panes.select(None);
                self.mode = Mode::Searching;
            }
            (_, KeyCode::Esc) => {}
            (Mode::Saving(name), KeyCode::Enter) if name.is_empty() => {}
            (Mode::Saving(name), KeyCode::Enter) => {
                let path = PathBuf::from(&name);
                if !path.exists() {
                    return Ok(Some(Request::Save(path)));
                }
                self.mode = Mode::Confirming(format!("Replace {name}?"), Request::Save(path));
            }
            (Mode::Saving(mut name), _) => {
                keys::edit_line(&mut name, key);
                self.mode = Mode::Saving(name);
            }
            (Mode::PickingTime(picker), _) => self.press_in_picker(picker, command)?,
            (Mode::Pager(pager), _) => self.press_in_pager(pager, command),
        }
        Ok(None)
    }

    fn execute(&mut self, command: Command) -> Result<Option<Request>> {
        match command {
            Command::Move(motion) if self.shows_flame_graph => {
                self.flame.step(motion, &self.call_tree)
            }
            Command::Move(motion) => self.panes.step(motion, &self.call_tree),
            Command::Enter | Command::Toggle if self.shows_flame_graph => {
                if self.flame.zoom != self.flame.cursor {
                    self.push_history();
                    self.flame.zoom = self.flame.cursor;
                }
            }
            Command::Enter if self.panes.focus == Pane::Functions => self.panes.next_pane(),
            Command::Enter if self.under_cursor().is_some() => self.follow_cursor(),
            Command::Enter | Command::Toggle => self.panes.toggle(&self.call_tree),
            Command::NextPane => self.panes.next_pane(),
            Command::PreviousPane => (0..2).for_each(|_| self.panes.next_pane()),
            Command::Cancel if self.search.is_active() => self.set_search(""),
            Command::Back | Command::Cancel => self.back()?,
            Command::Search => {
                self.push_history();
                self.set_search("");
                (self.mode, self.panes.focus) = (Mode::Searching, Pane::Functions);
            }
            Command::Sort => self.panes.next_order(&self.call_tree, &self.search),
            Command::Flame => self.switch_view(),
            Command::Invert => {
                self.shows_flame_graph = false;
                self.panes.invert();
            }
            Command::Instructions | Command::Lines => self.open_function(command),
            Command::Groups => self.open(PagerContent::Groups(GroupBy::Process)),
            Command::Waits => self.open(PagerContent::Waits),
            Command::Time if self.strip.has_timestamps() => {
                self.mode = Mode::PickingTime(self.strip.picker(self.filter.time.as_ref()));
            }
            Command::Time => self.message = Some("This profile has no timestamps.".into()),
            Command::AllTime => self.change_filter(|it| it.time = None)?,
            Command::Mine => self.change_filter(|it| it.mine = !it.mine)?,
            Command::Event => self.next_event()?,
            Command::Info => self.mode = Mode::Popup("This profile", self.info_lines()?),
            Command::Help => {
                let lines = keys::HELP.map(|(keys, meaning)| format!("{keys:12} {meaning}"));
                self.mode = Mode::Popup("Keys", lines.into());
            }
            Command::Save => self.mode = Mode::Saving(String::new()),
            Command::Record => return Ok(Some(Request::StartOrStop)),
            Command::Reset => return Ok(Some(Request::Reset)),
            Command::Quit => return Ok(Some(Request::Quit)),
        }
        Ok(None)
    }

    fn press_in_picker(&mut self, mut picker: RangePicker, command: Option<Command>) -> Result<()> {
        match command {
            Some(Command::Move(motion)) => self.strip.step(&mut picker, motion),
            Some(Command::Toggle) => picker.toggle_anchor(),
            Some(Command::Enter) => {
                let time = self.strip.time(picker);
                return self.change_filter(|it| it.time = Some(time));
            }
            Some(Command::AllTime) => return self.change_filter(|it| it.time = None),
            Some(Command::Time | Command::Back | Command::Quit) => return Ok(()),
            _ => {}
        }
        self.mode = Mode::PickingTime(picker);
        Ok(())
    }

    fn open(&mut self, subject: PagerContent) {
        let (call_tree, search) = (&self.call_tree, &self.debug_files);
        let selection = self.selection();
        let pager = selection.and_then(|it| Pager::new(subject, &it, call_tree, search, self.body));
        match pager {
            Ok(pager) => self.mode = Mode::Pager(pager),
            Err(error) => self.message = Some(format!("Nothing to show: {error}.")),
        }
    }

    fn open_function(&mut self, command: Command) {
        let symbol = self.under_cursor().map(|(symbol, ..)| symbol);
        match symbol.filter(|&it| (it as usize) < self.profile.functions.len()) {
            Some(symbol) if command == Command::Lines => self.open(PagerContent::Lines(symbol)),
            Some(symbol) => self.open(PagerContent::Instructions(symbol)),
            None => self.message = Some("Move to a function first.".into()),
        }
    }

    fn press_in_pager(&mut self, mut pager: Pager, command: Option<Command>) {
        match (command, pager.content) {
            (Some(Command::Move(motion)), _) => pager.step(motion),
            (Some(Command::Groups | Command::NextPane), PagerContent::Groups(by)) => {
                let has_time = self.strip.has_timestamps();
                let all = (GroupBy::value_variants().iter())
                    .filter(|&&it| has_time || it != GroupBy::Time);
                let next = all.skip_while(|&&other| other != by).nth(1);
                return self.open(PagerContent::Groups(
                    next.copied().unwrap_or(GroupBy::Process),
                ));
            }
            (Some(Command::Groups), _) => return self.open(PagerContent::Groups(GroupBy::Process)),
            (Some(Command::Waits), PagerContent::Groups(_)) => {
                return self.open(PagerContent::Waits);
            }
            (Some(Command::Instructions), PagerContent::Lines(symbol)) => {
                return self.open(PagerContent::Instructions(symbol));
            }
            (Some(Command::Lines), PagerContent::Instructions(symbol)) => {
                return self.open(PagerContent::Lines(symbol));
            }
            (Some(Command::Back | Command::Quit), _) => return,
            _ => {}
        }
        self.mode = Mode::Pager(pager);
    }

    fn set_search(&mut self, text: &str) {
        self.search = Search::new(text, &self.call_tree);
        self.panes.apply_search(&self.search);
    }

    fn follow_cursor(&mut self) {
        if let Some((symbol, ..)) = self.under_cursor()
            && Some(symbol) != self.panes.selected()
        {
            self.push_history();
            if !self.search.is_listed(symbol) {
                self.set_search("");
            }
            self.panes.select(Some(symbol));
        }
    }

    /// Switches between the panes and the flame graph, keeping the cursor on the same function.
    fn switch_view(&mut self) {
        if self.shows_flame_graph {
            self.follow_cursor();
        } else if let Some(symbol) = self.panes.selected() {
            self.flame.point_at(symbol, &self.call_tree);
        }
        self.shows_flame_graph = !self.shows_flame_graph;
    }

    fn next_event(&mut self) -> Result<()> {
        let all = Measure::all(&self.profile.info);
        if all.len() == 1 {
            self.message = Some("This profile has only one event.".into());
            return Ok(());
        }
        let current = all
            .iter()
            .position(|other| *other == self.call_tree.measure);
        let next = &all[current.map_or(0, |index| (index + 1) % all.len())];
        self.change_filter(|it| it.event = Some(next.name.to_string()))
    }

    fn change_filter(&mut self, change: impl FnOnce(&mut Filter)) -> Result<()> {
        let mut filter = self.filter.clone();
        change(&mut filter);
        if self.differs(&filter) {
            self.push_history();
        }
        self.refilter(filter)
    }

    /// Compares the parts of the filter that keys can change.
    fn differs(&self, new: &Filter) -> bool {
        let old = &self.filter;
        (&old.event, &old.time, old.mine) != (&new.event, &new.time, new.mine)
    }

    fn refilter(&mut self, filter: Filter) -> Result<()> {
        if !self.differs(&filter) {
            return Ok(());
        }
        let is_new_event = filter.event != self.filter.event;
        self.filter = filter;
        if is_new_event {
            self.strip = activity_strip(&self.profile, &self.filter)?;
        }
        (self.call_tree, self.headline) = analyse(&self.profile, &self.filter)?;
        self.search = Search::new(&self.search.query, &self.call_tree);
        self.panes.load(&self.call_tree, &self.search);
        self.flame = Flame::default();
        Ok(())
    }

    fn push_history(&mut self) {
        self.history.push(HistoryEntry {
            filter: self.filter.clone(),
            selected: self.panes.selected(),
            focus: self.panes.focus,
            search: self.search.query.clone(),
            flame: self.flame,
            shows_flame_graph: self.shows_flame_graph,
        });
    }

    fn back(&mut self) -> Result<()> {
        let Some(entry) = self.history.pop() else {
            self.message = Some("Nothing to go back to; q quits.".into());
            return Ok(());
        };
        // The same filter yields the same tree, so the saved flame graph node ids are valid again.
        self.refilter(entry.filter)?;
        self.set_search(&entry.search);
        self.panes.select(entry.selected);
        (self.panes.focus, self.flame, self.shows_flame_graph) =
            (entry.focus, entry.flame, entry.shows_flame_graph);
        Ok(())
    }

    fn info_lines(&self) -> Result<Vec<String>> {
        let (selection, info) = (self.selection()?, &self.profile.info);
        let mut lines = vec![self.headline.clone()];
        let machine = [&*info.host, &info.kernel, &info.machine].join(" ");
        lines.extend(Some(machine.trim().to_string()).filter(|text| !text.is_empty()));
        lines.extend(report::recorded_line(info));
        lines.extend(report::other_events(&selection));
        lines.push(String::new());
        let quality = report::quality_lines(&self.profile, &Quality::new(&selection));
        lines.extend(quality.iter().map(|line| line.trim().to_string()));
        Ok(lines)
    }
}

fn analyse(profile: &Profile, filter: &Filter) -> Result<(CallTree, String)> {
    let selection = Selection::new(profile, filter)?;
    let call_tree = CallTree::for_display(&selection, Grouping::Function);
    let headline = report::headline(&selection, &call_tree);
    Ok((call_tree, headline))
}

fn activity_strip(profile: &Profile, filter: &Filter) -> Result<ActivityStrip> {
    let all_time = Filter {
        time: None,
        ..filter.clone()
    };
    Ok(ActivityStrip::new(&Selection::new(profile, &all_time)?))
}
