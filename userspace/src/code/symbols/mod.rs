//! Gives a profile's locations their names: functions, inlined functions, files and lines.
//!
//! Code that has no name gets a placeholder, never its neighbour's name. Whatever goes wrong with one
//! file is noted in its [`SymbolStatus`] and costs only that file's names.

mod debug_files;
mod debuginfod;
mod demangle;
mod dwarf;
pub mod jit;
pub mod kernel;
mod nesting;
mod plt;
pub mod program;
mod table;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

pub use debug_files::{has_local_names, hex};
use kernel::KernelNames;
pub use kernel::{Kallsyms, boot_id, kernel_address, running_kernel};
use program::ProgramNames;

use crate::code::address::FileOffset;
use crate::code::image::{Image, JitMap};
use crate::profile::{
    File, FileId, FileKind, Frame, Function, FunctionId, KERNEL, Name, Profile, SymbolStatus,
    UNKNOWN,
};

/// Files are named side by side, by at most this many threads.
const MAX_THREADS: usize = 8;

/// Where to look for names, beyond the usual places.
#[derive(Clone, Debug, Default)]
pub struct Search {
    pub debug_dirs: Vec<PathBuf>,
    pub vmlinux: Option<PathBuf>,
}

/// A file of code that has been held open since it was mapped.
#[derive(Clone)]
pub enum Origin {
    Image(Arc<Image>),
    Jit(Arc<JitMap>),
}

/// A frame, before it is entered in a profile.
#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    name: Name,
    named: bool,
    inlined: bool,
    source: Option<(Name, u32)>,
    /// The kernel module that holds the function.
    module: Option<Name>,
}

impl Found {
    fn named(name: Name) -> Self {
        Self {
            name,
            named: true,
            inlined: false,
            source: None,
            module: None,
        }
    }

    fn placeholder(text: impl AsRef<[u8]>) -> Self {
        Self {
            named: false,
            ..Self::named(Name::new(text))
        }
    }
}

/// What has been parsed of a file.
enum Tables {
    Program(Box<ProgramNames>),
    Kernel(Box<KernelNames>),
}

/// One file's share of the work.
struct Job {
    id: FileId,
    file: File,
    origin: Option<Origin>,
    tables: Option<Tables>,
    locations: Vec<usize>,
    offsets: Vec<u64>,
    /// By location.
    found: Vec<Vec<Found>>,
    notes: Vec<Name>,
}

#[derive(Default)]
pub struct Symbolizer {
    search: Search,
    /// Present if the profile is named again and again as it grows. A file's tables are kept for
    /// as long as it stays in the profile.
    kept: Option<FxHashMap<File, Tables>>,
}

impl Symbolizer {
    pub fn new(search: Search, keeps_tables: bool) -> Self {
        let kept = keeps_tables.then(FxHashMap::default);
        Self { search, kept }
    }

    /// Names every location that has no name yet. A file with no origin is looked for by its path.
    pub fn name_all(&mut self, profile: &mut Profile, origins: FxHashMap<FileId, Origin>) {
        self.name(profile, &origins, |_, is_named| !is_named);
        if let Some(kept) = &mut self.kept {
            let keys: rustc_hash::FxHashSet<_> = profile.files.iter().map(key).collect();
            kept.retain(|file, _| keys.contains(file));
        }
    }

    /// Like [`Self::name_all`], for these files alone.
    pub fn name_files(&mut self, profile: &mut Profile, origins: FxHashMap<FileId, Origin>) {
        self.name(profile, &origins, |file, is_named| {
            !is_named && origins.contains_key(&file)
        });
    }

    /// Completes the names of a capture, and betters them from debug files that have turned up.
    pub fn improve(&mut self, profile: &mut Profile) {
        let mut notes = Vec::new();
        let may_gain = |file: &File| match file.kind {
            // Names from a format that holds no addresses cannot be bettered.
            _ if file.symbol_status == SymbolStatus::Pending => false,
            FileKind::Program
                if file.symbol_status == SymbolStatus::Found
                    && self.search.debug_dirs.is_empty() =>
            {
                false
            }
            FileKind::Program => program::may_gain(file, &self.search, &mut notes),
            FileKind::Kernel => self.search.vmlinux.is_some(),
            _ => false,
        };
        let again: Vec<bool> = profile.files.iter().map(may_gain).collect();
        notes.iter().for_each(|note| profile.info.note(note));
        self.name(profile, &FxHashMap::default(), |file, is_named| {
            !is_named || again[file.index()]
        });
    }

    fn name(
        &mut self,
        profile: &mut Profile,
        origins: &FxHashMap<FileId, Origin>,
        is_wanted: impl Fn(FileId, bool) -> bool,
    ) {
        let mut jobs: FxHashMap<FileId, Job> = FxHashMap::default();
        for (index, location) in profile.locations.iter().enumerate() {
            if is_wanted(location.file, !location.frames.is_empty()) {
                let job = jobs.entry(location.file).or_insert_with_key(|&id| {
                    let file = profile.files[id].clone();
                    Job {
                        id,
                        origin: origins.get(&id).cloned(),
                        tables: self.kept.as_mut().and_then(|kept| kept.remove(&key(&file))),
                        file,
                        locations: Vec::new(),
                        offsets: Vec::new(),
                        found: Vec::new(),
                        notes: Vec::new(),
                    }
                });
                job.locations.push(index);
                job.offsets.push(location.offset);
            }
        }
        if jobs.is_empty() {
            return;
        }
        let mut jobs: Vec<Job> = jobs.into_values().collect();
        jobs.sort_by_key(|job| {
            (
                job.file.kind != FileKind::Kernel,
                Reverse(job.offsets.len()),
                job.id,
            )
        });
        let is_this_boot = boot_id() == profile.info.boot_id;
        let (search, keeps_tables) = (&self.search, self.kept.is_some());
        in_parallel(&mut jobs, |job| {
            job.run(search, is_this_boot);
            job.tables.take_if(|_| !keeps_tables);
        });
        let mut functions = (profile.functions.iter().cloned())
            .zip((0..).map(FunctionId))
            .collect();
        for mut job in jobs {
            if let Some((kept, tables)) = self.kept.as_mut().zip(job.tables.take()) {
                kept.insert(key(&job.file), tables);
            }
            job.enter(profile, &mut functions);
        }
    }
}

/// A file's entry without what naming changes.
fn key(file: &File) -> File {
    File {
        symbol_status: SymbolStatus::Pending,
        ..file.clone()
    }
}

fn in_parallel(jobs: &mut [Job], work: impl Fn(&mut Job) + Sync) {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let helpers = threads.min(MAX_THREADS).min(jobs.len()) - 1;
    let queue = Mutex::new(jobs.iter_mut());
    let next = || queue.lock().ok()?.next();
    let worker = || std::iter::from_fn(next).for_each(&work);
    std::thread::scope(|scope| {
        for _ in 0..helpers {
            // If no thread can be had, this one does the work.
            let _ = std::thread::Builder::new().spawn_scoped(scope, worker);
        }
        worker();
    });
}

impl Job {
    fn run(&mut self, search: &Search, is_this_boot: bool) {
        let file = &mut self.file;
        match (file.kind, &self.origin) {
            (FileKind::Label | FileKind::Data, _) => {
                let name = file.name();
                let named = ![UNKNOWN, KERNEL].contains(&&*name);
                let found = vec![Found {
                    named,
                    ..Found::named(name)
                }];
                self.found = vec![found; self.offsets.len()];
            }
            (FileKind::Jit, Some(Origin::Jit(map))) => {
                (file.symbol_status, self.found) = jit::names(Some(map), &self.offsets);
            }
            (FileKind::Jit, _) => {
                let map = JitMap::described_by(file).filter(|_| is_this_boot);
                (file.symbol_status, self.found) = jit::names(map.as_ref(), &self.offsets);
            }
            (FileKind::Kernel, _) if self.tables.is_none() => {
                let names = KernelNames::new(file, search, is_this_boot, &mut self.notes);
                self.tables = Some(Tables::Kernel(names.into()));
            }
            (FileKind::Program, origin) if self.tables.is_none() => {
                let image = match origin {
                    Some(Origin::Image(image)) => image.clone(),
                    _ => program::image_of(file).into(),
                };
                let names = ProgramNames::new(file, image, search, &mut self.notes);
                self.tables = Some(Tables::Program(names.into()));
            }
            _ => {}
        }
        match &mut self.tables {
            Some(Tables::Kernel(names)) => {
                (file.symbol_status, self.found) = names.find(&self.offsets)
            }
            Some(Tables::Program(names)) => {
                file.symbol_status = names.symbol_status;
                self.found = self
                    .offsets
                    .iter()
                    .map(|&at| names.find(FileOffset(at)))
                    .collect();
            }
            None => {}
        }
    }

    fn enter(self, profile: &mut Profile, functions: &mut FxHashMap<Function, FunctionId>) {
        let mut is_first_or_better = false;
        for (index, found) in self.locations.into_iter().zip(self.found) {
            // The file that ran may be gone by now, with names that no debug file has.
            let old = &profile.locations[index].frames;
            if !old.is_empty() && (found.len() < old.len() || !found[0].named) {
                continue;
            }
            is_first_or_better = true;
            let frames = found.into_iter().map(|found| {
                let function = Function {
                    file: found
                        .module
                        .map_or(self.id, |it| module_file(&mut profile.files, &it)),
                    name: found.name,
                    named: found.named,
                };
                let function = *functions.entry(function).or_insert_with_key(|function| {
                    profile.functions.push(function.clone());
                    FunctionId::new(profile.functions.len() - 1)
                });
                Frame {
                    function,
                    inlined: found.inlined,
                    source: found.source,
                }
            });
            profile.locations[index].frames = frames.collect();
        }
        if is_first_or_better {
            profile.files[self.id].symbol_status = self.file.symbol_status;
        }
        self.notes.iter().for_each(|note| profile.info.note(note));
    }
}

fn module_file(files: &mut Vec<File>, module: &str) -> FileId {
    let is_it = |file: &File| file.kind == FileKind::Kernel && file.path.as_os_str() == module;
    FileId::new(files.iter().rposition(is_it).unwrap_or_else(|| {
        files.push(File::new(FileKind::Kernel, module));
        files.len() - 1
    }))
}
