//! `sysprof-rs top`: shows the hottest functions in real time.

use std::io::{self, BufWriter};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::sampling::TargetArgs;
use super::units::parse_duration;
use crate::analysis::CpuMode;
use crate::record::{Collector, SinkKind};
use crate::ui::top::{Options, RETENTION, Top};
use crate::ui::view::Screen;

#[derive(clap::Args)]
pub struct Args {
    /// Refresh interval
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = parse_duration)]
    delay: Duration,
    /// Print plain-text tables [default if there is no terminal]
    #[arg(long)]
    batch: bool,
    /// Print this many plain-text tables, then exit
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// Number of functions per plain-text table
    #[arg(long, value_name = "COUNT", default_value_t = 20)]
    rows: usize,
    /// Hide functions with fewer samples than this (counts decay over time)
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    min_count: u32,
    /// Only samples taken in the kernel
    #[arg(long, visible_alias = "kernel-only", conflicts_with = "user")]
    kernel: bool,
    /// Only samples taken in user code
    #[arg(long, visible_alias = "user-only")]
    user: bool,
    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let settings = args.target.settings()?;
    let target = settings.target.clone();
    let mut collector = Collector::with_sink(settings, SinkKind::Window(RETENTION), Duration::ZERO);
    collector.start()?;
    let options = Options {
        refresh: args.delay,
        cpu_mode: (args.kernel.then_some(CpuMode::Kernel)).or(args.user.then_some(CpuMode::User)),
        min_samples: args.min_count,
    };
    let top = Top::new(collector, target, options);
    if args.batch || args.iterations.is_some() || Screen::check().is_err() {
        top.print(
            args.iterations,
            args.rows,
            &mut BufWriter::new(io::stdout()),
        )?;
    } else {
        top.show()?;
    }
    Ok(ExitCode::SUCCESS)
}
