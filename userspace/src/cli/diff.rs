//! `sysprof-rs diff`: compares two profiles, or two sets of runs.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::clock_time::parse_clock_time;
use super::diff_output::{Format, Sources};
use super::export::ensure_not_input;
use super::export_args::ExportArgs;
use super::input::{InputArgs, parse_percent};
use super::regression::{check_shares, check_time, check_unsampled_time};
use super::signals::remove_temp_when_killed;
use crate::agent::has_cuts;
use crate::analysis::{Basis, Comparison, Measure};
use crate::formats::TimeRange;
use crate::profile::{Detail, Name, Profile};
use crate::sys::output::{Access, write_file};
use crate::sys::stderr;
use crate::ui::report::Style;
use crate::ui::report::diff::{Diff, Recording, runs_of};
use crate::ui::report::numbers::duration;

#[derive(clap::Args)]
#[command(override_usage = "sysprof-rs diff [OPTIONS] BEFORE AFTER
       sysprof-rs diff [OPTIONS] BEFORE.. --vs AFTER..
       sysprof-rs diff [OPTIONS] DIR --before-since TIME --before-until TIME --since TIME")]
pub struct Args {
    /// The BEFORE and AFTER profiles, in any format that `report` reads
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The AFTER runs; every FILE is then a BEFORE run. Several runs per side let noise be measured
    #[arg(long, value_name = "AFTER", num_args = 1..)]
    vs: Vec<PathBuf>,
    /// Start time of BEFORE. With this or --before-until, --since and --until apply only to AFTER
    #[arg(long, value_name = "TIME", value_parser = parse_clock_time, allow_hyphen_values = true)]
    before_since: Option<u64>,
    /// End time of BEFORE [default: the value of --since]
    #[arg(long, value_name = "TIME", value_parser = parse_clock_time, allow_hyphen_values = true)]
    before_until: Option<u64>,
    /// Output format [default: from the output file's extension, or text]
    #[arg(short, long, value_enum)]
    format: Option<Format>,
    /// Write to this file, and also print the text tables
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Compare each function's percentage of its profile instead of absolute time
    #[arg(long)]
    shares: bool,
    /// Fail if total time (excluding run-queue wait) rose by more than PERCENT and more than noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_rise)]
    fail_slower: Option<f64>,
    /// Fail if a function's self or total share rose significantly, by over this many points
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// Treat changes smaller than this percentage of the total as noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, default_value_t = 1.0)]
    min_percent: f64,
    /// Maximum number of functions per table
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 20)]
    limit: usize,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    input: InputArgs,
}

pub fn parse_rise(text: &str) -> Result<f64, String> {
    let percent = text.trim_end_matches('%').parse::<f64>().ok();
    (percent.filter(|it| it.is_finite() && *it >= 0.0))
        .ok_or_else(|| "expected a number from 0 up".into())
}

impl Args {
    /// Returns how many of [`Self::paths`] belong to BEFORE.
    fn count_before(&self) -> Result<usize> {
        if !self.vs.is_empty() {
            return Ok(self.files.len());
        }
        ensure!(
            self.files.len() == 2,
            "diff takes two profiles, or several runs per side as in `diff a1 a2 --vs b1 b2`, \
             or one directory with --before-since and --since"
        );
        Ok(1)
    }

    fn has_two_ranges(&self) -> bool {
        self.before_since.or(self.before_until).is_some()
    }

    fn time_ranges(&self) -> (TimeRange, TimeRange) {
        let after = self.input.time_range();
        if !self.has_two_ranges() {
            return (after, after);
        }
        let before = TimeRange {
            since: self.before_since,
            until: self.before_until.or(after.since),
        };
        (before, after)
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(&self.vs)
    }

    fn output(&self) -> Option<(&Path, Format)> {
        let path = self.output.as_deref().filter(|&it| it != Path::new("-"))?;
        Some((path, self.format.unwrap_or(Format::of_path(path))))
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let (range_before, range_after) = args.time_ranges();
    if args.has_two_ranges() && args.vs.is_empty() && args.files.len() == 1 {
        ensure!(
            range_after.since.is_some(),
            "the later side needs a time range too: give --since"
        );
        ensure!(
            !range_before.overlaps(range_after),
            "the ranges {range_before} and {range_after} overlap, so both sides would have \
             the same samples: set --before-until to --since or earlier"
        );
        args.vs = args.files.clone();
    }
    let (mut durations, mut are_series) = (Vec::new(), true);
    let count_before = args.count_before()?;
    if let Some((output, _)) = args.output() {
        remove_temp_when_killed()?;
        (args.paths()).try_for_each(|path| ensure_not_input(path, output))?;
    }
    let format = args.output().map(|(_, format)| format).or(args.format);
    let mut recordings = Vec::new();
    let mut sources = Sources {
        profiles: Default::default(),
        filter: args.input.filter(),
        options: args.export.options(args.input.search()?),
    };
    let is_html = format == Some(Format::Html);
    let detail = if is_html {
        Detail::Timeline
    } else {
        Detail::Totals
    };
    for (index, path) in args.paths().enumerate() {
        let range = if index < count_before {
            range_before
        } else {
            range_after
        };
        let mut profile = args.input.load(path, range, detail)?;
        let mut name = Name::new(path.as_os_str().as_encoded_bytes()).to_string();
        if args.has_two_ranges() {
            name += &format!(" {range}");
        }
        durations.push(profile.info.recorded_time(0..u64::MAX));
        are_series &= profile.info.gaps.is_some();
        recordings.push(recording(&args, name, &profile)?);
        let side = usize::from(index >= count_before);
        if format.is_some_and(|it| it.draws(side)) {
            args.export.redact(&mut profile);
            sources.profiles[side].push(profile);
        }
    }
    warn_if_events_differ(&recordings);
    // Two periods of a continuous recording do not hold the same work, but two runs do.
    let are_periods = args.has_two_ranges() || args.paths().all(|path| has_cuts(path));
    let period = are_periods.then(|| durations[count_before].max(1));
    if let Some(period) = period {
        for (recording, &duration) in recordings.iter_mut().zip(&durations) {
            (recording.unattributed).scale(period as f64 / duration.max(1) as f64);
        }
    } else if !args.shares && are_series {
        warn_if_durations_differ(&durations);
    }
    let (before, after) = recordings.split_at(count_before);
    let mut comparison = Comparison::of_runs(&runs_of(before), &runs_of(after));
    warn_of_unsampled_time(&recordings, &comparison);
    let by_shares = args.shares || comparison.scale.is_none();
    let basis = if by_shares {
        Basis::Share
    } else {
        Basis::Amount
    };
    if !args.input.filter().full_names {
        comparison.shorten_names();
    }
    comparison.sort(basis);
    let diff = Diff {
        basis,
        min_change: args.min_percent.min(args.fail_above.unwrap_or(f64::MAX)),
        max_rows: args.limit,
        period,
        ..Diff::new([before, after], &comparison)
    };

    let mut printed = args.format.unwrap_or(Format::Text);
    if let Some((output, format)) = args.output() {
        write_file(output, Access::Default, |out| {
            sources.write(&diff, format, Style::default(), out)
        })?;
        printed = Format::Text;
    }
    let stdout = Path::new("-");
    let outcome = write_file(stdout, Access::Default, |out| {
        sources.write(&diff, printed, Style::of(&io::stdout()), out)
    });
    // Run the checks before handling a write error, so that EPIPE cannot hide a regression.
    if let Some(limit) = args.fail_slower {
        check_time(&diff, limit)?;
        // --user and --kernel exclude part of the CPU time on purpose.
        if args.input.filter().cpu_mode.is_none() {
            check_unsampled_time(&diff, limit)?;
        }
    }
    if let Some(limit) = args.fail_above {
        check_shares(&comparison, limit)?;
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

fn recording(args: &Args, name: String, profile: &Profile) -> Result<Recording> {
    let recording = Recording::new(name.clone(), profile, &args.input.filter())?;
    ensure!(
        recording.call_tree.total_weight() > 0,
        "{name} has no samples to compare, or none pass the filters"
    );
    ensure!(
        args.fail_slower.is_none() || profile.info.incomplete.is_empty(),
        "{name} holds only a part of its recording, so --fail-slower cannot judge its time"
    );
    Ok(recording)
}

fn warn_of_unsampled_time(recordings: &[Recording], comparison: &Comparison) {
    for Recording { name, coverage, .. } in recordings {
        let Some(coverage) = coverage.as_ref().filter(|it| !it.causes.is_empty()) else {
            continue;
        };
        let effect = if comparison.is_accounted {
            "and the rest is under [unsampled]"
        } else {
            "so it looks faster than it was"
        };
        stderr::print(format!(
            "warning: the samples of {name} cover only {:.0}% of its CPU time, {effect}; its \
             report says why",
            100.0 * coverage.share()
        ));
    }
}

fn warn_if_events_differ(recordings: &[Recording]) {
    let measures = recordings.iter().map(|it| &it.call_tree.measure);
    // Folded stacks and sysprof 1.x XML do not record the event.
    let mut known = measures.filter(|measure| &*measure.name != "samples");
    let Some(first) = known.next() else { return };
    let is_comparable =
        |it: &Measure| it.name == first.name || it.period_ns.is_some() && first.period_ns.is_some();
    if let Some(other) = known.find(|it| !is_comparable(it)) {
        stderr::print(format!(
            "comparing {} with {}; -e picks an event from both",
            first.name, other.name
        ));
    }
}

/// Warns if the durations (in microseconds) differ by over 5%, because a longer recording of the
/// same load would look slower.
fn warn_if_durations_differ(durations: &[u64]) {
    if let Some((&shortest, &longest)) = durations.iter().min().zip(durations.iter().max())
        && longest - shortest > longest / 20
    {
        stderr::print(format!(
            "warning: the recordings differ in duration ({} and {}); --shares ignores that",
            duration(shortest),
            duration(longest)
        ));
    }
}
