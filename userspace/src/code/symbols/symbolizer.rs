//! Names a profile: shares its files out among threads, and enters what they find.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::entry::Functions;
use super::file_symbols::{FileSymbols, Request};
use super::jit::Reuse;
use super::{CodeSource, Found, Search, boot_id, program};
use crate::code::cache::max_cached_instructions;
use crate::profile::{File, FileId, FileKind, LocationId, Profile, SymbolStatus};

/// Files are read side by side, by at most this many threads.
const MAX_THREADS: usize = 8;
/// Stands for code whose file was still being read when [`Patience::Until`] ran out.
const NOT_YET_NAMED: &str = "[reading names]";

/// A profile whose locations have no names yet, with what it takes to find them.
pub struct UnnamedProfile {
    pub profile: Profile,
    /// A file that is not here is looked for by its path.
    pub files: FxHashMap<FileId, NameSource>,
    /// The profile's time 0, in nanoseconds of the events' clock.
    pub origin: u64,
}

#[derive(Clone, Default)]
pub struct NameSource {
    pub symbols: Arc<FileSymbols>,
    /// Present while the file is held open.
    pub source: Option<CodeSource>,
}

/// How long naming may take, and whether it will be asked for again.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// All names; the files' tables are freed as soon as each is done.
    Final,
    /// All names; the tables are kept for the next time.
    Again,
    /// The names that are found in this time. Reading goes on, and the next time gets its results.
    Until(Duration),
}

#[derive(Default)]
pub struct Symbolizer {
    search: Search,
    /// To the thread that reads closed files, which the first of them starts.
    closed_files: OnceLock<mpsc::Sender<Arc<FileSymbols>>>,
    /// How many of those it has not finished.
    backlog: Arc<AtomicUsize>,
}

/// One file's share of a profile.
struct Job {
    file: FileId,
    locations: Vec<LocationId>,
    symbols: Arc<FileSymbols>,
}

impl Symbolizer {
    pub fn new(search: Search) -> Self {
        Self {
            search,
            ..Self::default()
        }
    }

    pub fn name(&self, unnamed: UnnamedProfile, patience: Patience) -> Profile {
        let (mut profile, reuse) = self.name_unsplit(unnamed, patience);
        reuse.split(&mut profile);
        profile
    }

    /// Like [`Self::name`], for a profile whose samples are elsewhere.
    pub fn name_unsplit(&self, unnamed: UnnamedProfile, patience: Patience) -> (Profile, Reuse) {
        let UnnamedProfile {
            mut profile,
            files,
            origin,
        } = unnamed;
        let mut reuse = Reuse {
            origin,
            ..Reuse::default()
        };
        self.name_locations(&mut profile, files, patience, &mut reuse, |_, is_named| {
            !is_named
        });
        (profile, reuse)
    }

    /// Names one of a series of cuts. Kernel code that has taken an address since the last one gets
    /// its own name. The names cached from earlier cuts are dropped once they far outnumber its own.
    pub fn name_cut(&self, cut: UnnamedProfile) -> Profile {
        let cached = cut.files.values().map(|from| from.symbols.known_offsets());
        let is_over_limit =
            cached.sum::<usize>() > max_cached_instructions(cut.profile.locations.len());
        for (&id, from) in &cut.files {
            let is_kernel = cut.profile.files[id].kind == FileKind::Kernel;
            if is_kernel {
                from.symbols.forget_loadable_code();
            }
            // A closed file's names could not be looked up again.
            if is_over_limit && (is_kernel || from.source.is_some()) {
                from.symbols.forget_lookups();
            }
        }
        self.name(cut, Patience::Again)
    }

    /// How many files of [`Self::name_later`] are still open.
    pub fn backlog(&self) -> usize {
        self.backlog.load(Relaxed)
    }

    /// Has another thread name these offsets of a file and then close it. It never waits.
    pub fn name_later(&self, file: File, from: NameSource, offsets: Vec<u64>) {
        let queue = self.closed_files.get_or_init(|| {
            let (queue, files) = mpsc::channel::<Arc<FileSymbols>>();
            let search = self.search.clone();
            let backlog = self.backlog.clone();
            // If there is no thread, the backlog fills up, and naming the profile does the work.
            let _ = thread::Builder::new()
                .name("sysprof-names".into())
                .spawn(move || {
                    // It would inherit the recorder's priority.
                    crate::sys::try_to_set_nice(0);
                    for symbols in files {
                        symbols.read(&search);
                        backlog.fetch_sub(1, Relaxed);
                    }
                });
            queue
        });
        from.symbols.ask(Request {
            file,
            source: from.source,
            offsets,
            keeps_tables: false,
            is_this_boot: true,
        });
        self.backlog.fetch_add(1, Relaxed);
        let _ = queue.send(from.symbols);
    }

    /// Completes the names of a capture, and betters them from debug files that have turned up.
    pub fn improve(&self, profile: &mut Profile) {
        let search = &self.search;
        let notes = Mutex::new(Vec::new());
        let may_gain = |file: &File| match (file.kind, file.symbol_status) {
            // Names from a format that holds no addresses cannot be bettered.
            (_, SymbolStatus::Pending) => false,
            (FileKind::Program, SymbolStatus::Found) if search.debug_dirs.is_empty() => false,
            (FileKind::Program, _) => {
                let mut its_notes = Vec::new();
                let may_gain = program::may_gain(file, search, &mut its_notes);
                notes
                    .lock()
                    .expect("it is held only to add")
                    .extend(its_notes);
                may_gain
            }
            (FileKind::Kernel, _) => search.vmlinux.is_some(),
            _ => false,
        };
        let mut again = vec![false; profile.files.len()];
        let threads = if search.downloads.are_possible() {
            MAX_THREADS
        } else {
            1
        };
        let files = profile.files.iter().zip(&mut again).collect();
        in_parallel(files, threads, |(file, again)| *again = may_gain(file));
        for note in notes.into_inner().unwrap_or_default() {
            profile.info.note(&note);
        }
        let is_wanted = |file: FileId, is_named: bool| !is_named || again[file.index()];
        let (sources, reuse) = (FxHashMap::default(), &mut Reuse::default());
        self.name_locations(profile, sources, Patience::Final, reuse, is_wanted);
    }

    fn name_locations(
        &self,
        profile: &mut Profile,
        mut sources: FxHashMap<FileId, NameSource>,
        patience: Patience,
        reuse: &mut Reuse,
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
        let ask = |(id, locations): (FileId, Vec<LocationId>)| {
            let NameSource { symbols, source } = sources.remove(&id).unwrap_or_default();
            let file = profile.files[id].clone();
            let offsets = locations.iter().map(|&it| profile.locations[it].offset);
            let offsets: Vec<u64> = offsets.collect();
            let is_open = source.is_some() || file.kind == FileKind::Kernel;
            symbols.ask(Request {
                keeps_tables: is_open && patience != Patience::Final,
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
        let mut jobs: Vec<Job> = wanted.into_iter().map(ask).collect();
        // The slowest first, so that the threads end together. The kernel is slow to list its names.
        jobs.sort_by_key(|job| {
            let is_kernel = profile.files[job.file].kind == FileKind::Kernel;
            (!is_kernel, Reverse(job.locations.len()), job.file)
        });
        let files = jobs.iter().map(|job| job.symbols.clone());
        match patience {
            Patience::Final | Patience::Again => read_all(files.collect(), &self.search),
            Patience::Until(time) => {
                let files = files.filter(|file| !file.is_being_read()).collect();
                let search = self.search.clone();
                let (done, is_done) = mpsc::channel::<()>();
                let _ = thread::Builder::new().spawn(move || {
                    read_all(files, &search);
                    drop(done);
                });
                let _ = is_done.recv_timeout(time);
            }
        }
        let mut functions = Functions::of(profile);
        for job in jobs {
            job.enter(profile, &mut functions, reuse);
        }
    }
}

fn read_all(files: Vec<Arc<FileSymbols>>, search: &Search) {
    let threads = if search.downloads.are_possible() {
        // Most of them will be waiting for a server.
        MAX_THREADS
    } else {
        // Two at the least, so that one slow file does not hold up all the others.
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        cpus.clamp(2, MAX_THREADS)
    };
    in_parallel(files, threads, |file| file.read(search));
}

fn in_parallel<T: Send>(items: Vec<T>, threads: usize, work: impl Fn(T) + Sync) {
    let threads = threads.min(items.len());
    let queue = Mutex::new(items.into_iter());
    let next = || queue.lock().ok()?.next();
    let worker = || std::iter::from_fn(next).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..threads {
            // If no thread can be had, this one does the work.
            let _ = thread::Builder::new().spawn_scoped(scope, worker);
        }
        worker();
    });
}

impl Job {
    fn enter(self, profile: &mut Profile, functions: &mut Functions, reuse: &mut Reuse) {
        let results = self.symbols.results();
        let not_yet = [Found::placeholder(NOT_YET_NAMED)];
        let mut is_first_or_better = false;
        let length = profile.info.duration.saturating_add(1).saturating_mul(1000);
        let time = reuse.origin..=reuse.origin.saturating_add(length);
        for id in self.locations {
            let location = &profile.locations[id];
            let generated = results.histories.get(&location.offset).map(|history| {
                let candidates = history.candidates(time.clone());
                if candidates.len() > 1 {
                    reuse.histories.insert(id, history.clone());
                }
                [Found::generated(history.name(candidates))]
            });
            let found = match results.frames.get(&location.offset) {
                Some(frames) => &frames[..],
                None => generated.as_ref().unwrap_or(&not_yet),
            };
            // The file that ran may be gone by now, with names that no debug file has.
            let old = &location.frames;
            if !old.is_empty() && (found.len() < old.len() || !found[0].named) {
                continue;
            }
            is_first_or_better = true;
            if let Some(start) = found[0].kernel_start {
                (profile.info.kernel_starts).insert((found[0].name.clone(), start));
            }
            let frames = found
                .iter()
                .map(|it| functions.frame(profile, self.file, it));
            profile.locations[id].frames = frames.collect();
        }
        if is_first_or_better {
            profile.files[self.file].symbol_status = results.status;
        }
        for note in &results.notes {
            profile.info.note(note);
        }
    }
}
