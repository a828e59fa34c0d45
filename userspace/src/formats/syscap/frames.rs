//! Reads the header of a `.syscap`, and splits the rest into frames (Sysprof's term for records).

use std::io::{self, BufRead, Seek};

use anyhow::{Context, Result, ensure};

use super::{FRAME_HEADER_BYTES, HEADER_BYTES};
use crate::formats::fields::Fields;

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
    pub body: Fields<'a>,
}

pub fn header(input: &mut (impl BufRead + Seek)) -> Result<Header> {
    let mut bytes = [0; HEADER_BYTES];
    input.rewind()?;
    (input.read_exact(&mut bytes)).context("it is cut off in its header")?;
    ensure!(
        bytes[5] & 1 == 1,
        "it was recorded on a big-endian machine, and only little-endian files are read"
    );
    let time = |at: usize| Fields(&bytes[at..]).u64().unwrap_or(0);
    Ok(Header {
        date: String::from_utf8_lossy(Fields(&bytes[8..72]).text()).into(),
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
        let length = usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
        let is_valid = has_length && length >= FRAME_HEADER_BYTES && length.is_multiple_of(8);
        let is_whole = is_valid && fill(&mut bytes[2..length])?;
        let Some(frame) = is_whole.then(|| parse(&bytes[2..length])).flatten() else {
            return Ok(Some(offset));
        };
        visit(frame).with_context(|| format!("at byte {offset}"))?;
        offset += length as u64;
    }
    Ok(None)
}

fn parse(bytes: &[u8]) -> Option<Frame<'_>> {
    let mut fields = Fields(bytes);
    Some(Frame {
        cpu: fields.u16()? as i16,
        pid: fields.u32()?,
        time: fields.u64()?,
        kind: fields.u64()? as u8,
        body: fields,
    })
}
