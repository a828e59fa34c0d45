//! The capture file, as `docs/capture.md` specifies it.
//!
//! ```text
//! header | info | data | data | info | .. | data | info | names | .. | end
//! ```
//!
//! It only ever grows by whole, checksummed blocks, so any prefix of it can be read.

mod growth;
mod processes;
mod read;
#[cfg(test)]
mod tests;
mod wire;
mod write;

pub use growth::call_tree_fits;
pub use read::{read, read_first_info};
pub use write::Writer;

use std::path::Path;

use crate::profile::{FileKind, Profile, StackEnd, SymbolStatus};
use crate::sys::output::{Access, write_file};

pub const MAGIC: &[u8; 8] = b"SYSPROF\x1a";
const VERSION: u32 = 1;

/// A block's kind, its packed and unpacked sizes, and the CRC-32 of those and the packed bytes.
const BLOCK_HEADER_BYTES: usize = 13;
/// The limit on a block's size, packed or not.
const MAX_BLOCK_BYTES: usize = 32 << 20;

const INFO: u8 = 1;
const DATA: u8 = 2;
const NAMES: u8 = 3;
const END: u8 = 4;
const PROCESSES: u8 = 5;
const WAKES: u8 = 6;

// A value's number in the file is its place in these lists.
const FILE_KINDS: [FileKind; 5] = [
    FileKind::Program,
    FileKind::Kernel,
    FileKind::Jit,
    FileKind::Label,
    FileKind::Data,
];
const NAMINGS: [SymbolStatus; 7] = [
    SymbolStatus::Pending,
    SymbolStatus::Found,
    SymbolStatus::Stripped,
    SymbolStatus::Missing,
    SymbolStatus::Changed,
    SymbolStatus::Damaged,
    SymbolStatus::Hidden,
];
const STACK_ENDS: [StackEnd; 6] = [
    StackEnd::Unknown,
    StackEnd::Whole,
    StackEnd::TooDeep,
    StackEnd::PastWindow,
    StackEnd::Broken,
    StackEnd::NoUserStack,
];

/// Writes a whole profile to a file that only its owner may read.
pub fn save(path: &Path, profile: &Profile) -> anyhow::Result<()> {
    write_file(path, Access::Private, |out| Ok(Writer::save(out, profile)?))
}
