//! Finds an ELF file that is mapped from inside another file: a library in a zip archive, or the
//! payload behind a launcher.

use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};

use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, elf};

use super::Contents;

/// It has to start on a page, or it could not be mapped.
const PAGE_BYTES: u64 = 4096;
/// How far before its code the start of an ELF file is looked for.
const MAX_SEARCHED_BYTES: u64 = 256 << 20;

/// The part of `contents` that is loaded as the ELF file which `offset` is in. It reads only
/// headers, and for an ordinary file only the first page.
pub fn elf_around(contents: &Contents, offset: u64) -> Option<Range<u64>> {
    let size = contents.size();
    let elf_at = |start: u64| {
        let page = contents.read(start, PAGE_BYTES.min(size.checked_sub(start)?))?;
        let end = loaded_bytes::<elf::FileHeader64<Endianness>>(&page)
            .or_else(|| loaded_bytes::<elf::FileHeader32<Endianness>>(&page))?;
        Some(start..start.saturating_add(end)).filter(|it| it.contains(&offset))
    };
    let pages = offset.saturating_sub(MAX_SEARCHED_BYTES) / PAGE_BYTES..=offset / PAGE_BYTES;
    let mut starts = pages.rev().map(|page| page * PAGE_BYTES);
    elf_at(0).or_else(|| starts.find_map(elf_at))
}

/// Where the last segment ends, in a file that begins with `page`.
fn loaded_bytes<H: FileHeader<Endian = Endianness>>(page: &[u8]) -> Option<u64> {
    let header = H::parse(page).ok()?;
    let endian = header.endian().ok()?;
    // Tools that edit a file may move its program headers far back.
    let Ok(programs) = header.program_headers(endian, page) else {
        return Some(u64::MAX);
    };
    let ranges = programs.iter().map(|program| program.file_range(endian));
    ranges
        .map(|(offset, size)| offset.saturating_add(size))
        .max()
}

/// The name of an embedded file, such as `app.apk!0x2000`.
pub fn embedded_path(outer: &Path, start: u64) -> PathBuf {
    let mut path = OsString::from(outer);
    path.push(format!("!{start:#x}"));
    path.into()
}

/// Undoes [`embedded_path`].
pub fn split_embedded_path(path: &Path) -> Option<(PathBuf, u64)> {
    let (outer, start) = path.file_name()?.to_str()?.rsplit_once("!0x")?;
    Some((
        path.with_file_name(outer),
        u64::from_str_radix(start, 16).ok()?,
    ))
}
