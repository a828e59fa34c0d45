//! `sysprof-rs completions` and `man-pages`: both are generated from the clap definitions.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManPagesArgs {
    dir: PathBuf,
}

pub fn completions(args: CompletionsArgs) -> Result<ExitCode> {
    // clap_complete panics on write errors and includes hidden subcommands, so buffer and filter.
    let (mut script, all) = (Vec::new(), Cli::command());
    let shown = all
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    let mut command = clap::Command::new("sysprof-rs")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown);
    // clap_complete's bash script cannot match subcommands if the program name has a hyphen.
    let name = if args.shell == Shell::Bash {
        "sysprof_rs"
    } else {
        "sysprof-rs"
    };
    clap_complete::generate(args.shell, &mut command, name, &mut script);
    let script = String::from_utf8(script)?.replace(" sysprof_rs\n", " sysprof-rs\n");
    io::stdout().write_all(script.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

pub fn man_pages(ManPagesArgs { dir }: ManPagesArgs) -> Result<ExitCode> {
    fs::create_dir_all(&dir)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &dir))
        .with_context(|| format!("cannot write to {}", dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
