//! The three ways to say where an instruction is.
//!
//! ```text
//! Address --(the mapping at that time)--> FileOffset --(the PT_LOAD that holds it)--> ElfAddress
//! ```

use crate::profile::Segment;

/// Where an instruction was in a process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

/// Where an instruction is in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileOffset(pub u64);

/// Where an ELF file's symbols and tables say that an instruction is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ElfAddress(pub u64);

impl Address {
    /// A byte of the call that returns to `return_address`. What follows a call may belong to
    /// another line, or to another function if the call never returns.
    #[inline]
    pub fn of_call(return_address: u64) -> Self {
        Self(return_address.wrapping_sub(1))
    }
}

impl FileOffset {
    pub fn to_elf(self, segments: &[Segment]) -> Option<ElfAddress> {
        segments.iter().find_map(|segment| {
            let into = self.0.checked_sub(segment.offset)?;
            (into < segment.size).then(|| ElfAddress(segment.address.wrapping_add(into)))
        })
    }
}

impl ElfAddress {
    pub fn to_offset(self, segments: &[Segment]) -> Option<FileOffset> {
        segments.iter().find_map(|segment| {
            let into = self.0.checked_sub(segment.address)?;
            (into < segment.size).then(|| FileOffset(segment.offset.wrapping_add(into)))
        })
    }
}
