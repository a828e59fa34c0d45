//! Sysprof's window, in a terminal: three panes, a flame graph and an activity strip.

mod app;
mod flame;
mod keys;
mod list;
mod outline;
mod paint;
mod panes;
mod search;
mod strip;
mod terminal;
#[cfg(test)]
mod tests;
mod window;

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::analysis::Filter;
use crate::formats::{self, Format};
use crate::name::Name;
use crate::profile::Profile;
use crate::report::Style;
use app::{App, Request};
pub use terminal::Screen;
use window::Setting;

/// Shows a profile until the user quits.
pub fn show(profile: Profile, filter: Filter) -> Result<()> {
    let mut app = App::new(profile, filter)?;
    let setting = Setting {
        colour: Style::of(&io::stdout()).has_colour(),
        ..Setting::default()
    };
    let mut screen = Screen::open()?;
    loop {
        screen.draw(|frame| window::draw(&mut app, &setting, frame))?;
        match next_request(&mut screen, &mut app, Duration::from_secs(3600))? {
            Some(Request::Quit) => return Ok(()),
            Some(Request::Save(path)) => app.message = Some(outcome(export(&app, &path))),
            Some(Request::StartOrStop | Request::Reset) => {
                app.message = Some("To record, run `sysprof-rs view` with no file.".into());
            }
            None => {}
        }
    }
}

/// Waits for a key, then takes all that were typed ahead, so that a held key never lags.
fn next_request(
    screen: &mut Screen,
    app: &mut App,
    mut patience: Duration,
) -> Result<Option<Request>> {
    while let Some(key) = screen.key(std::mem::take(&mut patience))? {
        if let Some(request) = app.press(key)? {
            return Ok(Some(request));
        }
    }
    Ok(None)
}

/// Writes what is shown, in the format that the name asks for.
fn export(app: &App, path: &Path) -> Result<String> {
    let format = Format::of_path(path)
        .context("end the name in .svg, .pprof, .json, .syscap, .xml or .folded")?;
    let remark = formats::export_selection(&app.selection()?, format, path)?;
    let remark = remark.map_or(String::new(), |remark| format!("; {remark}"));
    Ok(format!("Saved {}{remark}.", path.display()))
}

fn outcome(result: Result<String>) -> String {
    let text = result.unwrap_or_else(|error| format!("Not saved: {error:#}"));
    Name::new(text).to_string()
}
