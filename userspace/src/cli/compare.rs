//! `sysprof-rs compare`: runs a command in turn without profiling, under the kernel module and
//! under the perf backend, and compares the overhead and the profiles.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::UsageWho;

use super::sampling::{SamplingArgs, set_command};
use super::timed_run::{cpu_seconds, time_run};
use crate::profile::Profile;
use crate::record::settings::{Backend, Target};
use crate::record::{Collector, SinkKind};
use crate::sys::child::Child;
use crate::sys::stderr;
use crate::ui::report::Style;
use crate::ui::report::compare::{self, BackendComparison, BackendRuns, Run};

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    /// Side-by-side tables
    #[default]
    Text,
    /// The same data, for scripts
    Json,
}

#[derive(clap::Args)]
pub struct Args {
    /// Number of runs without profiling and with each backend, after one warm-up run
    #[arg(short, long, value_name = "COUNT", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    /// Command to run. Its stdout is discarded
    #[arg(trailing_var_arg = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    sampling: SamplingArgs,
}

fn own_cpu_seconds() -> Result<f64> {
    Ok(cpu_seconds(UsageWho::RUSAGE_SELF)?.iter().sum())
}

impl Args {
    fn prepare(&self) -> Result<Child> {
        let dev_null = File::options().write(true).open("/dev/null")?;
        Child::prepare(&self.command, [None, Some(dev_null.as_fd()), None], &[])
            .context("cannot start a process")
    }

    fn time_run(&self, child: Child) -> Result<Run> {
        let program = self.command[0].display();
        let (status, timing) = time_run(child, &self.command)?;
        ensure!(
            status.success(),
            "{program} failed ({status}), and only runs that succeed can be compared"
        );
        Ok(Run {
            seconds: timing.elapsed,
            cpu_seconds: timing.cpu(),
            profiler_cpu_seconds: 0.0,
        })
    }

    /// Profiles one run. The inner error means that the backend is unavailable.
    fn profile(&self, backend: Backend) -> Result<Result<(Run, Profile)>> {
        let child = self.prepare()?;
        let mut settings = self.sampling.settings(Target::System)?.backend(backend);
        set_command(&mut settings, child.pid(), &self.command);
        let before = own_cpu_seconds()?;
        // Write a real capture, since that is part of the overhead.
        let capture = tempfile::tempfile().context("cannot create a temporary file: set TMPDIR")?;
        let mut collector = Collector::with_sink(
            settings,
            SinkKind::Stream(Box::new(capture)),
            Duration::ZERO,
        );
        if let Err(why) = collector.start() {
            return Ok(Err(why));
        }
        let mut run = self.time_run(child)?;
        let finished = collector.finish()?;
        finished
            .write_result
            .context("cannot write a temporary file: set TMPDIR")?;
        run.profiler_cpu_seconds = own_cpu_seconds()? - before;
        Ok(Ok((run, finished.profile)))
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let backends = [Backend::Module, Backend::Perf];
    let mut baseline = Vec::new();
    let mut results = backends.map(|_| Ok(Vec::new()));
    // The warm-up run.
    args.time_run(args.prepare()?)?;
    for round in 1..=args.runs {
        stderr::print(format!("round {round} of {}", args.runs));
        baseline.push(args.time_run(args.prepare()?)?);
        for (backend, result) in backends.into_iter().zip(&mut results) {
            if let Ok(runs) = result {
                match args.profile(backend)? {
                    Ok(run) => runs.push(run),
                    Err(why) => *result = Err(format!("{why:#}")),
                }
            }
        }
        if let [Err(module), Err(perf)] = &results {
            bail!("neither backend can be used\nmodule: {module}\nperf: {perf}");
        }
    }
    let mut comparison = BackendComparison {
        baseline,
        backends: Vec::new(),
        unavailable: Vec::new(),
    };
    for (backend, result) in backends.into_iter().zip(results) {
        match result {
            Ok(runs) => comparison.backends.push(BackendRuns::new(&runs)?),
            Err(why) => comparison.unavailable.push((backend.to_string(), why)),
        }
    }
    let mut out = BufWriter::new(io::stdout().lock());
    match args.format {
        Format::Text => compare::write(&comparison, Style::of(&io::stdout()), &mut out)?,
        Format::Json => compare::write_json(&comparison, &mut out)?,
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
