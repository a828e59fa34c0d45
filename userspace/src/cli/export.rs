//! `sysprof-rs export`: writes a profile for another tool.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::input::{InputArgs, with_progress};
use crate::analysis::Selection;
use crate::formats::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    /// A capture, perf.data, .syscap, sysprof 1.x XML or folded stacks; - for standard input
    file: PathBuf,
    /// [default: what the output's extension says]
    #[arg(short, long, value_enum)]
    format: Option<Format>,
    /// The file to write; - for standard output
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let format = args.format.or_else(|| Format::of_path(&args.output));
    let format = format.with_context(|| {
        format!(
            "the name {} does not say which format to write: end it in .svg, .pprof, .json, \
             .syscap, .xml or .folded, or give --format",
            args.output.display()
        )
    })?;
    refuse_to_overwrite(&args.file, &args.output)?;
    let profile = args.input.load(&args.file, format.detail())?;
    let selection = Selection::new(&profile, &args.input.filter())?;
    let export = || formats::export_selection(&selection, format, &args.output);
    let remark = with_progress("Writing", export)?;
    for line in remark
        .iter()
        .chain(&crate::ui::report::other_events(&selection))
    {
        eprintln!("sysprof-rs: {line}");
    }
    Ok(ExitCode::SUCCESS)
}

pub fn refuse_to_overwrite(input: &Path, output: &Path) -> Result<()> {
    let identity = |path| {
        let file = fs::metadata(path).ok().filter(|file| file.is_file())?;
        Some((file.dev(), file.ino()))
    };
    ensure!(
        identity(input).is_none() || identity(input) != identity(output),
        "{} is the profile being read: choose another name for the output",
        output.display()
    );
    Ok(())
}
