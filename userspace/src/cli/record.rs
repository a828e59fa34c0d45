//! `sysprof-rs record`: profiles a command, processes or the whole system into a file.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::destination::{Destination, Written};
use super::export_args::ExportArgs;
use super::input::{DEFAULT_FILE, with_downloads};
use super::sampling::{TargetArgs, set_command};
use super::supervisor::{Supervisor, WakeReason};
use super::units::parse_duration;
use crate::formats::Format::Svg;
use crate::profile::{EventKind, Name, Profile};
use crate::record::settings::Settings;
use crate::record::{Collector, SinkKind};
use crate::sys::child::Child;
use crate::sys::stderr;
use crate::ui::export::Format;
use crate::ui::report::numbers::{pluralize, size};
use crate::ui::report::{Style, write_advice, write_hottest};

const SUMMARY_ROWS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Output file: a capture, unless an extension such as .html, .svg or .pprof selects a format
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_FILE)]
    output: PathBuf,
    /// Stop after this long, and send SIGTERM to the command if it is still running
    #[arg(short, long, value_name = "SECONDS", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Discard the samples from this initial part of the run
    #[arg(long, value_name = "SECONDS", value_parser = parse_delay)]
    delay: Option<Duration>,
    /// Keep only the last SECONDS of samples, in memory; write them on SIGUSR1 and at exit
    #[arg(long, value_name = "SECONDS", value_parser = parse_duration)]
    last: Option<Duration>,
    /// Print only errors
    #[arg(short, long)]
    quiet: bool,
    /// Command to profile. With another target, such as -a, recording lasts until the command exits
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    target: TargetArgs,
}

fn parse_delay(text: &str) -> Result<Duration, String> {
    match text {
        "0" => Ok(Duration::ZERO),
        _ => parse_duration(text),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let path = &args.output;
    ensure!(
        path != Path::new("-"),
        "the command may need standard output: give -o a file or a named pipe"
    );
    let mut settings = args.target.settings()?;
    let downloads = settings.search.downloads.clone();
    let child = prepare_command(&args.command, &args.target, &[], &mut settings)?;
    let mut destination = Destination::open(path, args.export.options(settings.search.clone()))?;
    let mut supervisor = Supervisor::new(child, args.last.is_some(), args.quiet)?;
    Supervisor::set_on_stop_signal(&destination.is_stopping)?;
    // A recording with no command or duration stops once a write error has moved its output to a
    // fallback file. Otherwise it would fill one filesystem after another.
    if args.command.is_empty() && args.duration.is_none() {
        supervisor.stop = destination.has_moved.clone();
    }
    let sink = match (args.last, destination.detail()) {
        (Some(window), _) => SinkKind::Window(window),
        (None, Some(detail)) => SinkKind::Memory(detail),
        (None, None) => SinkKind::Stream(destination.stream()?),
    };
    let is_stream = matches!(sink, SinkKind::Stream(_));
    let target = settings.target.clone();
    let delay = args.delay.unwrap_or_default();
    let mut collector = Collector::with_sink(settings, sink, delay);
    collector.start()?;
    args.print_status(&start_message(&args, &collector));
    if let Some(failure) = release_command(&mut supervisor, &args.command) {
        return Ok(failure);
    }
    let deadline = args
        .duration
        .map(|duration| Instant::now() + delay + duration);
    if is_stream {
        destination.begin_stream();
    }
    let mut reason = supervisor.next(&collector, &target, deadline)?;
    while let Some(mut profile) = (reason == WakeReason::Snapshot)
        .then(|| collector.snapshot())
        .flatten()
    {
        match args.write(&mut destination, &mut profile) {
            Ok(it) => args.print_status(&end_message(&profile, &it.path)),
            Err(error) => super::print_error(&error),
        }
        reason = supervisor.next(&collector, &target, deadline)?;
    }
    collector.stop();
    let sent_sigterm = supervisor.end_child(reason == WakeReason::TimeUp)?;
    let finish = || {
        // From here on, a signal cancels only debuginfod downloads. The capture is still written.
        Supervisor::set_on_stop_signal(&downloads.is_interrupted)?;
        let mut finished = with_downloads("Symbolizing", &downloads, || collector.finish())?;
        let written = if is_stream {
            destination.end_stream(&mut finished)?
        } else {
            args.write(&mut destination, &mut finished.profile)?
        };
        anyhow::Ok((finished.profile, written.path))
    };
    // Print errors before waiting for the command, which may run for a long time.
    let outcome = finish().inspect_err(super::print_error);
    let status = supervisor.wait_for_child(None)?.filter(|_| !sent_sigterm);
    if let Some((profile, path)) = outcome.as_ref().ok().filter(|_| !args.quiet) {
        // A closed stderr must not change the exit status.
        let _ = summarize(profile, path);
    }
    let is_at_path = outcome.is_ok_and(|(_, written)| written == *path);
    Ok(exit_code(status, !is_at_path))
}

/// Forks the command, if any, and pauses it before `exec`. It becomes the target unless a flag
/// selects one. `hidden_vars` are removed from its environment.
pub fn prepare_command(
    command: &[OsString],
    target: &TargetArgs,
    hidden_vars: &[&str],
    settings: &mut Settings,
) -> Result<Option<Child>> {
    let child = (!command.is_empty()).then(|| Child::prepare(command, [None; 3], hidden_vars));
    let child = child.transpose().context("cannot start a process")?;
    if let Some(child) = child.as_ref().filter(|_| target.target().is_none()) {
        set_command(settings, child.pid(), command);
    }
    Ok(child)
}

/// Lets the command `exec`. On failure, prints the error and returns 126 or 127, like a shell.
pub fn release_command(supervisor: &mut Supervisor, command: &[OsString]) -> Option<ExitCode> {
    let error = supervisor.child.as_mut()?.release().err()?;
    let name = Name::new(command[0].as_encoded_bytes());
    stderr::print(format!("cannot run {name}: {error}"));
    let is_missing = error.kind() == io::ErrorKind::NotFound;
    Some(ExitCode::from(if is_missing { 127 } else { 126 }))
}

impl Args {
    fn write(&self, destination: &mut Destination, profile: &mut Profile) -> Result<Written> {
        if destination.detail().is_some() {
            self.export.redact(profile);
        }
        let written = destination.write(profile)?;
        if let Some(remark) = &written.note {
            self.print_status(remark);
        }
        Ok(written)
    }

    fn print_status(&self, text: &str) {
        if !self.quiet {
            stderr::print(Name::new(text));
        }
    }
}

/// Returns the command's exit status if it failed, otherwise sysprof-rs's own.
pub fn exit_code(command: Option<ExitStatus>, has_failed: bool) -> ExitCode {
    let Some(status) = command.filter(|status| !status.success()) else {
        return ExitCode::from(u8::from(has_failed));
    };
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    ExitCode::from(code.unwrap_or(1) as u8)
}

fn start_message(args: &Args, collector: &Collector) -> String {
    let source = collector.source_info();
    let mut text = format!("recording with the {} backend", source.backend);
    if let Some(why) = &source.fallback {
        text += &format!(" ({})", why.split(':').next().unwrap_or(why));
    }
    if args.command.is_empty() && args.duration.is_none() {
        text += "; Ctrl-C ends it";
    }
    if args.last.is_some() {
        text += &format!(
            "; `kill -USR1 {}` saves the newest samples",
            std::process::id()
        );
    }
    text
}

fn end_message(profile: &Profile, path: &Path) -> String {
    let count = pluralize(profile.sample_count(), "sample");
    let file = fs::metadata(path).ok().filter(|file| file.is_file());
    let size = file
        .map(|file| format!(" ({})", size(file.len())))
        .unwrap_or_default();
    format!("wrote {count} to {}{size}", path.display())
}

fn summarize(profile: &Profile, path: &Path) -> Result<()> {
    let mut text = Vec::new();
    writeln!(
        text,
        "sysprof-rs: {}",
        Name::new(end_message(profile, path))
    )?;
    if profile.samples.is_empty() {
        write_advice(profile, &mut text)?;
    } else {
        writeln!(text)?;
        write_hottest(profile, SUMMARY_ROWS, Style::of(&io::stderr()), &mut text)?;
        let shell_arg = Name::new(path.as_os_str().as_encoded_bytes());
        let is_plain = shell_arg
            .chars()
            .all(|c| c.is_alphanumeric() || "/._-+".contains(c));
        let shell_arg = if is_plain {
            shell_arg.to_string()
        } else {
            format!("'{}'", shell_arg.replace('\'', r"'\''"))
        };
        match Format::of_path(path) {
            None if profile.info.events.iter().any(EventKind::is_interval) => {
                writeln!(text, "Next: sysprof-rs report -f waits {shell_arg}")?
            }
            None => writeln!(
                text,
                "Next: sysprof-rs report {shell_arg}, or sysprof-rs view {shell_arg}"
            )?,
            Some(Format::Html | Format::External(Svg)) => {
                writeln!(text, "Next: open {shell_arg} in a browser")?
            }
            Some(_) => {}
        }
    }
    Ok(io::stderr().write_all(&text)?)
}
