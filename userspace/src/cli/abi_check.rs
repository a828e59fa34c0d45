//! `sysprof-rs abi-check`: runs the ABI conformance suite against the loaded kernel module.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::diagnose::abi_check::{self, Context, Format};
use crate::diagnose::raw;
use crate::sys::device;

#[derive(clap::Args)]
pub struct Args {
    /// Checks or groups to run, such as mmap.offset or proc [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// List the checks and the rules they test, without running them
    #[arg(short, long, conflicts_with = "format")]
    list: bool,
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    /// Path of the kernel module's device
    #[arg(long, value_name = "PATH", default_value = device::PATH)]
    device: PathBuf,
    /// Path of the kernel module's /proc file
    #[arg(long, value_name = "PATH", default_value = "/proc/sysprof-trace")]
    proc_file: PathBuf,
    /// Name of the kernel module in /sys/module
    #[arg(long, value_name = "NAME", default_value = "sysprof_module")]
    module: PathBuf,
    /// Writable directory on a disk (not tmpfs), for the checks that read files
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    scratch: PathBuf,
    /// Also run the checks that briefly take a CPU offline or use a quarter of the memory
    #[arg(long)]
    disruptive: bool,
    /// Timeout for each condition that a check waits for
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    timeout: u16,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let checks = abi_check::select(&args.names)?;
    if args.list {
        let mut out = io::stdout().lock();
        for check in checks {
            writeln!(out, "{:31} {}", check.name(), check.rule)?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    // Fail once, with advice, instead of once per check.
    drop(raw::open(&args.device)?);
    let context = Context {
        device: args.device,
        proc_file: args.proc_file,
        module: Path::new("/sys/module").join(args.module),
        scratch: args.scratch,
        timeout: Duration::from_secs(args.timeout.into()),
        is_disruptive: args.disruptive,
    };
    match abi_check::run(&checks, &context, args.format, io::stdout()) {
        Ok(true) => Ok(ExitCode::SUCCESS),
        Ok(false) => Ok(ExitCode::FAILURE),
        // An interrupted run must not count as a pass.
        Err(error) if super::is_closed_pipe(&error) => Ok(ExitCode::FAILURE),
        Err(error) => Err(error),
    }
}
