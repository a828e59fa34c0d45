//! `sysprof-rs dump`: prints the kernel module's raw samples as they arrive.

use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use sysprof_abi::MAX_RATE;

use crate::diagnose::raw::{self, Dump};
use crate::sys::device;

#[derive(clap::Args)]
pub struct Args {
    /// Stop after this many samples [default: run until Ctrl-C]
    #[arg(short = 'n', long, value_name = "COUNT")]
    count: Option<u64>,
    /// Sample at this frequency, and also print timestamps, TIDs and kernel frames [default: use
    /// the classic sysprof 1.x interface]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..=MAX_RATE))]
    frequency: Option<u64>,
    /// Unwind in the kernel with unwind tables, and show where unwinding stops
    #[arg(long, requires = "frequency")]
    unwind: bool,
    /// Path of the kernel module's device
    #[arg(long, value_name = "PATH", default_value = device::PATH)]
    device: PathBuf,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let device = raw::open(&args.device)?;
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let dump = Dump {
        remaining: args.count.unwrap_or(u64::MAX),
        interrupted: &interrupted,
        out: BufWriter::new(io::stdout().lock()),
    };
    match args.frequency {
        Some(rate) => dump.configured(device, rate, args.unwind)?,
        None => dump.classic(&device)?,
    }
    Ok(ExitCode::SUCCESS)
}
