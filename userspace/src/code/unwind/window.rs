//! The copy of a user stack that came with a sample.

use super::frame::Stuck;

#[derive(Clone, Copy)]
pub struct Window<'a> {
    /// The address of the first byte.
    pub base: u64,
    pub words: &'a [u64],
    /// The size of an address in bytes: 4 or 8.
    pub word: u64,
}

impl Window<'_> {
    /// The address-sized value at an address.
    #[inline]
    pub fn read(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.base);
        if offset.is_multiple_of(8) && self.word == 8 {
            self.words.get(usize::try_from(offset / 8).ok()?).copied()
        } else {
            self.read_across(offset)
        }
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
