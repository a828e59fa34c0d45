//! Interprets batches, and keeps their samples: in a file, in memory, or only the newest.

use std::fs::File;
use std::io;
use std::time::Duration;

use crate::code::symbols::Symbolizer;
use crate::pipeline::event::Batch;
use crate::pipeline::interpret::Interpreter;
use crate::profile::capture::Writer;
use crate::profile::{Copier, Losses, Profile, Totals, Unit};

/// Samples are written once they are this old, in nanoseconds. With the time that they spend in a
/// ring and in a batch, that keeps what a kill can cost below a second.
const FLUSH_AFTER: u64 = 380_000_000;
/// The tables of a bounded store are rebuilt when they have doubled, and grown by this much.
const COMPACT_AFTER: usize = 10_000;

/// Where samples go.
pub enum Keep {
    /// In memory, all of them.
    All,
    /// In memory, those of the last so long.
    Last(Duration),
    /// To this capture file, as they come.
    Stream(File),
}

struct Stream {
    writer: Writer<File>,
    /// What has been written, for the summary.
    totals: Totals,
    flushed: u64,
    losses: Losses,
}

pub struct Store {
    pub interpreter: Interpreter,
    symbolizer: Symbolizer,
    stream: Option<Stream>,
    /// In microseconds.
    window: Option<u64>,
    /// How many files may stay open that no process maps any more.
    max_files: usize,
    compacted_size: usize,
    /// All events up to this time have been taken.
    pub horizon: u64,
    /// Since the last reset.
    pub sample_count: u64,
    /// Why the stream has ended early.
    pub failure: Option<io::Error>,
}

impl Store {
    pub fn new(
        mut interpreter: Interpreter,
        symbolizer: Symbolizer,
        keep: Keep,
        max_files: usize,
    ) -> io::Result<Self> {
        let (stream, window) = match keep {
            Keep::All => (None, None),
            Keep::Last(window) => (None, Some(window.as_micros() as u64)),
            Keep::Stream(file) => {
                let stream = Stream {
                    writer: Writer::new(file, &interpreter.profile().info)?,
                    totals: Totals::default(),
                    flushed: 0,
                    losses: Losses::default(),
                };
                (Some(stream), None)
            }
        };
        Ok(Self {
            interpreter,
            symbolizer,
            stream,
            window,
            max_files,
            compacted_size: 0,
            horizon: 0,
            sample_count: 0,
            failure: None,
        })
    }

    pub fn take(&mut self, batch: &mut Batch, until: u64) {
        let before = self.interpreter.profile().samples.len();
        self.interpreter.feed(batch);
        self.count_from(before);
        self.horizon = until;
        self.interpreter
            .close_files(&mut self.symbolizer, self.max_files);
        if self
            .stream
            .as_ref()
            .is_some_and(|stream| until >= stream.flushed + FLUSH_AFTER)
        {
            self.flush();
        }
        if let Some(window) = self.window {
            let samples = &self.interpreter.profile().samples;
            let time = |place: usize| samples.get(place).map_or(0, |sample| sample.time);
            // In steps, so that the samples are not moved for every batch.
            if time(samples.len().wrapping_sub(1)).saturating_sub(time(samples.len() / 8)) > window
            {
                self.catch_up();
            }
        }
    }

    fn count_from(&mut self, first: usize) {
        let new = self.interpreter.profile().samples[first..].iter();
        self.sample_count += new.filter(|sample| sample.weight > 0).count() as u64;
    }

    fn flush(&mut self) {
        let (Some(stream), profile) = (&mut self.stream, self.interpreter.profile()) else {
            return;
        };
        stream.flushed = self.horizon;
        let mut write = || {
            if std::mem::replace(&mut stream.losses, profile.info.losses) != profile.info.losses {
                stream.writer.info(&profile.info)?;
            }
            match profile.samples.is_empty() {
                true => Ok(()),
                false => stream.writer.append(profile),
            }
        };
        if self.failure.is_none() {
            self.failure = write().err();
        }
        profile
            .samples
            .iter()
            .for_each(|sample| stream.totals.add(sample));
        profile.samples.clear();
    }

    /// Brings waits and the duration up to date, and drops what has left the window.
    pub fn catch_up(&mut self) {
        let before = self.interpreter.profile().samples.len();
        self.interpreter.catch_up(self.horizon);
        self.count_from(before);
        let (Some(window), profile) = (self.window, self.interpreter.profile()) else {
            return;
        };
        let start = profile.info.duration.saturating_sub(window);
        profile.samples.retain_mut(|sample| {
            let early = start.saturating_sub(sample.time);
            let is_wait = profile.info.events[usize::from(sample.event)].unit == Unit::Microseconds;
            if is_wait && early < sample.weight {
                (sample.time, sample.weight) = (sample.time + early, sample.weight - early);
            }
            sample.time >= start
        });
        let size = |it: &Profile| it.stacks.len() + 4 * (it.threads.len() + it.files.len());
        if size(profile) > 2 * self.compacted_size + COMPACT_AFTER {
            self.interpreter.compact();
            self.compacted_size = size(self.interpreter.profile());
        }
    }

    /// A named copy of the samples in memory.
    pub fn snapshot(&mut self) -> Profile {
        self.catch_up();
        self.interpreter.name(&mut self.symbolizer);
        let profile = self.interpreter.profile();
        let Some(window) = self.window else {
            return profile.clone();
        };
        let start = profile.info.duration.saturating_sub(window);
        let mut copy = Copier::new(profile).with_all_samples().builder.profile;
        copy.samples
            .iter_mut()
            .for_each(|sample| sample.time -= start);
        copy.info.duration -= start;
        copy.info.started += start / 1_000_000;
        copy
    }

    /// The whole profile, named. A stream is completed, and its samples have no times.
    pub fn finish(mut self) -> io::Result<Profile> {
        if self.window.is_some() {
            return Ok(self.snapshot());
        }
        // Naming can take a while, and a kill in that time is to cost no samples.
        self.flush();
        self.interpreter.name(&mut self.symbolizer);
        let mut profile = std::mem::take(self.interpreter.profile());
        if let Some(mut stream) = self.stream {
            self.failure.map_or(Ok(()), Err)?;
            stream.writer.append(&profile)?;
            stream.writer.finish(&profile)?;
            profile.samples = stream.totals.samples;
        }
        Ok(profile)
    }
}
