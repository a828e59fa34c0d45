//! Reads variable-length fields of binary records. [`bytes::Buf`] reads the integers.

/// Takes a NUL-terminated string off the front. Without a NUL, takes all that is left.
pub fn c_string<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let (text, rest) = bytes.split_at(memchr::memchr(0, bytes).unwrap_or(bytes.len()));
    *bytes = rest.get(1..).unwrap_or_default();
    text
}

/// Iterates over little-endian 64-bit words.
#[inline]
pub fn words(bytes: &[u8]) -> impl DoubleEndedIterator<Item = u64> + '_ {
    (bytes.as_chunks().0.iter()).map(|&word| u64::from_le_bytes(word))
}
