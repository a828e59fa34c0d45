//! The recorder: one thread drains the rings, another turns their events into a profile.
//!
//! ```text
//! rings -> drain thread -> queue -> interpreter thread -> store -> capture file
//! ```

mod drain;
mod output;
pub mod source;
mod store;

use std::io::{self, PipeWriter};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
pub use output::{Output, sudo_caller};
pub use store::Keep;
use store::Store;

use crate::code::symbols::{self, Symbolizer};
use crate::pipeline::event::Batch;
use crate::pipeline::interpret::Interpreter;
use crate::profile::{Info, Name, Profile};
use crate::sys;
use source::{Settings, Source, SourceInfo};

/// Files that no process maps any more stay open up to this number; then they are named and closed.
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
    facts: SourceInfo,
    shared: Arc<Shared>,
    running: Option<Running>,
}

/// The figures are copies from the store, which may be locked for long while names are read.
#[derive(Default)]
struct Shared {
    store: Mutex<Option<Store>>,
    samples: AtomicU64,
    lost: AtomicU64,
    has_failed: AtomicBool,
}

/// How far a recording has come.
pub(crate) struct Progress {
    pub samples: u64,
    /// The time that those samples cover.
    pub length: Duration,
    /// How long ago that time ended.
    pub lag: Duration,
}

struct Running {
    /// Closing it stops the drain, and that ends the interpreter.
    stop: PipeWriter,
    threads: [JoinHandle<()>; 2],
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Option<Store>> {
        self.store.lock().expect("the interpreter has not panicked")
    }

    /// Works on the store, if there is one yet.
    fn with<T>(&self, work: impl FnOnce(&mut Store) -> T) -> Option<T> {
        let mut store = self.lock();
        let store = store.as_mut()?;
        let result = work(store);
        self.samples.store(store.sample_count, Relaxed);
        self.lost
            .store(store.interpreter.profile().info.losses.samples(), Relaxed);
        self.has_failed.store(store.failure.is_some(), Relaxed);
        Some(result)
    }
}

impl Collector {
    /// A collector that is stopped, and will keep its samples in memory.
    pub fn new(settings: Settings) -> Self {
        Self::keeping(settings, Keep::All, Duration::ZERO)
    }

    pub(crate) fn keeping(settings: Settings, keep: Keep, delay: Duration) -> Self {
        Self {
            settings,
            keep: Some(keep),
            delay,
            facts: SourceInfo::default(),
            shared: Arc::default(),
            running: None,
        }
    }

    /// Starts sampling, or goes on after a stop. It raises the process's limit on open files.
    ///
    /// An error says what was refused and what to change.
    pub fn start(&mut self) -> Result<()> {
        if self.running.is_some() {
            return Ok(());
        }
        let max_files = MAX_IDLE_FILES.min(sys::child::raise_file_limit() / 4);
        let (stopped, stop) = io::pipe()?;
        let (mut batch, kernel) = (Batch::default(), symbols::running_kernel());
        let origin = source::now().saturating_add(self.delay.as_nanos() as u64);
        let (source, facts) = Source::start(&self.settings, &mut batch)?;
        if let Some(keep) = self.keep.take() {
            (self.settings.backend, self.facts) = (facts.backend, facts);
            let interpreter = Interpreter::new(self.info(), origin, kernel, self.settings.unwinds);
            let symbolizer = Symbolizer::new(
                self.settings.search.clone(),
                !matches!(keep, Keep::Stream(_)),
            );
            let store = Store::new(interpreter, symbolizer, keep, max_files);
            *self.shared.lock() = Some(store.context("cannot write the capture")?);
        }
        let ((outbox, inbox), shared) = (drain::queue(), self.shared.clone());
        let interpret = move || {
            inbox.serve(|batch, until| {
                shared.with(|store| store.take(batch, until));
            });
        };
        let threads = [
            spawn("sysprof-unwind", -5, interpret)?,
            spawn("sysprof-drain", -15, move || {
                drain::run(source, batch, &stopped, &outbox)
            })?,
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
        self.shared.with(|store| {
            store.catch_up();
            store.interpreter.pause();
        });
    }

    /// Discards the samples. None that was taken before this call will appear later.
    pub fn reset(&mut self) {
        self.shared.with(|store| {
            store.interpreter.reset(source::now());
            store.interpreter.profile().info.started = seconds_since_1970();
            store.sample_count = 0;
        });
    }

    /// The samples since the last reset. While running, it lags by a few tenths of a second.
    pub fn sample_count(&self) -> u64 {
        self.shared.samples.load(Relaxed)
    }

    /// Writes the samples so far, with their names, as a capture.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let profile = self
            .snapshot()
            .context("nothing has been recorded: start the collector first")?;
        Output::create(path.as_ref())?.save(&profile)
    }

    /// The samples in memory with their names, once the collector has been started.
    pub(crate) fn snapshot(&self) -> Option<Profile> {
        self.shared.with(Store::snapshot)
    }

    pub(crate) fn progress(&self) -> Progress {
        let figures = self.shared.with(|store| {
            (
                store.sample_count,
                store.interpreter.origin(),
                store.horizon,
            )
        });
        let (samples, origin, horizon) = figures.unwrap_or_default();
        Progress {
            samples,
            length: Duration::from_nanos(horizon.saturating_sub(origin)),
            lag: Duration::from_nanos(source::now().saturating_sub(horizon.max(origin))),
        }
    }

    pub(crate) fn lost(&self) -> u64 {
        self.shared.lost.load(Relaxed)
    }

    /// Whether writing the stream has failed. [`Self::finish`] says how.
    pub(crate) fn has_failed(&self) -> bool {
        self.shared.has_failed.load(Relaxed)
    }

    pub(crate) fn facts(&self) -> &SourceInfo {
        &self.facts
    }

    /// Stops, completes a stream, and gives the named profile.
    pub(crate) fn finish(mut self) -> io::Result<Profile> {
        self.stop();
        let store = self.shared.lock().take();
        store.ok_or(io::ErrorKind::NotConnected)?.finish()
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
            unwind: Name::new(if settings.unwinds { "auto" } else { "fp" }),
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
            notes: self.facts.notes.clone(),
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
