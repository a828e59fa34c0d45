//! Recognises a program's own code after it has been moved, at the same address, into anonymous
//! memory or a file of huge pages. Databases and runtimes do that to spare the TLB.
//!
//! Such code fills a hole among the mappings of a file that is still loaded, just where one of the
//! file's executable segments belongs. Generated code never does: the loader reserves those
//! addresses.

use super::opener::{file_path, is_huge_page_file};
use super::procfs;
use crate::code::address::{ElfAddress, FileOffset};
use crate::code::image::Elf;
use crate::pipeline::perf_record::MapLine;

/// A program's segments are aligned to huge pages at the most, so its mappings lie this close.
const MAX_GAP_BYTES: u64 = 2 << 20;

/// The mappings of files that a process had at some moment, in order.
pub struct FileMappings(Vec<MapLine>);

impl FileMappings {
    pub fn read(tid: u32) -> Self {
        let mut lines = procfs::maps(tid);
        lines.retain(|line| file_path(line).is_some() && !is_huge_page_file(line));
        Self(lines)
    }

    /// Leaves out a mapping that has turned out not to be of a program.
    pub fn remove(&mut self, line: &MapLine) {
        self.0.retain(|it| it.start != line.start);
    }

    /// The mappings that overlap `line` or come just before and after it.
    pub fn around<'a>(&'a self, line: &MapLine) -> impl Iterator<Item = &'a MapLine> + use<'a> {
        let first = self.0.partition_point(|it| it.end <= line.start);
        let near = line.start.saturating_sub(MAX_GAP_BYTES)..line.end.saturating_add(MAX_GAP_BYTES);
        let neighbours = self.0.iter().skip(first.saturating_sub(1)).take(2);
        neighbours.filter(move |it| it.end >= near.start && it.start <= near.end)
    }
}

/// The file offset that the start of `line` stands for, if it takes the place of code of `elf`.
/// `neighbour` is a mapping of that file.
pub fn offset_in_file(elf: &Elf, neighbour: &MapLine, line: &MapLine) -> Option<u64> {
    let page = crate::sys::page_size() as u64;
    // A page may be in two segments, and so be mapped at two addresses: each is tried.
    let mut segments = elf.segments.iter().filter(|segment| {
        let pages = segment.offset / page * page..segment.offset.saturating_add(segment.size);
        pages.contains(&neighbour.offset)
    });
    segments.find_map(|segment| {
        let address = (segment.address.wrapping_sub(segment.offset)).wrapping_add(neighbour.offset);
        let start = address.wrapping_add(line.start.wrapping_sub(neighbour.start));
        let end = start.checked_add(line.end - line.start)?;
        let own_pages = address..address.checked_add(neighbour.end - neighbour.start)?;
        let code = elf
            .code
            .iter()
            .find(|code| start < code.end && code.start < end)?;
        // Memory that reaches outside the file's addresses was not reserved for it.
        let loaded_end = elf
            .segments
            .iter()
            .map(|it| it.address.saturating_add(it.size))
            .max()?;
        if start < elf.segments[0].address / page * page || end / page > loaded_end.div_ceil(page) {
            return None;
        }
        let is_neighbour_code = own_pages.start < code.end && code.start < own_pages.end;
        if is_neighbour_code && !neighbour.is_code {
            return None;
        }
        let FileOffset(offset) = ElfAddress(code.start).to_offset(&elf.segments)?;
        Some(offset.wrapping_add(start.wrapping_sub(code.start)))
    })
}
