//! Detects when this process has run out of file descriptors.
//!
//! Code that reads `/proc` or an ELF file treats a failed `open` as a missing file. This check lets
//! the recorder report the real cause.

use std::fs::File;

use anyhow::anyhow;
use nix::sys::resource::{Resource, getrlimit};

/// Number of fds that optional counters leave free for opening mapped files, which matters more.
pub const RESERVED_FDS: usize = 64;

pub fn can_open(count: usize) -> bool {
    let opened: std::io::Result<Vec<File>> = (0..count).map(|_| File::open("/")).collect();
    let errno = opened.err().and_then(|error| error.raw_os_error());
    !matches!(errno, Some(libc::EMFILE | libc::ENFILE))
}

fn limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft)
}

pub fn error() -> anyhow::Error {
    anyhow!(
        "out of file descriptors, at the limit of {} open files: raise `ulimit -Hn`",
        limit()
    )
}

pub fn note() -> String {
    format!(
        "The recorder ran out of file descriptors, at the limit of {} open files, so some code \
         has no symbols or callers: raise `ulimit -Hn`.",
        limit()
    )
}
