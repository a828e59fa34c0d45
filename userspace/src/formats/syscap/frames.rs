//! Reads the header of a `.syscap`, and splits the rest into frames (Sysprof's term for records).

use std::io::{self, BufRead, Seek};

use anyhow::{Context, Result, ensure};
use bytes::Buf;

use super::{FRAME_HEADER_BYTES, HEADER_BYTES};
use crate::formats::fields::c_string;

pub struct Header {
    pub date: String,
    /// Timestamps in nanoseconds. `end` is zero if the file was never finished.
    pub start: u64,
    pub end: u64,
}

pub struct Frame<'a> {
    pub kind: u8,
    /// Negative if the frame has no CPU.
    pub cpu: i16,
    pub pid: u32,
    pub time: u64,
    pub body: &'a [u8],
}

pub fn header(input: &mut (impl BufRead + Seek)) -> Result<Header> {
    let mut bytes = [0; HEADER_BYTES];
    input.rewind()?;
    (input.read_exact(&mut bytes)).context("its header is truncated")?;
    ensure!(
        bytes[5] & 1 == 1,
        "it was recorded on a big-endian machine, and only little-endian files are read"
    );
    let time = |at: usize| (&bytes[at..]).get_u64_le();
    Ok(Header {
        date: String::from_utf8_lossy(c_string(&mut &bytes[8..72])).into(),
        start: time(72),
        end: time(80),
    })
}

/// Calls `visit` for every frame. Returns the offset of the first truncated or invalid one, if any.
pub fn for_each(
    input: &mut (impl BufRead + Seek),
    mut visit: impl FnMut(Frame) -> Result<()>,
) -> Result<Option<u64>> {
    let mut offset = input.seek(io::SeekFrom::Start(HEADER_BYTES as u64))?;
    let mut bytes = vec![0; usize::from(u16::MAX)];
    while !input.fill_buf()?.is_empty() {
        let mut fill = |part: &mut [u8]| match input.read_exact(part) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            other => other.map(|()| true),
        };
        let has_length = fill(&mut bytes[..2])?;
        let length = usize::from((&bytes[..]).get_u16_le());
        let is_valid = has_length && length >= FRAME_HEADER_BYTES && length.is_multiple_of(8);
        let is_complete = is_valid && fill(&mut bytes[2..length])?;
        if !is_complete {
            return Ok(Some(offset));
        }
        let mut rest = &bytes[2..length];
        let frame = Frame {
            cpu: rest.get_i16_le(),
            pid: rest.get_u32_le(),
            time: rest.get_u64_le(),
            kind: rest.get_u64_le() as u8,
            body: rest,
        };
        visit(frame).with_context(|| format!("at byte {offset}"))?;
        offset += length as u64;
    }
    Ok(None)
}
