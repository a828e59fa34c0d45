//! File identity, which distinguishes files with the same path. A capture (our profile file) stores
//! it as two numbers.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use super::FileKind;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FileIdentity {
    #[default]
    Unknown,
    /// Size and mtime (nanoseconds since the epoch), to verify a binary that has no build id.
    File { size: u64, modified: u64 },
    /// Run-time address of a kernel symbol, used to relocate a vmlinux.
    Kernel { symbol: RelocSymbol, address: u64 },
    /// The process that owns JIT code: a unique serial, and its start in seconds since the epoch.
    Process { serial: u64, started: u64 },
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
}

impl FileIdentity {
    pub fn of_file(metadata: &Metadata) -> Self {
        Self::File {
            size: metadata.len(),
            modified: Self::modified(metadata),
        }
    }

    /// Returns a file's mtime in nanoseconds since the epoch.
    pub fn modified(metadata: &Metadata) -> u64 {
        let seconds = (metadata.mtime() as u64).wrapping_mul(1_000_000_000);
        seconds.wrapping_add(metadata.mtime_nsec() as u64)
    }

    /// Returns `Unknown` if `address` is 0, which means that the kernel hides its addresses.
    pub fn of_kernel(symbol: RelocSymbol, address: u64) -> Self {
        match address {
            0 => Self::Unknown,
            _ => Self::Kernel { symbol, address },
        }
    }

    pub fn to_numbers(self) -> [u64; 2] {
        match self {
            Self::Unknown => [0, 0],
            Self::File { size, modified } => [size, modified],
            Self::Kernel { symbol, address } => [address, u64::from(symbol == RelocSymbol::Text)],
            Self::Process { serial, started } => [serial, started],
        }
    }

    pub fn from_numbers(kind: FileKind, numbers: [u64; 2]) -> Self {
        match (kind, numbers) {
            (_, [0, 0]) => Self::Unknown,
            (FileKind::Kernel, [address, 1]) => Self::of_kernel(RelocSymbol::Text, address),
            (FileKind::Kernel, [address, _]) => Self::of_kernel(RelocSymbol::Stext, address),
            (FileKind::Jit, [serial, started]) => Self::Process { serial, started },
            (_, [size, modified]) => Self::File { size, modified },
        }
    }
}
