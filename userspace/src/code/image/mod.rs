//! Executables and libraries. An [`Image`] is opened when it is mapped and parsed lazily.

mod calls;
mod cfi;
mod contents;
mod elf;
mod embedded;
mod go;
mod jit_map;
mod plt;

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use calls::{Call, CodeAnalyzer, Reachability};
pub use cfi::{CfiRow, CfiTable, RowScratch, SimpleFde};
pub use contents::{Contents, open_regular};
pub use elf::Elf;
pub use embedded::{elf_around, embedded_path};
pub use go::{GoFunction, GoTable};
pub use jit_map::{Checkpoint, JitMap, is_jitdump};
pub use plt::{Got, GotTarget};

use crate::profile::{File, FileKind, FileStamp, SymbolStatus};

pub const VDSO: &str = "[vdso]";

/// An executable or library, as it was when a process mapped it.
#[derive(Default)]
pub struct Image {
    pub path: PathBuf,
    /// The expected build ID, if the image comes from a recording rather than an open file.
    build_id: Vec<u8>,
    stamp: Option<FileStamp>,
    /// The inode's ctime when it was opened, in seconds and nanoseconds. Unlike mtime, it cannot be
    /// set back.
    change_time: Option<(i64, i64)>,
    contents: OnceLock<Result<Contents, SymbolStatus>>,
    elf: OnceLock<Result<Elf, SymbolStatus>>,
    eh_frame: OnceLock<Option<CfiTable>>,
    debug_frame: OnceLock<Option<CfiTable>>,
    go_table: OnceLock<Option<GoTable>>,
    got: OnceLock<Got>,
    call_cache: calls::CallCache,
}

fn change_time(metadata: &Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

impl Image {
    /// Creates an image from open contents, or from the reason they are unavailable.
    pub fn opened(path: PathBuf, contents: Result<Contents, SymbolStatus>) -> Self {
        let metadata = contents.as_ref().ok().and_then(Contents::metadata);
        let stamp = metadata.as_ref().map(FileStamp::of);
        Self {
            change_time: metadata.as_ref().map(change_time),
            contents: contents.into(),
            ..Self::recorded(path, Vec::new(), stamp)
        }
    }

    /// Creates an image from a recording. The file at `path` is used only if it matches the build
    /// ID or, without a build ID, the size and mtime. If neither was recorded, it is trusted.
    pub fn recorded(path: PathBuf, build_id: Vec<u8>, stamp: Option<FileStamp>) -> Self {
        Self {
            path,
            build_id,
            stamp,
            ..Self::default()
        }
    }

    /// Uses the file at `path` without verifying it.
    #[cfg(test)]
    pub fn trusted(path: PathBuf) -> Self {
        Self::recorded(path, Vec::new(), None)
    }

    /// Returns the file if it is open and is the image itself, not a larger file that embeds it.
    pub fn open_file(&self) -> Option<&std::fs::File> {
        match self.contents.get()? {
            Ok(Contents::File(file, 0)) => Some(file),
            _ => None,
        }
    }

    /// Returns whether `metadata` shows no change to the inode since it was opened.
    pub fn is_unchanged(&self, metadata: &Metadata) -> bool {
        self.change_time == Some(change_time(metadata))
            && self.stamp == Some(FileStamp::of(metadata))
    }

    /// Returns a new image of the same open file, with its current contents.
    pub fn reread(&self) -> Self {
        let contents = self.contents.get().unwrap_or(&Err(SymbolStatus::Missing));
        Self::opened(self.path.clone(), contents.clone())
    }

    /// Returns whether the image is open and unchanged, so a new mapping of the inode can reuse it.
    pub fn is_intact(&self) -> bool {
        let contents = self.contents.get().and_then(|opened| opened.as_ref().ok());
        contents.is_some_and(|it| it.metadata().is_none_or(|now| self.is_unchanged(&now)))
    }

    /// Returns whether the file was modified after it was opened, and so is not the code that ran.
    pub fn was_overwritten(&self) -> bool {
        let Some(Ok(contents)) = self.contents.get() else {
            return false;
        };
        if !self.build_id.is_empty() || self.stamp.is_none() {
            return false;
        }
        if contents.stamp().is_some_and(|now| Some(now) != self.stamp) {
            return true;
        }
        // A writer can restore mtime. ctime reveals that, but also changes on `chmod` or `rm`.
        let Some(Ok(before)) = self.elf.get().filter(|_| !self.is_intact()) else {
            return false;
        };
        Elf::parse(contents.clone()).is_none_or(|now| now.build_id != before.build_id)
    }

    pub fn elf(&self) -> Result<&Elf, SymbolStatus> {
        self.elf
            .get_or_init(|| self.parse())
            .as_ref()
            .map_err(|&status| status)
    }

    fn parse(&self) -> Result<Elf, SymbolStatus> {
        let open = || {
            if self.path != Path::new(VDSO) {
                let standalone = open_regular(&self.path).ok().map(Contents::from);
                return standalone.or_else(|| {
                    let (outer, start) = embedded::split_embedded_path(&self.path)?;
                    Some(Contents::File(open_regular(outer).ok()?.into(), start))
                });
            }
            // Another kernel's vDSO differs, so use the local one only if a build ID can verify it.
            Contents::local_vdso().filter(|_| !self.build_id.is_empty())
        };
        let contents = self
            .contents
            .get_or_init(|| open().ok_or(SymbolStatus::Missing));
        if self.was_overwritten() {
            return Err(SymbolStatus::Changed);
        }
        let elf = Elf::parse(contents.clone()?).ok_or(SymbolStatus::Damaged)?;
        if !self.build_id.is_empty() && !elf.has_build_id(&self.build_id) {
            return Err(SymbolStatus::Changed);
        }
        Ok(elf)
    }

    /// Returns `.eh_frame`. Like the tables below, it is read on first use.
    pub fn eh_frame(&self) -> Option<&CfiTable> {
        let read = || CfiTable::of_eh_frame(self.elf().ok()?);
        self.eh_frame.get_or_init(read).as_ref()
    }

    /// Returns `.debug_frame`, from the file itself or else from its debug file.
    pub fn debug_frame(&self, debug_file: impl FnOnce() -> Option<Elf>) -> Option<&CfiTable> {
        let read = || {
            let in_image = CfiTable::of_debug_frame(self.elf().ok()?);
            in_image.or_else(|| CfiTable::of_debug_frame(&debug_file()?))
        };
        self.debug_frame.get_or_init(read).as_ref()
    }

    pub fn go_table(&self) -> Option<&GoTable> {
        let read = || GoTable::read(self.elf().ok()?);
        self.go_table.get_or_init(read).as_ref()
    }

    pub fn got(&self) -> Option<&Got> {
        let elf = self.elf().ok()?;
        Some(self.got.get_or_init(|| Got::read(elf)))
    }

    pub fn profile_file(&self) -> File {
        let elf = self.elf();
        File {
            kind: FileKind::Elf {
                build_id: elf.map_or(&self.build_id, |elf| &elf.build_id).clone(),
                stamp: self.stamp,
                segments: elf.map(|elf| elf.segments.clone()).unwrap_or_default(),
            },
            path: self.path.clone(),
            symbol_status: elf.err().unwrap_or(SymbolStatus::Pending),
        }
    }
}
