//! Imports `perf.data`, in file mode or pipe mode (`perf record -o -`). Its records are the
//! kernel's, so they go through the same decoder and pipeline as the perf backend's.

#[cfg(test)]
mod against_elfutils;
mod events;
mod header;
mod local_files;
mod records;
mod replay;
#[cfg(test)]
pub mod tests;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use anyhow::{Result, ensure};
use header::Header;
use records::End;
use replay::Replay;

use super::import::ImportOptions;
use crate::profile::{Name, Profile};

pub const MAGIC: &[u8; 8] = b"PERFILE2";
/// The magic as a big-endian machine writes it.
pub const SWAPPED_MAGIC: &[u8; 8] = b"2ELIFREP";
const PIPE_HEADER_BYTES: u64 = 16;

/// Returns whether `head` starts with a pipe-mode header. Such input needs no seeking.
pub fn is_pipe(head: &[u8]) -> bool {
    head.get(8..16) == Some(&PIPE_HEADER_BYTES.to_le_bytes())
}

pub fn read_pipe(mut input: impl Read, import: &ImportOptions) -> Result<Profile> {
    input.read_exact(&mut [0; PIPE_HEADER_BYTES as usize])?;
    read_data(Header::default(), input, true, import)
}

pub fn read_file(mut file: File, import: &ImportOptions) -> Result<Profile> {
    let (header, data) = Header::read(&file)?;
    let length = file.metadata()?.len();
    ensure!(data.start <= length, "it is truncated before its data");
    file.seek(SeekFrom::Start(data.start))?;
    // perf writes the data size only on exit, so it is 0 if perf was killed.
    let size = if data.is_empty() {
        u64::MAX
    } else {
        data.end - data.start
    };
    let is_finished = !data.is_empty() && data.end <= length;
    read_data(header, file.take(size), is_finished, import)
}

fn read_data(
    header: Header,
    data: impl Read,
    is_finished: bool,
    import: &ImportOptions,
) -> Result<Profile> {
    let mut replay = Replay::new(header, import);
    let end = records::for_each(data, &import.budget, |record| replay.process(record))?;
    let mut profile = replay.finish()?;
    if end == End::Truncated || !is_finished {
        profile.info.incomplete = Name::new(
            "The recording is truncated or damaged (was perf killed?): only its start was read.",
        );
    }
    Ok(profile)
}
