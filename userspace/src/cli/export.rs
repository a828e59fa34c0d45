//! `sysprof-rs export`: converts a profile to an HTML report or another tool's format.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::export_args::ExportArgs;
use super::input::{DEFAULT_FILE, InputArgs, with_progress};
use super::signals::remove_temp_when_killed;
use crate::analysis::Selection;
use crate::formats::Format::Otlp;
use crate::sys::output::is_same_file;
use crate::sys::stderr;
use crate::ui::export::Format;
use crate::ui::report::other_events;

#[derive(clap::Args)]
pub struct Args {
    /// Captures, directories of them, perf.data, `perf script` text, pprof, .syscap, sysprof 1.x
    /// XML or folded stacks, optionally compressed; - for stdin. Several are merged [default:
    /// profile.sysprof]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Output format [default: from the output file's extension]
    #[arg(short, long, value_enum)]
    format: Option<Format>,
    /// Output file; - for stdout
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let format = args.format.or_else(|| Format::of_path(&args.output));
    let format = format.with_context(|| {
        format!(
            "the name {} does not say which format to write: end it in .html, .svg, .pprof, \
             .json, .syscap, .xml, .folded or .otlp, or give --format",
            args.output.display()
        )
    })?;
    let inputs = args.files.iter().map(PathBuf::as_path);
    for input in inputs.chain(args.files.is_empty().then_some(Path::new(DEFAULT_FILE))) {
        ensure_not_input(input, &args.output)?;
    }
    remove_temp_when_killed()?;
    let mut profile = args.input.load_all(&args.files, format.detail())?;
    args.export.redact(&mut profile);
    let selection = Selection::new(&profile, &args.input.filter())?;
    let options = args.export.options(args.input.search()?);
    let write = || format.export(&selection, &options, &args.output);
    let remark = with_progress("Writing", write)?;
    let holds_all_events = match format {
        Format::Html => true,
        Format::External(format) => format == Otlp && selection.filter().event.is_none(),
    };
    let other_events = other_events(&selection).filter(|_| !holds_all_events);
    for line in remark.iter().chain(&other_events) {
        stderr::print(line);
    }
    Ok(ExitCode::SUCCESS)
}

pub fn ensure_not_input(input: &Path, output: &Path) -> Result<()> {
    let both = fs::metadata(input).ok().zip(fs::metadata(output).ok());
    ensure!(
        !both.is_some_and(|(input, output)| input.is_file() && is_same_file(&input, &output)),
        "{} is the profile being read: choose another name for the output",
        output.display()
    );
    Ok(())
}
