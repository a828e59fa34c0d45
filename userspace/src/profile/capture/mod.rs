//! The capture, sysprof-rs's own profile file format. `docs/capture.md` is the specification.
//!
//! ```text
//! header | info | data | data | info | .. | data | info | symbols | .. | end
//! ```
//!
//! The file is append-only and made of checksummed blocks, so any prefix of it is readable.

mod files;
mod processes;
mod read;
#[cfg(test)]
mod tests;
mod tree_size;
mod wire;
mod write;

use std::path::Path;

pub use read::{read, read_first_info};
pub use tree_size::call_tree_fits;
pub use write::Writer;

use crate::profile::{Profile, SymbolStatus, UnwindStatus};
use crate::sys::output::{Access, write_file};

pub const MAGIC: &[u8; 8] = b"SYSPROF\x1a";
const VERSION: u32 = 2;

/// Block kind, compressed and uncompressed sizes, and a CRC-32 of those and the compressed bytes.
const BLOCK_HEADER_BYTES: usize = 13;
/// Maximum size of a block, compressed or not.
const MAX_BLOCK_BYTES: usize = 32 << 20;

const INFO: u8 = 1;
const DATA: u8 = 2;
const SYMBOLS: u8 = 3;
const END: u8 = 4;
const PROCESSES: u8 = 5;
const WAKEUPS: u8 = 6;

// Enum values are encoded as their index in these lists.
const SYMBOL_STATUSES: [SymbolStatus; 7] = [
    SymbolStatus::Pending,
    SymbolStatus::Found,
    SymbolStatus::Stripped,
    SymbolStatus::Missing,
    SymbolStatus::Changed,
    SymbolStatus::Damaged,
    SymbolStatus::Hidden,
];
const UNWIND_STATUSES: [UnwindStatus; 6] = [
    UnwindStatus::Unknown,
    UnwindStatus::Complete,
    UnwindStatus::TooDeep,
    UnwindStatus::PastStackCopy,
    UnwindStatus::Broken,
    UnwindStatus::NoUserStack,
];

/// Writes `profile` to a file that only its owner can read.
pub fn save(path: &Path, profile: &Profile) -> anyhow::Result<()> {
    write_file(path, Access::Private, |out| Ok(Writer::save(out, profile)?))
}
