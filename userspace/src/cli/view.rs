//! `sysprof-rs view`: explores a profile in the terminal.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::input::InputArgs;
use crate::profile::Detail;
use crate::view::{self, Screen};

#[derive(clap::Args)]
pub struct Args {
    /// A capture, perf.data, .syscap, sysprof 1.x XML or folded stacks; - for standard input
    file: PathBuf,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    Screen::check()?;
    let profile = args.input.load(&args.file, Detail::Timeline)?;
    view::show(profile, args.input.filter())?;
    Ok(ExitCode::SUCCESS)
}
