//! `sysprof-rs agent`: samples all the time, into a folder of cuts and to a server.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::input::parse_label;
use super::record::{exit_code, prepare_command, release_command};
use super::sampling::TargetArgs;
use super::units::{parse_seconds, parse_size};
use super::watch::{News, Watch};
use crate::agent::{
    Agent, HEADERS_VARIABLE, Limits, Log, OTLP_HEADERS_VARIABLE, Options, Protocol, Server,
    log_fallback,
};
use crate::formats;
use crate::profile::{Detail, Labels, Name};
use crate::record::source::Settings;
use crate::record::{Collector, Replay};

/// A prime, so as not to keep step with work that repeats at a round rate.
const RATE: &str = "19";
const MIN_EVERY: Duration = Duration::from_millis(50);
/// How often the agent's threads are looked at.
const CHECK: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(mut_arg("frequency", |arg| arg.default_value(RATE)))]
#[command(mut_arg("no_debuginfod", |arg| arg.hide(true)))]
pub struct Args {
    /// The folder of the cuts [default: /var/lib/sysprof-rs for root, else ~/.local/state/sysprof-rs]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// The length of a cut
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    every: Duration,
    /// Remove the oldest cuts to keep them all within this size
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = parse_size)]
    max_size: u64,
    /// Remove the cuts that are older than this
    #[arg(long, value_name = "TIME", default_value = "14d", value_parser = parse_seconds)]
    max_age: Duration,
    /// Give every sample this label; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(Name, Name)>,
    /// Write the agent's own counts here, for Prometheus [default: metrics.prom in the folder]
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
    /// Stop after this long; a command that still runs then gets SIGTERM
    #[arg(short, long, value_name = "SECONDS", value_parser = parse_seconds)]
    duration: Option<Duration>,
    /// Log nothing but warnings
    #[arg(short, long)]
    quiet: bool,
    /// The command to profile. Beside another target, it only sets how long to record
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// Send each cut to this server, given by its root URL
    // It is checked later, since an error of clap's would repeat a password in it.
    #[arg(long, value_name = "pyroscope=URL|otlp=URL", help_heading = "Server")]
    push: Option<String>,
    /// Send the headers in this file, a `Name: value` on each line, and those in SYSPROF_PUSH_HEADERS
    #[arg(long, value_name = "FILE", requires = "push", help_heading = "Server")]
    push_headers: Option<PathBuf>,
    /// Give up on a request after this long, and try again later
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds, help_heading = "Server")]
    push_timeout: Duration,
    /// Read no lines or inlined functions from a file whose .debug_info is larger than this
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = parse_size, help_heading = "Names")]
    max_debug_info: u64,
    /// For benchmarks: sample nothing, and play this capture's stacks on --replay-cpus busy CPUs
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
            self.every >= MIN_EVERY,
            "--every has to be at least {MIN_EVERY:?}"
        );
        let mut settings = self.target.settings()?;
        // A slow download would hold up the cuts. Whoever reads them gets the debug files.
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
        // A settings file may say `zone=$ZONE`, with nothing in that.
        labels.retain(|_, value| !value.is_empty());
        Ok(Options {
            folder: self.dir.clone().map_or_else(default_folder, Ok)?,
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

    /// The variables that hold our credentials, which are not the command's business.
    fn credentials(&self) -> Vec<&str> {
        let is_otlp = self.push.as_ref().is_some_and(|it| it.starts_with("otlp="));
        let of_otlp = is_otlp.then_some(OTLP_HEADERS_VARIABLE);
        [HEADERS_VARIABLE].into_iter().chain(of_otlp).collect()
    }

    fn replay(&self, settings: &Settings) -> Result<Option<Replay>> {
        let Some((path, cpus)) = self.replay.as_ref().zip(self.replay_cpus) else {
            return Ok(None);
        };
        let profile = formats::load(path, Detail::Timeline, &settings.search)?;
        Replay::new(&profile, cpus, settings.rate).map(Some)
    }
}

fn default_folder() -> Result<PathBuf> {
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
    let (log, folder) = (options.log, options.folder.clone());
    let replay = args.replay(&settings)?;
    let child = prepare_command(
        &args.command,
        &args.target,
        &args.credentials(),
        &mut settings,
    )?;
    let mut watch = Watch::new(child, false, true)?;
    let (target, rate) = (settings.target.clone(), settings.rate);
    let (mut collector, cuts) = Collector::cutting(settings, args.every);
    // First, so that an agent which may not sample leaves no folder behind.
    match replay {
        Some(replay) => collector.start_replay(replay)?,
        None => collector.start()?,
    }
    let agent = Agent::start(options, cuts)?;
    log.info(&format!(
        "sampling {target} at {rate} Hz with the {} backend, into {}: a cut every {:?}",
        collector.facts().backend,
        folder.display(),
        args.every
    ));
    if let Some(why) = &collector.facts().fallback {
        log_fallback(log, why);
    }
    let failure = release_command(&mut watch, &args.command);
    let deadline = args.duration.map(|duration| Instant::now() + duration);
    let mut is_time_up = false;
    while failure.is_none() && !is_time_up && !agent.has_failed() && collector.is_running() {
        let check = Instant::now() + CHECK;
        let next = deadline.map_or(check, |deadline| deadline.min(check));
        if watch.next(&collector, &target, Some(next))? == News::End {
            break;
        }
        is_time_up = Some(next) == deadline;
    }
    collector.stop();
    let is_ended_by_us = watch.end_child(is_time_up)?;
    let outcome = collector.finish().and_then(|_| agent.finish());
    // Whatever has failed, the command is not left behind.
    let has_failed = outcome.inspect_err(super::print_error).is_err();
    let status = watch.wait_for_child(None)?.filter(|_| !is_ended_by_us);
    Ok(failure.unwrap_or(exit_code(status, has_failed)))
}
