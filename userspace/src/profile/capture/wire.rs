//! Encodes and decodes the varints and strings inside a capture's blocks.

use anyhow::{Context, Result};

use crate::profile::Name;

#[derive(Default)]
pub struct Encoder(pub Vec<u8>);

impl Encoder {
    #[inline]
    pub fn varint(&mut self, value: impl Into<u64>) {
        let mut value = value.into();
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    /// Writes many varints, faster than one call each.
    #[inline(always)]
    pub fn varints(&mut self, values: impl IntoIterator<Item = u64>) {
        const MAX_BYTES: usize = 10;
        let (mut buffer, mut length) = ([0; 256 + MAX_BYTES], 0);
        for mut value in values {
            if length >= 256 {
                self.0
                    .extend_from_slice(&buffer[..std::mem::take(&mut length)]);
            }
            if value < 0x80 {
                buffer[length] = value as u8;
                length += 1;
            } else if value < 0x4000 {
                (buffer[length], buffer[length + 1]) = (value as u8 | 0x80, (value >> 7) as u8);
                length += 2;
            } else {
                while value >= 0x80 {
                    buffer[length] = value as u8 | 0x80;
                    (length, value) = (length + 1, value >> 7);
                }
                buffer[length] = value as u8;
                length += 1;
            }
        }
        self.0.extend_from_slice(&buffer[..length]);
    }

    pub fn count(&mut self, count: usize) {
        self.varint(count as u64);
    }

    pub fn bytes(&mut self, bytes: impl AsRef<[u8]>) {
        self.count(bytes.as_ref().len());
        self.0.extend_from_slice(bytes.as_ref());
    }

    /// Writes the index of `value` in `all`.
    #[inline]
    pub fn variant<T: PartialEq>(&mut self, all: &[T], value: T) {
        self.count(
            all.iter()
                .position(|it| *it == value)
                .expect("the list is complete"),
        );
    }
}

/// Zigzag-encodes a wrapping difference, so that small values of either sign stay small.
#[inline]
pub fn zigzag(difference: u64) -> u64 {
    (difference << 1) ^ ((difference as i64) >> 63) as u64
}

#[inline]
pub fn unzigzag(number: u64) -> u64 {
    (number >> 1) ^ (number & 1).wrapping_neg()
}

pub struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    #[inline]
    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for (index, &byte) in self.0.iter().take(10).enumerate() {
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.0 = &self.0[index + 1..];
                return Ok(value);
            }
        }
        Err(malformed("a varint is unterminated"))
    }

    /// Reads a varint, and checks that it fits in `T`.
    #[inline]
    pub fn narrow<T: TryFrom<u64>>(&mut self) -> Result<T> {
        T::try_from(self.varint()?).map_err(|_| malformed("a number is too large"))
    }

    /// Reads an index into a table of `length` entries, and checks its bounds.
    #[inline]
    pub fn index(&mut self, length: usize) -> Result<u32> {
        checked_index(self.varint()?, length)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length: usize = self.narrow()?;
        self.0.split_off(..length).context("a string is truncated")
    }

    pub fn name(&mut self) -> Result<Name> {
        self.bytes().map(Name::new)
    }

    /// Reads an index into `all`, and returns that value.
    #[inline]
    pub fn variant<T: Copy>(&mut self, all: &[T]) -> Result<T> {
        Ok(all[self.index(all.len())? as usize])
    }
}

#[inline]
pub fn checked_index(index: u64, length: usize) -> Result<u32> {
    match index < length as u64 {
        true => Ok(index as u32),
        false => Err(malformed("an index is out of range")),
    }
}

#[cold]
fn malformed(what: &'static str) -> anyhow::Error {
    anyhow::Error::msg(what)
}
