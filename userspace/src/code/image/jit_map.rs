//! Locates and holds open a process's JIT symbol files, `perf-PID.map` and `jit-PID.dump`.
//!
//! The process may write its map only at exit, and its container may be removed before
//! symbolization. Its `/tmp` is therefore held open from its first JIT mapping on.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::contents::open_checked;
use crate::profile::{self, FileKind};

/// Tolerance when comparing an mtime with a process's start time. Both are coarse.
const CLOCK_SLACK_SECONDS: u64 = 2;
/// Maximum timer tick length. The kernel takes an mtime from the last tick, so it can be this much
/// too early.
const TICK: Duration = Duration::from_millis(10);
/// Above this limit, every second checkpoint in the older half is dropped.
const MAX_CHECKPOINTS: usize = 4096;

/// The perf map had reached `size` bytes by `time`, a sample-clock timestamp in nanoseconds.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    pub size: u64,
    pub time: u64,
}

#[derive(Default)]
pub struct JitMap {
    /// The PID in the process's own namespace.
    pid: u32,
    dir: Option<File>,
    /// The process's UID, if known.
    owner: Option<u32>,
    /// The process's start in Unix seconds. An older map belongs to another process.
    started: u64,
    /// Distinguishes processes that have the same `pid`.
    serial: u64,
    file: Mutex<Option<Arc<File>>>,
    /// The jitdump, and its clock minus the sample clock, if known.
    jitdump: OnceLock<(File, Option<i64>)>,
    /// Reads the sample clock. `None` unless recording live.
    clock: Option<fn() -> u64>,
    checkpoints: Mutex<Vec<Checkpoint>>,
}

/// Returns whether `path` names a jitdump. A runtime maps that file as executable only to announce
/// it to profilers.
pub fn is_jitdump(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str());
    let number = name.and_then(|it| it.strip_prefix("jit-")?.strip_suffix(".dump"));
    number.is_some_and(|it| it.starts_with(|first: char| first.is_ascii_digit()))
}

impl JitMap {
    /// Creates the map of a running process. `process` is its `/proc` directory.
    pub fn of_process(
        process: &Path,
        pid: u32,
        owner: Option<u32>,
        started: u64,
        clock: fn() -> u64,
    ) -> Self {
        let flags = libc::O_PATH | libc::O_DIRECTORY;
        let dir = |path| File::options().read(true).custom_flags(flags).open(path);
        Self {
            dir: dir(process.join("root/tmp")).ok(),
            owner,
            clock: Some(clock),
            serial: fastrand::u64(1..),
            ..Self::recorded(pid, started)
        }
    }

    /// Creates the map of a process from a recording. It is looked up in the local `/tmp`.
    pub fn recorded(pid: u32, started: u64) -> Self {
        Self {
            pid,
            started,
            ..Self::default()
        }
    }

    /// The inverse of [`Self::profile_file`].
    pub fn from_profile_file(file: &profile::File) -> Option<Self> {
        let pid = file.path.file_stem()?.to_str()?.strip_prefix("perf-")?;
        let FileKind::Jit { started, .. } = file.kind else {
            return None;
        };
        Some(Self::recorded(pid.parse().ok()?, started))
    }

    pub fn profile_file(&self) -> profile::File {
        let (serial, started) = (self.serial, self.started);
        profile::File::new(
            FileKind::Jit { serial, started },
            format!("/tmp/perf-{}.map", self.pid),
        )
    }

    pub fn add_jitdump(&self, jitdump: File, clock_offset: Option<i64>) {
        // Ignore a second mapping of the jitdump.
        let _ = self.jitdump.set((jitdump, clock_offset));
    }

    pub fn jitdump(&self) -> Option<(&File, Option<i64>)> {
        let (jitdump, clock_offset) = self.jitdump.get()?;
        Some((jitdump, *clock_offset))
    }

    /// Records the perf map's current size. Its lines have no timestamps, so this is the only way
    /// to tell when they were written. Returns whether symbolization may depend on sample
    /// timestamps.
    pub fn poll(&self) -> bool {
        let has_checkpoint = self.add_checkpoint().is_some();
        has_checkpoint
            || self
                .jitdump
                .get()
                .is_some_and(|(_, offset)| offset.is_some())
    }

    fn add_checkpoint(&self) -> Option<()> {
        let clock = self.clock?;
        let metadata = fs::symlink_metadata(self.path())
            .ok()
            .filter(|it| self.belongs_to_process(it))?;
        let size = metadata.len();
        let mut checkpoints = self.checkpoints.lock().ok()?;
        match checkpoints.last() {
            Some(last) if last.size == size => return Some(()),
            // The map was rewritten.
            Some(last) if last.size > size => checkpoints.clear(),
            _ => {}
        }
        // Backdate the checkpoint to the mtime, unless the filesystem keeps only whole seconds.
        let age = metadata
            .modified()
            .ok()
            .filter(|_| metadata.mtime_nsec() != 0);
        let age = age.and_then(|time| time.elapsed().ok()).unwrap_or_default();
        let time = clock().saturating_sub(age.saturating_sub(TICK).as_nanos() as u64);
        let time = time.max(checkpoints.last().map_or(0, |last| last.time));
        checkpoints.push(Checkpoint { size, time });
        if checkpoints.len() > MAX_CHECKPOINTS {
            let newer = checkpoints.split_off(MAX_CHECKPOINTS / 2);
            *checkpoints = checkpoints
                .iter()
                .step_by(2)
                .copied()
                .chain(newer)
                .collect();
        }
        Some(())
    }

    /// Returns the checkpoints, oldest first.
    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        self.checkpoints
            .lock()
            .map(|it| it.clone())
            .unwrap_or_default()
    }

    /// Opens the map. If it has been removed, returns the file from an earlier call.
    pub fn open_and_keep(&self) -> Option<Arc<File>> {
        let mut held = self.file.lock().ok()?;
        if let Some(file) = self.open() {
            *held = Some(Arc::new(file));
        }
        held.clone()
    }

    fn path(&self) -> PathBuf {
        let dir: PathBuf = match &self.dir {
            Some(dir) => format!("/proc/self/fd/{}", dir.as_raw_fd()).into(),
            None => "/tmp".into(),
        };
        dir.join(format!("perf-{}.map", self.pid))
    }

    fn open(&self) -> Option<File> {
        // A symlink could make a privileged sysprof-rs copy lines from any file into a profile.
        let file = open_checked(&self.path(), libc::O_NOFOLLOW).ok()?;
        self.belongs_to_process(&file.metadata().ok()?)
            .then_some(file)
    }

    fn belongs_to_process(&self, metadata: &fs::Metadata) -> bool {
        let owner = self
            .owner
            .unwrap_or_else(|| nix::unistd::geteuid().as_raw());
        // Accept root's files too: a process may write its map before it drops privileges.
        (metadata.uid() == owner || metadata.uid() == 0)
            && metadata.nlink() <= 1
            && (metadata.mtime() as u64).saturating_add(CLOCK_SLACK_SECONDS) >= self.started
    }
}
