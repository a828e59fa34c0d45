//! Symbolizes JIT code from the process's perf map or jitdump.
//!
//! A JIT reuses addresses, so each address has a [`History`] that is searched by sample timestamp.

mod history;
mod jitdump;
pub mod perf_map;
mod reuse;

use std::io::Seek;

pub use history::History;
pub use reuse::ReusedAddresses;

use crate::code::image::JitMap;
use crate::profile::SymbolStatus;

pub fn look_up(map: Option<&JitMap>, addresses: &[u64]) -> (SymbolStatus, Vec<History>) {
    let mut status = SymbolStatus::Missing;
    let mut histories = vec![History::default(); addresses.len()];
    let Some(map) = map else {
        return (status, histories);
    };
    if let Some(file) = map
        .open_and_keep()
        .filter(|file| (&**file).rewind().is_ok())
    {
        status = SymbolStatus::Found;
        histories = perf_map::look_up(&*file, &map.checkpoints(), addresses);
    }
    if let Some((jitdump_file, clock_offset)) = map.jitdump() {
        status = SymbolStatus::Found;
        // The jitdump has exact timestamps, so it overrides the perf map.
        let in_jitdump = jitdump::look_up(jitdump_file, clock_offset, addresses);
        for (history, in_jitdump) in histories.iter_mut().zip(in_jitdump) {
            if !in_jitdump.is_empty() {
                *history = in_jitdump;
            }
        }
    }
    (status, histories)
}
