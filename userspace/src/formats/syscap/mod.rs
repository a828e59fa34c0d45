//! GNOME Sysprof's `.syscap` format: a 256-byte header, then 8-byte-aligned records, called frames.
//! Their fields, by byte offset:
//!
//! ```text
//! header  0 magic   4 version   5 flags   8 date as text   72 start   80 end
//! frame   0 length  2 cpu       4 pid     8 time           16 type    24 body
//! ```
//!
//! A sample's addresses are innermost first, with `PERF_CONTEXT_*` markers at each context change.

mod embedded;
mod frames;
mod read;
#[cfg(test)]
pub mod tests;
mod write;

pub use read::read;
pub use write::write;

pub const MAGIC: [u8; 4] = [0x5e, 0x97, 0xca, 0xfd];
const HEADER_BYTES: usize = 256;
const FRAME_HEADER_BYTES: usize = 24;

const SAMPLE: u8 = 2;
const MAP: u8 = 3;
const PROCESS: u8 = 4;
const FORK: u8 = 5;
const JITMAP: u8 = 7;
const LOG: u8 = 12;
const FILE_CHUNK: u8 = 13;

const KERNEL_CONTEXT: u64 = -128i64 as u64;
const USER_CONTEXT: u64 = -512i64 as u64;

/// Base of the synthetic addresses that JITMAP frames map to symbols.
const JITMAP_MARK: u64 = 0xe000_0000_0000_0000;

const KALLSYMS: &str = "/proc/kallsyms";
const PATH_BYTES: usize = 256;
