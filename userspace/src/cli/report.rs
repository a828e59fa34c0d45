//! `sysprof-rs report`: prints a profile.

use std::io::{self, BufWriter, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::input::{InputArgs, parse_percent};
use crate::analysis::Selection;
use crate::code::image::open_plain;
use crate::profile::Detail;
use crate::ui::report::{self, Format, Options, Style};

const MAX_SOURCE_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A capture, perf.data, .syscap, sysprof 1.x XML or folded stacks; - for standard input
    file: PathBuf,
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    /// Show this function's descendants, callers or lines: a name, or else a regex
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Leave out what is below this share [default: what fits a screen or two]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    min_percent: Option<f64>,
    /// List at most this many functions
    #[arg(short = 'n', long, value_name = "COUNT")]
    limit: Option<usize>,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.format != Format::Folded || args.function.is_none() && args.limit.is_none(),
        "folded output lists stacks, not functions: narrow it with --focus or --min-percent"
    );
    let profile = args.input.load(&args.file, Detail::Totals)?;
    let selection = Selection::new(&profile, &args.input.filter())?;
    let options = Options {
        format: args.format,
        function: args.function,
        min_percent: args.min_percent,
        limit: args.limit,
        style: Style::of(&io::stdout()),
        read_source,
    };
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    report::write(&selection, &options, &mut out)?;
    out.flush()?;
    let lost = profile.info.losses.samples();
    if args.format == Format::Folded && lost > 0 {
        eprintln!("sysprof-rs: {lost} lost samples are not among these stacks");
    }
    Ok(ExitCode::SUCCESS)
}

/// The profile chooses the path, so it may name a pipe, a device or something huge.
fn read_source(path: &str) -> Option<Vec<u8>> {
    let (file, mut text) = (open_plain(path).ok()?, Vec::new());
    let size =
        Some(file.metadata().ok()?.len()).filter(|it| (1..=MAX_SOURCE_BYTES).contains(it))?;
    file.take(size).read_to_end(&mut text).ok()?;
    Some(text)
}
