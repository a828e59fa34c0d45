//! Resolves a `perf.data` file's mappings to local binaries, JIT maps and the running kernel.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use nix::sys::stat::makedev;
use rustc_hash::FxHashMap;

use super::header::Header;
use crate::code::image::{Contents, Image, JitMap, VDSO, is_jitdump, open_regular};
use crate::code::symbols;
use crate::formats::import::ImportOptions;
use crate::pipeline::event::{Backing, Mapping};
use crate::pipeline::perf_record::MapEntry;
use crate::profile::{FileKind, Info, Profile, RelocSymbol, SymbolStatus};

/// Start of the path in the kernel's mmap record. The relocation symbol's name follows it.
const KALLSYMS: &[u8] = b"[kernel.kallsyms]";

pub struct LocalFiles {
    import: ImportOptions,
    /// Opened images by path and build id.
    images: FxHashMap<(PathBuf, Vec<u8>), Weak<Image>>,
    jit_maps: FxHashMap<u32, Arc<JitMap>>,
    kernel: Option<MapEntry>,
    pub has_build_ids: bool,
}

/// Returns whether the recorded hostname and kernel release, where present, match this machine.
fn is_this_machine(info: &Info) -> bool {
    let matches =
        |recorded: &str, local: &std::ffi::OsStr| recorded.is_empty() || local == recorded;
    nix::sys::utsname::uname()
        .is_ok_and(|it| matches(&info.host, it.nodename()) && matches(&info.kernel, it.release()))
}

impl LocalFiles {
    pub fn new(import: &ImportOptions) -> Self {
        Self {
            import: import.clone(),
            images: FxHashMap::default(),
            jit_maps: FxHashMap::default(),
            kernel: None,
            has_build_ids: false,
        }
    }

    /// Resolves an mmap record to user code. Returns `None` for data and kernel mappings.
    pub fn mapping(&mut self, pid: u32, mmap: MapEntry, header: &Header) -> Option<Mapping> {
        if mmap.path.starts_with(KALLSYMS) {
            self.kernel = Some(mmap);
            return None;
        }
        if !mmap.is_code || pid == u32::MAX {
            return None;
        }
        let is_vdso = mmap.path == VDSO.as_bytes();
        let path = mmap
            .file_path()
            .filter(|_| !mmap.path.starts_with(b"/memfd:"));
        // Process start times are not recorded. For another machine's recording, use a start time
        // that makes every local perf map look stale.
        let new_map = || {
            let is_local = is_this_machine(&header.info);
            Arc::new(JitMap::recorded(pid, if is_local { 0 } else { u64::MAX }))
        };
        let backing = match path.or(is_vdso.then_some(Path::new(VDSO))) {
            Some(path) if is_jitdump(path) => {
                let jitdump = open_regular(path)
                    .ok()
                    .filter(|_| is_this_machine(&header.info))?;
                self.jit_maps
                    .entry(pid)
                    .or_insert_with(new_map)
                    .add_jitdump(jitdump, header.is_monotonic().then_some(0));
                return None;
            }
            Some(path) => Backing::Image(self.image(path, &mmap, header)),
            None => Backing::Jit(self.jit_maps.entry(pid).or_insert_with(new_map).clone()),
        };
        Some(Mapping {
            range: mmap.start..mmap.end,
            offset: mmap.offset,
            backing,
        })
    }

    fn image(&mut self, path: &Path, mmap: &MapEntry, header: &Header) -> Arc<Image> {
        let listed = header
            .build_ids
            .get(&mmap.path)
            .filter(|_| mmap.build_id.is_empty());
        let build_id = listed.unwrap_or(&mmap.build_id).clone();
        self.has_build_ids |= !build_id.is_empty();
        let cached = self
            .images
            .entry((path.into(), build_id.clone()))
            .or_default();
        cached.upgrade().unwrap_or_else(|| {
            let is_replaced = build_id.is_empty()
                && (self.import.was_rebuilt(path, None)
                    || has_other_inode(path, mmap, &header.info));
            let image = Arc::new(match is_replaced {
                true => Image::opened(path.into(), Err(SymbolStatus::Changed)),
                false => find_image(path, build_id, mmap, &header.info),
            });
            *cached = Arc::downgrade(&image);
            image
        })
    }

    /// Lets the running kernel symbolize the kernel frames, if it is the recorded build.
    pub fn relocate_kernel(&self, header: &Header, profile: &mut Profile) {
        let is_kernel = |file: &crate::profile::File| file.kind.is_kernel();
        let (Some(id), Some(mmap)) = (profile.files.iter().position(is_kernel), &self.kernel)
        else {
            return;
        };
        // This record's `offset` is the relocation symbol's address, or 0 if the kernel hid it.
        let (symbol, recorded) = (&mmap.path[KALLSYMS.len()..], mmap.offset);
        let file = &mut profile.files[id];
        let build_id = header.build_ids.get(KALLSYMS).unwrap_or(&mmap.build_id);
        let reloc = if symbol == RelocSymbol::Text.name() {
            RelocSymbol::Text
        } else {
            RelocSymbol::Stext
        };
        let kernel = |relocation| FileKind::Kernel {
            build_id: build_id.clone(),
            relocation,
        };
        file.kind = kernel(reloc.at(recorded));
        let running = symbols::running_kernel();
        let is_running = if file.build_id().is_empty() || running.build_id().is_empty() {
            // Old pipe-mode recordings have no kernel release, and could come from any kernel.
            !header.info.kernel.is_empty() && is_this_machine(&header.info)
        } else {
            file.build_id().starts_with(running.build_id())
        };
        let current = is_running
            .then(|| symbols::kernel_address(symbol))
            .flatten();
        let Some(current) = current.filter(|_| recorded != 0) else {
            return;
        };
        file.kind = kernel(running.relocation());
        profile.info.boot_id = symbols::boot_id();
        if current != recorded {
            // KASLR moved the kernel. Relocate its addresses; those in modules cannot be recovered.
            let in_kernel = profile
                .locations
                .iter_mut()
                .filter(|it| it.file.index() == id);
            for location in in_kernel {
                let is_in_vmlinux = (mmap.start..mmap.end).contains(&location.offset);
                let moved = location.offset.wrapping_sub(recorded).wrapping_add(current);
                location.offset = if is_in_vmlinux { moved } else { 0 };
            }
        }
    }
}

/// Opens the recorded binary at `path`, or else its copy in perf's build-id cache.
fn find_image(path: &Path, build_id: Vec<u8>, mmap: &MapEntry, info: &Info) -> Image {
    let cached = in_perf_cache(&build_id);
    let is_unverified = build_id.is_empty() && !is_this_machine(info);
    let image = Image::recorded(path.into(), build_id.clone(), None);
    if is_unverified && image.elf().is_ok() && !has_segment(&image, mmap) {
        return Image::opened(path.into(), Err(SymbolStatus::Changed));
    }
    let copy = cached
        .filter(|_| image.elf().is_err())
        .and_then(|copy| open_regular(copy).ok());
    let copy = copy.map(|file| Image::opened(path.into(), Ok(Contents::from(file))));
    copy.filter(|copy| copy.elf().is_ok_and(|elf| elf.has_build_id(&build_id)))
        .unwrap_or(image)
}

/// Detects a replaced file by its inode. Inodes are compared only if the devices match, because on
/// overlayfs `stat` and mmap records report different numbers.
fn has_other_inode(path: &Path, mmap: &MapEntry, info: &Info) -> bool {
    let device = makedev(mmap.device.0.into(), mmap.device.1.into());
    let differs = |it: std::fs::Metadata| it.dev() == device && it.ino() != mmap.inode;
    !info.host.is_empty() && is_this_machine(info) && path.metadata().is_ok_and(differs)
}

/// Looks up a file in perf's build-id cache, whose copies survive a rebuild.
fn in_perf_cache(build_id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = build_id.split_first()?;
    let rest = hex::encode(rest);
    let path = std::env::home_dir()?.join(format!(".debug/.build-id/{first:02x}/{rest}/elf"));
    path.exists().then_some(path)
}

/// Returns whether a segment matches the mapping: the only check possible without a build id.
fn has_segment(image: &Image, mmap: &MapEntry) -> bool {
    // `perf.data` does not record the page size, so try each common one.
    [4 << 10, 16 << 10, 64 << 10].into_iter().any(|page| {
        let pages = |bytes: Range<u64>| bytes.start / page..bytes.end.div_ceil(page);
        let mapped = pages(mmap.offset..mmap.offset.saturating_add(mmap.end - mmap.start));
        let mut segments = image.elf().into_iter().flat_map(|elf| &elf.segments);
        segments.any(|it| pages(it.offset..it.offset.saturating_add(it.size)) == mapped)
    })
}

#[cfg(test)]
mod tests {
    use nix::sys::stat::{major, minor};

    use super::*;
    use crate::profile::Name;

    #[test]
    fn inodes_are_compared_only_on_the_recording_machine() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let metadata = file.path().metadata().unwrap();
        let is_replaced = |host: &[u8], inode| {
            let mmap = MapEntry {
                device: (major(metadata.dev()) as u32, minor(metadata.dev()) as u32),
                inode,
                ..MapEntry::default()
            };
            let info = Info {
                host: Name::new(host),
                ..Info::default()
            };
            has_other_inode(file.path(), &mmap, &info)
        };
        let names = nix::sys::utsname::uname().unwrap();
        let here = names.nodename().as_encoded_bytes();
        assert!(!is_replaced(here, metadata.ino()));
        assert!(is_replaced(here, metadata.ino() + 1));
        assert!(!is_replaced(b"another host", metadata.ino() + 1));
    }
}
