//! Filter flags and profile loading, shared by all subcommands that read a profile.

use std::io::{self, IsTerminal};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use regex_lite::Regex;

use super::clock_time::parse_clock_time;
use crate::analysis::{CpuMode, Filter, LabelFilter};
use crate::code::symbols::{self, Downloads, SearchOptions, Symbolizer};
use crate::formats::{self, TimeRange};
use crate::profile::{Detail, Name, Profile};
use crate::sys::{output, stderr};

pub const DEFAULT_FILE: &str = "profile.sysprof";

#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub struct InputArgs {
    /// Event to show [default: the first with samples, or `wall` if cpu and off-cpu were recorded]
    #[arg(short, long)]
    event: Option<String>,
    /// Only these processes, by name or PID
    #[arg(
        short,
        long,
        visible_alias = "pid",
        value_name = "NAME|PID,..",
        value_delimiter = ','
    )]
    process: Vec<String>,
    /// Only these threads, by name or TID
    #[arg(
        short,
        long,
        visible_alias = "tid",
        value_name = "NAME|TID,..",
        value_delimiter = ','
    )]
    thread: Vec<String>,
    /// Only these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "LIST", value_delimiter = ',', value_parser = parse_cpus)]
    cpu: Vec<(u16, u16)>,
    /// Only processes in these cgroups or their descendants
    #[arg(long, value_name = "PATH", value_parser = NonEmptyStringValueParser::new())]
    cgroup: Vec<String>,
    /// Only these systemd units
    #[arg(long, value_name = "NAME,..", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    unit: Vec<String>,
    /// Only these containers, by ID prefix
    #[arg(long, value_name = "ID,..", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    container: Vec<String>,
    /// Only these hosts
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    host: Vec<String>,
    /// Only samples with this label (see `agent --label`); may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(Name, Name)>,
    /// Only samples since this time: 03:10, '2026-05-04 03:10', or an age such as 15m or 7d
    #[arg(long, value_name = "TIME", value_parser = parse_clock_time, allow_hyphen_values = true)]
    since: Option<u64>,
    /// Only samples before this wall-clock time
    #[arg(long, value_name = "TIME", value_parser = parse_clock_time, allow_hyphen_values = true)]
    until: Option<u64>,
    /// Only this time range, in seconds from the start of the recording: 1.5..3, 2.. or ..500ms
    #[arg(long, value_name = "FROM..TO", value_parser = parse_offset_range)]
    time: Option<Range<u64>>,
    /// Only stacks that contain a matching function
    #[arg(long, value_name = "REGEX")]
    focus: Option<Regex>,
    /// Exclude stacks that contain a matching function
    #[arg(long, value_name = "REGEX")]
    ignore: Option<Regex>,
    /// Remove matching functions from stacks, and charge their time to their callers
    #[arg(long, value_name = "REGEX")]
    hide: Option<Regex>,
    /// Show only your own functions, and charge them the time of the libraries that they call
    #[arg(long)]
    mine: bool,
    /// Only samples taken in the kernel
    #[arg(long, visible_alias = "kernel-only", conflicts_with = "user")]
    kernel: bool,
    /// Only samples taken in user code; off-CPU stacks are kept without their kernel frames
    #[arg(long, visible_alias = "user-only")]
    user: bool,
    /// Charge inlined functions to the function they were inlined into
    #[arg(long)]
    no_inline: bool,
    /// Show the Python interpreter's native frames, which are hidden by default
    #[arg(long)]
    interpreter: bool,
    /// Show C++ and Rust symbols with their template arguments and parameters
    #[arg(long, help_heading = "Symbols")]
    full_names: bool,
    #[command(flatten)]
    symbols: SymbolArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Symbols")]
pub struct SymbolArgs {
    /// Additional directory to search for debug files; may be repeated
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    /// Read kernel symbols and line numbers from this file instead of /proc/kallsyms
    #[arg(long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    /// Do not download debug files, even if DEBUGINFOD_URLS is set
    #[arg(long)]
    no_debuginfod: bool,
}

impl SymbolArgs {
    pub fn search(&self) -> Result<SearchOptions> {
        for dir in &self.debug_dir {
            ensure!(
                dir.is_dir(),
                "--debug-dir: {} is not a directory",
                dir.display()
            );
        }
        if let Some(file) = &self.vmlinux {
            ensure!(
                file.is_file(),
                "--vmlinux: {} is not a file",
                file.display()
            );
        }
        Ok(SearchOptions {
            debug_dirs: self.debug_dir.clone(),
            vmlinux: self.vmlinux.clone(),
            downloads: Downloads::new(self.no_debuginfod),
            max_debug_info: None,
        })
    }
}

impl InputArgs {
    pub fn filter(&self) -> Filter {
        let mode = [(self.kernel, CpuMode::Kernel), (self.user, CpuMode::User)];
        Filter {
            event: self.event.clone(),
            processes: self.process.clone(),
            threads: self.thread.clone(),
            cpus: self.cpu.iter().flat_map(|&(from, to)| from..=to).collect(),
            labels: LabelFilter {
                hosts: self.host.clone(),
                cgroups: self.cgroup.clone(),
                units: self.unit.clone(),
                containers: self.container.clone(),
                labels: self.label.clone(),
            },
            time: self.time.clone(),
            focus: self.focus.clone(),
            ignore: self.ignore.clone(),
            hide: self.hide.clone(),
            mine: self.mine,
            cpu_mode: mode.iter().find(|(set, _)| *set).map(|&(_, mode)| mode),
            no_inline: self.no_inline,
            show_interpreter: self.interpreter,
            full_names: self.full_names,
        }
    }

    pub fn search(&self) -> Result<SearchOptions> {
        self.symbols.search()
    }

    pub fn time_range(&self) -> TimeRange {
        TimeRange {
            since: self.since,
            until: self.until,
        }
    }

    /// Loads and merges profiles. Loads [`DEFAULT_FILE`] if `paths` is empty.
    pub fn load_all(&self, paths: &[PathBuf], detail: Detail) -> Result<Profile> {
        if paths.is_empty() {
            ensure!(
                Path::new(DEFAULT_FILE).exists(),
                "there is no {DEFAULT_FILE} here: name a profile, or make one with `sysprof-rs record`"
            );
            return self.load(Path::new(DEFAULT_FILE), self.time_range(), detail);
        }
        if is_series(paths, self.time_range()) {
            return self.load_symbolized(paths, self.time_range(), detail);
        }
        let profiles = paths
            .iter()
            .map(|it| self.load(it, self.time_range(), detail));
        formats::merge(profiles.collect::<Result<_>>()?)
    }

    /// Loads a file or directory with at least `detail`, or more if the filters need it.
    pub fn load(&self, path: &Path, time_range: TimeRange, detail: Detail) -> Result<Profile> {
        self.load_symbolized(&[path.into()], time_range, detail)
    }

    /// Loads and symbolizes a profile. `paths` must be a single file unless [`is_series`] is true.
    fn load_symbolized(
        &self,
        paths: &[PathBuf],
        time_range: TimeRange,
        detail: Detail,
    ) -> Result<Profile> {
        ensure!(
            (time_range.since.zip(time_range.until)).is_none_or(|(since, until)| since < until),
            "the time range {time_range} ends before it begins"
        );
        let detail = self.time.as_ref().map_or(detail, |_| Detail::Timeline);
        let search = self.search()?;
        let mut profile = with_downloads("Reading the profile", &search.downloads, || {
            if is_series(paths, time_range) {
                formats::load_merged(paths, time_range, detail, &search)
            } else {
                formats::load(&paths[0], detail, &search)
            }
        })?;
        // Decide by the boot ID whether the profile was recorded on this machine. Anyone can forge
        // a hostname, but nobody can guess the boot ID.
        let boot_id = &profile.info.boot_id;
        profile.info.is_trusted = !boot_id.is_empty()
            && *boot_id == symbols::boot_id()
            && paths.iter().all(|path| output::is_owned_by_user(path));
        if let [path] = paths
            && let Some(name) = path.file_name().filter(|&it| it != "-")
        {
            profile.info.file_name = Name::new(name.as_encoded_bytes());
        }
        let symbolizer = Symbolizer::new(search.clone());
        with_downloads("Symbolizing", &search.downloads, || {
            symbolizer.resymbolize(&mut profile)
        });
        if !profile.info.incomplete.is_empty() {
            stderr::print(format!("warning: {}", profile.info.incomplete));
        }
        Ok(profile)
    }
}

/// Returns whether the inputs are a time series, such as an agent's directory, whose recordings are
/// merged by wall-clock time.
fn is_series(paths: &[PathBuf], time_range: TimeRange) -> bool {
    !time_range.is_unbounded() || paths.iter().any(|path| path.is_dir())
}

/// Runs `work`, showing a progress line on the terminal if it is slow.
pub fn with_progress<T>(activity: &str, work: impl FnOnce() -> T) -> T {
    with_downloads(activity, &Downloads::new(true), work)
}

/// Like [`with_progress`], but also shows debuginfod downloads.
pub fn with_downloads<T>(activity: &str, downloads: &Downloads, work: impl FnOnce() -> T) -> T {
    let is_requested = downloads.is_enabled() && std::env::var_os("DEBUGINFOD_PROGRESS").is_some();
    if !io::stderr().is_terminal() && !is_requested {
        return work();
    }
    let (done, waiting) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let start = Instant::now();
            let mut width = 0;
            let tick = Duration::from_millis(500);
            while waiting.recv_timeout(tick) == Err(RecvTimeoutError::Timeout) {
                let mut line = format!("{activity}... {:.1} s", start.elapsed().as_secs_f32());
                if let (running @ 1.., bytes) = downloads.progress() {
                    let megabytes = bytes as f64 / 1e6;
                    line += &format!(", downloading debug files: {running} now, {megabytes:.1} MB");
                }
                width = width.max(line.len());
                stderr::write(format!("\r{line:width$}"));
            }
            if width > 0 {
                stderr::write(format!("\r{:width$}\r", ""));
            }
        });
        let _done = done;
        work()
    })
}

/// Parses `KEY=VALUE`, accepting only keys that every profile server allows. Servers reserve the
/// `__` prefix.
pub fn parse_label(text: &str) -> Result<(Name, Name), String> {
    let (key, value) = text
        .split_once('=')
        .ok_or("expected KEY=VALUE, such as env=prod")?;
    let is_valid = key.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && key
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        && !key.starts_with("__");
    if !is_valid {
        return Err(
            "a key has letters, digits and `_.-`, and begins with a letter or one `_`".into(),
        );
    }
    Ok((Name::new(key), Name::new(value)))
}

pub fn parse_percent(text: &str) -> Result<f64, String> {
    (text.trim_end_matches('%').parse().ok())
        .filter(|share| (0.0..=100.0).contains(share))
        .ok_or_else(|| "expected a number from 0 to 100".into())
}

pub fn parse_cpus(text: &str) -> Result<(u16, u16), String> {
    let (from, to) = text.split_once('-').unwrap_or((text, text));
    (from.parse().ok().zip(to.parse().ok()))
        .filter(|(from, to)| from <= to)
        .ok_or_else(|| "expected a CPU's number or a range such as 2-3".into())
}

fn parse_offset_range(text: &str) -> Result<Range<u64>, String> {
    let microseconds = |text: &str, default: u64| {
        if text.is_empty() {
            return Some(default);
        }
        let (number, scale) = match text.strip_suffix("ms") {
            Some(number) => (number, 1e3),
            None => (text.strip_suffix('s').unwrap_or(text), 1e6),
        };
        let time = number.parse::<f64>().ok().filter(|time| *time >= 0.0)?;
        Some((time * scale).round() as u64)
    };
    (text
        .split_once("..")
        .or_else(|| text.split_once([',', '-'])))
    .and_then(|(from, to)| Some(microseconds(from, 0)?..microseconds(to, u64::MAX)?))
    .filter(|range| !range.is_empty())
    .ok_or_else(|| "expected a start before an end, such as 1.5..3, 2.. or ..500ms".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_range_may_be_open_but_not_reversed() {
        assert_eq!(parse_offset_range("1.5..3s"), Ok(1_500_000..3_000_000));
        assert_eq!(parse_offset_range("..500ms"), Ok(0..500_000));
        assert_eq!(parse_offset_range("2.."), Ok(2_000_000..u64::MAX));
        for bad in ["3..1", "2", "a..b", "nan..1"] {
            assert!(parse_offset_range(bad).is_err(), "{bad}");
        }
    }
}
