//! Symbolizes a profile: resolves its files in parallel, and adds the resulting frames to it.

use std::cmp::Reverse;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::file_symbols::{FileSymbols, Request};
use super::intern::FunctionIndex;
use super::jit::ReusedAddresses;
use super::{CodeSource, ResolvedFrame, SearchOptions, boot_id, elf_resolver, lock};
use crate::code::address_cache::max_cached_instructions;
use crate::profile::{File, FileId, FileKind, LocationId, Profile, SymbolStatus};

const MAX_THREADS: usize = 8;
/// Placeholder for code whose file was still being read when [`SymbolizeMode::Timeout`] expired.
const PENDING_LABEL: &str = "[reading names]";

/// An unsymbolized profile, with the state needed to symbolize it.
pub struct RawProfile {
    pub profile: Profile,
    /// Files not listed here are opened by path.
    pub files: FxHashMap<FileId, SymbolSource>,
    /// Timestamp of the profile's start, in nanoseconds.
    pub origin: u64,
}

#[derive(Clone, Default)]
pub struct SymbolSource {
    pub symbols: Arc<FileSymbols>,
    /// Present while the file is held open.
    pub source: Option<CodeSource>,
}

/// How long symbolization may take, and whether it will be repeated.
#[derive(Clone, Copy, PartialEq)]
pub enum SymbolizeMode {
    /// Resolve everything, and free each file's tables when it is done.
    Final,
    /// Resolve everything, and keep the tables for the next call.
    Repeated,
    /// Wait at most this long for results. Work continues in the background for the next call.
    Timeout(Duration),
}

#[derive(Default)]
pub struct Symbolizer {
    search: SearchOptions,
    /// Queue of the thread that symbolizes closed files. The thread starts on first use.
    closed_files: OnceLock<mpsc::Sender<Arc<FileSymbols>>>,
    backlog: Arc<AtomicUsize>,
}

struct Job {
    file: FileId,
    locations: Vec<LocationId>,
    symbols: Arc<FileSymbols>,
}

impl Symbolizer {
    pub fn new(search: SearchOptions) -> Self {
        Self {
            search,
            ..Self::default()
        }
    }

    pub fn symbolize(&self, raw: RawProfile, mode: SymbolizeMode) -> Profile {
        let (mut profile, reuse) = self.symbolize_unsplit(raw, mode);
        reuse.split(&mut profile);
        profile
    }

    /// Like [`Self::symbolize`], but the caller, which holds the samples, must assign those at
    /// reused JIT addresses to their functions with [`ReusedAddresses::split`].
    pub fn symbolize_unsplit(
        &self,
        raw: RawProfile,
        mode: SymbolizeMode,
    ) -> (Profile, ReusedAddresses) {
        let (mut profile, mut reuse) = (raw.profile, ReusedAddresses::default());
        reuse.origin = raw.origin;
        let is_wanted = |_, is_resolved: bool| !is_resolved;
        self.symbolize_locations(&mut profile, raw.files, mode, &mut reuse, is_wanted);
        (profile, reuse)
    }

    /// Symbolizes a cut (the profile of one interval of a continuous recording). Addresses in
    /// loadable kernel modules and BPF programs are resolved again, as they may have been reused.
    /// Results cached from earlier cuts are dropped once they far outnumber this cut's locations.
    pub fn symbolize_cut(&self, cut: RawProfile) -> Profile {
        let cached = cut
            .files
            .values()
            .map(|symbol_source| symbol_source.symbols.cached_offsets());
        let is_over_limit =
            cached.sum::<usize>() > max_cached_instructions(cut.profile.locations.len());
        for (&id, symbol_source) in &cut.files {
            let is_kernel = cut.profile.files[id].kind.is_kernel();
            if is_kernel {
                symbol_source.symbols.clear_loadable_code();
            }
            // Keep a closed file's results: they could not be resolved again.
            if is_over_limit && (is_kernel || symbol_source.source.is_some()) {
                symbol_source.symbols.clear_lookups();
            }
        }
        self.symbolize(cut, SymbolizeMode::Repeated)
    }

    /// Returns the number of files from [`Self::symbolize_later`] that are still open.
    pub fn backlog(&self) -> usize {
        self.backlog.load(Relaxed)
    }

    /// Queues a file for a background thread to symbolize and then close. Never blocks.
    pub fn symbolize_later(&self, file: File, symbol_source: SymbolSource, offsets: Vec<u64>) {
        let queue = self.closed_files.get_or_init(|| {
            let (queue, files) = mpsc::channel::<Arc<FileSymbols>>();
            let search = self.search.clone();
            let backlog = self.backlog.clone();
            // If spawning fails, the files stay queued, and the final symbolization resolves them.
            let _ = thread::Builder::new()
                .name("sysprof-names".into())
                .spawn(move || {
                    // Don't inherit the recorder's priority.
                    crate::sys::try_to_set_nice(0);
                    for symbols in files {
                        symbols.resolve(&search);
                        backlog.fetch_sub(1, Relaxed);
                    }
                });
            queue
        });
        symbol_source.symbols.request(Request {
            file,
            source: symbol_source.source,
            offsets,
            keep_resolver: false,
            is_this_boot: true,
        });
        self.backlog.fetch_add(1, Relaxed);
        let _ = queue.send(symbol_source.symbols);
    }

    /// Symbolizes a loaded profile's unresolved locations, and resolves the others again if better
    /// debug files are available.
    pub fn resymbolize(&self, profile: &mut Profile) {
        let search = &self.search;
        let notes = Mutex::new(Vec::new());
        let may_improve = |file: &File| match (&file.kind, file.symbol_status) {
            // Imported from a format without addresses, so there is nothing to look up.
            (_, SymbolStatus::Pending) => false,
            (FileKind::Elf { .. }, SymbolStatus::Found) if search.debug_dirs.is_empty() => false,
            (FileKind::Elf { .. }, _) => {
                let mut file_notes = Vec::new();
                let may_improve = elf_resolver::may_improve(file, search, &mut file_notes);
                lock(&notes).extend(file_notes);
                may_improve
            }
            (FileKind::Kernel { .. }, _) => search.vmlinux.is_some(),
            _ => false,
        };
        let mut retry = vec![false; profile.files.len()];
        let threads = if search.downloads.is_enabled() {
            MAX_THREADS
        } else {
            1
        };
        let files = profile.files.iter().zip(&mut retry).collect();
        in_parallel(files, threads, |(file, retry)| *retry = may_improve(file));
        for note in notes.into_inner().unwrap_or_default() {
            profile.info.note(&note);
        }
        let is_wanted = |file: FileId, is_resolved: bool| !is_resolved || retry[file.index()];
        let (sources, reuse) = (FxHashMap::default(), &mut ReusedAddresses::default());
        self.symbolize_locations(profile, sources, SymbolizeMode::Final, reuse, is_wanted);
    }

    fn symbolize_locations(
        &self,
        profile: &mut Profile,
        mut sources: FxHashMap<FileId, SymbolSource>,
        mode: SymbolizeMode,
        reuse: &mut ReusedAddresses,
        is_wanted: impl Fn(FileId, bool) -> bool,
    ) {
        let mut wanted: FxHashMap<FileId, Vec<LocationId>> = FxHashMap::default();
        for (index, location) in profile.locations.iter().enumerate() {
            if is_wanted(location.file, !location.frames.is_empty()) {
                let locations = wanted.entry(location.file).or_default();
                locations.push(LocationId::new(index));
            }
        }
        if wanted.is_empty() {
            return;
        }
        let is_this_boot = boot_id() == profile.info.boot_id;
        let request = |(id, locations): (FileId, Vec<LocationId>)| {
            let SymbolSource { symbols, source } = sources.remove(&id).unwrap_or_default();
            let file = profile.files[id].clone();
            let offsets = locations.iter().map(|&it| profile.locations[it].offset);
            let offsets: Vec<u64> = offsets.collect();
            let is_open = source.is_some() || file.kind.is_kernel();
            symbols.request(Request {
                keep_resolver: is_open && mode != SymbolizeMode::Final,
                file,
                source,
                offsets,
                is_this_boot,
            });
            Job {
                file: id,
                locations,
                symbols,
            }
        };
        let mut jobs: Vec<Job> = wanted.into_iter().map(request).collect();
        // Start the slowest first, so that the threads finish together. kallsyms is slow to read.
        jobs.sort_by_key(|job| {
            let is_kernel = profile.files[job.file].kind.is_kernel();
            (!is_kernel, Reverse(job.locations.len()), job.file)
        });
        let files = jobs.iter().map(|job| job.symbols.clone());
        match mode {
            SymbolizeMode::Final | SymbolizeMode::Repeated => {
                resolve_all(files.collect(), &self.search)
            }
            SymbolizeMode::Timeout(time) => {
                let files = files.filter(|file| !file.is_resolving()).collect();
                let search = self.search.clone();
                let (done, is_done) = mpsc::channel::<()>();
                let _ = thread::Builder::new().spawn(move || {
                    resolve_all(files, &search);
                    drop(done);
                });
                let _ = is_done.recv_timeout(time);
            }
        }
        let mut functions = FunctionIndex::of(profile);
        for job in jobs {
            job.apply(profile, &mut functions, reuse);
        }
    }
}

fn resolve_all(files: Vec<Arc<FileSymbols>>, search: &SearchOptions) {
    let threads = if search.downloads.is_enabled() {
        // Most threads will be waiting for a debuginfod server.
        MAX_THREADS
    } else {
        // At least two, so that one slow file does not block the others.
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        cpus.clamp(2, MAX_THREADS)
    };
    in_parallel(files, threads, |file| file.resolve(search));
}

fn in_parallel<T: Send>(items: Vec<T>, threads: usize, work: impl Fn(T) + Sync) {
    let threads = threads.min(items.len());
    let queue = Mutex::new(items.into_iter());
    let next = || queue.lock().ok()?.next();
    let worker = || std::iter::from_fn(next).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..threads {
            // If spawning fails, the current thread does the work.
            let _ = thread::Builder::new().spawn_scoped(scope, worker);
        }
        worker();
    });
}

impl Job {
    fn apply(
        self,
        profile: &mut Profile,
        functions: &mut FunctionIndex,
        reuse: &mut ReusedAddresses,
    ) {
        let results = self.symbols.results();
        let pending = [ResolvedFrame::placeholder(PENDING_LABEL)];
        let mut has_new_frames = false;
        let duration_ns = profile.info.duration.saturating_add(1).saturating_mul(1000);
        let time = reuse.origin..=reuse.origin.saturating_add(duration_ns);
        for id in self.locations {
            let location = &profile.locations[id];
            let jit = results.histories.get(&location.offset).map(|history| {
                let candidates = history.candidates(time.clone());
                if candidates.len() > 1 {
                    reuse.histories.insert(id, history.clone());
                }
                [ResolvedFrame::jit(history.name(candidates))]
            });
            let found = match results.frames.get(&location.offset) {
                Some(frames) => &frames[..],
                None => jit.as_ref().unwrap_or(&pending),
            };
            // Keep better existing frames: the original file may have been removed since.
            let old = &location.frames;
            if !old.is_empty() && (found.len() < old.len() || !found[0].has_symbol) {
                continue;
            }
            has_new_frames = true;
            if let Some(start) = found[0].symbol_start {
                (profile.info.kernel_starts).insert((found[0].name.clone(), start));
            }
            let frames = found
                .iter()
                .map(|it| functions.frame(profile, self.file, it));
            profile.locations[id].frames = frames.collect();
        }
        if has_new_frames {
            profile.files[self.file].symbol_status = results.status;
        }
        for note in &results.notes {
            profile.info.note(note);
        }
    }
}
