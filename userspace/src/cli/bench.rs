//! `sysprof-rs bench`: decides whether one command is slower than another, and finds where.
//!
//! The verdict comes from runs without a profiler. Only then are some more runs profiled.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};

use super::diff::parse_rise;
use super::diff_output::{Format, Sources};
use super::export_args::ExportArgs;
use super::input::SymbolArgs;
use super::sampling::{parse_events, set_command};
use super::signals::remove_temp_when_killed;
use super::timed_run::time_run;
use crate::analysis::{
    Basis, Comparison, Estimate, Filter, MIN_PAIRS, Timing, Trial, Verdict, WALL,
};
use crate::profile::{Name, Profile};
use crate::record::Collector;
use crate::record::settings::{DEFAULT_RATE, Settings, Target};
use crate::record::source::starvation::Starvation;
use crate::sys::child::Child;
use crate::sys::output::{Access, Output, write_file};
use crate::sys::stderr;
use crate::ui::report::Style;
use crate::ui::report::bench::Bench;
use crate::ui::report::diff::{Diff, Recording, runs_of};

pub const ERROR_STATUS: u8 = 2;
/// The fewest profiled pairs that show the variance between runs.
const MIN_PROFILED_PAIRS: usize = 3;
/// Profiling ends once a function explains the change. Otherwise it gets this many times the time
/// that the verdict took, and at least `MIN_PROFILING`.
const PROFILING_RATIO: u32 = 3;
const MIN_PROFILING: Duration = Duration::from_secs(10);
/// Short commands are sampled faster, for this many samples a run.
const WANTED_SAMPLES: f64 = 2000.0;
const MAX_RATE: u32 = 4000;
/// How much of a failed command's standard error is shown.
const STDERR_BYTES: u64 = 2000;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 if B is not slower, 1 if it is, 2 for an error, and 3 if \
    --max-runs did not decide."
)]
pub struct Args {
    /// The baseline command, quoted as for a shell. Its input is empty, and its output is discarded
    #[arg(value_name = "A")]
    before: String,
    /// The command to judge
    #[arg(value_name = "B")]
    after: String,
    /// B is slower if its elapsed time or its CPU time exceeds A's by more than this
    #[arg(long, value_name = "PERCENT", value_parser = parse_rise, default_value_t = 5.0)]
    fail_slower: f64,
    /// Give up after timing each command this many times
    #[arg(long, value_name = "N", default_value_t = 200)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_runs: u32,
    /// Also write the changes to this file: an HTML report, or by its extension .svg, .json or .txt
    #[arg(short, long, value_name = "PAGE")]
    output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show only your own functions, and charge them the time of the libraries that they call
    #[arg(long)]
    mine: bool,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    symbols: SymbolArgs,
}

impl Args {
    /// Returns the format of `-o`, which is HTML unless its extension names another.
    fn format(&self) -> Option<Format> {
        let path = self.output.as_deref()?;
        Some(match Format::of_path(path) {
            Format::Text if path.extension().is_none_or(|it| it != "txt") => Format::Html,
            format => format,
        })
    }
}

/// One of the two commands.
struct Contender<'a> {
    label: &'static str,
    line: &'a str,
    words: Vec<OsString>,
}

impl<'a> Contender<'a> {
    /// Uses a shell only if `line` needs one, so that its start-up does not dilute a change.
    fn new(label: &'static str, line: &'a str) -> Result<Self> {
        let first = line.split_whitespace().next();
        let first = first.with_context(|| format!("command {label} is empty"))?;
        let is_plain = line
            .chars()
            .all(|c| c.is_alphanumeric() || " /._-+,:@%=".contains(c))
            && !first.contains('=')
            && ![":", ".", "exit", "exec"].contains(&first);
        let words = match is_plain {
            true => line.split_whitespace().map(OsString::from).collect(),
            false => ["/bin/sh", "-c", line].map(OsString::from).into(),
        };
        Ok(Self { label, line, words })
    }

    /// Runs the command once. `attach` gets its pid before it starts.
    fn run<T>(&self, attach: impl FnOnce(u32) -> T) -> Result<(T, Timing)> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let mut errors =
            tempfile::tempfile().context("cannot create a temporary file: set TMPDIR")?;
        let streams = [&null, &null, &errors].map(|file| Some(file.as_fd()));
        let child = Child::prepare(&self.words, streams, &[]).context("cannot start a process")?;
        let attached = attach(child.pid());
        let failed = || format!("command {} (`{}`) failed", self.label, self.line);
        let (status, timing) = time_run(child, &self.words).with_context(failed)?;
        if !status.success() {
            let mut tail = Vec::new();
            let start = errors.metadata()?.len().saturating_sub(STDERR_BYTES);
            errors.seek(SeekFrom::Start(start))?;
            errors.take(STDERR_BYTES).read_to_end(&mut tail)?;
            bail!(
                "{} ({status}), and only runs that succeed can be compared\n{}",
                failed(),
                String::from_utf8_lossy(&tail)
            );
        }
        Ok((attached, timing))
    }

    /// The inner error means that profiling is not possible.
    fn profile(&self, mut settings: Settings) -> Result<Result<Profile>> {
        let (collector, _) = self.run(|pid| {
            set_command(&mut settings, pid, &self.words);
            let mut collector = Collector::new(settings);
            collector.start().map(|()| collector)
        })?;
        Ok(collector.and_then(|it| Ok(it.finish()?.profile)))
    }
}

/// Runs `work` on both sides in random order, so that neither always follows the other.
fn in_random_order<T>(mut work: impl FnMut(usize) -> Result<T>) -> Result<[T; 2]> {
    let first = fastrand::usize(..2);
    let mut both = [work(first)?, work(1 - first)?];
    both.rotate_left(first);
    Ok(both)
}

/// Shows the `step`th status: in place on a terminal, else ever more rarely. 0 clears it.
fn show_progress(step: usize, text: &str) {
    if io::stderr().is_terminal() {
        stderr::write(format!(
            "\r{}\x1b[K",
            Style::of(&io::stderr()).fit(text.into(), 1)
        ));
    } else if step.is_power_of_two() {
        stderr::print(text);
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let outcome = bench(&args);
    show_progress(0, "");
    Ok(ExitCode::from(match outcome? {
        Verdict::NotSlower => 0,
        Verdict::Slower => 1,
        Verdict::Undecided => 3,
    }))
}

fn bench(args: &Args) -> Result<Verdict> {
    let sides = [
        Contender::new("A", &args.before)?,
        Contender::new("B", &args.after)?,
    ];
    let mut sources = Sources {
        profiles: Default::default(),
        filter: Filter {
            mine: args.mine,
            ..Filter::default()
        },
        options: args.export.options(args.symbols.search()?),
    };
    // Open the output first, so that a bad path does not waste the runs.
    ensure!(
        args.output.as_deref() != Some(Path::new("-")),
        "-o needs a file; --json prints JSON"
    );
    remove_temp_when_killed()?;
    let output = args
        .output
        .as_deref()
        .map(|path| Output::create(path, Access::Default));
    let output = output.transpose()?;

    let began = Instant::now();
    let trial = time_pairs(args, &sides)?;
    let has_changed = trial.elapsed().is_significant() || trial.cpu().is_significant();
    let mut recordings = [Vec::new(), Vec::new()];
    if has_changed || output.is_some() {
        let time = (began.elapsed() * PROFILING_RATIO).max(MIN_PROFILING);
        match profile_pairs(args, &sides, &trial, Instant::now() + time, &mut sources)? {
            Ok(both) => recordings = both,
            Err(why) if output.is_some() => return Err(why),
            Err(why) => super::print_error(&why.context("no functions are named")),
        }
    }
    show_progress(0, "");

    let mut comparison = (!recordings[0].is_empty()).then(|| compare(&recordings));
    comparison.iter_mut().for_each(Comparison::shorten_names);
    let mut bench = Bench {
        commands: sides.each_ref().map(|it| Name::new(it.line)),
        trial: &trial,
        limit: args.fail_slower,
        diff: None,
    };
    let headline = bench.headline();
    bench.diff = comparison.as_ref().map(|comparison| Diff {
        verdict: Some(&headline),
        max_rows: 10,
        ..Diff::new([&recordings[0], &recordings[1]], comparison)
    });
    let printed = write_file(Path::new("-"), Access::Default, |out| match args.json {
        true => Ok(writeln!(out, "{:#}", bench.json())?),
        false => Ok(bench.write_text(Style::of(&io::stdout()), out)?),
    });
    if let Some(((output, format), diff)) = output.zip(args.format()).zip(bench.diff) {
        output.write_and_commit(|out| match format {
            Format::Json => Ok(writeln!(out, "{:#}", bench.json())?),
            Format::Text => Ok(bench.write_text(Style::default(), out)?),
            Format::Svg | Format::Html => sources.write(&diff, format, Style::default(), out),
        })?;
    }
    // A closed pipe must not hide the verdict.
    match printed {
        Err(error) if !super::is_closed_pipe(&error) => Err(error),
        _ => Ok(trial.verdict(args.fail_slower)),
    }
}

fn time_pairs(args: &Args, sides: &[Contender; 2]) -> Result<Trial> {
    // Returns the run's timing, and its time starved of a CPU if that was watched.
    let run = |side: usize, is_watched: bool| {
        let (watch, timing) =
            sides[side].run(|pid| is_watched.then(|| Starvation::watch(pid))?)?;
        anyhow::Ok((timing, watch.and_then(Starvation::total)))
    };
    show_progress(1, "warming up");
    let warm_up = [run(0, true)?, run(1, true)?];
    // The kernel knows one thread's time in run queues. For more, it takes context-switch records.
    let is_single = warm_up.iter().all(|(timing, starved)| match starved {
        Some(starved) => !starved.has_forked,
        None => timing.waiting_for_cpu.is_some(),
    });
    let is_watched = !is_single && warm_up.iter().all(|(_, starved)| starved.is_some());
    let run = |side: usize| {
        let (mut timing, starved) = run(side, is_watched)?;
        if !is_single {
            let starved = starved.and_then(|it| it.time);
            timing.waiting_for_cpu = starved.map(|it| it.as_secs_f64().min(timing.elapsed));
        }
        Ok(timing)
    };
    let mut trial = Trial::default();
    for count in 1..=args.max_runs as usize {
        trial.pairs.push(in_random_order(run)?);
        if count >= MIN_PAIRS && trial.verdict(args.fail_slower) != Verdict::Undecided {
            break;
        }
        let (elapsed, cpu) = (trial.elapsed().percent, trial.cpu().percent);
        let max = args.max_runs;
        let text = format!("run {count} of at most {max}: elapsed {elapsed:+.1}%, CPU {cpu:+.1}%");
        show_progress(count, &text);
    }
    Ok(trial)
}

fn compare(recordings: &[Vec<Recording>; 2]) -> Comparison {
    let mut comparison = Comparison::of_runs(&runs_of(&recordings[0]), &runs_of(&recordings[1]));
    comparison.sort(Basis::Amount);
    comparison
}

/// The inner error means that profiling is not possible.
fn profile_pairs(
    args: &Args,
    sides: &[Contender; 2],
    trial: &Trial,
    deadline: Instant,
    sources: &mut Sources,
) -> Result<Result<[Vec<Recording>; 2]>> {
    let rate = (WANTED_SAMPLES / trial.means(Timing::cpu)[0]) as u32;
    let event = if trial.needs_waits() { WALL } else { "cpu" };
    let events = parse_events(event).map_err(Error::msg)?;
    // A change within the limit is not worth a long search.
    let is_large = |it: Estimate| it.is_significant() && it.percent.abs() > args.fail_slower;
    let has_changed = is_large(trial.elapsed()) || is_large(trial.cpu());
    let mut recordings = [Vec::new(), Vec::new()];
    for count in 1..=args.max_runs as usize {
        show_progress(count, &format!("profiling run {count}"));
        let profiles = in_random_order(|side| {
            let mut settings =
                Settings::new(Target::System).rate(rate.clamp(DEFAULT_RATE, MAX_RATE));
            settings.events.clone_from(&events);
            settings.search = sources.options.search.clone();
            sides[side].profile(settings)
        })?;
        for (side, profile) in profiles.into_iter().enumerate() {
            let mut profile = match profile {
                Ok(profile) => profile,
                Err(why) => return Ok(Err(why)),
            };
            let name = sides[side].label.into();
            recordings[side].push(Recording::new(name, &profile, &sources.filter)?);
            if args.format().is_some_and(|it| it.draws(side)) {
                args.export.redact(&mut profile);
                sources.profiles[side].push(profile);
            }
        }
        let is_done =
            || !has_changed || Instant::now() >= deadline || compare(&recordings).is_explained();
        if count >= MIN_PROFILED_PAIRS && is_done() {
            break;
        }
    }
    Ok(Ok(recordings))
}
