//! Types for the three kinds of instruction address, and the conversions between them.
//!
//! ```text
//! Address --(the mapping at that time)--> FileOffset --(the PT_LOAD that holds it)--> ElfAddress
//! ```

use crate::profile::Segment;

/// A virtual address in a running process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileOffset(pub u64);

/// A link-time virtual address, as used by an ELF file's symbols and CFI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ElfAddress(pub u64);

impl Address {
    /// Returns an address inside the call instruction. The return address itself may belong to
    /// another line, or to another function if the call never returns.
    #[inline]
    pub fn of_call(return_address: u64) -> Self {
        Self(return_address.wrapping_sub(1))
    }
}

impl FileOffset {
    pub fn to_elf(self, segments: &[Segment]) -> Option<ElfAddress> {
        segments.iter().find_map(|segment| {
            let delta = self.0.checked_sub(segment.offset)?;
            (delta < segment.size).then(|| ElfAddress(segment.address.wrapping_add(delta)))
        })
    }
}

impl ElfAddress {
    pub fn to_offset(self, segments: &[Segment]) -> Option<FileOffset> {
        segments.iter().find_map(|segment| {
            let delta = self.0.checked_sub(segment.address)?;
            (delta < segment.size).then(|| FileOffset(segment.offset.wrapping_add(delta)))
        })
    }
}
