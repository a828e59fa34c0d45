//! The command line: parses and validates flags, runs a subcommand and picks the exit status.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod abi_check;
mod agent;
mod bench;
mod clock_time;
mod compare;
mod destination;
mod diff;
mod diff_output;
mod doctor;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod dump;
mod export;
mod export_args;
mod fallback_output;
mod input;
mod manual;
mod record;
mod regression;
mod report;
mod sampling;
mod signals;
mod supervisor;
mod timed_run;
mod top;
mod units;
mod view;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::profile::Name;
use crate::sys::stderr;

/// A sampling profiler for Linux that records complete call stacks and reports any lost samples
#[derive(Parser)]
#[command(name = "sysprof-rs", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Profile a command, running processes or the whole system, and save a capture (profile file)
    Record(record::Args),
    /// Profile continuously, saving one capture (profile file) per minute
    ///
    /// The captures are saved in a directory that `report`, `view` and `diff` can read, and can be
    /// pushed to a Pyroscope or OTLP server. The agent's metrics call each of them a "cut": the
    /// profile of one interval.
    Agent(agent::Args),
    /// Print a profile: hot functions, call trees, callers or source lines
    Report(report::Args),
    /// Browse a profile's functions, callers and flame graph in the terminal
    View(view::Args),
    /// Convert a profile to an HTML report, a flame graph, or for pprof, Firefox or Sysprof
    Export(export::Args),
    /// Compare two profiles and show which functions got slower or faster
    Diff(diff::Args),
    /// Decide whether command B is slower than command A, and show which functions changed
    Bench(bench::Args),
    /// Check which profiling features work on this machine, and suggest fixes
    Doctor,
    /// Show the hottest functions in real time
    Top(top::Args),
    /// Profile a command with the kernel module and the perf backend, and compare the results
    Compare(compare::Args),
    /// Run the ABI conformance tests against the loaded kernel module
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    AbiCheck(abi_check::Args),
    /// Print raw samples from the kernel module as they arrive
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    Dump(dump::Args),
    /// Print a shell completion script
    Completions(manual::CompletionsArgs),
    /// Generate the man pages
    #[command(hide = true)]
    ManPages(manual::ManPagesArgs),
}

/// Parses the process's arguments and runs the subcommand.
pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    // `record`, `agent` and `bench` report EPIPE, since it means a lost recording. For the other
    // subcommands it only means that the consumer of their output, such as `head`, has exited.
    let runs_command = matches!(
        command,
        Command::Record(_) | Command::Agent(_) | Command::Bench(_)
    );
    let failure = match command {
        Command::Bench(_) => bench::ERROR_STATUS,
        _ => 1,
    };
    let outcome: anyhow::Result<ExitCode> = match command {
        Command::Record(args) => record::run(args),
        Command::Agent(args) => agent::run(args),
        Command::Report(args) => report::run(args),
        Command::View(args) => view::run(args),
        Command::Export(args) => export::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Bench(args) => bench::run(args),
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
            ExitCode::from(failure)
        }
    }
}

fn print_error(error: &anyhow::Error) {
    // Escape control characters: messages quote untrusted paths and symbols.
    let message = format!("{error:#}");
    let lines: Vec<_> = message
        .lines()
        .map(|line| Name::new(line).to_string())
        .collect();
    stderr::print(lines.join("\n  "));
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_in_the_guide_parses() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/guide.md");
        let guide = std::fs::read_to_string(path).unwrap();
        let commands = guide.lines().filter(|line| line.starts_with("$ "));
        let mut count = 0;
        for (_, arguments) in commands.filter_map(|line| line.split_once(" sysprof-rs ")) {
            let arguments = arguments.split([';', '|']).next().unwrap();
            let words =
                (arguments.split('\'').enumerate()).flat_map(|(index, part)| match index % 2 {
                    0 => part.split_whitespace().collect(),
                    _ => vec![part],
                });
            let parsed = Cli::try_parse_from(std::iter::once("sysprof-rs").chain(words));
            assert_eq!(parsed.err().map(|it| it.to_string()), None, "{arguments}");
            count += 1;
        }
        assert!(count > 10);
    }
}
