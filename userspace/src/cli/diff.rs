//! `sysprof-rs diff`: compares two profiles.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};

use super::export::refuse_to_overwrite;
use super::input::{InputArgs, parse_percent};
use crate::analysis::{Calls, Change, Comparison, Grouping, Selection};
use crate::formats::{self, svg};
use crate::profile::{Detail, Name};
use crate::sys::output::{Access, write_file};
use crate::ui::report::Style;
use crate::ui::report::diff::{Side, write_json, write_text};

#[derive(clap::Args)]
pub struct Args {
    /// The earlier profile, in any format that `report` reads
    before: PathBuf,
    /// The later profile
    after: PathBuf,
    /// [default: what the output's extension says, or text]
    #[arg(short, long, value_enum)]
    format: Option<Format>,
    /// Write to this file, and print the table as well
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Fail if a function's self or total rose by more than this many points, and beyond noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// Set changes of fewer points apart, with the noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, default_value_t = 1.0)]
    min_percent: f64,
    /// List at most this many functions in each table
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 20)]
    limit: usize,
    #[command(flatten)]
    input: InputArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Tables of what got hotter and colder
    Text,
    /// Every function's change and noise
    Json,
    /// A differential flame graph
    Svg,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (before, after) = (load(&args, &args.before)?, load(&args, &args.after)?);
    let sides = [&before, &after].map(|(name, calls, lost)| Side {
        name,
        calls,
        lost: *lost,
    });
    let comparison = Comparison::new(sides[0].calls, sides[1].calls);
    let events = sides.each_ref().map(|side| &*side.calls.measure.name);
    // Folded text and classic XML do not say what was sampled.
    if events[0] != events[1] && !events.contains(&"samples") {
        let [before, after] = events;
        eprintln!("sysprof-rs: comparing {before} with {after}; -e picks an event from both");
    }

    let least = args.min_percent.min(args.fail_above.unwrap_or(f64::MAX));
    let write = |format: Format, style: Style, out: &mut dyn Write| match format {
        Format::Text => Ok(write_text(
            &sides,
            &comparison,
            (least, args.limit),
            style,
            out,
        )?),
        Format::Json => Ok(write_json(&sides, &comparison, least, out)?),
        Format::Svg => svg::write_difference(sides[0].calls, sides[1].calls, out),
    };
    let stdout = Path::new("-");
    let mut printed = args.format.unwrap_or(Format::Text);
    if let Some(output) = args.output.as_deref().filter(|&path| path != stdout) {
        refuse_to_overwrite(&args.before, output)?;
        refuse_to_overwrite(&args.after, output)?;
        let format = args
            .format
            .unwrap_or(match formats::Format::of_path(output) {
                Some(formats::Format::Svg) => Format::Svg,
                Some(formats::Format::Firefox) => Format::Json,
                _ => Format::Text,
            });
        write_file(output, Access::Usual, |out| {
            write(format, Style::default(), out)
        })?;
        printed = Format::Text;
    }
    let outcome = write_file(stdout, Access::Usual, |out| {
        write(printed, Style::of(&io::stdout()), out)
    });
    // The verdict comes first, so that a closed pipe cannot turn a failure into success.
    if let Some(limit) = args.fail_above {
        judge(&comparison, limit)?;
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

/// A profile's name, its calls and how many samples it lost.
fn load(args: &Args, path: &Path) -> Result<(Name, Calls, u64)> {
    let name = Name::new(path.as_os_str().as_encoded_bytes());
    let profile = args.input.load(path, Detail::Totals)?;
    let selection = Selection::new(&profile, &args.input.filter()).context(name.clone())?;
    let calls = Calls::new(&selection, Grouping::Name);
    ensure!(
        calls.weight() > 0,
        "{name} has no samples to compare, or none pass the filters"
    );
    Ok((name, calls, profile.info.losses.samples()))
}

fn judge(comparison: &Comparison, limit: f64) -> Result<()> {
    let rise = |change: &Change| {
        [("self", change.own), ("total", change.total)]
            .into_iter()
            .find(|(_, shift)| shift.is_real(limit) && shift.points() > limit)
    };
    for change in &comparison.changes {
        if let Some((what, shift)) = rise(change) {
            bail!(
                "the {what} share of {} rose by {:.1} points, more than the {limit} allowed",
                change.symbol.title(),
                shift.points()
            );
        }
    }
    Ok(())
}
