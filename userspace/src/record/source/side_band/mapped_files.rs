//! Opens the file behind each executable mapping immediately, before it can be deleted or replaced
//! or its mount namespace disappears. Only the first page of an ordinary file is read here.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use nix::time::ClockId;
use rustc_hash::FxHashMap;

use super::remapped_text::{FileMappings, is_huge_page_file, offset_in_file};
use crate::code::image::{
    Contents, Image, JitMap, VDSO, elf_around, embedded_path, is_jitdump, open_regular,
};
use crate::pipeline::event::{Backing, Mapping};
use crate::pipeline::perf_record::MapEntry;
use crate::profile::{FileStamp, SymbolStatus};
use crate::record::host::{clock, procfs};

/// Key of the image cache: a device and an inode number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum InodeKey {
    /// The device and inode of the opened file.
    File((u32, u32), u64),
    /// The device and inode in a mapping record, if `fstat` of its file reports another device.
    /// That is normal on btrfs and overlayfs, but a process could also arrange it to spoof
    /// another's symbols. So an alias is used only when a process's own file cannot be opened.
    Alias((u32, u32), u64),
}

/// A cached image, and the range of the mapped file that it covers.
#[derive(Clone)]
struct CachedImage {
    offsets: Range<u64>,
    image: Weak<Image>,
}

#[derive(Default)]
pub struct FileOpener {
    /// Keys cannot go stale: a live image holds its file open, so its inode number is not reused.
    images: FxHashMap<InodeKey, Vec<CachedImage>>,
    /// The 64-bit and the 32-bit vDSO.
    vdso: [Option<Arc<Image>>; 2],
    jit_maps: FxHashMap<u32, Arc<JitMap>>,
    /// Cached file mappings of processes with anonymous code. Dropped when the process maps a file.
    file_mappings: FxHashMap<u32, FileMappings>,
}

impl FileOpener {
    /// Resolves a mapping to an image, JIT code or data. `time` is its timestamp, if known.
    pub fn mapping(&mut self, pid: u32, tid: u32, time: Option<u64>, entry: &MapEntry) -> Mapping {
        let path = entry.file_path();
        let mut offset = entry.offset;
        let backing = match path {
            Some(path) if !entry.is_code && !is_memfd(entry) => Backing::Data(path.into()),
            _ if !entry.is_code || entry.path == b"[vsyscall]" => Backing::Anonymous,
            None if entry.path == VDSO.as_bytes() => Backing::Image(self.vdso(tid, entry)),
            Some(path) if is_jitdump(path) => {
                if let Ok(dump) = open(tid, time, entry, path) {
                    let offset = clock::namespace_offset(&tid.to_string());
                    self.jit_map(pid, tid).add_jitdump(dump, Some(offset));
                }
                Backing::Data(path.into())
            }
            _ => {
                let in_file = self.image(tid, time, entry);
                if in_file.is_some() {
                    self.file_mappings.remove(&pid);
                }
                match in_file.or_else(|| self.remapped_text(pid, tid, entry)) {
                    Some((image, in_image)) => {
                        offset = in_image;
                        Backing::Image(image)
                    }
                    None => Backing::Jit(self.jit_map(pid, tid)),
                }
            }
        };
        Mapping {
            range: entry.start..entry.end,
            offset,
            backing,
        }
    }

    /// Drops a process's state after its exit or `exec`.
    pub fn remove_process(&mut self, pid: u32) {
        self.file_mappings.remove(&pid);
        if let Some(map) = self.jit_maps.remove(&pid) {
            map.open_and_keep();
        }
    }

    /// Returns the mapped image and the mapping's offset in it, or `None` for plain memory, even if
    /// that is backed by a memfd or a hugetlbfs file.
    fn image(
        &mut self,
        tid: u32,
        time: Option<u64>,
        entry: &MapEntry,
    ) -> Option<(Arc<Image>, u64)> {
        let path = entry.file_path().filter(|_| !is_huge_page_file(entry))?;
        let mapped_key = InodeKey::File(entry.device, entry.inode);
        let alias = InodeKey::Alias(entry.device, entry.inode);
        if let Some(lookup) = self.lookup(mapped_key, entry.offset) {
            return Some(lookup);
        }
        let file = open(tid, time, entry, path).map(Arc::new);
        let metadata = file.as_ref().ok().and_then(|file| file.metadata().ok());
        let key = metadata.map_or(alias, |it| {
            InodeKey::File((libc::major(it.dev()), libc::minor(it.dev())), it.ino())
        });
        let whole_file = file.clone().map(|file| Contents::File(file, 0));
        // A JIT maps its memfd thousands of times, and searching it for embedded ELF files is slow.
        let searched_from = if is_memfd(entry) { 0 } else { entry.offset };
        let contents = whole_file.as_ref().ok();
        let elf = contents.and_then(|it| elf_around(it, searched_from));
        if file.is_ok() && elf.is_none() && is_memfd(entry) {
            return None;
        }
        let offsets = elf.unwrap_or(0..u64::MAX);
        let (image, offset) = self.lookup(key, entry.offset).unwrap_or_else(|| {
            let image = match offsets.start {
                0 => Image::opened(path.into(), whole_file),
                start => Image::opened(
                    embedded_path(path, start),
                    file.map(|file| Contents::File(file, start)),
                ),
            };
            (image.into(), entry.offset - offsets.start)
        });
        let cached = CachedImage {
            offsets,
            image: Arc::downgrade(&image),
        };
        if key != mapped_key {
            self.cache_image(alias, cached.clone());
        }
        self.cache_image(key, cached);
        Some((image, offset))
    }

    fn cache_image(&mut self, key: InodeKey, cached: CachedImage) {
        // Evict closed files only when the hash map would otherwise grow.
        if self.images.len() + 1 >= self.images.capacity() {
            let is_open = |cached: &CachedImage| cached.image.strong_count() > 0;
            self.images.retain(|_, parts| parts.iter().any(is_open));
            self.images.reserve(self.images.len());
        }
        let parts = self.images.entry(key).or_default();
        parts.retain(|old| {
            old.offsets.start != cached.offsets.start && old.image.strong_count() > 0
        });
        parts.push(cached);
    }

    fn lookup(&self, key: InodeKey, offset: u64) -> Option<(Arc<Image>, u64)> {
        let cached =
            (self.images.get(&key)?.iter()).find(|cached| cached.offsets.contains(&offset))?;
        let image = cached.image.upgrade().filter(|image| image.is_intact())?;
        Some((image, offset - cached.offsets.start))
    }

    /// Like [`Self::image`], for a file's text that was remapped onto anonymous or huge pages.
    fn remapped_text(&mut self, pid: u32, tid: u32, entry: &MapEntry) -> Option<(Arc<Image>, u64)> {
        // A JIT maps code very often, so use the cached mappings. If they suggest remapped text,
        // reread `/proc` to confirm, as the library may have been unloaded since.
        let is_fresh = !self.file_mappings.contains_key(&pid);
        let cached = self.file_mappings.entry(pid);
        let mappings = cached.or_insert_with(|| FileMappings::read(tid));
        let neighbours: Vec<MapEntry> = mappings.around(entry).cloned().collect();
        for neighbour in &neighbours {
            let image = self.loaded_image(tid, neighbour);
            let Some(elf) = image.as_ref().and_then(|image| image.elf().ok()) else {
                self.file_mappings.get_mut(&pid)?.remove(neighbour);
                continue;
            };
            let Some(offset) = offset_in_file(elf, neighbour, entry) else {
                continue;
            };
            if !is_fresh {
                self.file_mappings.remove(&pid);
                return self.remapped_text(pid, tid, entry);
            }
            // If a file mapping overlaps the range, it has replaced this memory since the record.
            let overlaps = |it: &MapEntry| entry.start < it.end && it.start < entry.end;
            let is_hole = !neighbours.iter().any(overlaps);
            return image.filter(|_| is_hole).map(|image| (image, offset));
        }
        None
    }

    /// Returns the image behind any mapping, executable or not, if it is an ordinary ELF file.
    fn loaded_image(&mut self, tid: u32, entry: &MapEntry) -> Option<Arc<Image>> {
        let key = InodeKey::File(entry.device, entry.inode);
        if let Some((image, offset)) = self.lookup(key, entry.offset) {
            return (offset == entry.offset).then_some(image);
        }
        let start = MapEntry {
            offset: 0,
            ..entry.clone()
        };
        Some(self.image(tid, None, &start)?.0)
    }

    fn vdso(&mut self, tid: u32, entry: &MapEntry) -> Arc<Image> {
        let is_32_bit = entry.end <= 1 << 32;
        let slot = &mut self.vdso[usize::from(is_32_bit)];
        slot.take_if(|image| !image.is_intact());
        let read = || {
            if is_32_bit == cfg!(target_pointer_width = "32") {
                Contents::local_vdso()
            } else {
                Contents::of_memory(&tid.to_string(), entry.start, entry.end)
            }
        };
        let open = || Image::opened(VDSO.into(), read().ok_or(SymbolStatus::Missing)).into();
        slot.get_or_insert_with(open).clone()
    }

    fn jit_map(&mut self, pid: u32, tid: u32) -> Arc<JitMap> {
        let map = self.jit_maps.entry(pid).or_insert_with(|| {
            let seconds = |id| clock::read(id) / 1_000_000_000;
            let since_boot = seconds(ClockId::CLOCK_BOOTTIME);
            let age = procfs::start_time(pid).map_or(1, |start| since_boot.saturating_sub(start));
            let started = seconds(ClockId::CLOCK_REALTIME).saturating_sub(age);
            let (ns_pid, owner) = procfs::ns_pid_and_euid(tid).unzip();
            let dir = PathBuf::from(format!("/proc/{tid}"));
            let map = JitMap::of_process(&dir, ns_pid.unwrap_or(pid), owner, started, clock::now);
            map.open_and_keep();
            Arc::new(map)
        });
        map.clone()
    }
}

fn is_memfd(entry: &MapEntry) -> bool {
    entry.path.starts_with(b"/memfd:")
}

/// Tries each path that may lead to the mapped file, and returns the first that is the same file.
fn open(tid: u32, time: Option<u64>, entry: &MapEntry, path: &Path) -> Result<File, SymbolStatus> {
    let process = PathBuf::from(format!("/proc/{tid}"));
    // `map_files` requires root, and `exe` matches only the main executable.
    let map_file = process.join(format!("map_files/{:x}-{:x}", entry.start, entry.end));
    let mut candidates = vec![(map_file, false), (process.join("exe"), false)];
    if !entry.path.ends_with(b" (deleted)") {
        let relative = path.strip_prefix("/").unwrap_or(path);
        candidates.push((process.join("root").join(relative), true));
        candidates.push((path.into(), true));
    }
    let fd_dir = is_memfd(entry).then(|| process.join("fd").read_dir());
    let fds = fd_dir.and_then(Result::ok).into_iter().flatten().flatten();
    let fds = fds.take(1024).map(|fd| (fd.path(), false));
    let mut status = SymbolStatus::Missing;
    for (candidate, is_by_path) in candidates.into_iter().chain(fds) {
        let Ok((metadata, file)) =
            open_regular(candidate).and_then(|file| Ok((file.metadata()?, file)))
        else {
            continue;
        };
        // Devices are not compared: btrfs reports two for one file. On overlayfs, older kernels
        // report the underlying inode, which is not visible through the overlay.
        let is_overlay =
            || fstatfs(&file).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
        let is_same = metadata.ino() == entry.inode || is_by_path && is_overlay();
        // A replacement file often reuses the inode number, so check the mtime as well.
        let mtime = FileStamp::of(&metadata).modified;
        let is_newer = time.is_some_and(|time| {
            let age = clock::now().saturating_sub(time);
            let now = clock::read(ClockId::CLOCK_REALTIME);
            (now.saturating_sub(age) + 1..now).contains(&mtime)
        });
        // A jitdump is appended to constantly, so its mtime means nothing.
        if is_same && !(is_by_path && is_newer && !is_jitdump(path)) {
            return Ok(file);
        }
        if is_by_path {
            status = SymbolStatus::Changed;
        }
    }
    Err(status)
}
