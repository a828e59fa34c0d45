//! Per-file symbolization state: cached results and pending lookups.
//!
//! Requesting and resolving are separate steps. A request is cheap, so the recorder can make it.
//! Resolving parses the file and may download its debug file, so it runs on other threads.

use std::sync::{Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::jit::{self, History};
use super::kernel::KernelNames;
use super::program::{self, ProgramNames};
use super::{CodeSource, Found, Search};
use crate::code::address::FileOffset;
use crate::code::image::JitMap;
use crate::profile::{File, FileKind, KERNEL, Name, SymbolStatus, UNKNOWN, python};

pub(super) struct Request {
    pub file: File,
    /// If `None`, the file is opened by path.
    pub source: Option<CodeSource>,
    pub offsets: Vec<u64>,
    /// Whether to keep the resolver, and thus the file, open for further requests.
    pub keeps_tables: bool,
    /// Whether the profile is from this boot, so the running kernel and `/tmp`'s perf maps apply.
    pub is_this_boot: bool,
}

#[derive(Default)]
pub(super) struct Results {
    /// Frames by offset, outermost first.
    pub frames: FxHashMap<u64, Vec<Found>>,
    /// Replaces `frames` for JIT code.
    pub histories: FxHashMap<u64, History>,
    pub status: SymbolStatus,
    pub notes: Vec<Name>,
}

enum Tables {
    Program(Box<ProgramNames>),
    Kernel(Box<KernelNames>),
}

#[derive(Default)]
pub struct FileSymbols {
    pending: Mutex<Option<Request>>,
    results: Mutex<Results>,
    /// Held throughout [`Self::resolve`]. The other two locks are held only briefly.
    tables: Mutex<Option<Tables>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no symbolizer thread has panicked")
}

impl FileSymbols {
    /// Queues offsets for the next [`Self::resolve`].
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

    /// Drops the kernel results outside the core kernel: module and BPF addresses are reused.
    pub(super) fn forget_loadable_code(&self) {
        if let Some(Tables::Kernel(names)) = &mut *lock(&self.tables) {
            names.is_stale = true;
        }
        let frames = &mut self.results().frames;
        frames.retain(|_, frames| frames[0].named && frames[0].module.is_none());
    }

    /// Frees cached lookup results, but keeps the parsed file.
    pub(super) fn forget_lookups(&self) {
        let mut tables = lock(&self.tables);
        if let Some(Tables::Program(names)) = &mut *tables {
            names.forget_lookups();
        }
        self.results().frames = FxHashMap::default();
    }

    pub fn known_offsets(&self) -> usize {
        self.results().frames.len()
    }

    /// Resolves all pending requests. Blocks while another thread is resolving this file.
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

    /// While the perf map and jitdump are open they may grow, so they are reread every time.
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
