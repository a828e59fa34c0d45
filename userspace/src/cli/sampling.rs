//! Target, event and unwinding flags, shared by all subcommands that record.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;

use super::input::{SymbolArgs, parse_cpus};
use crate::analysis::WALL;
use crate::profile::Name;
use crate::record::host::procfs;
use crate::record::settings::{
    Backend, DEFAULT_RATE, EventSpec, MIN_STACK_BYTES, Runtimes, Settings, Target, Unwind,
};

#[derive(Args)]
#[command(next_help_heading = "Target")]
pub struct TargetArgs {
    /// Profile system-wide: all processes and the kernel [default if there is no command]
    #[arg(short, long, group = "target")]
    all: bool,
    /// Profile these running processes, by PID or name, and any children they start
    #[arg(
        short,
        long,
        group = "target",
        value_name = "PID,..",
        value_delimiter = ',',
        value_parser = parse_processes
    )]
    pid: Vec<Pids>,
    /// With -p, also profile children that are already running
    #[arg(long, requires = "pid", conflicts_with_all = ["all", "tid", "cgroup"])]
    children: bool,
    /// Profile only these running threads
    #[arg(
        short,
        long,
        group = "target",
        value_name = "TID,..",
        value_delimiter = ','
    )]
    tid: Vec<u32>,
    /// Profile a cgroup and its descendants, given as a directory or as in /proc/PID/cgroup
    #[arg(long, group = "target", value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// Sample only on these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "LIST", value_delimiter = ',', value_parser = parse_cpus)]
    cpu: Vec<(u16, u16)>,
    /// Do not save command lines, even in the capture file (which only its owner can read)
    #[arg(long)]
    no_command_lines: bool,
    /// Sampling backend
    #[arg(short, long, value_enum, default_value_t, help_heading = "Sampling")]
    backend: Backend,
    /// Event to sample: cpu, disk, off-cpu, wall (cpu and off-cpu) or a perf event; may be repeated
    #[arg(
        short,
        long,
        value_name = "EVENT",
        value_delimiter = ',',
        default_value = "cpu",
        value_parser = parse_events,
        help_heading = "Sampling"
    )]
    event: Vec<Events>,
    /// Sampling period for perf events: take one sample per PERIOD occurrences instead of using -F
    #[arg(short = 'c', long, value_name = "PERIOD", help_heading = "Sampling")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1 << 48))]
    count: Option<u64>,
    /// Schedule the events on the PMU as one group (perf backend only)
    #[arg(long, help_heading = "Sampling")]
    group: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
}

/// The PIDs that one `-p` value matches.
type Pids = Vec<u32>;
/// The events that one `-e` value expands to.
type Events = Vec<EventSpec>;

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// Sampling frequency, in samples per second per CPU
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = DEFAULT_RATE)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    frequency: u32,
    /// Stack unwinding method
    #[arg(long, value_enum, default_value_t)]
    unwind: Unwind,
    /// Whether to read interpreter stacks (Python). Perf maps and jitdump files are always read
    #[arg(long, value_enum, default_value_t)]
    runtimes: Runtimes,
    /// Maximum size of the user stack copy per sample, such as 32k [default: 128k; 64k with perf]
    #[arg(long, value_name = "BYTES", value_parser = parse_stack_size)]
    stack_size: Option<u32>,
    #[command(flatten)]
    symbols: SymbolArgs,
}

impl SamplingArgs {
    pub fn settings(&self, target: Target) -> Result<Settings> {
        let mut settings = Settings::new(target).rate(self.frequency);
        settings.unwind = self.unwind.or_fallback();
        settings.runtimes = self.runtimes;
        settings.stack_bytes = self.stack_size;
        settings.search = self.symbols.search()?;
        Ok(settings)
    }
}

impl TargetArgs {
    pub fn target(&self) -> Option<Target> {
        (self.all.then_some(Target::System))
            .or((!self.pid.is_empty()).then(|| Target::Processes(self.pid.concat())))
            .or((!self.tid.is_empty()).then(|| Target::Threads(self.tid.clone())))
            .or(self.cgroup.clone().map(Target::Cgroup))
    }

    pub fn settings(&self) -> Result<Settings> {
        let mut settings = self
            .sampling
            .settings(self.target().unwrap_or(Target::System))?;
        settings.events = distinct(&self.event.concat())?;
        ensure!(
            self.count.is_none() || settings.events.iter().any(EventSpec::takes_period),
            "-c is for perf's events, such as `-e page-faults`; -F sets the rate of cpu"
        );
        settings.cpus = self.cpu.iter().flat_map(|&(from, to)| from..=to).collect();
        settings.period = self.count;
        settings.grouped = self.group;
        settings.with_children = self.children;
        settings.with_command_lines = !self.no_command_lines;
        Ok(settings.backend(self.backend))
    }
}

/// Sets the target to a forked command that has not called `exec` yet.
pub fn set_command(settings: &mut Settings, pid: u32, command: &[OsString]) {
    let name = Path::new(&command[0])
        .file_name()
        .unwrap_or_default()
        .as_encoded_bytes();
    settings.target = Target::Processes(vec![pid]);
    settings.launched_command = Some(Name::new(&name[..name.len().min(procfs::MAX_COMM_BYTES)]));
    let shown = if settings.with_command_lines {
        command
    } else {
        &command[..1]
    };
    settings.title = Some(Name::new(shown.join(" ".as_ref()).as_encoded_bytes()));
}

fn parse_processes(text: &str) -> Result<Pids, String> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        let pid = text
            .parse()
            .map_err(|_| "expected a PID or a process name")?;
        return Ok(vec![pid]);
    }
    let pids = procfs::processes_named(text);
    if pids.is_empty() {
        return Err("no running process has this name; `ps -e` lists them".into());
    }
    Ok(pids)
}

pub fn parse_events(text: &str) -> Result<Events, String> {
    let names: &[&str] = match text {
        WALL => &["cpu", "off-cpu"],
        _ => std::slice::from_ref(&text),
    };
    names.iter().map(|name| name.parse()).collect()
}

pub fn distinct(events: &[EventSpec]) -> Result<Vec<EventSpec>> {
    let is_first = |&(index, event): &(usize, &EventSpec)| !events[..index].contains(event);
    let firsts = events.iter().enumerate().filter(is_first);
    let events: Vec<_> = firsts.map(|(_, event)| event.clone()).collect();
    ensure!(
        events.len() <= 32,
        "at most 32 events can be recorded together"
    );
    Ok(events)
}

fn parse_stack_size(text: &str) -> Result<u32, String> {
    let bytes = super::units::parse_size(text)
        .ok()
        .and_then(|it| it.try_into().ok());
    (bytes.filter(|bytes| (MIN_STACK_BYTES..=sysprof_abi::MAX_STACK_BYTES).contains(bytes)))
        .ok_or_else(|| "expected from 256 bytes to 256k".into())
}
