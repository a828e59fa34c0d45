//! The `perf-PID.map` or `jit-PID.dump` in which a process names the code that it generates.
//!
//! The process may be in a container that is gone before its names are needed, and may write the
//! file only as it exits. So its `/tmp` is held open from its first generated code on.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::contents::open_checked;
use crate::profile::{self, FileKind, Stamp};

/// File times are coarse, and so is a process's start time.
const CLOCK_SLACK_SECONDS: u64 = 2;
/// A file's modification time is that of the last timer tick, which is at most this old.
const TICK: Duration = Duration::from_millis(10);
/// With more, every other one of the older half is dropped.
const MAX_CHECKPOINTS: usize = 4096;

/// A perf map had `size` bytes by `time`, in nanoseconds of the samples' clock.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    pub size: u64,
    pub time: u64,
}

pub struct JitMap {
    /// The process's id in its own namespace.
    pid: u32,
    folder: Option<File>,
    /// The process's user, if that is known.
    owner: Option<u32>,
    /// When the process started, in seconds since 1970. An older map is another process's.
    started: u64,
    /// Sets this process apart from others with the same `pid`.
    serial: u64,
    file: Mutex<Option<Arc<File>>>,
    /// The dump, and how far its clock is ahead of the samples', if that is known.
    dump: OnceLock<(File, Option<i64>)>,
    /// Reads the samples' clock, while the recording is being made.
    clock: Option<fn() -> u64>,
    growth: Mutex<Vec<Checkpoint>>,
}

/// Whether a mapping of this file announces a jitdump. It maps no code, though it is executable.
pub fn is_jitdump(path: &Path) -> bool {
    let name = path
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default();
    let number = name
        .strip_prefix("jit-")
        .and_then(|it| it.strip_suffix(".dump"));
    number.is_some_and(|it| it.starts_with(|first: char| first.is_ascii_digit()))
}

impl JitMap {
    /// The map of a running process, whose `/proc` folder is `process`.
    pub fn of_process(
        process: &Path,
        pid: u32,
        owner: Option<u32>,
        started: u64,
        clock: fn() -> u64,
    ) -> Self {
        let flags = libc::O_PATH | libc::O_DIRECTORY;
        let folder = |path| File::options().read(true).custom_flags(flags).open(path);
        Self {
            folder: folder(process.join("root/tmp")).ok(),
            owner,
            clock: Some(clock),
            serial: fastrand::u64(1..),
            ..Self::recorded(pid, started)
        }
    }

    /// The map of a process that is known from a recording: it is looked for in our own `/tmp`.
    pub fn recorded(pid: u32, started: u64) -> Self {
        Self {
            pid,
            folder: None,
            owner: None,
            started,
            serial: 0,
            file: Mutex::new(None),
            dump: OnceLock::new(),
            clock: None,
            growth: Mutex::default(),
        }
    }

    /// The map that [`Self::describe`] gave this entry for.
    pub fn described_by(file: &profile::File) -> Option<Self> {
        let pid = file.path.file_stem()?.to_str()?.strip_prefix("perf-")?;
        let started = match file.stamp {
            Stamp::Process { started, .. } => started,
            _ => 0,
        };
        Some(Self::recorded(pid.parse().ok()?, started))
    }

    pub fn describe(&self) -> profile::File {
        profile::File {
            stamp: Stamp::from_numbers(FileKind::Jit, [self.serial, self.started]),
            ..profile::File::new(FileKind::Jit, format!("/tmp/perf-{}.map", self.pid))
        }
    }

    pub fn add_dump(&self, dump: File, clock_offset: Option<i64>) {
        // The process may map its dump again.
        let _ = self.dump.set((dump, clock_offset));
    }

    pub fn dump(&self) -> Option<(&File, Option<i64>)> {
        let (dump, clock_offset) = self.dump.get()?;
        Some((dump, *clock_offset))
    }

    /// Notes how far the map has grown, which is all that dates its lines. Returns whether a name
    /// may depend on the time of its sample.
    pub fn poll(&self) -> bool {
        let is_dated = self.add_checkpoint().is_some();
        is_dated || self.dump.get().is_some_and(|(_, offset)| offset.is_some())
    }

    fn add_checkpoint(&self) -> Option<()> {
        let clock = self.clock?;
        let metadata = fs::symlink_metadata(self.path())
            .ok()
            .filter(|it| self.is_own(it))?;
        let size = metadata.len();
        let mut growth = self.growth.lock().ok()?;
        match growth.last() {
            Some(last) if last.size == size => return Some(()),
            // It has been written anew.
            Some(last) if last.size > size => growth.clear(),
            _ => {}
        }
        // Some filesystems keep only whole seconds.
        let age = metadata
            .modified()
            .ok()
            .filter(|_| metadata.mtime_nsec() != 0);
        let age = age.and_then(|time| time.elapsed().ok()).unwrap_or_default();
        let time = clock().saturating_sub(age.saturating_sub(TICK).as_nanos() as u64);
        let time = time.max(growth.last().map_or(0, |last| last.time));
        growth.push(Checkpoint { size, time });
        if growth.len() > MAX_CHECKPOINTS {
            let newer = growth.split_off(MAX_CHECKPOINTS / 2);
            *growth = growth.iter().step_by(2).copied().chain(newer).collect();
        }
        Some(())
    }

    /// Oldest first.
    pub fn growth(&self) -> Vec<Checkpoint> {
        self.growth.lock().map(|it| it.clone()).unwrap_or_default()
    }

    /// The file as it is now or, if it is gone, as it was at an earlier call.
    pub fn hold(&self) -> Option<Arc<File>> {
        let mut held = self.file.lock().ok()?;
        if let Some(file) = self.open() {
            *held = Some(Arc::new(file));
        }
        held.clone()
    }

    fn path(&self) -> PathBuf {
        let folder: PathBuf = match &self.folder {
            Some(folder) => format!("/proc/self/fd/{}", folder.as_raw_fd()).into(),
            None => "/tmp".into(),
        };
        folder.join(format!("perf-{}.map", self.pid))
    }

    fn open(&self) -> Option<File> {
        // A link could have a privileged reader copy any file's lines into a profile.
        let file = open_checked(&self.path(), libc::O_NOFOLLOW).ok()?;
        file.metadata()
            .is_ok_and(|it| self.is_own(&it))
            .then_some(file)
    }

    fn is_own(&self, metadata: &fs::Metadata) -> bool {
        let owner = self
            .owner
            .unwrap_or_else(|| nix::unistd::geteuid().as_raw());
        // A process may write its map before it gives up root.
        (metadata.uid() == owner || metadata.uid() == 0)
            && metadata.nlink() <= 1
            && (metadata.mtime() as u64).saturating_add(CLOCK_SLACK_SECONDS) >= self.started
    }
}
