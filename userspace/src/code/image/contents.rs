//! The bytes of a file that somebody else may change at any time.
//!
//! They are read, never mapped: a mapped file that is cut short would kill the reader.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use crate::profile::Stamp;

/// The most that is read in one piece, such as an ELF section, compressed or not.
pub const MAX_PIECE_BYTES: u64 = 4 << 30;

/// The most that this many stored bytes are believed to hold. Holes and compression let anybody
/// make a file that is cheap to have and ruinous to read; real ones gain a tenth of this.
pub(super) fn most_held_by(stored_bytes: u64) -> u64 {
    stored_bytes.saturating_mul(100).max(64 << 20)
}

/// Opens a regular file. Anything else is refused unopened, since opening a FIFO can block and
/// opening a device can have effects.
pub fn open_plain(path: impl AsRef<Path>) -> io::Result<File> {
    open_checked(path.as_ref(), 0)
}

pub(super) fn open_checked(path: &Path, flags: i32) -> io::Result<File> {
    let mut options = File::options();
    let handle = (options.read(true).custom_flags(libc::O_PATH | flags)).open(path)?;
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Without O_NONBLOCK, the holder of a lease could keep this waiting.
    (options.custom_flags(libc::O_NONBLOCK)).open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

#[derive(Clone)]
pub enum Contents {
    /// A file from this offset on.
    File(Arc<File>, u64),
    Bytes(Arc<[u8]>),
}

impl From<File> for Contents {
    fn from(file: File) -> Self {
        Self::File(Arc::new(file), 0)
    }
}

impl Contents {
    /// A copy of a process's memory.
    pub fn of_memory(process: &str, start: u64, end: u64) -> Option<Self> {
        let mut bytes = vec![0; end.checked_sub(start).filter(|&size| size <= 1 << 20)? as usize];
        let memory = File::open(format!("/proc/{process}/mem")).ok()?;
        memory.read_exact_at(&mut bytes, start).ok()?;
        Some(Self::Bytes(bytes.into()))
    }

    pub fn own_vdso() -> Option<Self> {
        let maps = fs::read("/proc/self/maps").ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let line = maps.lines().find(|line| line.ends_with(super::VDSO))?;
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let hex = |text| u64::from_str_radix(text, 16).ok();
        Self::of_memory("self", hex(start)?, hex(end)?)
    }

    /// The file as it is now.
    pub fn metadata(&self) -> Option<fs::Metadata> {
        match self {
            Self::File(file, _) => file.metadata().ok(),
            Self::Bytes(_) => None,
        }
    }

    pub fn stamp(&self) -> Option<Stamp> {
        self.metadata().as_ref().map(Stamp::of_file)
    }

    /// Where the file is now, with links resolved.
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

    /// The most bytes that are worth reading, judging by the room that the file takes.
    pub fn most_to_read(&self) -> u64 {
        match self {
            // Some filesystems count no blocks; on the others, an ELF header takes one.
            Self::File(file, _) => match file.metadata().map_or(0, |metadata| metadata.blocks()) {
                0 => u64::MAX,
                blocks => most_held_by(blocks.saturating_mul(512)),
            },
            Self::Bytes(_) => u64::MAX,
        }
    }

    /// Exactly these bytes.
    pub fn read(&self, offset: u64, size: u64) -> Option<Vec<u8>> {
        let end = offset.checked_add(size)?;
        let is_inflated = size > most_held_by(0) && size > self.most_to_read();
        if size > MAX_PIECE_BYTES || is_inflated || end > self.size() {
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

/// Lets `object` read headers piece by piece.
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
        let size = self
            .contents
            .size()
            .saturating_sub(self.position)
            .min(buffer.len() as u64) as usize;
        self.read_exact(&mut buffer[..size]).map(|()| size)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        buffer.copy_from_slice(
            &self
                .contents
                .read(self.position, buffer.len() as u64)
                .ok_or(())?,
        );
        self.position += buffer.len() as u64;
        Ok(())
    }
}
