//! `sysprof-rs record`: samples a target into a file.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::destination::{DEFAULT_OUTPUT, Destination};
use super::input::with_downloads;
use super::page::PageArgs;
use super::sampling::{TargetArgs, aim_at_command};
use super::units::parse_seconds;
use super::watch::{News, Watch};
use crate::formats::Format::Svg;
use crate::profile::{Name, Profile};
use crate::record::runtimes::Launch;
use crate::record::source::{Backend, Runtimes, Settings};
use crate::record::{Collector, Keep};
use crate::sys::child::Child;
use crate::ui::export::Format;
use crate::ui::report::numbers::{counted, size};
use crate::ui::report::{Style, write_advice, write_hottest};

const HOTTEST: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The capture to write. An ending such as .html, .svg or .pprof asks for that format instead
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_OUTPUT)]
    output: PathBuf,
    /// Stop after this long; a command that still runs then gets SIGTERM
    #[arg(short, long, value_name = "SECONDS", value_parser = parse_seconds)]
    duration: Option<Duration>,
    /// Leave out this much at the start
    #[arg(long, value_name = "SECONDS", value_parser = parse_delay)]
    delay: Option<Duration>,
    /// Keep only the newest samples, in memory, and write them on SIGUSR1 and at the end
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    last: Option<Duration>,
    /// Print nothing but errors
    #[arg(short, long)]
    quiet: bool,
    /// The command to profile. Beside another target, it only sets how long to record
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    page: PageArgs,
    #[command(flatten)]
    target: TargetArgs,
}

fn parse_delay(text: &str) -> Result<Duration, String> {
    parse_seconds(text).or_else(|error| {
        if text == "0" {
            Ok(Duration::ZERO)
        } else {
            Err(error)
        }
    })
}

pub fn run(args: Args) -> Result<ExitCode> {
    let path = &args.output;
    ensure!(
        path != Path::new("-"),
        "the command may need standard output: give -o a file or a named pipe"
    );
    let mut settings = args.target.settings()?;
    let downloads = settings.search.downloads.clone();
    let (mut launch, child) = prepare_command(&args.command, &args.target, &mut settings)?;
    let mut destination = Destination::open(path, args.page.options(settings.search.clone()))?;
    let mut watch = Watch::new(child, args.last.is_some(), args.quiet)?;
    Watch::tell_of_ending(&destination.is_ending)?;
    let keep = match (args.last, destination.detail()) {
        (Some(window), _) => Keep::Last(window),
        (None, Some(detail)) => Keep::Memory(detail),
        (None, None) => Keep::Stream(Box::new(destination.stream()?)),
    };
    let is_stream = matches!(keep, Keep::Stream(_));
    let target = settings.target.clone();
    let delay = args.delay.unwrap_or_default();
    let mut collector = Collector::keeping(settings, keep, delay);
    collector.start()?;
    args.say(&greeting(&args, &collector));
    let command_pid = watch.child.as_ref().map(Child::pid);
    if let Some(failure) = release_command(&mut watch, &mut launch, &collector, &args.command) {
        return Ok(failure);
    }
    let deadline = args
        .duration
        .map(|duration| Instant::now() + delay + duration);
    let placed = if is_stream {
        destination.begin_stream()
    } else {
        Ok(())
    };
    let mut news = News::End;
    while placed.is_ok() {
        news = watch.next(&collector, &target, deadline)?;
        let Some(profile) = (news == News::Dump).then(|| collector.snapshot()).flatten() else {
            break;
        };
        match args.write(&mut destination, &profile) {
            Ok(path) => args.say(&written(&profile, &path)),
            Err(error) => super::print_error(&error),
        }
    }
    collector.stop();
    let was_running = watch
        .child
        .as_mut()
        .is_some_and(|child| matches!(child.try_wait(), Ok(None)));
    let is_ended_by_us = was_running && news == News::TimeUp;
    let end_command = || {
        if let Some(child) = watch.child.as_ref().filter(|_| is_ended_by_us) {
            child.signal(Signal::SIGTERM);
        }
    };
    if !launch.rewrites_map_at_exit() {
        end_command();
    }
    let finish = || {
        placed?;
        // From here on a signal gives up only the downloads: the capture is still written.
        Watch::tell_of_ending(&downloads.is_interrupted)?;
        let profile = with_downloads("Reading names", &downloads, || collector.finish())
            .with_context(|| {
                format!(
                    "cannot write {}; what it holds so far can be read",
                    path.display()
                )
            })?;
        let path = if is_stream {
            path.clone()
        } else {
            args.write(&mut destination, &profile)?
        };
        anyhow::Ok((profile, path))
    };
    // The command may go on for long, and the user should not have to wait for bad news.
    let profile = finish().inspect_err(super::print_error);
    if launch.rewrites_map_at_exit() {
        end_command();
    }
    let status = watch.wait_for_child()?.filter(|_| !is_ended_by_us);
    if let Some(pid) = command_pid {
        launch.remove_maps(pid, profile.as_ref().ok().map(|(profile, _)| profile));
    }
    let Ok((profile, path)) = profile else {
        return Ok(ExitCode::FAILURE);
    };
    if !args.quiet {
        // A closed standard error must not change the command's status.
        let _ = summarize(&profile, &path);
    }
    Ok(status.map_or(ExitCode::SUCCESS, exit_code))
}

/// Starts the command, if there is one, and holds it before its `exec`. It becomes the target
/// unless a flag names one.
pub fn prepare_command(
    command: &[OsString],
    target: &TargetArgs,
    settings: &mut Settings,
) -> Result<(Launch, Option<Child>)> {
    // Beside another target, the command only sets how long to record.
    let runtimes = match target.target() {
        None => settings.runtimes,
        Some(_) => Runtimes::Off,
    };
    let launch = Launch::new(command, runtimes);
    let prepare = || Child::prepare_with(&launch.command, None, launch.variable_for_perf());
    let child = (!command.is_empty()).then(prepare);
    let child = child.transpose().context("cannot start a process")?;
    if let Some(child) = child.as_ref().filter(|_| target.target().is_none()) {
        aim_at_command(settings, child.pid(), command);
    }
    Ok((launch, child))
}

/// Lets that command run. If it cannot, this says why and gives the status that a shell would.
pub fn release_command(
    watch: &mut Watch,
    launch: &mut Launch,
    collector: &Collector,
    command: &[OsString],
) -> Option<ExitCode> {
    let child = watch.child.as_mut()?;
    if collector.facts().backend == Backend::Perf && launch.variable_for_perf().is_some() {
        child.set_variable();
        launch.note_variable();
    }
    let error = child.release().err()?;
    let name = Name::new(command[0].as_encoded_bytes());
    eprintln!("sysprof-rs: cannot run {name}: {error}");
    Some(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
        127
    } else {
        126
    }))
}

impl Args {
    /// Returns where the profile went.
    fn write(&self, destination: &mut Destination, profile: &Profile) -> Result<PathBuf> {
        let written = destination.write(profile)?;
        if let Some(remark) = &written.remark {
            self.say(remark);
        }
        Ok(written.path)
    }

    fn say(&self, text: &str) {
        if !self.quiet {
            let _ = writeln!(io::stderr(), "sysprof-rs: {}", Name::new(text));
        }
    }
}

pub fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    ExitCode::from(code.unwrap_or(1) as u8)
}

fn greeting(args: &Args, collector: &Collector) -> String {
    let facts = collector.facts();
    let mut text = format!("recording with the {} backend", facts.backend);
    if let Some(why) = &facts.fallback {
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

fn written(profile: &Profile, path: &Path) -> String {
    let count = counted(profile.sample_count(), "sample");
    let file = fs::metadata(path).ok().filter(|file| file.is_file());
    let size = file
        .map(|file| format!(" ({})", size(file.len())))
        .unwrap_or_default();
    format!("wrote {count} to {}{size}", path.display())
}

fn summarize(profile: &Profile, path: &Path) -> Result<()> {
    let mut text = Vec::new();
    writeln!(text, "sysprof-rs: {}", Name::new(written(profile, path)))?;
    if profile.samples.is_empty() {
        write_advice(profile, &mut text)?;
    } else {
        writeln!(text)?;
        write_hottest(profile, HOTTEST, Style::of(&io::stderr()), &mut text)?;
        let word = Name::new(path.as_os_str().as_encoded_bytes());
        let is_plain = word
            .chars()
            .all(|c| c.is_alphanumeric() || "/._-+".contains(c));
        let word = if is_plain {
            word.to_string()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        };
        match Format::of_path(path) {
            None => writeln!(
                text,
                "Next: sysprof-rs report {word}, or sysprof-rs view {word}"
            )?,
            Some(Format::Html | Format::Foreign(Svg)) => {
                writeln!(text, "Next: open {word} in a browser")?
            }
            Some(_) => {}
        }
    }
    Ok(io::stderr().write_all(&text)?)
}
