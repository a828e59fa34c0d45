//! Reads a sample's stack copy: the bytes of the user stack (perf's `PERF_SAMPLE_STACK_USER`). If
//! the stack was too large, the copy may hold only its two ends, with a gap between them.

use super::frame::UnwindError;
use crate::arch::Registers;

#[derive(Clone, Copy)]
pub struct StackCopy<'a> {
    /// The address of the first byte.
    pub base: u64,
    pub words: &'a [u64],
    /// The size of an address in bytes: 4 or 8.
    pub word_size: u64,
    /// Number of stack bytes omitted between `words` and `outer_words`.
    gap_bytes: u64,
    /// The outermost part of a 64-bit stack that was too large to copy completely.
    outer_words: &'a [u64],
    /// The valid bits of a user address.
    pub address_mask: u64,
}

impl<'a> StackCopy<'a> {
    /// A nonzero `gap_bytes` is the number of bytes omitted between the two halves of `copy`.
    pub fn new(base: u64, copy: &'a [u64], word_size: u64, gap_bytes: u32) -> Self {
        let (words, outer_words) = copy.split_at(copy.len() / if gap_bytes == 0 { 1 } else { 2 });
        let gap_bytes = gap_bytes.into();
        Self {
            base,
            words,
            word_size,
            gap_bytes,
            outer_words,
            address_mask: u64::MAX,
        }
    }

    /// Strips the pointer authentication code from a return address.
    #[inline]
    pub fn strip_pac(&self, return_address: u64) -> u64 {
        return_address & self.address_mask
    }

    /// Reads an address-sized value.
    #[inline]
    pub fn read(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.base);
        if offset.is_multiple_of(8) && self.word_size == 8 {
            let inner = self.words.get(usize::try_from(offset / 8).ok()?);
            inner.copied().or_else(|| self.read_outer(offset))
        } else {
            self.read_unaligned(offset)
        }
    }

    #[cold]
    fn read_outer(&self, offset: u64) -> Option<u64> {
        let offset = offset.checked_sub(size_of_val(self.words) as u64 + self.gap_bytes)?;
        self.outer_words
            .get(usize::try_from(offset / 8).ok()?)
            .copied()
    }

    /// Returns the caller's value of a register, given its save `slot` and its `current` value. In
    /// an epilogue, CFI still refers to a slot that was popped: that slot is below the copy, and
    /// the register is already restored.
    #[inline]
    pub(super) fn restore(&self, slot: u64, current: u64) -> u64 {
        self.read(slot).unwrap_or_else(|| {
            if self.is_omitted(slot) {
                Registers::UNKNOWN
            } else {
                current
            }
        })
    }

    #[inline]
    pub(super) fn is_omitted(&self, address: u64) -> bool {
        let offset = address.wrapping_sub(self.base);
        offset.wrapping_sub(size_of_val(self.words) as u64) < self.gap_bytes
    }

    #[inline]
    pub(super) fn try_read(&self, address: u64) -> Result<u64, UnwindError> {
        self.read(address).ok_or(UnwindError::Unreadable(address))
    }

    fn read_unaligned(&self, offset: u64) -> Option<u64> {
        let words = self.words.get(usize::try_from(offset / 8).ok()?..)?;
        let mut bytes = (words.iter().flat_map(|it| it.to_ne_bytes())).skip(offset as usize % 8);
        (0..self.word_size).try_fold(0, |value, index| {
            Some(value | u64::from(bytes.next()?) << (8 * index))
        })
    }

    /// Returns whether an address is above the copy, but near enough to be on the same stack.
    pub fn ends_before(&self, address: u64) -> bool {
        const LARGEST_STACK: u64 = 1 << 30;
        let last = (self.words.len() as u64 * 8).saturating_sub(self.word_size - 1);
        (last..LARGEST_STACK).contains(&address.wrapping_sub(self.base))
    }
}
