//! The handle of a recording: it starts and stops the threads, and hands out profiles.

use std::io::{self, PipeReader, PipeWriter};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::drain::{self, Outbox};
use super::python_advice;
use super::sink::Cutter;
use super::source::{self, Settings, Source, SourceInfo, Target, Unwind};
use super::store::{Counts, Store};
use super::{Cuts, Keep, Replay};
use crate::code::cache::IdleLimit;
use crate::code::symbols::jit::Reuse;
use crate::code::symbols::{self, Patience, Symbolizer};
use crate::pipeline::Pipeline;
use crate::pipeline::event::Batch;
use crate::profile::{Detail, File, Info, Name, Profile, capture};
use crate::sys;

/// A file that no process maps any more stays open this long, in case its program is run again.
/// Until then its filesystem cannot be unmounted.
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
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("profile.sysprof");
/// collector.save(&path)?;
/// # Ok::<(), anyhow::Error>(())
/// ```
pub struct Collector {
    settings: Settings,
    /// Until the first start, which makes the store.
    keep: Option<Keep>,
    /// The first samples are left out for this long.
    delay: Duration,
    batch_time: Duration,
    facts: SourceInfo,
    symbolizer: Arc<Symbolizer>,
    shared: Arc<Shared>,
    running: Option<Running>,
}

#[derive(Default)]
pub(super) struct Shared {
    store: Mutex<Option<Store>>,
    /// A copy of the store's, which may be locked for long while unwind tables are read.
    counts: Mutex<Counts>,
}

/// How far a recording has come.
pub(crate) struct Progress {
    pub samples: u64,
    pub lost: u64,
    /// The time that those samples cover.
    pub length: Duration,
    /// How long ago that time ended.
    pub lag: Duration,
}

/// A recording that has ended.
pub(crate) struct Finished {
    /// Of a stream it has only totals.
    pub profile: Profile,
    /// What a stream's samples still have to be split by.
    pub reuse: Reuse,
    /// Whether a stream has all of the recording.
    pub written: io::Result<()>,
}

struct Running {
    /// Closing it stops the drain, and that ends the pipeline thread.
    stop: PipeWriter,
    threads: [JoinHandle<()>; 2],
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("the pipeline thread has not panicked")
}

impl Shared {
    /// Works on the store, if there is one yet.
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
    /// A collector that is stopped, and will keep its samples in memory.
    pub fn new(settings: Settings) -> Self {
        Self::keeping(settings, Keep::Memory(Detail::Timeline), Duration::ZERO)
    }

    pub(crate) fn keeping(settings: Settings, keep: Keep, delay: Duration) -> Self {
        Self {
            symbolizer: Symbolizer::new(settings.search.clone()).into(),
            settings,
            keep: Some(keep),
            delay,
            batch_time: drain::BATCH_TIME,
            facts: SourceInfo::default(),
            shared: Arc::default(),
            running: None,
        }
    }

    /// A collector that keeps nothing, and the cuts that it will end at this interval. The last of
    /// them comes with [`Self::finish`].
    pub(crate) fn cutting(settings: Settings, every: Duration) -> (Self, Cuts) {
        let runtimes = settings.runtimes;
        let (cutter, cuts) = Cutter::new(every);
        let mut collector = Self::keeping(settings, Keep::Cuts(cutter), Duration::ZERO);
        // A cut can end only with a batch.
        collector.batch_time = collector.batch_time.min(every / 2);
        let (symbolizer, shared) = (collector.symbolizer.clone(), collector.shared.clone());
        (collector, Cuts::new(cuts, symbolizer, shared, runtimes))
    }

    /// Starts sampling, or goes on after a stop. It raises the process's limit on open files.
    ///
    /// An error says what was refused and what to change.
    pub fn start(&mut self) -> Result<()> {
        if self.running.is_some() {
            return Ok(());
        }
        // Before the counters are opened, which may be many.
        let idle_limit = idle_limit();
        let mut batch = Batch::default();
        let kernel = symbols::running_kernel();
        let (mut source, facts) = Source::start(&self.settings, &mut batch)?;
        if let Some(keep) = self.keep.take() {
            let start = facts.started.saturating_add(self.delay.as_nanos() as u64);
            source.begin_at(start);
            self.open_store(keep, facts, kernel, idle_limit)?;
        }
        let batch_time = self.batch_time;
        self.spawn_threads(move |stop, outbox| drain::run(source, batch, stop, outbox, batch_time))
    }

    /// Like the first [`Self::start`], with a replay in place of the counters.
    pub(crate) fn start_replay(&mut self, replay: Replay) -> Result<()> {
        let facts = replay.facts();
        let start = facts.started;
        self.start_with(facts, move |stop, outbox| replay.run(start, stop, outbox))
    }

    /// Like the first [`Self::start`], with the batches that `drain` sends.
    pub(super) fn start_with(
        &mut self,
        facts: SourceInfo,
        drain: impl FnOnce(&PipeReader, &Outbox) + Send + 'static,
    ) -> Result<()> {
        let keep = self.keep.take().context("it has been started before")?;
        self.open_store(keep, facts, symbols::running_kernel(), idle_limit())?;
        self.spawn_threads(drain)
    }

    fn open_store(
        &mut self,
        keep: Keep,
        facts: SourceInfo,
        kernel: File,
        idle_limit: IdleLimit,
    ) -> Result<()> {
        let start = facts.started.saturating_add(self.delay.as_nanos() as u64);
        self.settings.backend = facts.backend;
        self.facts = facts;
        let info = self.info();
        let sink = keep.into_sink(&info).context("cannot write the capture")?;
        let mut pipeline = Pipeline::new(info, start, kernel);
        if matches!(self.settings.target, Target::System | Target::Cgroup(_)) {
            pipeline.want_no_tables_for(std::process::id());
        }
        if self.settings.unwind == Unwind::Both {
            pipeline.compare_unwinders();
        }
        let store = Store::new(pipeline, sink, self.symbolizer.clone(), idle_limit);
        *lock(&self.shared.counts) = store.counts;
        *lock(&self.shared.store) = Some(store);
        Ok(())
    }

    /// `drain` sends batches until its pipe becomes readable.
    fn spawn_threads(
        &mut self,
        drain: impl FnOnce(&PipeReader, &Outbox) + Send + 'static,
    ) -> Result<()> {
        let (stopped, stop) = io::pipe()?;
        let (outbox, inbox) = drain::queue();
        let shared = self.shared.clone();
        let feed = move || {
            inbox.serve(|batch, until| {
                shared.with(|store| store.take(batch, until));
            });
        };
        let threads = [
            spawn("sysprof-unwind", -5, feed)?,
            spawn("sysprof-drain", -15, move || drain(&stopped, &outbox))?,
        ];
        self.running = Some(Running { stop, threads });
        Ok(())
    }

    /// Stops sampling. When it returns, every sample has been counted.
    pub fn stop(&mut self) {
        let Some(Running { stop, threads }) = self.running.take() else {
            return;
        };
        // A child between its fork and its exec would keep the pipe open.
        let _ = io::Write::write(&mut &stop, &[0]);
        for thread in threads {
            if let Err(panic) = thread.join() {
                std::panic::resume_unwind(panic);
            }
        }
        self.shared.with(Store::pause);
    }

    /// Discards the samples. None that was taken before this call will appear later.
    pub fn reset(&mut self) {
        self.shared
            .with(|store| store.reset(source::now(), seconds_since_1970()));
    }

    /// The samples since the last reset. While running, it lags by a few tenths of a second.
    pub fn sample_count(&self) -> u64 {
        self.shared.counts().samples
    }

    /// Writes the samples so far, with their names, as a capture.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let profile = self
            .snapshot()
            .context("nothing has been recorded: start the collector first")?;
        capture::save(path.as_ref(), &profile)
    }

    /// The samples in memory with their names, once the collector has been started.
    pub(crate) fn snapshot(&self) -> Option<Profile> {
        self.snapshot_with(Patience::Again)
    }

    /// Like [`Self::snapshot`], with only the names that can be found in this time.
    pub(crate) fn quick_snapshot(&self, time: Duration) -> Option<Profile> {
        self.snapshot_with(Patience::Until(time))
    }

    fn snapshot_with(&self, patience: Patience) -> Option<Profile> {
        let unnamed = self.shared.with(Store::snapshot)?;
        let mut profile = self.symbolizer.name(unnamed, patience);
        if !matches!(patience, Patience::Until(_)) {
            python_advice::advise(&mut profile, self.settings.runtimes);
        }
        Some(profile)
    }

    pub(crate) fn progress(&self) -> Progress {
        let counts = self.shared.counts();
        let end = counts.horizon.max(counts.first_time);
        Progress {
            samples: counts.samples,
            lost: counts.lost,
            length: Duration::from_nanos(end - counts.first_time),
            lag: Duration::from_nanos(source::now().saturating_sub(end)),
        }
    }

    pub(crate) fn lost(&self) -> u64 {
        self.shared.counts().lost
    }

    /// Whether writing the stream has failed. [`Self::finish`] says how.
    pub(crate) fn has_failed(&self) -> bool {
        self.shared.counts().has_failed
    }

    /// Whether it has been started, and none of its threads has ended.
    pub(crate) fn is_running(&self) -> bool {
        (self.running.as_ref()).is_some_and(|it| !it.threads.iter().any(JoinHandle::is_finished))
    }

    pub(crate) fn facts(&self) -> &SourceInfo {
        &self.facts
    }

    /// Stops, completes a stream, and gives the named profile.
    pub(crate) fn finish(mut self) -> Result<Finished> {
        self.stop();
        let store = lock(&self.shared.store).take();
        let (unnamed, sink) = store.context("nothing has been recorded")?.end();
        let (mut profile, reuse) = self.symbolizer.name_unsplit(unnamed, Patience::Final);
        reuse.split(&mut profile);
        python_advice::advise(&mut profile, self.settings.runtimes);
        let written = sink.finish(&mut profile);
        Ok(Finished {
            profile,
            reuse,
            written,
        })
    }

    fn info(&self) -> Info {
        let system = nix::sys::utsname::uname().ok();
        let fact = |field: fn(&nix::sys::utsname::UtsName) -> &std::ffi::OsStr| {
            Name::new(
                system
                    .as_ref()
                    .map(field)
                    .unwrap_or_default()
                    .as_encoded_bytes(),
            )
        };
        let settings = &self.settings;
        Info {
            backend: Name::new(self.facts.backend.to_string()),
            unwind: Name::new(settings.unwind.name()),
            target: settings
                .title
                .clone()
                .unwrap_or_else(|| Name::new(settings.target.to_string())),
            events: self.facts.events.clone(),
            started: seconds_since_1970() + self.delay.as_secs(),
            host: fact(|system| system.nodename()),
            kernel: fact(|system| system.release()),
            machine: fact(|system| system.machine()),
            cpus: source::procfs::present_cpus().len() as u32,
            boot_id: symbols::boot_id(),
            setup: self.facts.setup,
            notes: self.facts.notes.clone(),
            is_own: true,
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

/// It raises the process's limit on open files.
fn idle_limit() -> IdleLimit {
    // Half of the descriptors may wait for names, and the rest are for mapped files and counters.
    IdleLimit {
        files: MAX_IDLE_FILES.min(sys::inherited::raise_file_limit() / 8),
        nanoseconds: IDLE_FILE_NS,
    }
}

/// Where it is allowed, the thread gets this nice value, to keep up on a machine that is overloaded.
fn spawn(name: &str, nice: i32, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        sys::try_to_set_nice(nice);
        work();
    });
    thread.context("cannot start a thread")
}

fn seconds_since_1970() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |time| time.as_secs())
}
