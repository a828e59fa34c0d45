//! Implements `view`, a terminal UI with the panes of sysprof 1.x, a flame graph and a timeline.

mod app;
mod drawing;
mod flame;
mod keys;
mod list;
mod live;
mod pager;
mod panes;
mod search;
mod strip;
mod terminal;
#[cfg(test)]
mod tests;
mod tree_pane;
mod window;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use app::{App, Request};
pub use drawing::{coloured, name_style};
pub use keys::edit_line;
pub use live::record;
pub use terminal::Screen;
use window::UiState;

use crate::analysis::{Filter, Selection};
use crate::code::symbols::SearchOptions;
use crate::profile::{Name, Profile, capture};
use crate::ui::export::Format;

pub fn show(profile: Profile, filter: Filter, debug_files: SearchOptions) -> Result<()> {
    let mut app = App::new(profile, filter)?;
    app.debug_files = debug_files;
    let ui_state = UiState::of_terminal();
    let mut screen = Screen::open()?;
    loop {
        screen.draw(|frame| window::draw(&mut app, &ui_state, frame))?;
        match next_request(&mut screen, &mut app, Duration::from_secs(3600))? {
            Some(Request::Quit) => return Ok(()),
            Some(Request::Save(path)) => app.message = Some(save(&app, &path)),
            Some(Request::StartOrStop | Request::Reset) => {
                app.message = Some("To record, run `sysprof-rs view` with no file.".into());
            }
            None => {}
        }
    }
}

/// Waits for a key, then handles all queued keys before redrawing, so that key repeat does not lag.
fn next_request(
    screen: &mut Screen,
    app: &mut App,
    mut timeout: Duration,
) -> Result<Option<Request>> {
    while let Some(key) = screen.key(std::mem::take(&mut timeout))? {
        if let Some(request) = app.press(key)? {
            return Ok(Some(request));
        }
    }
    Ok(None)
}

/// Exports the current selection if the extension names an export format, and otherwise saves the
/// entire profile as a capture. Returns a status message.
fn save(app: &App, path: &Path) -> String {
    let outcome = match Format::of_path(path) {
        Some(format) => {
            let options = crate::ui::html::Options {
                no_source: false,
                search: app.debug_files.clone(),
            };
            let mut profile = app.profile.clone();
            profile.redact_arguments();
            let selection = Selection::new(&profile, &app.filter);
            selection.and_then(|it| format.export(&it, &options, path))
        }
        None => capture::save(path, &app.profile).map(|()| None),
    };
    let line = match outcome {
        Ok(None) => format!("Saved {}.", path.display()),
        Ok(Some(notice)) => format!("Saved {}; {notice}.", path.display()),
        Err(error) => format!("Not saved: {error:#}"),
    };
    Name::new(line).to_string()
}
