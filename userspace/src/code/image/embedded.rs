//! Finds an ELF file embedded in another mapped file, such as a library in a zip archive or a
//! program appended to a launcher.

use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};

use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, elf};

use super::Contents;

/// An embedded ELF file must be page-aligned to be mapped.
const PAGE_BYTES: u64 = 4096;
/// How far before the mapped code to search for the ELF header.
const MAX_SEARCHED_BYTES: u64 = 256 << 20;

/// Returns the byte range of the ELF file that contains `offset`, up to the end of its last
/// segment. Reads only headers, and for an ordinary file only the first page.
pub fn elf_around(contents: &Contents, offset: u64) -> Option<Range<u64>> {
    let size = contents.size();
    let elf_at = |start: u64| {
        let page = contents.read(start, PAGE_BYTES.min(size.checked_sub(start)?))?;
        let end = segments_end::<elf::FileHeader64<Endianness>>(&page)
            .or_else(|| segments_end::<elf::FileHeader32<Endianness>>(&page))?;
        Some(start..start.saturating_add(end)).filter(|it| it.contains(&offset))
    };
    let pages = offset.saturating_sub(MAX_SEARCHED_BYTES) / PAGE_BYTES..=offset / PAGE_BYTES;
    let mut starts = pages.rev().map(|page| page * PAGE_BYTES);
    elf_at(0).or_else(|| starts.find_map(elf_at))
}

/// Returns the end offset of the last segment, given an ELF file's first page.
fn segments_end<H: FileHeader<Endian = Endianness>>(page: &[u8]) -> Option<u64> {
    let header = H::parse(page).ok()?;
    let endian = header.endian().ok()?;
    // Tools that patch ELF files may move the program headers beyond the first page.
    let Ok(headers) = header.program_headers(endian, page) else {
        return Some(u64::MAX);
    };
    let ranges = headers.iter().map(|program| program.file_range(endian));
    ranges
        .map(|(offset, size)| offset.saturating_add(size))
        .max()
}

/// Returns the path that denotes an embedded file, such as `app.apk!0x2000`.
pub fn embedded_path(outer: &Path, start: u64) -> PathBuf {
    let mut path = OsString::from(outer);
    path.push(format!("!{start:#x}"));
    path.into()
}

pub fn split_embedded_path(path: &Path) -> Option<(PathBuf, u64)> {
    let (outer, start) = path.file_name()?.to_str()?.rsplit_once("!0x")?;
    Some((
        path.with_file_name(outer),
        u64::from_str_radix(start, 16).ok()?,
    ))
}
