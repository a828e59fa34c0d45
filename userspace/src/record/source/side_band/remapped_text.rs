//! Recognises a program's text after it has been remapped, at the same address, onto anonymous
//! memory or a hugetlbfs file. Databases and runtimes do this to reduce TLB misses.
//!
//! Such text fills a gap in the mappings of a file that is still loaded, exactly where one of the
//! file's executable segments belongs. JIT code never does: the loader reserves those addresses.

use std::ops::Range;
use std::path::Path;

use nix::sys::statfs::{HUGETLBFS_MAGIC, statfs};

use crate::code::address::{ElfAddress, FileOffset};
use crate::code::image::Elf;
use crate::pipeline::perf_record::MapEntry;
use crate::profile::Segment;
use crate::record::host::procfs;

/// Returns whether a mapping is of an unlinked hugetlbfs file, created only to get huge pages.
pub(super) fn is_huge_page_file(entry: &MapEntry) -> bool {
    let is_on_hugetlbfs =
        |path: &Path| statfs(path).is_ok_and(|it| it.filesystem_type() == HUGETLBFS_MAGIC);
    let dir = || entry.file_path()?.parent();
    entry.path.ends_with(b" (deleted)") && dir().is_some_and(is_on_hugetlbfs)
}

/// Maximum gap between one file's mappings: segments are aligned to at most a huge page.
const MAX_GAP_BYTES: u64 = 2 << 20;

/// A snapshot of a process's file mappings, sorted by address.
pub struct FileMappings(Vec<MapEntry>);

impl FileMappings {
    pub fn read(tid: u32) -> Self {
        let mut entries = procfs::maps(tid);
        entries.retain(|entry| entry.file_path().is_some() && !is_huge_page_file(entry));
        Self(entries)
    }

    /// Removes a mapping that turned out not to be of an ELF file.
    pub fn remove(&mut self, entry: &MapEntry) {
        self.0.retain(|it| it.start != entry.start);
    }

    /// Returns up to two mappings that overlap `entry` or are just before and after it.
    pub fn around<'a>(&'a self, entry: &MapEntry) -> impl Iterator<Item = &'a MapEntry> + use<'a> {
        let first = self.0.partition_point(|it| it.end <= entry.start);
        let near =
            entry.start.saturating_sub(MAX_GAP_BYTES)..entry.end.saturating_add(MAX_GAP_BYTES);
        let neighbours = self.0.iter().skip(first.saturating_sub(1)).take(2);
        neighbours.filter(move |it| it.end >= near.start && it.start <= near.end)
    }
}

/// Returns the file offset that corresponds to the start of `entry`, if `entry` replaces text of
/// `elf`. `neighbour` is a nearby mapping of that file.
pub fn offset_in_file(elf: &Elf, neighbour: &MapEntry, entry: &MapEntry) -> Option<u64> {
    let page = crate::sys::page_size() as u64;
    // A page can belong to two segments, and so be mapped at two addresses. Try each.
    let mut segments = elf.segments.iter().filter(|segment| {
        let pages = segment.offset / page * page..segment.offset.saturating_add(segment.size);
        pages.contains(&neighbour.offset)
    });
    segments.find_map(|segment| {
        let address = (segment.address.wrapping_sub(segment.offset)).wrapping_add(neighbour.offset);
        let start = address.wrapping_add(entry.start.wrapping_sub(neighbour.start));
        let end = start.checked_add(entry.end - entry.start)?;
        let neighbour_range = address..address.checked_add(neighbour.end - neighbour.start)?;
        let overlaps = |a: &Range<u64>, b: &Range<u64>| a.start < b.end && b.start < a.end;
        let code = elf.code.iter().find(|code| overlaps(code, &(start..end)))?;
        // Memory that extends beyond the file's address range is not remapped text.
        let end_of = |segment: &Segment| segment.address.saturating_add(segment.size);
        let loaded_end = elf.segments.iter().map(end_of).max()?;
        if start < elf.segments[0].address / page * page || end / page > loaded_end.div_ceil(page) {
            return None;
        }
        // A non-executable mapping of the code means that the file is mapped as data, not loaded.
        if overlaps(&neighbour_range, code) && !neighbour.is_code {
            return None;
        }
        let FileOffset(offset) = ElfAddress(code.start).to_offset(&elf.segments)?;
        Some(offset.wrapping_add(start.wrapping_sub(code.start)))
    })
}
