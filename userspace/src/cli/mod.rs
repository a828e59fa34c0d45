//! The command line: turns flags into checked settings, runs a command and picks the exit status.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod abi_check;
mod agent;
mod clock_time;
mod compare;
mod destination;
mod diff;
mod doctor;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod dump;
mod export;
mod gate;
mod input;
mod manual;
mod page;
mod record;
mod report;
mod rescue;
mod sampling;
mod signals;
mod top;
mod units;
mod view;
mod watch;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::profile::Name;
use crate::sys::stderr;

/// A sampling profiler: whole stacks, true names, and an account of what was lost.
#[derive(Parser)]
#[command(name = "sysprof-rs", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Sample a command, running processes or the whole system into a file
    Record(record::Args),
    /// Sample all the time, into a folder of captures and to a profile server
    Agent(agent::Args),
    /// Print where the time went: hot functions, call trees, callers, lines
    Report(report::Args),
    /// Explore a profile in the terminal: three panes and a flame graph
    View(view::Args),
    /// Write a flame graph, or a profile for pprof, Firefox or Sysprof
    Export(export::Args),
    /// Show what got hotter or colder between two profiles
    Diff(diff::Args),
    /// Say what works on this machine, and how to fix what does not
    Doctor,
    /// Show the hottest functions, live
    Top(top::Args),
    /// Profile a command with the module and with perf, and set the two side by side
    Compare(compare::Args),
    /// Check the loaded module against every rule of its ABI
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    AbiCheck(abi_check::Args),
    /// Print the module's raw traces as they arrive
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    Dump(dump::Args),
    /// Print a shell's script for completing these commands
    Completions(manual::CompletionsArgs),
    /// Write the manual pages
    #[command(hide = true)]
    ManPages(manual::ManPagesArgs),
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    // For the others, a closed pipe only says that their reader has seen enough.
    let runs_command = matches!(command, Command::Record(_) | Command::Agent(_));
    let outcome: anyhow::Result<ExitCode> = match command {
        Command::Record(args) => record::run(args),
        Command::Agent(args) => agent::run(args),
        Command::Report(args) => report::run(args),
        Command::View(args) => view::run(args),
        Command::Export(args) => export::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Doctor => doctor::run(),
        Command::Top(args) => top::run(args),
        Command::Compare(args) => compare::run(args),
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        Command::AbiCheck(args) => abi_check::run(args),
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        Command::Dump(args) => dump::run(args),
        Command::Completions(args) => manual::completions(args),
        Command::ManPages(args) => manual::man_pages(args),
    };
    match outcome {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) && !runs_command => ExitCode::SUCCESS,
        Err(error) => {
            print_error(&error);
            ExitCode::FAILURE
        }
    }
}

fn print_error(error: &anyhow::Error) {
    // Messages quote paths and names, which may hold anything.
    let message = format!("{error:#}");
    let lines: Vec<_> = message
        .lines()
        .map(|line| Name::new(line).to_string())
        .collect();
    stderr::say(lines.join("\n  "));
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}
