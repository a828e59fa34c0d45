//! Splits the data section of a `perf.data` into records, decompressing them if necessary.
//!
//! A record's fields, by byte offset: 0 type, 4 misc, 6 size, 8 body.
//!
//! Compressed records together form one zstd stream. An inner record may span two of them.

use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use bytes::Buf;
use zstd::stream::raw::{DParameter, Decoder, InBuffer, Operation, OutBuffer};

use crate::formats::limits::{Budget, Resource};

const TRACING_DATA: u32 = 66;
const AUXTRACE: u32 = 71;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;

/// Larger than any record, but small enough to stay in the CPU cache.
const CHUNK_BYTES: usize = 256 << 10;
/// perf's highest compression level needs a 128 MiB window.
const MAX_WINDOW_LOG: u32 = 27;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub kind: u32,
    pub misc: u16,
    pub body: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Clean,
    /// The data ends inside a record, or at a record with an invalid size.
    Truncated,
}

enum Next<'a> {
    Complete(Record<'a>),
    Partial,
    Invalid,
}

fn next_record<'a>(bytes: &mut &'a [u8]) -> Next<'a> {
    let mut fields = *bytes;
    if fields.len() < 8 {
        return Next::Partial;
    }
    let (kind, misc, size) = (
        fields.get_u32_le(),
        fields.get_u16_le(),
        fields.get_u16_le(),
    );
    let Some(body_bytes) = size.checked_sub(8) else {
        return Next::Invalid;
    };
    let Some(body) = fields.split_off(..body_bytes.into()) else {
        return Next::Partial;
    };
    *bytes = fields;
    Next::Complete(Record { kind, misc, body })
}

/// Calls `visit` for every record, in file order.
pub fn for_each(
    mut input: impl Read,
    budget: &Budget,
    mut visit: impl FnMut(Record) -> Result<()>,
) -> Result<End> {
    let mut decompressor = Decompressor::new(budget)?;
    let mut buffer = Vec::with_capacity(2 * CHUNK_BYTES);
    while input
        .by_ref()
        .take(CHUNK_BYTES as u64)
        .read_to_end(&mut buffer)?
        > 0
    {
        let mut rest = &buffer[..];
        loop {
            let record = match next_record(&mut rest) {
                Next::Complete(record) => record,
                Next::Partial => break,
                Next::Invalid => return Ok(End::Truncated),
            };
            let mut fields = record.body;
            match record.kind {
                COMPRESSED => decompressor.decompress(record.body, &mut visit)?,
                COMPRESSED2 => {
                    let compressed = fields
                        .try_get_u64_le()
                        .ok()
                        .and_then(|size| fields.get(..size.try_into().ok()?));
                    decompressor.decompress(
                        compressed.context("a compressed record is damaged")?,
                        &mut visit,
                    )?;
                }
                // These two are followed by data that their header size does not include.
                TRACING_DATA => skip(
                    fields.try_get_u32_le().ok().map(u64::from),
                    &mut rest,
                    &mut input,
                )?,
                AUXTRACE => skip(fields.try_get_u64_le().ok(), &mut rest, &mut input)?,
                _ => visit(record)?,
            }
        }
        buffer.drain(..buffer.len() - rest.len());
    }
    match buffer.is_empty() && decompressor.buffer.is_empty() {
        true => Ok(End::Clean),
        false => Ok(End::Truncated),
    }
}

fn skip(count: Option<u64>, buffered: &mut &[u8], input: impl Read) -> io::Result<()> {
    io::copy(
        &mut Read::chain(buffered, input).take(count.unwrap_or(0)),
        &mut io::sink(),
    )
    .map(drop)
}

struct Decompressor {
    decoder: Decoder<'static>,
    /// Decompressed bytes that do not yet form a complete record.
    buffer: Vec<u8>,
    budget: Budget,
}

impl Decompressor {
    fn new(budget: &Budget) -> Result<Self> {
        let mut decoder = Decoder::new()?;
        decoder.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG))?;
        Ok(Self {
            decoder,
            buffer: Vec::new(),
            budget: budget.clone(),
        })
    }

    fn decompress(
        &mut self,
        compressed: &[u8],
        visit: &mut impl FnMut(Record) -> Result<()>,
    ) -> Result<()> {
        const DAMAGED: &str = "its compressed data is damaged";
        let mut input = InBuffer::around(compressed);
        loop {
            self.buffer.reserve(CHUNK_BYTES);
            let before = self.buffer.len();
            let mut output = OutBuffer::around_pos(&mut self.buffer, before);
            self.decoder.run(&mut input, &mut output).context(DAMAGED)?;
            let is_drained = input.pos() == compressed.len() && output.pos() < output.capacity();
            (self.budget).spend(Resource::PerfRecords, self.buffer.len() - before)?;
            let mut rest = &self.buffer[..];
            loop {
                match next_record(&mut rest) {
                    Next::Complete(record) => visit(record)?,
                    other => {
                        ensure!(matches!(other, Next::Partial), DAMAGED);
                        break;
                    }
                }
            }
            self.buffer.drain(..self.buffer.len() - rest.len());
            if is_drained {
                return Ok(());
            }
        }
    }
}
