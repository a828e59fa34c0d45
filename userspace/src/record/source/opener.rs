//! Opens the file behind each mapping of code at once, before it can be deleted or replaced, or
//! its mount namespace be gone. Nothing is parsed here.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use nix::time::ClockId;
use rustc_hash::FxHashMap;

use super::{clock, procfs};
use crate::code::image::{Contents, Image, JitMap, VDSO, open_plain};
use crate::pipeline::event::{Backing, Mapping};
use crate::pipeline::perf_record::MapLine;
use crate::profile::SymbolStatus;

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

#[derive(Default)]
pub struct Opener {
    /// While an image lives, its open file keeps the inode from reuse.
    images: FxHashMap<Key, Weak<Image>>,
    /// For 64-bit and for 32-bit processes.
    vdso: [Option<Arc<Image>>; 2],
    jit_maps: FxHashMap<u32, Arc<JitMap>>,
}

/// The path of the file behind a mapping, unless it is only memory.
pub fn file_path(line: &MapLine) -> Option<&Path> {
    let path = line.path.strip_suffix(b" (deleted)").unwrap_or(&line.path);
    let is_memory = !path.starts_with(b"/")
        || [&b"//anon"[..], b"/dev/zero", b"/anon_hugepage"].contains(&path)
        || path.starts_with(b"/SYSV");
    (!is_memory).then(|| Path::new(OsStr::from_bytes(path)))
}

impl Opener {
    /// `time` is when the mapping was made, if that is known.
    pub fn mapping(&mut self, pid: u32, tid: u32, time: Option<u64>, line: &MapLine) -> Mapping {
        let path = file_path(line);
        let is_memfd = line.path.starts_with(b"/memfd:");
        let backing = match path {
            Some(path) if !line.is_code && !is_memfd => Backing::Data(path.into()),
            _ if !line.is_code || line.path == b"[vsyscall]" => Backing::Anonymous,
            None if line.path == VDSO.as_bytes() => Backing::Image(self.vdso(tid, line)),
            None => Backing::Generated(self.jit_map(pid, tid)),
            Some(path) => match self.image(tid, time, line, path, is_memfd) {
                Some(image) => Backing::Image(image),
                None => Backing::Generated(self.jit_map(pid, tid)),
            },
        };
        Mapping {
            range: line.start..line.end,
            offset: line.offset,
            backing,
        }
    }

    /// The process has ended, or has become another program.
    pub fn forget(&mut self, pid: u32) {
        if let Some(map) = self.jit_maps.remove(&pid) {
            map.hold();
        }
    }

    /// Nothing for a memfd that holds generated code.
    fn image(
        &mut self,
        tid: u32,
        time: Option<u64>,
        line: &MapLine,
        path: &Path,
        is_memfd: bool,
    ) -> Option<Arc<Image>> {
        let mapped = Key::File(line.device, line.inode);
        let alias = Key::Alias(line.device, line.inode);
        if let Some(image) = self.known(mapped) {
            return Some(image);
        }
        let file = open(tid, time, line, path, is_memfd);
        let metadata = file.as_ref().ok().and_then(|file| file.metadata().ok());
        let key = metadata.map_or(alias, |it| {
            Key::File((libc::major(it.dev()), libc::minor(it.dev())), it.ino())
        });
        let contents = file.map(Contents::from);
        if is_memfd
            && contents
                .as_ref()
                .is_ok_and(|it| it.read(0, 4).as_deref() != Some(b"\x7fELF"))
        {
            return None;
        }
        let image = (self.known(key)).unwrap_or_else(|| Image::held(path.into(), contents).into());
        if self.images.len() + 1 >= self.images.capacity() {
            self.images.retain(|_, image| image.strong_count() > 0);
            self.images.reserve(self.images.len());
        }
        self.images.insert(key, Arc::downgrade(&image));
        if key != mapped {
            self.images.insert(alias, Arc::downgrade(&image));
        }
        Some(image)
    }

    fn known(&self, key: Key) -> Option<Arc<Image>> {
        let image = self.images.get(&key)?.upgrade();
        image.filter(|image| image.is_intact())
    }

    fn vdso(&mut self, tid: u32, line: &MapLine) -> Arc<Image> {
        let is_32_bit = line.end <= 1 << 32;
        let held = &mut self.vdso[usize::from(is_32_bit)];
        held.take_if(|image| !image.is_intact());
        let read = || match is_32_bit == cfg!(target_pointer_width = "32") {
            true => Contents::own_vdso(),
            false => Contents::of_memory(&tid.to_string(), line.start, line.end),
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
            let map = JitMap::of_process(&folder, own_pid.unwrap_or(pid), owner, started);
            map.hold();
            Arc::new(map)
        });
        map.clone()
    }
}

/// Tries each way to the mapped file, and takes the first that leads to that very file.
fn open(
    tid: u32,
    time: Option<u64>,
    line: &MapLine,
    path: &Path,
    is_memfd: bool,
) -> Result<File, SymbolStatus> {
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
        let written = crate::code::image::stamp(&metadata).1;
        let is_newer = time.is_some_and(|time| {
            let age = clock(ClockId::CLOCK_MONOTONIC).saturating_sub(time);
            let now = clock(ClockId::CLOCK_REALTIME);
            (now.saturating_sub(age) + 1..now).contains(&written)
        });
        if is_same && !(is_by_path && is_newer) {
            return Ok(file);
        }
        if is_by_path {
            why = SymbolStatus::Changed;
        }
    }
    Err(why)
}
