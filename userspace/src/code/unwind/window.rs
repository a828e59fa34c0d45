//! The copy of a user stack that came with a sample.

use super::frame::Stuck;
use crate::arch::Registers;

#[derive(Clone, Copy)]
pub struct Window<'a> {
    /// The address of the first byte.
    pub base: u64,
    pub words: &'a [u64],
    /// The size of an address in bytes: 4 or 8.
    pub word: u64,
    /// The bytes of stack that are missing between `words` and `outer`.
    gap: u64,
    /// The outer end of a 64-bit stack that was too large to be copied whole.
    outer: &'a [u64],
    /// The bits that an address of the process can have.
    pub address_mask: u64,
}

impl<'a> Window<'a> {
    /// Unless `gap` is 0, so many bytes are left out between the halves of `copy`.
    pub fn new(base: u64, copy: &'a [u64], word: u64, gap: u32) -> Self {
        let (words, outer) = copy.split_at(copy.len() / if gap == 0 { 1 } else { 2 });
        let gap = gap.into();
        Self {
            base,
            words,
            word,
            gap,
            outer,
            address_mask: u64::MAX,
        }
    }

    /// A return address without the signature of pointer authentication.
    #[inline]
    pub fn unsigned(&self, return_address: u64) -> u64 {
        return_address & self.address_mask
    }

    /// The address-sized value at an address.
    #[inline]
    pub fn read(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.base);
        if offset.is_multiple_of(8) && self.word == 8 {
            let inner = self.words.get(usize::try_from(offset / 8).ok()?);
            inner.copied().or_else(|| self.read_outer(offset))
        } else {
            self.read_across(offset)
        }
    }

    #[cold]
    fn read_outer(&self, offset: u64) -> Option<u64> {
        let offset = offset.checked_sub(size_of_val(self.words) as u64 + self.gap)?;
        self.outer.get(usize::try_from(offset / 8).ok()?).copied()
    }

    /// The caller's value of a register that has the value `own`, and was saved at `slot`. In an
    /// epilogue, rows go on naming a slot that was popped: it is below the copy, and the register
    /// has its value back.
    #[inline]
    pub(super) fn restore(&self, slot: u64, own: u64) -> u64 {
        self.read(slot).unwrap_or_else(|| {
            if self.is_in_gap(slot) {
                Registers::UNKNOWN
            } else {
                own
            }
        })
    }

    #[inline]
    pub(super) fn is_in_gap(&self, address: u64) -> bool {
        let offset = address.wrapping_sub(self.base);
        offset.wrapping_sub(size_of_val(self.words) as u64) < self.gap
    }

    /// Like [`Self::read`], for a value that a step cannot do without.
    #[inline]
    pub(super) fn need(&self, address: u64) -> Result<u64, Stuck> {
        self.read(address).ok_or(Stuck::Unreadable(address))
    }

    fn read_across(&self, offset: u64) -> Option<u64> {
        let words = self.words.get(usize::try_from(offset / 8).ok()?..)?;
        let mut bytes =
            (words.iter().flat_map(|word| word.to_ne_bytes())).skip(offset as usize % 8);
        (0..self.word).try_fold(0, |value, place| {
            Some(value | u64::from(bytes.next()?) << (8 * place))
        })
    }

    /// Whether an address lies above the copy, but near enough to be on the same stack.
    pub fn ends_before(&self, address: u64) -> bool {
        const LARGEST_STACK: u64 = 1 << 30;
        let last = (self.words.len() as u64 * 8).saturating_sub(self.word - 1);
        (last..LARGEST_STACK).contains(&address.wrapping_sub(self.base))
    }
}
