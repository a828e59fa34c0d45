//! [`Collector`], the handle of a recording. It starts and stops the threads, and returns profiles.

use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::sys::utsname::{UtsName, uname};

use super::drain::{self, BatchSender};
use super::host::clock::now;
use super::host::procfs;
use super::settings::{Runtimes, Settings, Target, Unwind};
use super::sink::Cutter;
use super::source::{Source, SourceInfo};
use super::store::{Counts, Store};
use super::{Cuts, Replay, SinkKind};
use crate::code::cache::IdleLimit;
use crate::code::symbols::jit::ReusedAddresses;
use crate::code::symbols::{self, SymbolizeMode, Symbolizer};
use crate::pipeline::Pipeline;
use crate::pipeline::event::Batch;
use crate::profile::{Detail, File, Info, Name, Profile, capture};
use crate::runtimes::python;
use crate::sys;

/// How long a file stays open after its last mapping is removed, in case the program runs again.
/// Its filesystem cannot be unmounted until then.
const IDLE_FILE_NS: u64 = 2_000_000_000;
const MAX_IDLE_FILES: usize = 512;

/// Records a profile in the background.
///
/// ```
/// use sysprof_rs::{Collector, Settings, Target};
///
/// let ourselves = Target::Processes(vec![std::process::id()]);
/// let mut collector = Collector::new(Settings::new(ourselves));
/// collector.start()?;
/// while collector.sample_count() < 10 {
///     std::hint::spin_loop();
/// }
/// collector.stop();
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("profile.sysprof");
/// collector.save(&path)?;
/// # Ok::<(), anyhow::Error>(())
/// ```
pub struct Collector {
    settings: Settings,
    /// Consumed by the first start, which creates the store.
    sink_kind: Option<SinkKind>,
    /// Initial interval whose samples are discarded.
    delay: Duration,
    batch_interval: Duration,
    source_info: SourceInfo,
    symbolizer: Arc<Symbolizer>,
    shared: Arc<Shared>,
    running: Option<Running>,
}

#[derive(Default)]
pub(super) struct Shared {
    store: Mutex<Option<Store>>,
    /// A copy of the store's counts, since the store is locked for as long as CFI parsing takes.
    counts: Mutex<Counts>,
}

pub(crate) struct Progress {
    pub samples: u64,
    pub lost: u64,
    /// The duration that the samples cover.
    pub duration: Duration,
    /// How far the processed samples are behind the current time.
    pub lag: Duration,
}

pub(crate) struct Finished {
    /// For a streamed capture, this holds only per-stack totals.
    pub profile: Profile,
    /// JIT addresses that held several functions over time. A streamed capture's samples have not
    /// yet been divided among those functions.
    pub reuse: ReusedAddresses,
    pub write_result: io::Result<()>,
}

struct Running {
    /// Writing to or closing this pipe stops the drain thread, which ends the pipeline thread.
    stop: PipeWriter,
    threads: [JoinHandle<()>; 2],
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("the pipeline thread has not panicked")
}

impl Shared {
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Store) -> T) -> Option<T> {
        let mut store = lock(&self.store);
        let store = store.as_mut()?;
        let result = work(store);
        *lock(&self.counts) = store.counts;
        Some(result)
    }

    fn counts(&self) -> Counts {
        *lock(&self.counts)
    }
}

impl Collector {
    /// Creates a stopped collector that keeps its samples in memory.
    pub fn new(settings: Settings) -> Self {
        Self::with_sink(settings, SinkKind::Memory(Detail::Timeline), Duration::ZERO)
    }

    pub(crate) fn with_sink(settings: Settings, sink_kind: SinkKind, delay: Duration) -> Self {
        Self {
            symbolizer: Symbolizer::new(settings.search.clone()).into(),
            settings,
            sink_kind: Some(sink_kind),
            delay,
            batch_interval: drain::BATCH_INTERVAL,
            source_info: SourceInfo::default(),
            shared: Arc::default(),
            running: None,
        }
    }

    /// Creates a collector for continuous recording, and the iterator of its cuts (the profile of
    /// each `interval`). [`Self::finish`] produces the last cut.
    pub(crate) fn continuous(settings: Settings, interval: Duration) -> (Self, Cuts) {
        let runtimes = settings.runtimes;
        let (cutter, cuts) = Cutter::new(interval);
        let mut collector = Self::with_sink(settings, SinkKind::Cuts(cutter), Duration::ZERO);
        // A cut can end only at a batch boundary.
        collector.batch_interval = collector.batch_interval.min(interval / 2);
        let (symbolizer, shared) = (collector.symbolizer.clone(), collector.shared.clone());
        (collector, Cuts::new(cuts, symbolizer, shared, runtimes))
    }

    /// Starts or resumes sampling. Raises the process's limit on open files.
    ///
    /// An error message includes the cause and a remedy.
    pub fn start(&mut self) -> Result<()> {
        if self.running.is_some() {
            return Ok(());
        }
        // Raise the fd limit first, since there may be many counters.
        let idle_limit = idle_limit();
        let mut batch = Batch::default();
        let kernel = symbols::running_kernel();
        let (mut source, source_info) = Source::start(&self.settings, &mut batch)?;
        if let Some(sink_kind) = self.sink_kind.take() {
            source.begin_at(self.first_time(&source_info));
            self.open_store(sink_kind, source_info, kernel, idle_limit)?;
        }
        let batch_interval = self.batch_interval;
        self.spawn_threads(move |stop, sender| {
            drain::run(source, batch, stop, sender, batch_interval)
        })
    }

    /// Like the first [`Self::start`], but with samples from a replay.
    pub(crate) fn start_replay(&mut self, replay: Replay) -> Result<()> {
        let source_info = replay.source_info();
        let start = source_info.started;
        self.start_with(source_info, move |stop, sender| {
            replay.run(start, stop, sender)
        })
    }

    /// Like the first [`Self::start`], but with the batches that `drain` sends.
    pub(super) fn start_with(
        &mut self,
        source_info: SourceInfo,
        drain: impl FnOnce(&PipeReader, &BatchSender) + Send + 'static,
    ) -> Result<()> {
        let sink_kind = self
            .sink_kind
            .take()
            .context("the collector was already started")?;
        self.open_store(
            sink_kind,
            source_info,
            symbols::running_kernel(),
            idle_limit(),
        )?;
        self.spawn_threads(drain)
    }

    /// Returns the timestamp from which samples are kept.
    fn first_time(&self, source: &SourceInfo) -> u64 {
        source.started.saturating_add(self.delay.as_nanos() as u64)
    }

    fn open_store(
        &mut self,
        sink_kind: SinkKind,
        source_info: SourceInfo,
        kernel: File,
        idle_limit: IdleLimit,
    ) -> Result<()> {
        let start = self.first_time(&source_info);
        self.settings.backend = source_info.backend;
        self.source_info = source_info;
        let info = self.info();
        let sink = sink_kind
            .into_sink(&info)
            .context("cannot write the capture")?;
        let mut pipeline = Pipeline::new(info, start, kernel);
        if matches!(self.settings.target, Target::System | Target::Cgroup(_)) {
            pipeline.exclude_from_tables(std::process::id());
        }
        if self.settings.unwind == Unwind::Both {
            pipeline.compare_unwinders();
        }
        let store = Store::new(pipeline, sink, self.symbolizer.clone(), idle_limit);
        *lock(&self.shared.counts) = store.counts;
        *lock(&self.shared.store) = Some(store);
        Ok(())
    }

    /// Spawns both threads. `drain` must send batches until its pipe becomes readable.
    fn spawn_threads(
        &mut self,
        drain: impl FnOnce(&PipeReader, &BatchSender) + Send + 'static,
    ) -> Result<()> {
        let (stopped, stop) = io::pipe()?;
        let (sender, receiver) = drain::queue();
        let shared = self.shared.clone();
        let feed = move || {
            receiver.for_each(|batch, until| {
                shared.with(|store| store.process(batch, until));
            });
        };
        let threads = [
            spawn("sysprof-unwind", -5, feed)?,
            spawn("sysprof-drain", -15, move || drain(&stopped, &sender))?,
        ];
        self.running = Some(Running { stop, threads });
        Ok(())
    }

    /// Stops sampling. Returns once every sample has been processed.
    pub fn stop(&mut self) {
        let Some(Running { stop, threads }) = self.running.take() else {
            return;
        };
        // Closing is not enough: a child between `fork` and `exec` would hold the pipe open.
        let _ = io::Write::write(&mut &stop, &[0]);
        for thread in threads {
            if let Err(panic) = thread.join() {
                std::panic::resume_unwind(panic);
            }
        }
        self.shared.with(Store::pause);
    }

    /// Discards all samples taken before this call, including those still in flight.
    pub fn reset(&mut self) {
        self.shared.with(|store| store.reset(now(), unix_seconds()));
    }

    /// Returns the sample count since the last reset. It can lag by a few tenths of a second.
    pub fn sample_count(&self) -> u64 {
        self.shared.counts().samples
    }

    /// Symbolizes the samples so far and writes them to a capture file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let profile = self
            .snapshot()
            .context("nothing has been recorded: start the collector first")?;
        capture::save(path.as_ref(), &profile)
    }

    /// Returns a symbolized copy of the samples in memory, or `None` before the first start.
    pub(crate) fn snapshot(&self) -> Option<Profile> {
        self.snapshot_with(SymbolizeMode::Repeated)
    }

    /// Like [`Self::snapshot`], but waits at most `time` for symbols.
    pub(crate) fn quick_snapshot(&self, time: Duration) -> Option<Profile> {
        self.snapshot_with(SymbolizeMode::Timeout(time))
    }

    fn snapshot_with(&self, mode: SymbolizeMode) -> Option<Profile> {
        let unsymbolized = self.shared.with(Store::snapshot)?;
        let mut profile = self.symbolizer.symbolize(unsymbolized, mode);
        if !matches!(mode, SymbolizeMode::Timeout(_)) {
            python::advise(&mut profile, self.settings.runtimes == Runtimes::Auto);
        }
        Some(profile)
    }

    pub(crate) fn progress(&self) -> Progress {
        let counts = self.shared.counts();
        let end = counts.processed_until.max(counts.first_time);
        Progress {
            samples: counts.samples,
            lost: counts.lost,
            duration: Duration::from_nanos(end - counts.first_time),
            lag: Duration::from_nanos(now().saturating_sub(end)),
        }
    }

    pub(crate) fn lost(&self) -> u64 {
        self.shared.counts().lost
    }

    /// Returns whether writing a streamed capture has failed. [`Self::finish`] returns the error.
    pub(crate) fn has_failed(&self) -> bool {
        self.shared.counts().has_failed
    }

    pub(crate) fn is_running(&self) -> bool {
        (self.running.as_ref()).is_some_and(|it| !it.threads.iter().any(JoinHandle::is_finished))
    }

    pub(crate) fn source_info(&self) -> &SourceInfo {
        &self.source_info
    }

    /// Stops sampling, completes a streamed capture, and returns the symbolized profile.
    pub(crate) fn finish(mut self) -> Result<Finished> {
        self.stop();
        let store = lock(&self.shared.store).take();
        let (unsymbolized, sink) = store.context("nothing has been recorded")?.end();
        let (mut profile, reuse) = self
            .symbolizer
            .symbolize_unsplit(unsymbolized, SymbolizeMode::Final);
        reuse.split(&mut profile);
        python::advise(&mut profile, self.settings.runtimes == Runtimes::Auto);
        let write_result = sink.finish(&mut profile);
        Ok(Finished {
            profile,
            reuse,
            write_result,
        })
    }

    fn info(&self) -> Info {
        let system = uname().ok();
        let uname_field = |field: fn(&UtsName) -> &OsStr| {
            let value = system.as_ref().map(field).unwrap_or_default();
            Name::new(value.as_encoded_bytes())
        };
        let settings = &self.settings;
        let default_title = || Name::new(settings.target.to_string());
        Info {
            backend: Name::new(self.source_info.backend.to_string()),
            unwind: Name::new(settings.unwind.name()),
            target: settings.title.clone().unwrap_or_else(default_title),
            events: self.source_info.events.clone(),
            started: unix_seconds() + self.delay.as_secs(),
            host: uname_field(UtsName::nodename),
            kernel: uname_field(UtsName::release),
            machine: uname_field(UtsName::machine),
            cpus: procfs::present_cpus().len() as u32,
            boot_id: symbols::boot_id(),
            setup: self.source_info.setup,
            notes: self.source_info.notes.clone(),
            is_trusted: true,
            ..Info::default()
        }
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.stop();
        }
    }
}

/// Raises the process's limit on open files, and derives the limit on idle files from it.
fn idle_limit() -> IdleLimit {
    // Use an eighth of all fds, since the symbolizer's queue holds several times as many files
    // open: up to half of all fds. The rest are for mapped files and counters.
    IdleLimit {
        files: MAX_IDLE_FILES.min(sys::inherited::raise_file_limit() / 8),
        nanoseconds: IDLE_FILE_NS,
    }
}

/// Spawns a thread with this nice value, if permitted, so that it keeps up under overload.
fn spawn(name: &str, nice: i32, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        sys::try_to_set_nice(nice);
        work();
    });
    thread.context("cannot start a thread")
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |time| time.as_secs())
}
