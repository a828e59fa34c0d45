//! `sysprof-rs completions` and `man-pages`: both are made from the command line's own description.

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
    folder: PathBuf,
}

pub fn completions(args: CompletionsArgs) -> Result<ExitCode> {
    // The generator panics when it cannot write, and offers hidden commands.
    let (mut script, all) = (Vec::new(), Cli::command());
    let shown = all
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    let mut command = clap::Command::new("sysprof-rs")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown);
    // Its bash script loses track of subcommands if the program's name has a hyphen.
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

pub fn man_pages(ManPagesArgs { folder }: ManPagesArgs) -> Result<ExitCode> {
    fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
