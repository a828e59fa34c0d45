//! Runs `view` without a file: it records live, with start, stop, reset and save as in sysprof 1.x.

use std::time::Duration;

use anyhow::{Context, Result};

use super::app::{App, Request};
use super::window::{self, UiState};
use super::{Screen, next_request, save};
use crate::analysis::Filter;
use crate::code::symbols::SearchOptions;
use crate::profile::Name;
use crate::record::Collector;
use crate::record::settings::Settings;
use crate::ui::report::numbers::pluralize;

/// The redraw interval of the sample count.
const TICK: Duration = Duration::from_millis(250);

struct LiveRecording {
    collector: Collector,
    target: String,
    filter: Filter,
    debug_files: SearchOptions,
    is_recording: bool,
}

/// Starts recording and runs the UI until the user quits. Stopping shows the profile.
pub fn record(settings: Settings, filter: Filter) -> Result<()> {
    let mut recording = LiveRecording {
        target: settings.target.to_string(),
        debug_files: settings.search.clone(),
        collector: Collector::new(settings),
        filter,
        is_recording: true,
    };
    // Start recording before entering the alternate screen, so that an error message stays visible.
    recording.collector.start()?;
    let mut app = recording.snapshot()?;
    let mut ui_state = UiState {
        live: true,
        ..UiState::of_terminal()
    };
    let mut screen = Screen::open()?;
    loop {
        ui_state.status_lines = recording.status_lines(&app);
        screen.draw(|frame| window::draw(&mut app, &ui_state, frame))?;
        let request = next_request(&mut screen, &mut app, TICK)?;
        match request {
            None => {}
            Some(Request::Quit) => return Ok(()),
            Some(Request::StartOrStop) if recording.is_recording => {
                ui_state.status_lines = vec!["Symbolizing…".into()];
                screen.draw(|frame| window::draw(&mut app, &ui_state, frame))?;
                recording.collector.stop();
                recording.is_recording = false;
                app = recording.snapshot()?;
            }
            Some(Request::StartOrStop) => match recording.collector.start() {
                Ok(()) => recording.is_recording = true,
                Err(error) => app.message = Some(Name::new(format!("{error:#}")).to_string()),
            },
            Some(Request::Reset) => {
                recording.collector.reset();
                app = recording.snapshot()?;
            }
            Some(Request::Save(path)) => {
                if recording.is_recording {
                    app = recording.snapshot()?;
                }
                app.message = Some(save(&app, &path));
            }
        }
    }
}

impl LiveRecording {
    fn snapshot(&self) -> Result<App> {
        let profile = self.collector.snapshot().context("nothing was recorded")?;
        let mut app = App::new(profile, self.filter.clone())?;
        app.debug_files = self.debug_files.clone();
        Ok(app)
    }

    /// Returns the status text to show instead of a profile, if any.
    fn status_lines(&self, app: &App) -> Vec<String> {
        if !self.is_recording {
            let idle = "No samples. Press r to record.".to_string();
            return Vec::from_iter(app.profile.samples.is_empty().then_some(idle));
        }
        let (collector, target) = (&self.collector, Name::new(&self.target));
        vec![
            format!(
                "Recording {target} with the {} backend.",
                collector.source_info().backend
            ),
            format!(
                "{}, {} lost.",
                pluralize(collector.sample_count(), "sample"),
                collector.lost()
            ),
            String::new(),
            "Press r to stop and see the profile.".into(),
        ]
    }
}
