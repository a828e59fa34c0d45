//! `sysprof-rs diff`: compares two profiles, or two sets of runs.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::clock_time::parse_clock_time;
use super::export::refuse_to_overwrite;
use super::gate::{judge_shares, judge_time, judge_unsampled_time};
use super::input::{InputArgs, parse_percent};
use super::page::PageArgs;
use super::signals::remove_draft_when_killed;
use crate::analysis::{
    Account, Basis, Calls, Comparison, Coverage, Grouping, Measure, Run, Selection,
};
use crate::formats::{self, Period, svg};
use crate::profile::{Detail, Name, Profile};
use crate::sys::output::{Access, write_file};
use crate::sys::stderr;
use crate::ui::report::Style;
use crate::ui::report::diff::{Diff, Recording};
use crate::ui::report::numbers::duration;
use crate::ui::{export, page};

#[derive(clap::Args)]
#[command(override_usage = "sysprof-rs diff [OPTIONS] BEFORE AFTER
       sysprof-rs diff [OPTIONS] BEFORE.. --vs AFTER..
       sysprof-rs diff [OPTIONS] DIR --before-since TIME --before-until TIME --since TIME")]
pub struct Args {
    /// The BEFORE and AFTER profiles, in any format that `report` reads
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The AFTER runs; every FILE is then a BEFORE run. Repeated runs measure the noise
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
    /// Fail if total time rose by more than PERCENT and more than noise. Run-queue wait is excluded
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
    page: PageArgs,
    #[command(flatten)]
    input: InputArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// Tables of the functions that got slower or faster
    Text,
    /// The change and noise estimate of every function
    Json,
    /// A differential flame graph
    Svg,
    /// An HTML report with the changes and both profiles
    Html,
}

fn parse_rise(text: &str) -> Result<f64, String> {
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

    fn has_two_periods(&self) -> bool {
        self.before_since.or(self.before_until).is_some()
    }

    fn periods(&self) -> (Period, Period) {
        let after = self.input.period();
        if !self.has_two_periods() {
            return (after, after);
        }
        let before = Period {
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
        let by_name = match export::Format::of_path(path) {
            Some(export::Format::Html) => Format::Html,
            Some(export::Format::Foreign(formats::Format::Svg)) => Format::Svg,
            Some(export::Format::Foreign(formats::Format::Firefox)) => Format::Json,
            _ => Format::Text,
        };
        Some((path, self.format.unwrap_or(by_name)))
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let (period_before, period_after) = args.periods();
    if args.has_two_periods() && args.vs.is_empty() && args.files.len() == 1 {
        ensure!(
            period_after.since.is_some(),
            "the later side needs a time range too: give --since"
        );
        ensure!(
            !period_before.overlaps(period_after),
            "the ranges {period_before} and {period_after} overlap, so both sides would have \
             the same samples: set --before-until to --since or earlier"
        );
        args.vs = args.files.clone();
    }
    let mut lengths = Vec::new();
    let count_before = args.count_before()?;
    if let Some((output, _)) = args.output() {
        remove_draft_when_killed()?;
        (args.paths()).try_for_each(|path| refuse_to_overwrite(path, output))?;
    }
    let format = args.output().map(|(_, format)| format).or(args.format);
    let (mut recordings, mut drawn) = (Vec::new(), Vec::new());
    let is_page = format == Some(Format::Html);
    let detail = if is_page {
        Detail::Timeline
    } else {
        Detail::Totals
    };
    for (place, path) in args.paths().enumerate() {
        let period = if place < count_before {
            period_before
        } else {
            period_after
        };
        let mut profile = args.input.load(path, period, detail)?;
        let mut name = Name::new(path.as_os_str().as_encoded_bytes()).to_string();
        if args.has_two_periods() {
            name += &format!(" {period}");
        }
        lengths.extend(profile.info.summed_duration);
        recordings.push(recording(&args, name, &profile)?);
        if is_page || place >= count_before && format == Some(Format::Svg) {
            args.page.redact(&mut profile);
            drawn.push(profile);
        }
    }
    warn_of_unlike_events(&recordings);
    if !args.shares {
        warn_of_unlike_lengths(&lengths);
    }
    let runs: Vec<Run> = (recordings.iter())
        .map(|it| Run {
            calls: &it.calls,
            account: it.account,
        })
        .collect();
    let mut comparison = Comparison::of_runs(&runs[..count_before], &runs[count_before..]);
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
    // JSON output stays sorted by change in share.
    let json_order = comparison.clone();
    comparison.sort(basis);
    let diff = Diff {
        sides: recordings.split_at(count_before).into(),
        comparison: &comparison,
        basis,
        least: args.min_percent.min(args.fail_above.unwrap_or(f64::MAX)),
        most: args.limit,
    };

    let mut write = |format: Format, style: Style, out: &mut dyn Write| match format {
        Format::Text => Ok(diff.write_text(style, out)?),
        Format::Json => Ok(Diff {
            comparison: &json_order,
            ..diff
        }
        .write_json(out)?),
        Format::Html => {
            let after = formats::merge(drawn.split_off(count_before))?;
            let before = formats::merge(std::mem::take(&mut drawn))?;
            let before = Selection::new(&before, &args.input.filter())?;
            let after = Selection::new(&after, &args.input.filter())?;
            let options = args.page.options(args.input.search()?);
            let sides = [&before, &after];
            if let Some(remark) = page::write_difference(&diff, &runs, sides, &options, out)? {
                stderr::say(remark);
            }
            Ok(())
        }
        Format::Svg => {
            let after = formats::merge(std::mem::take(&mut drawn))?;
            let after = Selection::new(&after, &args.input.filter())?;
            let shape = Calls::readable(&after.without_preemption(), Grouping::Name);
            let shifts = comparison.node_shifts(&runs, &shape, basis);
            let title = match basis {
                Basis::Amount => diff.headline(),
                Basis::Share => "Changes in each stack's share of its own profile".into(),
            };
            svg::write_difference(&shape, &shifts, &title, out)
        }
    };
    let mut printed = args.format.unwrap_or(Format::Text);
    if let Some((output, format)) = args.output() {
        write_file(output, Access::Usual, |out| {
            write(format, Style::default(), out)
        })?;
        printed = Format::Text;
    }
    let stdout = Path::new("-");
    let outcome = write_file(stdout, Access::Usual, |out| {
        write(printed, Style::of(&io::stdout()), out)
    });
    // Run the checks before handling a write error, so that EPIPE cannot hide a regression.
    if let Some(limit) = args.fail_slower {
        judge_time(&diff, limit)?;
        // --user and --kernel exclude part of the CPU time on purpose.
        if args.input.filter().space.is_none() {
            judge_unsampled_time(&diff, limit)?;
        }
    }
    if let Some(limit) = args.fail_above {
        judge_shares(&json_order, limit)?;
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

fn recording(args: &Args, name: String, profile: &Profile) -> Result<Recording> {
    let selection = Selection::new(profile, &args.input.filter()).context(name.clone())?;
    let (calls, account) = Account::of(&selection);
    ensure!(
        calls.weight() > 0,
        "{name} has no samples to compare, or none pass the filters"
    );
    ensure!(
        args.fail_slower.is_none() || profile.info.incomplete.is_empty(),
        "{name} holds only a part of its recording, so --fail-slower cannot judge its time"
    );
    let lost = profile.info.losses.samples();
    Ok(Recording {
        name,
        calls,
        account,
        lost,
        coverage: Coverage::of(&profile.info),
    })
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
        stderr::say(format!(
            "warning: the samples of {name} cover only {:.0}% of its CPU time, {effect}; its \
             report says why",
            100.0 * coverage.share()
        ));
    }
}

fn warn_of_unlike_events(recordings: &[Recording]) {
    let measures = recordings.iter().map(|it| &it.calls.measure);
    // Folded stacks and sysprof 1.x XML do not record the event.
    let mut known = measures.filter(|measure| &*measure.name != "samples");
    let Some(first) = known.next() else { return };
    let is_like_first =
        |it: &Measure| it.name == first.name || it.period_ns.is_some() && first.period_ns.is_some();
    if let Some(other) = known.find(|it| !is_like_first(it)) {
        stderr::say(format!(
            "comparing {} with {}; -e picks an event from both",
            first.name, other.name
        ));
    }
}

/// Warns because a longer recording of the same load would look slower. Takes microseconds.
fn warn_of_unlike_lengths(lengths: &[u64]) {
    if let Some((&shortest, &longest)) = lengths.iter().min().zip(lengths.iter().max())
        && longest - shortest > longest / 20
    {
        stderr::say(format!(
            "warning: the recordings differ in duration ({} and {}); --shares ignores that",
            duration(shortest),
            duration(longest)
        ));
    }
}
