//! Finds a binary's separate debug files, and verifies them by build ID or CRC.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use lzma_rust2::XzReader;

use super::SearchOptions;
use crate::code::image::{Contents, Elf, open_regular};
use crate::profile::Name;

const SYSTEM_DIR: &str = "/usr/lib/debug";
/// Size limit on MiniDebugInfo, which holds only symbols.
const MAX_MINI_BYTES: u64 = 256 << 20;

pub fn open_elf(path: &Path) -> Option<Elf> {
    Elf::parse(open_regular(path).ok()?.into())
}

pub fn open_matching(path: &Path, build_id: &[u8]) -> Option<Elf> {
    open_elf(path).filter(|elf| elf.has_build_id(build_id))
}

fn roots(search: &SearchOptions) -> impl Iterator<Item = &Path> {
    (search.debug_dirs.iter().map(PathBuf::as_path)).chain([Path::new(SYSTEM_DIR)])
}

fn by_build_id(build_id: &[u8], search: &SearchOptions) -> Option<Elf> {
    let (first, rest) = build_id.split_first()?;
    let name = format!(".build-id/{first:02x}/{}.debug", hex::encode(rest));
    roots(search).find_map(|root| open_matching(&root.join(&name), build_id))
}

/// Returns whether symbols for a binary's non-exported functions are available locally.
pub fn has_local_symbols(path: &Path) -> bool {
    open_elf(path).is_some_and(|elf| {
        elf.section(".symtab").is_some()
            || elf.section(".gnu_debugdata").is_some()
            || by_build_id(&elf.build_id, &SearchOptions::default()).is_some()
    })
}

/// Finds the debug file, or an unstripped copy, of the binary that was at `path`. Warnings for the
/// user are appended to `notes`.
pub fn find(
    path: &Path,
    build_id: &[u8],
    program: Option<&Elf>,
    search: &SearchOptions,
    notes: &mut Vec<Name>,
) -> Option<Elf> {
    find_local(path, build_id, program, search).or_else(|| search.downloads.fetch(build_id, notes))
}

/// Searches only the standard directories and never downloads, so the recorder can call it.
pub fn installed_debug_file(path: &Path, program: &Elf) -> Option<Elf> {
    let search = SearchOptions::default();
    find_local(path, &program.build_id, Some(program), &search)
}

fn find_local(
    path: &Path,
    build_id: &[u8],
    program: Option<&Elf>,
    search: &SearchOptions,
) -> Option<Elf> {
    let has_symbols = |elf: &Elf| elf.section(".symtab").is_some() || elf.has_dwarf();
    let by_debuglink = || {
        let (name, crc) = program?.debuglink()?;
        let name = Path::new(OsStr::from_bytes(&name)).file_name()?;
        let dir = path.parent()?;
        let relative = dir.strip_prefix("/").unwrap_or(dir);
        let dirs = [dir.to_owned(), dir.join(".debug")].into_iter();
        let dirs = dirs.chain(roots(search).flat_map(|root| [root.join(relative), root.into()]));
        let is_match = |elf: &Elf| {
            if build_id.is_empty() || elf.build_id.is_empty() {
                checksum(&elf.contents) == Some(crc)
            } else {
                elf.has_build_id(build_id)
            }
        };
        let mut files = dirs.filter_map(|dir| open_elf(&dir.join(name)));
        files.find(|elf| has_symbols(elf) && is_match(elf))
    };
    let by_name = || {
        let name = path.file_name()?;
        let mut with_suffix = name.to_owned();
        with_suffix.push(".debug");
        let paths =
            (search.debug_dirs.iter()).flat_map(|dir| [dir.join(&with_suffix), dir.join(name)]);
        (paths.filter_map(|path| open_matching(&path, build_id))).find(has_symbols)
    };
    by_build_id(build_id, search)
        .or_else(by_debuglink)
        .or_else(by_name)
}

/// Finds the dwz supplementary file named by `.gnu_debugaltlink`.
pub fn supplementary_file(
    debug: &Elf,
    search: &SearchOptions,
    notes: &mut Vec<Name>,
) -> Option<Elf> {
    let link = debug.read_named(".gnu_debugaltlink")?;
    let (path, build_id) = link.split_at(link.iter().position(|&byte| byte == 0)?);
    let path = Path::new(OsStr::from_bytes(path));
    let build_id = &build_id[1..];
    let by_link_path = || open_matching(&debug.contents.path()?.parent()?.join(path), build_id);
    let relative = path.strip_prefix(SYSTEM_DIR).unwrap_or(path);
    by_link_path()
        .or_else(|| roots(search).find_map(|root| open_matching(&root.join(relative), build_id)))
        .or_else(|| by_build_id(build_id, search))
        .or_else(|| search.downloads.fetch(build_id, notes))
}

/// Decompresses `.gnu_debugdata`, the symbol table that some distributions keep in stripped files.
pub fn mini_debug_info(program: &Elf) -> Option<Elf> {
    let compressed = program.read_named(".gnu_debugdata")?;
    let mut input = XzReader::new_mem_limit(&compressed[..], false, (MAX_MINI_BYTES >> 10) as u32)
        .take(MAX_MINI_BYTES);
    let mut unpacked = Vec::new();
    input.read_to_end(&mut unpacked).ok()?;
    (input.limit() > 0).then(|| Elf::parse(Contents::Bytes(unpacked.into())))?
}

fn checksum(contents: &Contents) -> Option<u32> {
    const CHUNK: u64 = 1 << 20;
    let mut crc = crc32fast::Hasher::new();
    let size = contents.size();
    if size > contents.max_read_size() {
        return None;
    }
    for offset in (0..size).step_by(CHUNK as usize) {
        crc.update(&contents.read(offset, CHUNK.min(size - offset))?);
    }
    Some(crc.finalize())
}
