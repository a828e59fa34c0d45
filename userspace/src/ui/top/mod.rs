//! Implements `top`: the hottest functions of a running recording, interactively or as plain text.

mod ranking;
mod screen;
mod text;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ranking::{Detail, Ranking};
use screen::{Request, State};
use text::Status;

use crate::analysis::CpuMode;
use crate::profile::{Name, Profile, capture};
use crate::record::Collector;
use crate::record::settings::Target;
use crate::sys::stderr;
use crate::ui::report::numbers::pluralize;
use crate::ui::report::{Style, padded};
use crate::ui::view::Screen;

/// How long samples are kept. Their weight decays with age, to 3% by then.
pub const RETENTION: Duration = ranking::HALF_LIFE.saturating_mul(5);
/// A warning is shown if sample processing falls this far behind.
const MAX_LAG: Duration = Duration::from_secs(2);
/// The time that a refresh waits for symbolization. Slower files are symbolized in a later refresh.
const SYMBOLIZE_TIMEOUT: Duration = Duration::from_millis(700);

pub struct Options {
    pub refresh: Duration,
    pub cpu_mode: Option<CpuMode>,
    /// The minimum sample count for listing a function. Older samples count for less than one.
    pub min_samples: u32,
}

pub struct Top {
    collector: Collector,
    target: Target,
    options: Options,
    status: Status,
    /// The sample count and the recording's length at the last refresh.
    last_progress: (u64, Duration),
}

impl Top {
    /// `collector` must be running and retain the last [`RETENTION`] of samples.
    pub fn new(collector: Collector, target: Target, options: Options) -> Self {
        let status = Status {
            target: Name::new(target.to_string()).into(),
            backend: collector.source_info().backend.to_string(),
            ..Status::default()
        };
        Self {
            collector,
            target,
            options,
            status,
            last_progress: Default::default(),
        }
    }

    fn refresh(&mut self) -> Result<Profile> {
        let profile = self
            .collector
            .quick_snapshot(SYMBOLIZE_TIMEOUT)
            .context("nothing is being recorded")?;
        let progress = self.collector.progress();
        let (samples, length) = self.last_progress;
        if progress.duration > length {
            let seconds = (progress.duration - length).as_secs_f64();
            self.status.rate = (progress.samples.saturating_sub(samples) as f64 / seconds) as u64;
            self.last_progress = (progress.samples, progress.duration);
        }
        let lost = progress.lost;
        let newly_lost = lost.saturating_sub(std::mem::replace(&mut self.status.lost, lost));
        self.status.warning = if newly_lost > 0 {
            let samples = pluralize(newly_lost, "sample");
            Some(format!("Not keeping up: {samples} just lost. Lower -F."))
        } else if progress.lag > MAX_LAG {
            let seconds = progress.lag.as_secs();
            Some(format!("Not keeping up: {seconds} s behind. Lower -F."))
        } else {
            let has_exited = self.target.has_exited();
            has_exited.then(|| "The target has ended.".into())
        };
        Ok(profile)
    }

    /// Prints `rows` functions at each refresh, `count` times or until the target exits.
    pub fn print(mut self, count: Option<u64>, rows: usize, out: &mut impl Write) -> Result<()> {
        for note in &self.collector.source_info().notes {
            stderr::print(note);
        }
        let mut due = Instant::now();
        for _ in 0..count.unwrap_or(u64::MAX) {
            due = Instant::now().max(due + self.options.refresh);
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let has_ended = self.target.has_exited();
            let ranking = Ranking::new(self.refresh()?, self.options.cpu_mode)?;
            writeln!(out, "{}", text::status_line(&self.status, &ranking))?;
            if let Some(warning) = &self.status.warning {
                writeln!(out, "{warning}")?;
            }
            writeln!(
                out,
                "{}",
                text::column_headings(&ranking, 0, text::NAME_COLUMNS)
            )?;
            let sorted = ranking.sorted(0, self.options.min_samples.into());
            for row in sorted.iter().take(rows) {
                let name = row.symbol.label(text::NAME_COLUMNS);
                let (name, file) = (padded(&name, text::NAME_COLUMNS), &row.symbol.file);
                let line = format!("{}{name}  {file}", text::number_cells(&ranking, row, 0));
                writeln!(out, "{}", line.trim_end())?;
            }
            writeln!(out)?;
            out.flush()?;
            if has_ended {
                break;
            }
        }
        Ok(())
    }

    pub fn show(mut self) -> Result<()> {
        let mut state = State::default();
        (state.cpu_mode, state.min_samples) =
            (self.options.cpu_mode, self.options.min_samples.into());
        state.has_colour = Style::of(&io::stdout()).has_colour();
        let notes = &self.collector.source_info().notes;
        state.message = notes.first().map(Name::to_string);
        let mut screen = Screen::open()?;
        let mut profile = self.refresh()?;
        let mut ranking = Ranking::new(profile.clone(), state.cpu_mode)?;
        let mut due = Instant::now() + self.options.refresh.min(Duration::from_millis(500));
        loop {
            let detail = match &state.opened {
                Some(symbol) => ranking.detail(symbol, state.sort_column)?,
                None => Detail::default(),
            };
            screen.draw(|frame| state.draw(frame, &self.status, &ranking, &detail))?;
            let key = screen.key(due.saturating_duration_since(Instant::now()))?;
            let request = key.and_then(|key| state.press(key, &ranking));
            let mut must_refresh = false;
            match request {
                Some(Request::Quit) => return Ok(()),
                Some(Request::Save) => state.message = Some(Name::new(save(&profile)).into()),
                Some(Request::Reset) => {
                    self.collector.reset();
                    (self.last_progress, must_refresh) = (Default::default(), true);
                }
                Some(Request::Recompute) | None => {}
            }
            if Instant::now() >= due {
                due = Instant::now() + self.options.refresh;
                must_refresh |= !state.is_paused;
            }
            if must_refresh {
                profile = self.refresh()?;
            }
            if must_refresh || request == Some(Request::Recompute) {
                ranking = Ranking::new(profile.clone(), state.cpu_mode)?;
            }
        }
    }
}

/// Saves a capture under an unused file name. Returns a status message.
fn save(profile: &Profile) -> String {
    let mut paths = (1..).map(|number: u64| PathBuf::from(format!("top-{number}.sysprof")));
    let path = paths.find(|path| !path.exists()).unwrap_or_default();
    match capture::save(&path, profile) {
        Ok(()) => format!(
            "Saved the last {} s as {}.",
            profile.info.duration.div_ceil(1_000_000),
            path.display()
        ),
        Err(error) => format!("Not saved: {error:#}"),
    }
}
