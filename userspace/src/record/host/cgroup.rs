//! Opens a target cgroup (v2), reads its threads and CPU time, and detects its removal.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

use super::procfs;

const ROOT: &str = "/sys/fs/cgroup";

pub enum CgroupState {
    Alive,
    Removed,
    /// Recreated at the same path, as by a service restart. Perf events stay on the old cgroup.
    Replaced(File),
}

/// Opens a cgroup given as a directory or as a name from `/proc/PID/cgroup`, and returns its path.
pub fn find(path: &Path) -> Result<(PathBuf, File)> {
    let by_name = Path::new(ROOT).join(path.strip_prefix("/").unwrap_or(path));
    let found = [path, &by_name]
        .into_iter()
        .find_map(|path| Some((path.into(), open(path)?)));
    found.with_context(|| {
        format!(
            "{} is not a cgroup v2 directory, nor the name of one under {ROOT}",
            path.display()
        )
    })
}

fn open(path: &Path) -> Option<File> {
    let dir = path.is_dir().then(|| File::open(path).ok())??;
    (fstatfs(&dir).ok()?.filesystem_type() == CGROUP2_SUPER_MAGIC).then_some(dir)
}

pub fn state(path: &Path, dir: &File) -> CgroupState {
    // A cgroup's inode number is its id, which is never reused.
    let id = |metadata: fs::Metadata| metadata.ino();
    match fs::metadata(path).map(id) {
        Ok(now) if dir.metadata().is_ok_and(|then| id(then) == now) => CgroupState::Alive,
        Ok(_) => open(path).map_or(CgroupState::Removed, CgroupState::Replaced),
        Err(_) => CgroupState::Removed,
    }
}

/// Returns the cgroup's total and kernel-mode CPU time, in nanoseconds.
pub fn cpu_time(dir: &File) -> Option<(u64, u64)> {
    let stat = fs::read_to_string(format!("/proc/self/fd/{}/cpu.stat", dir.as_raw_fd())).ok()?;
    let nanoseconds = |key| procfs::keyed_number(&stat, key)?.checked_mul(1000);
    nanoseconds("usage_usec").zip(nanoseconds("system_usec"))
}

pub fn threads(path: &Path) -> Vec<u32> {
    let mut threads = Vec::new();
    let mut dirs = vec![path.to_owned()];
    while let Some(dir) = dirs.pop() {
        let list = fs::read_to_string(dir.join("cgroup.threads")).unwrap_or_default();
        threads.extend(list.lines().filter_map(|line| line.parse::<u32>().ok()));
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        dirs.extend(entries.map(|it| it.path()).filter(|it| it.is_dir()));
    }
    threads
}
