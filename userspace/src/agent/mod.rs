//! The continuous profiling agent: stores each cut (the profile of one interval) on disk, and
//! pushes it to a Pyroscope or OTLP server.
//!
//! ```text
//! collector -> cuts -> writer thread -> directory -> push thread -> server
//!                             `-> metrics file <----------'
//! ```
//!
//! Cuts reach the push thread only through the directory, so a slow server cannot block writing.

mod cut_dir;
mod fallback;
mod ledger;
mod log;
mod metrics;
mod push;
mod requests;
mod schedule;
mod server;
mod state;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cut_dir::{Clocks, CutDir};
pub use cut_dir::{Limits, has_cuts};
pub use fallback::log_fallback;
pub use log::Log;
pub use requests::Protocol;
pub use server::{HEADERS_VARIABLE, OTLP_HEADERS_VARIABLE, Server};
use state::Shared;

use crate::profile::Labels;
use crate::record::Cuts;

/// How long shutdown waits for the push queue to empty, and then for a request in flight. Cuts
/// still queued are pushed after the next start.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const METRICS_FILE: &str = "metrics.prom";

pub struct Options {
    pub dir: PathBuf,
    pub limits: Limits,
    pub labels: Labels,
    pub server: Option<Server>,
    /// Defaults to [`METRICS_FILE`] in `dir`.
    pub metrics: Option<PathBuf>,
    pub log: Log,
}

pub struct Agent {
    shared: Arc<Shared>,
    writer: JoinHandle<()>,
    pusher: Option<JoinHandle<()>>,
}

impl Agent {
    /// Locks the directory and starts the writer and push threads.
    pub fn start(options: Options, cuts: Cuts) -> Result<Self> {
        let Options { log, labels, .. } = options;
        let dir = CutDir::open(
            &options.dir,
            options.limits,
            options.server.is_some(),
            log,
            Clocks::read(),
        )?;
        let metrics = (options.metrics).unwrap_or(options.dir.join(METRICS_FILE));
        let shared = Arc::new(Shared::new(dir, metrics, log));
        let spawn = |name: &str, work: Box<dyn FnOnce(&Shared) + Send>| {
            let shared = shared.clone();
            let thread = thread::Builder::new().name(name.into());
            (thread.spawn(move || work(&shared))).context("cannot start a thread")
        };
        let write = move |shared: &Shared| writer::run(shared, cuts, &labels);
        let push = |server| {
            spawn(
                "sysprof-push",
                Box::new(move |shared| push::run(shared, &server)),
            )
        };
        Ok(Self {
            writer: spawn("sysprof-write", Box::new(write))?,
            pusher: options.server.map(push).transpose()?,
            shared,
        })
    }

    /// Returns whether a thread has exited early, in which case [`Self::finish`] fails.
    pub fn has_failed(&self) -> bool {
        self.writer.is_finished() || self.pusher.as_ref().is_some_and(JoinHandle::is_finished)
    }

    /// Waits for the last cut to be written. Call it after the collector has finished.
    pub fn finish(self) -> Result<()> {
        (self.writer.join()).map_err(|_| anyhow!("the thread that writes captures has failed"))?;
        if let Some(pusher) = self.pusher.filter(|it| it.is_finished()) {
            (pusher.join()).map_err(|_| anyhow!("the thread that pushes captures has failed"))?;
        }
        self.shared.shut_down(SHUTDOWN_TIMEOUT);
        Ok(())
    }
}
