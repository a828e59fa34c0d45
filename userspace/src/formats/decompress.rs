//! Streaming gzip, zstd and xz decompression, with a limit on the output size.

use std::io::{self, BufReader, Read};

use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;

use super::limits::{Budget, Resource};

/// Memory limit for the xz decoder. `xz -9` needs 65 MiB; zstd limits its own window to 128 MiB.
const MAX_XZ_KIB: u32 = 256 << 10;

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
    Xz,
}

impl Compression {
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // pzstd output starts with a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Some(Self::Xz),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Xz => "xz",
        }
    }

    /// Wraps `input` in a decoder. Nested compression layers share one budget.
    pub fn decoder<'a>(
        self,
        input: impl Read + 'a,
        budget: &Budget,
    ) -> io::Result<Box<dyn Read + 'a>> {
        let decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(input)),
            Self::Zstd => Box::new(zstd::Decoder::new(input)?),
            Self::Xz => Box::new(XzReader::new_mem_limit(
                BufReader::new(input),
                true,
                MAX_XZ_KIB,
            )),
        };
        Ok(Box::new(Limited(decoder, budget.clone())))
    }
}

struct Limited<R>(R, Budget);

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        (self.1.spend(Resource::Decompressed, count)).map_err(io::Error::other)?;
        Ok(count)
    }
}
