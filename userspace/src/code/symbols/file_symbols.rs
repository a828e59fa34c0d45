//! The names that have been found in one file, and the lookups that are still to be made in it.
//!
//! Asking and reading are apart. Asking takes no time, so the recorder may do it; reading parses
//! the file and may download its debug file, and is left to other threads.

use std::sync::{Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::jit::{self, History};
use super::kernel::KernelNames;
use super::program::{self, ProgramNames};
use super::{CodeSource, Found, Search};
use crate::code::address::FileOffset;
use crate::code::image::JitMap;
use crate::profile::{File, FileKind, KERNEL, Name, SymbolStatus, UNKNOWN, python};

/// Offsets to be named.
pub(super) struct Request {
    pub file: File,
    /// Without it, the file is looked for by its path.
    pub source: Option<CodeSource>,
    pub offsets: Vec<u64>,
    /// Whether more requests are likely. The parsed tables keep the file open.
    pub keeps_tables: bool,
    /// Whether the running kernel and the maps in `/tmp` are those of the profile.
    pub is_this_boot: bool,
}

/// What has been found so far.
#[derive(Default)]
pub(super) struct Results {
    /// By offset, outermost first.
    pub frames: FxHashMap<u64, Vec<Found>>,
    /// In their place for generated code.
    pub histories: FxHashMap<u64, History>,
    pub status: SymbolStatus,
    pub notes: Vec<Name>,
}

/// What has been parsed of the file.
enum Tables {
    Program(Box<ProgramNames>),
    Kernel(Box<KernelNames>),
}

#[derive(Default)]
pub struct FileSymbols {
    pending: Mutex<Option<Request>>,
    results: Mutex<Results>,
    /// Locked for the whole of a reading. The other two locks are held only briefly.
    tables: Mutex<Option<Tables>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no reader of names has panicked")
}

impl FileSymbols {
    /// Adds to what the next [`Self::read`] looks up.
    pub(super) fn ask(&self, mut request: Request) {
        let mut pending = lock(&self.pending);
        if let Some(earlier) = pending.take() {
            request.source = request.source.or(earlier.source);
            request.offsets.extend(earlier.offsets);
            request.offsets.sort_unstable();
            request.offsets.dedup();
        }
        *pending = Some(request);
    }

    pub(super) fn results(&self) -> MutexGuard<'_, Results> {
        lock(&self.results)
    }

    pub(super) fn is_being_read(&self) -> bool {
        self.tables.try_lock().is_err()
    }

    /// Of the kernel, forgets all but its own code: the addresses of modules and of BPF programs
    /// are used again.
    pub(super) fn forget_loadable_code(&self) {
        if let Some(Tables::Kernel(names)) = &mut *lock(&self.tables) {
            names.is_stale = true;
        }
        let frames = &mut self.results().frames;
        frames.retain(|_, frames| frames[0].named && frames[0].module.is_none());
    }

    /// Frees all that lookups have cached. What was read of the file stays.
    pub(super) fn forget_lookups(&self) {
        let mut tables = lock(&self.tables);
        if let Some(Tables::Program(names)) = &mut *tables {
            names.forget_lookups();
        }
        self.results().frames = FxHashMap::default();
    }

    /// How many offsets have been looked up.
    pub fn known_offsets(&self) -> usize {
        self.results().frames.len()
    }

    /// Looks up all that has been asked for. If another thread is at it, this waits for that.
    pub(super) fn read(&self, search: &Search) {
        let mut tables = lock(&self.tables);
        let Some(mut request) = lock(&self.pending).take() else {
            return;
        };
        if request.file.kind == FileKind::Jit {
            return self.read_generated(request);
        }
        let known = self.results();
        request.offsets.retain(|it| !known.frames.contains_key(it));
        drop(known);
        if !request.offsets.is_empty() {
            let mut notes = Vec::new();
            let (status, frames) = request.look_up(&mut tables, search, &mut notes);
            let mut results = self.results();
            let offsets = request.offsets.iter().copied();
            results.frames.extend(offsets.zip(frames));
            results.status = status;
            notes.retain(|note| !results.notes.contains(note));
            results.notes.extend(notes);
        }
        if !request.keeps_tables {
            *tables = None;
        }
    }

    /// While its files are open they are read anew each time, since they grow.
    fn read_generated(&self, mut request: Request) {
        let recorded;
        let map = match &request.source {
            Some(CodeSource::Jit(map)) => Some(&**map),
            _ => {
                let known = self.results();
                request
                    .offsets
                    .retain(|it| !known.histories.contains_key(it));
                recorded = JitMap::described_by(&request.file).filter(|_| request.is_this_boot);
                recorded.as_ref()
            }
        };
        if request.offsets.is_empty() {
            return;
        }
        let (status, histories) = jit::look_up(map, &request.offsets);
        let mut results = self.results();
        if request.source.is_some() {
            results.histories.clear();
        }
        results
            .histories
            .extend(request.offsets.into_iter().zip(histories));
        results.status = status;
    }
}

impl Request {
    /// The frames at each offset.
    fn look_up(
        &self,
        tables: &mut Option<Tables>,
        search: &Search,
        notes: &mut Vec<Name>,
    ) -> (SymbolStatus, Vec<Vec<Found>>) {
        let file = &self.file;
        let tables = match (file.kind, &self.source) {
            (FileKind::Label | FileKind::Data, _) => {
                let name = file.name();
                let found = Found {
                    named: ![UNKNOWN, KERNEL].contains(&&*name),
                    ..Found::named(name)
                };
                return (file.symbol_status, vec![vec![found]; self.offsets.len()]);
            }
            (FileKind::Python, _) => {
                let name = python::function_name(&file.build_id, file);
                let at_line = |&line: &u64| {
                    let line = u32::try_from(line).ok().filter(|&line| line != 0);
                    vec![Found {
                        source: line.map(|line| (file.name(), line)),
                        ..Found::named(name.clone())
                    }]
                };
                let frames = self.offsets.iter().map(at_line).collect();
                return (SymbolStatus::Found, frames);
            }
            (FileKind::Kernel, _) => tables.get_or_insert_with(|| {
                Tables::Kernel(KernelNames::new(file, search, self.is_this_boot, notes).into())
            }),
            (_, source) => tables.get_or_insert_with(|| {
                let image = match source {
                    Some(CodeSource::Image(image)) => image.clone(),
                    _ => program::image_of(file).into(),
                };
                Tables::Program(ProgramNames::new(file, image, search, notes).into())
            }),
        };
        match tables {
            Tables::Kernel(names) => names.find(&self.offsets),
            Tables::Program(names) => {
                let offsets = self.offsets.iter();
                let frames = offsets.map(|&at| names.find(FileOffset(at))).collect();
                (names.symbol_status, frames)
            }
        }
    }
}
