//! `sysprof-rs view`: opens the terminal UI on a saved profile or a live recording.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Error, Result, ensure};

use super::export_args::{ExportArgs, open_in_browser};
use super::input::InputArgs;
use super::sampling::{distinct, parse_events};
use crate::analysis::{Filter, Selection};
use crate::profile::Detail;
use crate::record::settings::{Backend, DEFAULT_RATE, Settings, Target};
use crate::ui::view::{self, Screen};

#[derive(clap::Args)]
pub struct Args {
    /// Captures, directories of captures, perf.data, `perf script` output, pprof, .syscap, sysprof
    /// 1.x XML or folded stacks, optionally compressed; - for stdin. Multiple inputs are merged.
    /// Without FILE, record the -e events live, system-wide or for the IDs in -p or -t
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Sampling backend for a live recording
    #[arg(short, long, value_enum, default_value_t, conflicts_with = "files")]
    backend: Backend,
    /// Samples per second per CPU for a live recording
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = DEFAULT_RATE, conflicts_with = "files")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    frequency: u32,
    /// Write an HTML report and open it in a browser [default FILE: profile.sysprof]
    #[arg(long, conflicts_with_all = ["backend", "frequency"])]
    browser: bool,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.browser {
        let mut profile = args.input.load_all(&args.files, Detail::Timeline)?;
        args.export.redact(&mut profile);
        let selection = Selection::new(&profile, &args.input.filter())?;
        open_in_browser(&selection, &args.export.options(args.input.search()?))?;
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(
        !args.export.no_source && !args.export.command_lines,
        "--no-source and --command-lines are for --browser"
    );
    Screen::check()?;
    let mut filter = args.input.filter();
    if args.files.is_empty() {
        view::record(settings(&args, &mut filter)?, filter)?;
    } else {
        let profile = args.input.load_all(&args.files, Detail::Timeline)?;
        view::show(profile, filter, args.input.search()?)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Builds the settings of a live recording. Numeric -p and -t values and -e select what to record,
/// so they are removed from `filter`.
fn settings(args: &Args, filter: &mut Filter) -> Result<Settings> {
    ensure!(filter.time.is_none(), "--time needs a file");
    ensure!(
        args.input.time_range().is_unbounded(),
        "--since and --until need a file or a directory"
    );
    let ids = |list: &mut Vec<String>| {
        let ids: Vec<u32> = list
            .iter()
            .map(|id| id.parse().ok())
            .collect::<Option<_>>()?;
        list.clear();
        Some(ids).filter(|ids| !ids.is_empty())
    };
    let target = (ids(&mut filter.threads).map(Target::Threads))
        .or_else(|| ids(&mut filter.processes).map(Target::Processes));
    let settings = Settings::new(target.unwrap_or(Target::System));
    let mut settings = settings.backend(args.backend).rate(args.frequency);
    settings.search = args.input.search()?;
    if let Some(events) = filter.event.take() {
        let events: Result<Vec<_>, String> = events.split(',').map(parse_events).collect();
        settings.events = distinct(&events.map_err(Error::msg)?.concat())?;
    }
    Ok(settings)
}
