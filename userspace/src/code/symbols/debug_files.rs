//! Finds a binary's separate debug files, and verifies them by build ID or CRC.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use lzma_rust2::XzReader;

use super::Search;
use crate::code::image::{Contents, Elf, open_plain};
use crate::profile::Name;

const SYSTEM_DIR: &str = "/usr/lib/debug";
/// Size limit on MiniDebugInfo, which holds only symbols.
const MAX_MINI_BYTES: u64 = 256 << 20;

pub fn open_elf(path: &Path) -> Option<Elf> {
    Elf::parse(open_plain(path).ok()?.into())
}

fn roots(search: &Search) -> impl Iterator<Item = &Path> {
    (search.debug_dirs.iter().map(PathBuf::as_path)).chain([Path::new(SYSTEM_DIR)])
}

fn by_build_id(build_id: &[u8], search: &Search) -> Option<Elf> {
    let (first, rest) = build_id.split_first()?;
    let name = format!(".build-id/{first:02x}/{}.debug", hex::encode(rest));
    roots(search)
        .find_map(|root| open_elf(&root.join(&name)).filter(|elf| elf.has_build_id(build_id)))
}

/// Returns whether symbols for a binary's non-exported functions are available locally.
pub fn has_local_names(path: &Path) -> bool {
    open_elf(path).is_some_and(|elf| {
        elf.section(".symtab")
            .or(elf.section(".gnu_debugdata"))
            .is_some()
            || by_build_id(&elf.build_id, &Search::default()).is_some()
    })
}

/// Finds the debug file, or an unstripped copy, of the binary that was at `path`.
pub fn find(
    path: &Path,
    build_id: &[u8],
    program: Option<&Elf>,
    search: &Search,
    notes: &mut Vec<Name>,
) -> Option<Elf> {
    find_local(path, build_id, program, search).or_else(|| search.downloads.fetch(build_id, notes))
}

/// Searches only the standard directories and never downloads, so the recorder can call it.
pub fn installed_debug_file(path: &Path, program: &Elf) -> Option<Elf> {
    find_local(path, &program.build_id, Some(program), &Search::default())
}

fn find_local(path: &Path, build_id: &[u8], program: Option<&Elf>, search: &Search) -> Option<Elf> {
    let has_names = |elf: &Elf| elf.section(".symtab").is_some() || super::dwarf::has_dwarf(elf);
    let by_link = || {
        let (name, crc) = program?.debuglink()?;
        let name = Path::new(OsStr::from_bytes(&name)).file_name()?;
        let folder = path.parent()?;
        let inside = folder.strip_prefix("/").unwrap_or(folder);
        let folders = [folder.to_owned(), folder.join(".debug")].into_iter();
        let folders =
            folders.chain(roots(search).flat_map(|root| [root.join(inside), root.into()]));
        let is_its_own = |elf: &Elf| {
            if build_id.is_empty() || elf.build_id.is_empty() {
                checksum(&elf.contents) == Some(crc)
            } else {
                elf.has_build_id(build_id)
            }
        };
        let mut files = folders.filter_map(|folder| open_elf(&folder.join(name)));
        files.find(|elf| has_names(elf) && is_its_own(elf))
    };
    let by_name = || {
        let name = path.file_name()?;
        let mut with_ending = name.to_owned();
        with_ending.push(".debug");
        let paths =
            (search.debug_dirs.iter()).flat_map(|dir| [dir.join(&with_ending), dir.join(name)]);
        (paths.filter_map(|path| open_elf(&path)))
            .find(|elf| elf.has_build_id(build_id) && has_names(elf))
    };
    by_build_id(build_id, search)
        .or_else(by_link)
        .or_else(by_name)
}

/// Finds the dwz supplementary file named by `.gnu_debugaltlink`.
pub fn shared_part(debug: &Elf, search: &Search, notes: &mut Vec<Name>) -> Option<Elf> {
    let link = debug.read_named(".gnu_debugaltlink")?;
    let (path, build_id) = link.split_at(link.iter().position(|&byte| byte == 0)?);
    let path = Path::new(OsStr::from_bytes(path));
    let build_id = &build_id[1..];
    let beside = debug
        .contents
        .path()
        .and_then(|own| Some(own.parent()?.join(path)));
    let inside = path.strip_prefix(SYSTEM_DIR).unwrap_or(path);
    let paths = beside
        .into_iter()
        .chain(roots(search).map(|root| root.join(inside)));
    (paths
        .filter_map(|path| open_elf(&path))
        .find(|elf| elf.has_build_id(build_id)))
    .or_else(|| by_build_id(build_id, search))
    .or_else(|| search.downloads.fetch(build_id, notes))
}

/// Decompresses `.gnu_debugdata`, the symbol table that some distributions keep in stripped files.
pub fn mini_debug_info(program: &Elf) -> Option<Elf> {
    let packed = program.read_named(".gnu_debugdata")?;
    let mut input = XzReader::new_mem_limit(&packed[..], false, (MAX_MINI_BYTES >> 10) as u32)
        .take(MAX_MINI_BYTES);
    let mut unpacked = Vec::new();
    input.read_to_end(&mut unpacked).ok()?;
    (input.limit() > 0).then(|| Elf::parse(Contents::Bytes(unpacked.into())))?
}

fn checksum(contents: &Contents) -> Option<u32> {
    const PIECE: u64 = 1 << 20;
    let mut crc = crc32fast::Hasher::new();
    let size = contents.size();
    if size > contents.most_to_read() {
        return None;
    }
    for offset in (0..size).step_by(PIECE as usize) {
        crc.update(&contents.read(offset, PIECE.min(size - offset))?);
    }
    Some(crc.finalize())
}
