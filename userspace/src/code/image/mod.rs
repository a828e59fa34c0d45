//! The files behind code: held open from the moment they are mapped, and parsed only on demand.

mod calls;
mod contents;
mod dynamic;
mod elf;
mod embedded;
mod frames;
mod go;
mod jit_map;
mod plt;

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use calls::{Call, Instructions, Reach};
pub use contents::{Contents, open_plain};
pub use elf::Elf;
pub use embedded::{elf_around, embedded_path};
pub use frames::{FrameTable, Row, RowScratch, UsualEntry};
pub use go::{GoFunction, GoTable};
pub use jit_map::{Checkpoint, JitMap, is_jitdump};
pub use plt::{SlotTarget, Slots};

use crate::profile::{File, FileKind, Stamp, SymbolStatus};

/// The path of the code that the kernel maps into every process.
pub const VDSO: &str = "[vdso]";

/// A program or library as it was when a process mapped it.
pub struct Image {
    pub path: PathBuf,
    /// What the image must have, if it is known by a record of it and not by an open file.
    build_id: Vec<u8>,
    stamp: Stamp,
    /// The inode's `ctime` when it was opened, which unlike `mtime` cannot be set back.
    change_time: Option<ChangeTime>,
    contents: OnceLock<Result<Contents, SymbolStatus>>,
    elf: OnceLock<Result<Elf, SymbolStatus>>,
    frames: OnceLock<Option<FrameTable>>,
    debug_frames: OnceLock<Option<FrameTable>>,
    go_table: OnceLock<Option<GoTable>>,
    slots: OnceLock<Slots>,
    memos: calls::CallMemos,
}

#[derive(Clone, Copy, PartialEq)]
struct ChangeTime {
    seconds: i64,
    nanoseconds: i64,
}

impl ChangeTime {
    fn of(metadata: &Metadata) -> Self {
        Self {
            seconds: metadata.ctime(),
            nanoseconds: metadata.ctime_nsec(),
        }
    }
}

impl Image {
    /// An image whose contents are at hand, or are known not to be.
    pub fn held(path: PathBuf, contents: Result<Contents, SymbolStatus>) -> Self {
        let metadata = contents.as_ref().ok().and_then(Contents::metadata);
        let stamp = metadata.as_ref().map(Stamp::of_file);
        Self {
            change_time: metadata.as_ref().map(ChangeTime::of),
            contents: contents.into(),
            ..Self::recorded(path, Vec::new(), stamp.unwrap_or_default())
        }
    }

    /// An image known from a recording. What is at `path` now is used only if it has the build id
    /// or, without one, the stamp. With neither, it is trusted.
    pub fn recorded(path: PathBuf, build_id: Vec<u8>, stamp: Stamp) -> Self {
        Self {
            path,
            build_id,
            stamp,
            change_time: None,
            contents: OnceLock::new(),
            elf: OnceLock::new(),
            frames: OnceLock::new(),
            debug_frames: OnceLock::new(),
            go_table: OnceLock::new(),
            slots: OnceLock::new(),
            memos: calls::CallMemos::default(),
        }
    }

    /// Whatever is at `path`.
    #[cfg(test)]
    pub fn trusted(path: PathBuf) -> Self {
        Self::recorded(path, Vec::new(), Stamp::Unknown)
    }

    /// The file, if it is open and the image is all of it.
    pub fn open_file(&self) -> Option<&std::fs::File> {
        match self.contents.get()? {
            Ok(Contents::File(file, 0)) => Some(file),
            _ => None,
        }
    }

    /// Whether nothing at all was done to the inode between its opening and `metadata`.
    pub fn is_unchanged(&self, metadata: &Metadata) -> bool {
        self.change_time == Some(ChangeTime::of(metadata)) && self.stamp == Stamp::of_file(metadata)
    }

    /// The same open file as it is now.
    pub fn reread(&self) -> Self {
        let contents = self.contents.get().cloned();
        Self::held(
            self.path.clone(),
            contents.unwrap_or(Err(SymbolStatus::Missing)),
        )
    }

    /// Whether the contents are at hand, and are surely those of a new mapping of the same inode.
    pub fn is_intact(&self) -> bool {
        let contents = self.contents.get().and_then(|held| held.as_ref().ok());
        contents.is_some_and(|it| it.metadata().is_none_or(|now| self.is_unchanged(&now)))
    }

    /// Whether the file was written to after it was opened, so that it is no longer what ran.
    pub fn was_overwritten(&self) -> bool {
        let Some(Ok(contents)) = self.contents.get() else {
            return false;
        };
        if !self.build_id.is_empty() || self.stamp == Stamp::Unknown {
            return false;
        }
        if contents.stamp().is_some_and(|now| now != self.stamp) {
            return true;
        }
        // A writer can set the time back. `ctime` shows that, but so it does a mere `chmod` or `rm`.
        let Some(Ok(before)) = self.elf.get().filter(|_| !self.is_intact()) else {
            return false;
        };
        Elf::parse(contents.clone()).is_none_or(|now| now.build_id != before.build_id)
    }

    /// The ELF file, or why it is not to be had.
    pub fn elf(&self) -> Result<&Elf, SymbolStatus> {
        self.elf
            .get_or_init(|| self.parse())
            .as_ref()
            .map_err(|&why| why)
    }

    fn parse(&self) -> Result<Elf, SymbolStatus> {
        let open = || {
            if self.path != Path::new(VDSO) {
                let whole = open_plain(&self.path).ok().map(Contents::from);
                return whole.or_else(|| {
                    let (outer, start) = embedded::split_embedded_path(&self.path)?;
                    Some(Contents::File(open_plain(outer).ok()?.into(), start))
                });
            }
            // Another kernel's vDSO has other code at the same offsets.
            Contents::own_vdso().filter(|_| !self.build_id.is_empty())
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

    /// `.eh_frame`. Like the tables below, it is read at the first call.
    pub fn frames(&self) -> Option<&FrameTable> {
        let read = || FrameTable::of_eh_frame(self.elf().ok()?);
        self.frames.get_or_init(read).as_ref()
    }

    /// `.debug_frame`, from the file itself or else from its debug file.
    pub fn debug_frames(&self, debug_file: impl FnOnce() -> Option<Elf>) -> Option<&FrameTable> {
        let read = || {
            let own = FrameTable::of_debug_frame(self.elf().ok()?);
            own.or_else(|| FrameTable::of_debug_frame(&debug_file()?))
        };
        self.debug_frames.get_or_init(read).as_ref()
    }

    pub fn go_table(&self) -> Option<&GoTable> {
        let read = || GoTable::read(self.elf().ok()?);
        self.go_table.get_or_init(read).as_ref()
    }

    pub fn slots(&self) -> Option<&Slots> {
        let elf = self.elf().ok()?;
        Some(self.slots.get_or_init(|| Slots::read(elf)))
    }

    /// The entry for a profile's table of files.
    pub fn describe(&self) -> File {
        let elf = self.elf();
        File {
            kind: FileKind::Program,
            path: self.path.clone(),
            build_id: elf.map_or(&self.build_id, |elf| &elf.build_id).clone(),
            stamp: self.stamp,
            segments: elf.map(|elf| elf.segments.clone()).unwrap_or_default(),
            symbol_status: elf.err().unwrap_or(SymbolStatus::Pending),
        }
    }
}
