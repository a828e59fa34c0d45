//! [`File`]: the object that contains a location, with what is needed to symbolize it later.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::{Language, Name};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct File {
    pub kind: FileKind,
    /// Unescaped, for opening the file. To print it, use [`File::name`] or [`File::short_name`].
    pub path: PathBuf,
    pub symbol_status: SymbolStatus,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileKind {
    /// An executable, a shared library or the vDSO. Offsets are file offsets.
    Elf {
        build_id: Vec<u8>,
        stamp: Option<FileStamp>,
        /// Maps file offsets to ELF addresses, so that a debug file alone is enough to symbolize.
        segments: Vec<Segment>,
    },
    /// The kernel or one of its modules. Offsets are addresses.
    Kernel {
        build_id: Vec<u8>,
        /// A symbol and its run-time address, to relocate a vmlinux. `None` if addresses are hidden.
        relocation: Option<(RelocSymbol, u64)>,
    },
    /// The JIT code of one process. Offsets are addresses.
    Jit {
        /// Unique to the process, unlike its pid.
        serial: u64,
        /// The process's start in seconds since the epoch; 0 if unknown.
        started: u64,
    },
    /// A pseudo-frame such as `[truncated]` or `[unknown]`. The path is the frame's text.
    Pseudo,
    /// A file that was read from disk, shown as the leaf frame. Offsets are file offsets.
    Data,
    /// One function that a runtime executes. The path is its source file, and offsets are line
    /// numbers. It needs no symbol table, so even a truncated capture has its name.
    Runtime {
        language: Language,
        /// The qualified name. Empty in an imported profile, whose functions are already named.
        function: Name,
    },
}

impl FileKind {
    /// Kinds for files of which only the path is known.
    pub const ELF: Self = Self::elf(Vec::new());
    pub const KERNEL: Self = Self::Kernel {
        build_id: Vec::new(),
        relocation: None,
    };
    pub const JIT: Self = Self::Jit {
        serial: 0,
        started: 0,
    };

    pub const fn elf(build_id: Vec<u8>) -> Self {
        Self::Elf {
            build_id,
            stamp: None,
            segments: Vec::new(),
        }
    }

    pub fn runtime(language: Language, function: impl AsRef<[u8]>) -> Self {
        let function = Name::new(function);
        Self::Runtime { language, function }
    }

    pub fn is_elf(&self) -> bool {
        matches!(self, Self::Elf { .. })
    }

    pub fn is_kernel(&self) -> bool {
        matches!(self, Self::Kernel { .. })
    }

    pub fn is_jit(&self) -> bool {
        matches!(self, Self::Jit { .. })
    }

    pub fn is_runtime(&self) -> bool {
        matches!(self, Self::Runtime { .. })
    }
}

impl File {
    pub fn new(kind: FileKind, path: impl AsRef<[u8]>) -> Self {
        Self {
            kind,
            path: OsStr::from_bytes(path.as_ref()).into(),
            symbol_status: SymbolStatus::Pending,
        }
    }

    pub fn name(&self) -> Name {
        Name::new(self.path.as_os_str().as_bytes())
    }

    pub fn short_name(&self) -> Name {
        let name = self.path.file_name().unwrap_or(self.path.as_os_str());
        Name::new(name.as_bytes())
    }

    /// Returns the GNU build id, which is empty if there is none.
    pub fn build_id(&self) -> &[u8] {
        match &self.kind {
            FileKind::Elf { build_id, .. } | FileKind::Kernel { build_id, .. } => build_id,
            _ => &[],
        }
    }

    pub fn stamp(&self) -> Option<FileStamp> {
        match self.kind {
            FileKind::Elf { stamp, .. } => stamp,
            _ => None,
        }
    }

    pub fn segments(&self) -> &[Segment] {
        match &self.kind {
            FileKind::Elf { segments, .. } => segments,
            _ => &[],
        }
    }

    pub fn relocation(&self) -> Option<(RelocSymbol, u64)> {
        match self.kind {
            FileKind::Kernel { relocation, .. } => relocation,
            _ => None,
        }
    }
}

/// A `PT_LOAD` program header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    pub offset: u64,
    pub size: u64,
    pub address: u64,
}

/// Size and mtime, to verify a binary that has no build id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileStamp {
    pub size: u64,
    /// Nanoseconds since the epoch.
    pub modified: u64,
}

impl FileStamp {
    pub fn of(metadata: &Metadata) -> Self {
        let seconds = (metadata.mtime() as u64).wrapping_mul(1_000_000_000);
        Self {
            size: metadata.len(),
            modified: seconds.wrapping_add(metadata.mtime_nsec() as u64),
        }
    }
}

/// The kernel's relocation symbol. perf uses `_text`, which differs from `_stext` on some machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RelocSymbol {
    Stext,
    Text,
}

impl RelocSymbol {
    pub fn name(self) -> &'static [u8] {
        match self {
            Self::Stext => b"_stext",
            Self::Text => b"_text",
        }
    }

    /// Returns `None` if `address` is 0, which means that the kernel hides its addresses.
    pub fn at(self, address: u64) -> Option<(Self, u64)> {
        (address != 0).then_some((self, address))
    }
}

/// The outcome of loading a file's symbols.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum SymbolStatus {
    #[default]
    Pending,
    Found,
    /// Only exported functions have symbols.
    Stripped,
    Missing,
    /// The file at the path is not the one that was profiled.
    Changed,
    Damaged,
    /// The kernel hides its addresses from this user.
    Hidden,
}
