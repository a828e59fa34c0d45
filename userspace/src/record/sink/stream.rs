//! The sink that writes a capture incrementally. It keeps only per-stack totals, for a summary.

use std::io::{self, Write};

use super::Sink;
use crate::pipeline::Pipeline;
use crate::profile::capture::Writer;
use crate::profile::{Info, Losses, Profile, Totals};

/// Interval between writes. Together with the time that samples spend in a ring and in a batch, it
/// limits the data lost to a `SIGKILL` to under a second.
const FLUSH_INTERVAL_NS: u64 = 380_000_000;

pub struct Stream {
    /// Replaced by the first write error.
    writer: io::Result<Writer<Box<dyn Write + Send + Sync>>>,
    totals: Totals,
    last_flush: u64,
    /// The losses and the number of notes that were last written.
    last_written: (Losses, usize),
}

impl Stream {
    pub fn new(out: Box<dyn Write + Send + Sync>, info: &Info) -> io::Result<Self> {
        Ok(Self {
            writer: Ok(Writer::new(out, info)?),
            totals: Totals::default(),
            last_flush: 0,
            last_written: (info.losses, info.notes.len()),
        })
    }

    fn flush(&mut self, profile: &mut Profile) {
        if let Err(error) = self.write(profile) {
            self.writer = Err(error);
        }
        self.totals.add_ignoring_cpu(&mut profile.samples);
        profile.wakeups.clear();
    }

    fn write(&mut self, profile: &Profile) -> io::Result<()> {
        let Ok(writer) = &mut self.writer else {
            return Ok(());
        };
        // Rewrite the metadata when losses or notes change, so that a truncated capture has them.
        let current = (profile.info.losses, profile.info.notes.len());
        if self.last_written != current {
            self.last_written = current;
            writer.info(&profile.info)?;
        }
        if !profile.samples.is_empty() || !profile.wakeups.is_empty() {
            writer.append(profile)?;
        }
        Ok(())
    }
}

impl Sink for Stream {
    fn consume(&mut self, pipeline: &mut Pipeline, now: u64) {
        if now >= self.last_flush + FLUSH_INTERVAL_NS {
            self.last_flush = now;
            self.flush(pipeline.profile());
        }
    }

    fn snapshot(&mut self, pipeline: &mut Pipeline, _now: u64) -> Profile {
        self.flush(pipeline.profile());
        Profile {
            samples: self.totals.samples.clone(),
            ..pipeline.profile().clone()
        }
    }

    /// Fails the stream: written data cannot be taken back, and its ids would clash with new ones.
    fn reset(&mut self) {
        self.writer = Err(io::Error::other("a stream cannot be reset"));
    }

    fn end(&mut self, pipeline: &mut Pipeline, _now: u64) -> Profile {
        // Flush first, so that a kill during the slow symbolization loses no samples.
        self.flush(pipeline.profile());
        std::mem::take(pipeline.profile())
    }

    fn finish(self: Box<Self>, symbolized: &mut Profile) -> io::Result<()> {
        let result = self.writer.and_then(|mut writer| {
            // Symbolization adds files for kernel modules.
            writer.append(symbolized)?;
            writer.finish(symbolized)
        });
        symbolized.samples = self.totals.samples;
        result
    }

    fn has_failed(&self) -> bool {
        self.writer.is_err()
    }
}
