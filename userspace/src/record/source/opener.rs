//! Opens the file behind each mapping of code at once, before it can be deleted or replaced, or
//! its mount namespace be gone. Only the first page of an ordinary file is read here.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use nix::sys::statfs::{HUGETLBFS_MAGIC, OVERLAYFS_SUPER_MAGIC, fstatfs, statfs};
use nix::time::ClockId;
use rustc_hash::FxHashMap;

use super::moved_text::{FileMappings, offset_in_file};
use super::{clock, procfs};
use crate::code::image::{
    Contents, Image, JitMap, VDSO, elf_around, embedded_path, is_jitdump, open_plain,
};
use crate::pipeline::event::{Backing, Mapping};
use crate::pipeline::perf_record::MapLine;
use crate::profile::{Stamp, SymbolStatus};

/// A device and an inode.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    /// The open file's own.
    File((u32, u32), u64),
    /// A mapping's, for which a file of another device was found. That is usual on btrfs and
    /// overlays, but a process can also arrange it, to choose the names of another's program. So it
    /// serves only a process whose own file cannot be found.
    Alias((u32, u32), u64),
}

/// An image, and the offsets of the mapped file that it stands for.
#[derive(Clone)]
struct Part {
    offsets: Range<u64>,
    image: Weak<Image>,
}

#[derive(Default)]
pub struct Opener {
    /// While an image lives, its open file keeps the inode from reuse.
    images: FxHashMap<Key, Vec<Part>>,
    /// For 64-bit and for 32-bit processes.
    vdso: [Option<Arc<Image>>; 2],
    jit_maps: FxHashMap<u32, Arc<JitMap>>,
    /// Of processes that map anonymous code, since each last loaded a file.
    file_mappings: FxHashMap<u32, FileMappings>,
}

/// The path of the file behind a mapping, unless it is only memory.
pub fn file_path(line: &MapLine) -> Option<&Path> {
    let path = line.path.strip_suffix(b" (deleted)").unwrap_or(&line.path);
    let is_memory = !path.starts_with(b"/")
        || [&b"//anon"[..], b"/dev/zero", b"/anon_hugepage"].contains(&path)
        || path.starts_with(b"/SYSV");
    (!is_memory).then(|| Path::new(OsStr::from_bytes(path)))
}

/// Whether a mapping is of a nameless file that was made only to have huge pages.
pub(super) fn is_huge_page_file(line: &MapLine) -> bool {
    let is_on_hugetlbfs =
        |path: &Path| statfs(path).is_ok_and(|it| it.filesystem_type() == HUGETLBFS_MAGIC);
    line.path.ends_with(b" (deleted)")
        && file_path(line)
            .and_then(Path::parent)
            .is_some_and(is_on_hugetlbfs)
}

impl Opener {
    /// `time` is when the mapping was made, if that is known.
    pub fn mapping(&mut self, pid: u32, tid: u32, time: Option<u64>, line: &MapLine) -> Mapping {
        let path = file_path(line);
        let is_memfd = line.path.starts_with(b"/memfd:");
        let mut offset = line.offset;
        let backing = match path {
            Some(path) if !line.is_code && !is_memfd => Backing::Data(path.into()),
            _ if !line.is_code || line.path == b"[vsyscall]" => Backing::Anonymous,
            None if line.path == VDSO.as_bytes() => Backing::Image(self.vdso(tid, line)),
            Some(path) if is_jitdump(path) => {
                if let Ok(dump) = open(tid, time, line, path) {
                    let offset = clock::namespace_offset(&tid.to_string());
                    self.jit_map(pid, tid).add_dump(dump, Some(offset));
                }
                Backing::Data(path.into())
            }
            _ => {
                let in_file = self.image(tid, time, line);
                if in_file.is_some() {
                    self.file_mappings.remove(&pid);
                }
                match in_file.or_else(|| self.moved_text(pid, tid, line)) {
                    Some((image, in_image)) => {
                        offset = in_image;
                        Backing::Image(image)
                    }
                    None => Backing::Generated(self.jit_map(pid, tid)),
                }
            }
        };
        Mapping {
            range: line.start..line.end,
            offset,
            backing,
        }
    }

    /// The process has ended, or has become another program.
    pub fn forget(&mut self, pid: u32) {
        self.file_mappings.remove(&pid);
        if let Some(map) = self.jit_maps.remove(&pid) {
            map.hold();
        }
    }

    /// The image that is mapped, and the mapping's offset in it. Nothing for mere memory, even if a
    /// memfd or a file of huge pages is behind it.
    fn image(&mut self, tid: u32, time: Option<u64>, line: &MapLine) -> Option<(Arc<Image>, u64)> {
        let path = file_path(line).filter(|_| !is_huge_page_file(line))?;
        let mapped = Key::File(line.device, line.inode);
        let alias = Key::Alias(line.device, line.inode);
        if let Some(known) = self.known(mapped, line.offset) {
            return Some(known);
        }
        let file = open(tid, time, line, path).map(Arc::new);
        let metadata = file.as_ref().ok().and_then(|file| file.metadata().ok());
        let key = metadata.map_or(alias, |it| {
            Key::File((libc::major(it.dev()), libc::minor(it.dev())), it.ino())
        });
        let whole = file.clone().map(|file| Contents::File(file, 0));
        let is_memfd = line.path.starts_with(b"/memfd:");
        // A JIT maps its memfd thousands of times, and each search through it would be long.
        let searched_from = if is_memfd { 0 } else { line.offset };
        let elf = whole
            .as_ref()
            .ok()
            .and_then(|it| elf_around(it, searched_from));
        if file.is_ok() && elf.is_none() && is_memfd {
            return None;
        }
        let offsets = elf.unwrap_or(0..u64::MAX);
        let (image, offset) = self.known(key, line.offset).unwrap_or_else(|| {
            let image = match offsets.start {
                0 => Image::held(path.into(), whole),
                start => Image::held(
                    embedded_path(path, start),
                    file.map(|file| Contents::File(file, start)),
                ),
            };
            (image.into(), line.offset - offsets.start)
        });
        let part = Part {
            offsets,
            image: Arc::downgrade(&image),
        };
        if key != mapped {
            self.remember(alias, part.clone());
        }
        self.remember(key, part);
        Some((image, offset))
    }

    fn remember(&mut self, key: Key, part: Part) {
        // Closed files are swept out only when the table would have to grow.
        if self.images.len() + 1 >= self.images.capacity() {
            let is_open = |part: &Part| part.image.strong_count() > 0;
            self.images.retain(|_, parts| parts.iter().any(is_open));
            self.images.reserve(self.images.len());
        }
        let parts = self.images.entry(key).or_default();
        parts.retain(|old| old.offsets.start != part.offsets.start && old.image.strong_count() > 0);
        parts.push(part);
    }

    fn known(&self, key: Key, offset: u64) -> Option<(Arc<Image>, u64)> {
        let part = (self.images.get(&key)?.iter()).find(|part| part.offsets.contains(&offset))?;
        let image = part.image.upgrade().filter(|image| image.is_intact())?;
        Some((image, offset - part.offsets.start))
    }

    /// Like [`Self::image`], for memory into which a file's code has been moved.
    fn moved_text(&mut self, pid: u32, tid: u32, line: &MapLine) -> Option<(Arc<Image>, u64)> {
        // A JIT maps code very often, so `/proc` is read again only if the last reading has a match.
        // That may be of a library which has been unloaded since.
        let is_fresh = !self.file_mappings.contains_key(&pid);
        let mappings = self
            .file_mappings
            .entry(pid)
            .or_insert_with(|| FileMappings::read(tid));
        let neighbours: Vec<MapLine> = mappings.around(line).cloned().collect();
        for neighbour in &neighbours {
            let image = self.loaded_image(tid, neighbour);
            let Some(elf) = image.as_ref().and_then(|image| image.elf().ok()) else {
                self.file_mappings.get_mut(&pid)?.remove(neighbour);
                continue;
            };
            let Some(offset) = offset_in_file(elf, neighbour, line) else {
                continue;
            };
            if !is_fresh {
                self.file_mappings.remove(&pid);
                return self.moved_text(pid, tid, line);
            }
            // If the file is mapped there now, it came after this memory had gone.
            let is_hole = neighbours
                .iter()
                .all(|it| it.end <= line.start || line.end <= it.start);
            return image.filter(|_| is_hole).map(|image| (image, offset));
        }
        None
    }

    /// The image of a mapping that need not be of code, if it is of an ordinary ELF file.
    fn loaded_image(&mut self, tid: u32, line: &MapLine) -> Option<Arc<Image>> {
        if let Some((image, offset)) = self.known(Key::File(line.device, line.inode), line.offset) {
            return (offset == line.offset).then_some(image);
        }
        let start = MapLine {
            offset: 0,
            ..line.clone()
        };
        Some(self.image(tid, None, &start)?.0)
    }

    fn vdso(&mut self, tid: u32, line: &MapLine) -> Arc<Image> {
        let is_32_bit = line.end <= 1 << 32;
        let held = &mut self.vdso[usize::from(is_32_bit)];
        held.take_if(|image| !image.is_intact());
        let read = || {
            if is_32_bit == cfg!(target_pointer_width = "32") {
                Contents::own_vdso()
            } else {
                Contents::of_memory(&tid.to_string(), line.start, line.end)
            }
        };
        held.get_or_insert_with(|| {
            Image::held(VDSO.into(), read().ok_or(SymbolStatus::Missing)).into()
        })
        .clone()
    }

    fn jit_map(&mut self, pid: u32, tid: u32) -> Arc<JitMap> {
        let map = self.jit_maps.entry(pid).or_insert_with(|| {
            let seconds = |id| clock(id) / 1_000_000_000;
            let since_boot = seconds(ClockId::CLOCK_BOOTTIME);
            let age = procfs::start_time(pid).map_or(1, |start| since_boot.saturating_sub(start));
            let started = seconds(ClockId::CLOCK_REALTIME).saturating_sub(age);
            let (own_pid, owner) = procfs::identity(tid).unzip();
            let folder = PathBuf::from(format!("/proc/{tid}"));
            let map =
                JitMap::of_process(&folder, own_pid.unwrap_or(pid), owner, started, clock::now);
            map.hold();
            Arc::new(map)
        });
        map.clone()
    }
}

/// Tries each way to the mapped file, and takes the first that leads to that very file.
fn open(tid: u32, time: Option<u64>, line: &MapLine, path: &Path) -> Result<File, SymbolStatus> {
    let is_memfd = line.path.starts_with(b"/memfd:");
    let process = PathBuf::from(format!("/proc/{tid}"));
    let by_path = [
        process
            .join("root")
            .join(path.strip_prefix("/").unwrap_or(path)),
        path.into(),
    ];
    // Only root may follow the first, and the second is right for the program alone.
    let by_link = [
        format!("map_files/{:x}-{:x}", line.start, line.end),
        "exe".into(),
    ];
    let descriptors = is_memfd
        .then(|| process.join("fd").read_dir().ok())
        .flatten();
    let descriptors = descriptors
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let is_there = !line.path.ends_with(b" (deleted)");
    let ways = (by_link.into_iter().map(|link| (process.join(link), false)))
        .chain(
            by_path
                .into_iter()
                .filter(|_| is_there)
                .map(|path| (path, true)),
        )
        .chain(descriptors.take(1024).map(|path| (path, false)));
    let mut why = SymbolStatus::Missing;
    for (way, is_by_path) in ways {
        let Ok((metadata, file)) = open_plain(way).and_then(|file| Ok((file.metadata()?, file)))
        else {
            continue;
        };
        // Devices are not compared: btrfs reports two for one file. Older kernels report the inode
        // below an overlay, which cannot be seen from above.
        let is_overlay =
            || fstatfs(&file).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
        let is_same = metadata.ino() == line.inode || is_by_path && is_overlay();
        // A new file may well get the inode of the one that it replaces.
        let written = Stamp::modified(&metadata);
        let is_newer = time.is_some_and(|time| {
            let age = super::now().saturating_sub(time);
            let now = clock(ClockId::CLOCK_REALTIME);
            (now.saturating_sub(age) + 1..now).contains(&written)
        });
        // A dump is written to all the time.
        if is_same && !(is_by_path && is_newer && !is_jitdump(path)) {
            return Ok(file);
        }
        if is_by_path {
            why = SymbolStatus::Changed;
        }
    }
    Err(why)
}
