//! Reads through gzip, zstd or xz, up to a limit on how much may come out.

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::rc::Rc;

use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;

/// What may come out: this many times what went in, beyond a first allowance. The text of `perf script`,
/// which packs best, reaches a few hundred.
const MAX_RATIO: u64 = 2000;
const ALLOWANCE_BYTES: u64 = 64 << 20;
/// `xz -9` needs 65 MiB. zstd's own limit is a window of 128 MiB.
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
            // pzstd starts with a frame to be skipped.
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
}

/// How many more bytes may be unpacked from one file, through however many layers.
#[derive(Clone)]
pub struct Allowance(Rc<Cell<u64>>);

impl Allowance {
    /// Gives the file to read from, each byte of which adds to the allowance.
    pub fn for_file<'a>(file: impl Read + 'a) -> (Self, impl Read + 'a) {
        let allowance = Self(Rc::new(Cell::new(ALLOWANCE_BYTES)));
        (allowance.clone(), Packed(file, allowance))
    }

    pub fn unpack<'a>(
        &self,
        compression: Compression,
        input: impl Read + 'a,
    ) -> io::Result<Box<dyn Read + 'a>> {
        let decoder: Box<dyn Read> = match compression {
            Compression::Gzip => Box::new(MultiGzDecoder::new(input)),
            Compression::Zstd => Box::new(zstd::Decoder::new(input)?),
            Compression::Xz => Box::new(XzReader::new_mem_limit(
                BufReader::new(input),
                true,
                MAX_XZ_KIB,
            )),
        };
        Ok(Box::new(Unpacked(decoder, self.clone())))
    }
}

struct Packed<R>(R, Allowance);

impl<R: Read> Read for Packed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let Allowance(left) = &self.1;
        left.set(left.get().saturating_add(count as u64 * MAX_RATIO));
        Ok(count)
    }
}

struct Unpacked<R>(R, Allowance);

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let Allowance(left) = &self.1;
        left.set(left.get().checked_sub(count as u64).ok_or_else(|| {
            io::Error::other(format!(
                "it unpacks to more than the limit of {MAX_RATIO} times its size: \
                 if you trust it, unpack it first"
            ))
        })?);
        Ok(count)
    }
}
