//! `sysprof-rs agent`: profiles continuously, saving and pushing one capture per interval.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::input::parse_label;
use super::record::{exit_code, prepare_command, release_command};
use super::sampling::TargetArgs;
use super::supervisor::{Supervisor, WakeReason};
use super::units::{parse_duration, parse_size};
use crate::agent::{
    Agent, HEADERS_VARIABLE, Limits, Log, OTLP_HEADERS_VARIABLE, Options, Protocol, Server,
    log_fallback,
};
use crate::formats;
use crate::profile::{Detail, Labels, Name};
use crate::record::settings::Settings;
use crate::record::{Collector, Replay};

/// The default frequency in Hz. A prime avoids lockstep with periodic work.
const RATE: &str = "19";
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// How often to check that the agent's threads are still running.
const HEALTH_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(mut_arg("frequency", |arg| arg.default_value(RATE)))]
#[command(mut_arg("no_debuginfod", |arg| arg.hide(true)))]
pub struct Args {
    /// Directory for the captures [default: /var/lib/sysprof-rs for root, else
    /// ~/.local/state/sysprof-rs]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Interval that each capture covers
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_duration)]
    every: Duration,
    /// Maximum total size of the captures; the oldest are deleted first
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = parse_size)]
    max_size: u64,
    /// Delete captures older than this
    #[arg(long, value_name = "TIME", default_value = "14d", value_parser = parse_duration)]
    max_age: Duration,
    /// Attach this label to every sample; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(Name, Name)>,
    /// Write the agent's Prometheus metrics to this file [default: DIR/metrics.prom]
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
    /// Stop after this long, and send SIGTERM to the command if it is still running
    #[arg(short, long, value_name = "SECONDS", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Log only warnings
    #[arg(short, long)]
    quiet: bool,
    /// Command to profile. With another target, such as -a, recording lasts until the command exits
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// Push each capture to the server at this base URL
    // Validated later, because clap's error would echo any password in the URL.
    #[arg(long, value_name = "pyroscope=URL|otlp=URL", help_heading = "Server")]
    push: Option<String>,
    /// File of HTTP headers to send, one `Name: value` per line; SYSPROF_PUSH_HEADERS is read too
    #[arg(long, value_name = "FILE", requires = "push", help_heading = "Server")]
    push_headers: Option<PathBuf>,
    /// Timeout for each request; one that times out is retried later
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_duration, help_heading = "Server")]
    push_timeout: Duration,
    /// Skip line numbers and inlined functions for files with a larger .debug_info than this
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = parse_size, help_heading = "Symbols")]
    max_debug_info: u64,
    /// For benchmarks: replay this capture on --replay-cpus simulated CPUs instead of sampling
    #[arg(long, hide = true, requires = "replay_cpus")]
    replay: Option<PathBuf>,
    #[arg(long, hide = true, requires = "replay")]
    replay_cpus: Option<u16>,
    #[command(flatten)]
    target: TargetArgs,
}

impl Args {
    fn settings(&self) -> Result<Settings> {
        ensure!(
            self.every >= MIN_INTERVAL,
            "--every has to be at least {MIN_INTERVAL:?}"
        );
        let mut settings = self.target.settings()?;
        // A slow download would delay the captures. `report` and `view` can download later.
        settings.search.downloads.is_off = true;
        settings.search.max_debug_info = Some(self.max_debug_info);
        Ok(settings)
    }

    fn options(&self) -> Result<Options> {
        let mut labels = Labels::new();
        for (key, value) in &self.label {
            let is_new = labels.insert(key.clone(), value.clone()).is_none();
            ensure!(is_new, "--label gives {key} twice");
        }
        // Drop empty values, which `--label zone=$ZONE` produces if `ZONE` is unset.
        labels.retain(|_, value| !value.is_empty());
        Ok(Options {
            dir: self.dir.clone().map_or_else(default_dir, Ok)?,
            limits: Limits {
                bytes: self.max_size,
                age: self.max_age,
            },
            labels,
            server: self.push.as_ref().map(|it| self.server(it)).transpose()?,
            metrics: self.metrics.clone(),
            log: Log {
                is_quiet: self.quiet,
            },
        })
    }

    fn server(&self, push: &str) -> Result<Server> {
        let (protocol, url) = match push.split_once('=') {
            Some(("pyroscope", url)) => (Protocol::Pyroscope, url),
            Some(("otlp", url)) => (Protocol::Otlp, url),
            _ => bail!("--push takes pyroscope=URL or otlp=URL"),
        };
        Server::new(protocol, url, self.push_headers.clone(), self.push_timeout)
    }

    /// Returns the environment variables with push credentials, to hide from the profiled command.
    fn secret_vars(&self) -> Vec<&str> {
        let is_otlp = self.push.as_ref().is_some_and(|it| it.starts_with("otlp="));
        let otlp_var = is_otlp.then_some(OTLP_HEADERS_VARIABLE);
        [HEADERS_VARIABLE].into_iter().chain(otlp_var).collect()
    }

    fn replay(&self, settings: &Settings) -> Result<Option<Replay>> {
        let Some((path, cpus)) = self.replay.as_ref().zip(self.replay_cpus) else {
            return Ok(None);
        };
        let profile = formats::load(path, Detail::Timeline, &settings.search)?;
        Replay::new(&profile, cpus, settings.rate).map(Some)
    }
}

fn default_dir() -> Result<PathBuf> {
    if nix::unistd::geteuid().is_root() {
        return Ok("/var/lib/sysprof-rs".into());
    }
    let path = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|it| it.is_absolute())
    };
    let state = path("XDG_STATE_HOME").or_else(|| Some(path("HOME")?.join(".local/state")));
    Ok(state
        .context("HOME is not set: give --dir")?
        .join("sysprof-rs"))
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut settings = args.settings()?;
    let options = args.options()?;
    let (log, dir) = (options.log, options.dir.clone());
    let replay = args.replay(&settings)?;
    let child = prepare_command(
        &args.command,
        &args.target,
        &args.secret_vars(),
        &mut settings,
    )?;
    let mut supervisor = Supervisor::new(child, /* snapshots */ false, /* quiet */ true)?;
    let (target, rate) = (settings.target.clone(), settings.rate);
    // `cuts` is an iterator that yields the profile of each interval.
    let (mut collector, cuts) = Collector::continuous(settings, args.every);
    // Start sampling first, so that a permission error leaves no directory behind.
    match replay {
        Some(replay) => collector.start_replay(replay)?,
        None => collector.start()?,
    }
    let agent = Agent::start(options, cuts)?;
    log.info(&format!(
        "sampling {target} at {rate} Hz with the {} backend, into {}: a capture every {:?}",
        collector.source_info().backend,
        dir.display(),
        args.every
    ));
    let dir = dir.display();
    log.info(&format!(
        "`sysprof-rs report {dir} --by time` shows when CPU time was spent"
    ));
    if let Some(why) = &collector.source_info().fallback {
        log_fallback(log, why);
    }
    // Let the forked command `exec`. If that fails, `failure` is the exit code: 126 or 127.
    let failure = release_command(&mut supervisor, &args.command);
    let deadline = args.duration.map(|duration| Instant::now() + duration);
    let mut is_time_up = false;
    while failure.is_none() && !is_time_up && !agent.has_failed() && collector.is_running() {
        let next_check = Instant::now() + HEALTH_INTERVAL;
        let next = deadline.map_or(next_check, |deadline| deadline.min(next_check));
        if supervisor.next(&collector, &target, Some(next))? == WakeReason::End {
            break;
        }
        is_time_up = Some(next) == deadline;
    }
    collector.stop();
    let sent_sigterm = supervisor.end_child(is_time_up)?;
    let outcome = collector.finish().and_then(|_| agent.finish());
    // Wait for the command even after an error, so that it is not orphaned.
    let has_failed = outcome.inspect_err(super::print_error).is_err();
    let status = supervisor.wait_for_child(None)?.filter(|_| !sent_sigterm);
    Ok(failure.unwrap_or(exit_code(status, has_failed)))
}
