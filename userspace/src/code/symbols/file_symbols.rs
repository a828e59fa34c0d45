//! Per-file symbolization state: cached results and pending lookups.
//!
//! Requesting and resolving are separate steps. A request is cheap, so the recorder can make it.
//! Resolving parses the file and may download its debug file, so it runs on other threads.

use std::sync::{Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::elf_resolver::{self, ElfResolver};
use super::jit::{self, History};
use super::kernel::KernelResolver;
use super::{CodeSource, ResolvedFrame, SearchOptions, lock};
use crate::code::address::FileOffset;
use crate::code::image::JitMap;
use crate::profile::{File, FileKind, KERNEL, Name, SymbolStatus, UNKNOWN, language};

pub(super) struct Request {
    pub file: File,
    /// If `None`, the file is opened by path.
    pub source: Option<CodeSource>,
    /// File offsets; addresses for kernel and JIT code; line numbers for a runtime's function.
    pub offsets: Vec<u64>,
    /// Whether to keep the resolver, and thus the file, open for further requests.
    pub keep_resolver: bool,
    /// Whether the profile is from this boot, so the running kernel and `/tmp`'s perf maps apply.
    pub is_this_boot: bool,
}

#[derive(Default)]
pub(super) struct Results {
    /// Frames by offset, outermost first.
    pub frames: FxHashMap<u64, Vec<ResolvedFrame>>,
    /// Used instead of `frames` for JIT code, where an address holds different functions over time.
    pub histories: FxHashMap<u64, History>,
    pub status: SymbolStatus,
    pub notes: Vec<Name>,
}

enum Resolver {
    Elf(Box<ElfResolver>),
    Kernel(Box<KernelResolver>),
}

#[derive(Default)]
pub struct FileSymbols {
    pending: Mutex<Option<Request>>,
    results: Mutex<Results>,
    /// Held throughout [`Self::resolve`]. The other two locks are held only briefly.
    resolver: Mutex<Option<Resolver>>,
}

impl FileSymbols {
    /// Queues offsets for the next [`Self::resolve`].
    pub(super) fn request(&self, mut request: Request) {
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

    pub(super) fn is_resolving(&self) -> bool {
        self.resolver.try_lock().is_err()
    }

    /// Drops the kernel results outside the core kernel, since the addresses of loadable modules
    /// and BPF programs are reused.
    pub(super) fn clear_loadable_code(&self) {
        if let Some(Resolver::Kernel(inner)) = &mut *lock(&self.resolver) {
            inner.is_stale = true;
        }
        let frames = &mut self.results().frames;
        frames.retain(|_, frames| frames[0].has_symbol && frames[0].module.is_none());
    }

    /// Frees cached lookup results, but keeps the parsed file.
    pub(super) fn clear_lookups(&self) {
        let mut resolver = lock(&self.resolver);
        if let Some(Resolver::Elf(inner)) = &mut *resolver {
            inner.clear_lookups();
        }
        self.results().frames = FxHashMap::default();
    }

    pub fn cached_offsets(&self) -> usize {
        self.results().frames.len()
    }

    /// Resolves all pending requests. Blocks while another thread is resolving this file.
    pub(super) fn resolve(&self, search: &SearchOptions) {
        let mut resolver = lock(&self.resolver);
        let Some(mut request) = lock(&self.pending).take() else {
            return;
        };
        if request.file.kind.is_jit() {
            return self.resolve_jit(request);
        }
        let cached = self.results();
        request.offsets.retain(|it| !cached.frames.contains_key(it));
        drop(cached);
        if !request.offsets.is_empty() {
            let mut notes = Vec::new();
            let (status, frames) = request.look_up(&mut resolver, search, &mut notes);
            let mut results = self.results();
            let offsets = request.offsets.iter().copied();
            results.frames.extend(offsets.zip(frames));
            results.status = status;
            notes.retain(|note| !results.notes.contains(note));
            results.notes.extend(notes);
        }
        if !request.keep_resolver {
            *resolver = None;
        }
    }

    /// Resolves JIT addresses. A live perf map or jitdump may grow, so it is reread every time.
    fn resolve_jit(&self, mut request: Request) {
        let recorded;
        let map = match &request.source {
            Some(CodeSource::Jit(map)) => Some(&**map),
            _ => {
                let cached = self.results();
                request
                    .offsets
                    .retain(|it| !cached.histories.contains_key(it));
                recorded =
                    JitMap::from_profile_file(&request.file).filter(|_| request.is_this_boot);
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
        resolver: &mut Option<Resolver>,
        search: &SearchOptions,
        notes: &mut Vec<Name>,
    ) -> (SymbolStatus, Vec<Vec<ResolvedFrame>>) {
        let file = &self.file;
        let resolver = match (&file.kind, &self.source) {
            (FileKind::Pseudo | FileKind::Data, _) => {
                let name = file.name();
                let found = ResolvedFrame {
                    has_symbol: ![UNKNOWN, KERNEL].contains(&&*name),
                    ..ResolvedFrame::with_name(name)
                };
                return (file.symbol_status, vec![vec![found]; self.offsets.len()]);
            }
            (FileKind::Runtime { function, .. }, _) => {
                let name = language::function_name(function, &file.name());
                let at_line = |&line: &u64| {
                    let line = u32::try_from(line).ok().filter(|&line| line != 0);
                    vec![ResolvedFrame {
                        source: line.map(|line| (file.name(), line)),
                        ..ResolvedFrame::with_name(name.clone())
                    }]
                };
                let frames = self.offsets.iter().map(at_line).collect();
                return (SymbolStatus::Found, frames);
            }
            (FileKind::Kernel { .. }, _) => resolver.get_or_insert_with(|| {
                Resolver::Kernel(KernelResolver::new(file, search, self.is_this_boot, notes).into())
            }),
            (_, source) => resolver.get_or_insert_with(|| {
                let image = match source {
                    Some(CodeSource::Image(image)) => image.clone(),
                    _ => elf_resolver::image_of(file).into(),
                };
                Resolver::Elf(ElfResolver::new(file, image, search, notes).into())
            }),
        };
        match resolver {
            Resolver::Kernel(inner) => inner.find(&self.offsets),
            Resolver::Elf(inner) => {
                let offsets = self.offsets.iter();
                let frames = offsets.map(|&at| inner.find(FileOffset(at))).collect();
                (inner.symbol_status, frames)
            }
        }
    }
}
