//! The `perf-PID.map` or `jit-PID.dump` in which a process names the code that it generates.
//!
//! The process may be in a container that is gone before its names are needed, and may write the
//! file only as it exits. So its `/tmp` is held open from its first generated code on.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::contents::open_checked;
use crate::profile::{self, FileKind, Stamp};

/// File times are coarse, and so is a process's start time.
const CLOCK_SLACK_SECONDS: u64 = 2;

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
    /// The dump, and how much of it was written before the recording.
    dump: OnceLock<(File, AtomicU64)>,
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
    pub fn of_process(process: &Path, pid: u32, owner: Option<u32>, started: u64) -> Self {
        let flags = libc::O_PATH | libc::O_DIRECTORY;
        let folder = |path| File::options().read(true).custom_flags(flags).open(path);
        Self {
            folder: folder(process.join("root/tmp")).ok(),
            owner,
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

    /// The first `old_bytes` of the dump tell of code that may have been gone before the recording.
    pub fn add_dump(&self, dump: File, old_bytes: u64) {
        // The process may map its dump again.
        let _ = self.dump.set((dump, old_bytes.into()));
    }

    pub fn dump(&self) -> Option<(&File, u64)> {
        let (dump, old_bytes) = self.dump.get()?;
        Some((dump, old_bytes.load(Relaxed)))
    }

    /// Takes all that the dump holds by now for old, as another recording begins.
    pub fn age_dump(&self) {
        if let Some((dump, old_bytes)) = self.dump.get() {
            old_bytes.fetch_max(dump.metadata().map_or(0, |it| it.len()), Relaxed);
        }
    }

    /// The file as it is now or, if it is gone, as it was at an earlier call.
    pub fn hold(&self) -> Option<Arc<File>> {
        let mut held = self.file.lock().ok()?;
        if let Some(file) = self.open() {
            *held = Some(Arc::new(file));
        }
        held.clone()
    }

    fn open(&self) -> Option<File> {
        let folder: PathBuf = match &self.folder {
            Some(folder) => format!("/proc/self/fd/{}", folder.as_raw_fd()).into(),
            None => "/tmp".into(),
        };
        // A link could have a privileged reader copy any file's lines into a profile.
        let path = folder.join(format!("perf-{}.map", self.pid));
        let file = open_checked(&path, libc::O_NOFOLLOW).ok()?;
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
