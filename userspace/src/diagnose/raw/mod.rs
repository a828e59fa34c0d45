//! Reads the kernel module's raw samples (the ABI's "traces"), for `dump` and `abi-check`.

mod classic;
mod dump;
mod file;
mod rings;
mod tables;

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
pub use classic::ClassicReader;
pub use dump::Dump;
pub use file::{fdinfo, open, produced};
pub use rings::{Record, RingReader, Setup, clock};

/// The size of a `SysprofStackTrace`. This classic (sysprof 1.x) layout is hard-coded from the
/// specification, so that it is independent of the crate that the module is built with.
pub const TRACE_BYTES: usize = 4112;
/// The size of a `SysprofMmapArea`.
pub const AREA_BYTES: usize = 1_052_680;

#[derive(Clone, Debug)]
pub struct Trace {
    pub pid: i32,
    pub truncated: bool,
    pub addresses: Vec<u64>,
}

impl Trace {
    /// Decodes a `SysprofStackTrace`. `word_at` returns the 64-bit word at a byte offset.
    pub fn decode(word_at: impl Fn(usize) -> u64) -> Result<Self> {
        let (first, count) = (word_at(0), word_at(8) as i32);
        let (pid, truncated) = (first as i32, (first >> 32) as i32);
        ensure!(
            matches!(truncated, 0 | 1),
            "a trace has `truncated` {truncated}"
        );
        ensure!(
            (0..=512).contains(&count),
            "a trace has `n_addresses` {count}"
        );
        Ok(Self {
            pid,
            truncated: truncated == 1,
            addresses: (0..count as usize)
                .map(|index| word_at(16 + 8 * index))
                .collect(),
        })
    }

    /// Decodes a slot of a `SysprofMmapArea`.
    fn in_slot(area: &[AtomicU64], slot: usize) -> Result<Self> {
        let start = 8 + slot * TRACE_BYTES;
        Self::decode(|offset| area[(start + offset) / 8].load(Relaxed))
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:", self.pid)?;
        for address in &self.addresses {
            write!(out, " {address:#x}")?;
        }
        out.write_str(if self.truncated { " ..." } else { "" })
    }
}
