//! Reads untrusted files that another process may modify at any time.
//!
//! It uses `pread`, never `mmap`: truncating a mapped file would kill the profiler with `SIGBUS`.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use crate::profile::FileStamp;

/// Limit on a single read, such as of an ELF section, before and after decompression.
pub const MAX_READ_BYTES: u64 = 4 << 30;

/// Returns the largest plausible size of data that occupies `stored_bytes`. This guards against
/// huge sparse files and decompression bombs. Real files expand at most about tenfold.
pub(super) fn max_expanded_size(stored_bytes: u64) -> u64 {
    stored_bytes.saturating_mul(100).max(64 << 20)
}

/// Opens a regular file. Other types are rejected without opening them, since opening a FIFO can
/// block and opening a device can have side effects.
pub fn open_regular(path: impl AsRef<Path>) -> io::Result<File> {
    open_checked(path.as_ref(), 0)
}

pub(super) fn open_checked(path: &Path, flags: i32) -> io::Result<File> {
    let mut options = File::options();
    let handle = (options.read(true).custom_flags(libc::O_PATH | flags)).open(path)?;
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Without O_NONBLOCK, a lease holder could block the open.
    (options.custom_flags(libc::O_NONBLOCK)).open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

#[derive(Clone)]
pub enum Contents {
    /// A file, and the offset at which the contents start.
    File(Arc<File>, u64),
    Bytes(Arc<[u8]>),
}

impl From<File> for Contents {
    fn from(file: File) -> Self {
        Self::File(Arc::new(file), 0)
    }
}

impl Contents {
    /// Copies up to 1 MB of a process's memory. `process` is a PID or `self`.
    pub fn of_memory(process: &str, start: u64, end: u64) -> Option<Self> {
        let mut bytes = vec![0; end.checked_sub(start).filter(|&size| size <= 1 << 20)? as usize];
        let memory = File::open(format!("/proc/{process}/mem")).ok()?;
        memory.read_exact_at(&mut bytes, start).ok()?;
        Some(Self::Bytes(bytes.into()))
    }

    pub fn local_vdso() -> Option<Self> {
        let maps = fs::read("/proc/self/maps").ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let line = maps.lines().find(|line| line.ends_with(super::VDSO))?;
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let hex = |text| u64::from_str_radix(text, 16).ok();
        Self::of_memory("self", hex(start)?, hex(end)?)
    }

    pub fn metadata(&self) -> Option<fs::Metadata> {
        match self {
            Self::File(file, _) => file.metadata().ok(),
            Self::Bytes(_) => None,
        }
    }

    pub fn stamp(&self) -> Option<FileStamp> {
        self.metadata().as_ref().map(FileStamp::of)
    }

    /// Returns the file's current path, with symlinks resolved.
    pub fn path(&self) -> Option<std::path::PathBuf> {
        match self {
            Self::File(file, _) => {
                fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
            }
            Self::Bytes(_) => None,
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::File(_, start) => self
                .metadata()
                .map_or(0, |it| it.len().saturating_sub(*start)),
            Self::Bytes(bytes) => bytes.len() as u64,
        }
    }

    /// Returns the largest plausible read size, given the file's allocated blocks.
    pub fn max_read_size(&self) -> u64 {
        match self {
            // 0 means that the filesystem reports no blocks: an ELF header takes at least one.
            Self::File(file, _) => match file.metadata().map_or(0, |metadata| metadata.blocks()) {
                0 => u64::MAX,
                blocks => max_expanded_size(blocks.saturating_mul(512)),
            },
            Self::Bytes(_) => u64::MAX,
        }
    }

    pub fn read(&self, offset: u64, size: u64) -> Option<Vec<u8>> {
        let end = offset.checked_add(size)?;
        let is_implausible = size > max_expanded_size(0) && size > self.max_read_size();
        if size > MAX_READ_BYTES || is_implausible || end > self.size() {
            return None;
        }
        match self {
            Self::File(file, start) => {
                let mut bytes = vec![0; usize::try_from(size).ok()?];
                file.read_exact_at(&mut bytes, start + offset).ok()?;
                Some(bytes)
            }
            Self::Bytes(bytes) => Some(bytes[offset as usize..end as usize].to_vec()),
        }
    }
}

/// Adapter that lets the `object` crate read headers on demand.
pub(super) struct Cursor<'a> {
    pub contents: &'a Contents,
    pub position: u64,
}

impl object::ReadCacheOps for Cursor<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        Ok(self.contents.size())
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        let left = self.contents.size().saturating_sub(self.position);
        let size = left.min(buffer.len() as u64) as usize;
        self.read_exact(&mut buffer[..size]).map(|()| size)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        let bytes = self.contents.read(self.position, buffer.len() as u64);
        buffer.copy_from_slice(&bytes.ok_or(())?);
        self.position += buffer.len() as u64;
        Ok(())
    }
}
