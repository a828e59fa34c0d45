//! Destinations for the pipeline's samples: a capture file, memory, a sliding time window, or a
//! series of cuts (one profile per interval).

mod cutter;
mod memory;
mod stream;
mod window;

use std::io::{self, Write};
use std::time::Duration;

pub(super) use cutter::{Cutter, InFlightGuard, RawCut};

use crate::pipeline::Pipeline;
use crate::profile::{Detail, Info, Profile};

pub enum SinkKind {
    /// In memory. With [`Detail::Totals`], memory grows with distinct stacks instead of with time.
    Memory(Detail),
    /// In memory, keeping only a sliding window of this length.
    Window(Duration),
    /// In a capture that is written incrementally.
    Stream(Box<dyn Write + Send + Sync>),
    /// Sent to another thread as one profile (a cut) per interval.
    Cuts(Cutter),
}

impl SinkKind {
    pub(super) fn into_sink(self, info: &Info) -> io::Result<Box<dyn Sink>> {
        Ok(match self {
            Self::Memory(detail) => Box::new(memory::Memory::new(detail)),
            Self::Window(length) => Box::new(window::SlidingWindow::new(length)),
            Self::Stream(out) => Box::new(stream::Stream::new(out, info)?),
            Self::Cuts(mut cutter) => {
                cutter.n_global_notes = info.notes.len();
                Box::new(cutter)
            }
        })
    }
}

/// A destination for samples. The profiles that it returns are not symbolized.
pub(super) trait Sink: Send {
    /// Consumes new data from the pipeline's profile. All events up to `now` have been processed.
    fn consume(&mut self, pipeline: &mut Pipeline, now: u64);

    fn snapshot(&mut self, pipeline: &mut Pipeline, now: u64) -> Profile;

    fn reset(&mut self);

    /// Returns the final profile, which may be moved out instead of copied.
    fn end(&mut self, pipeline: &mut Pipeline, now: u64) -> Profile {
        self.snapshot(pipeline, now)
    }

    /// Completes the output, given the profile from [`Self::end`] after symbolization.
    fn finish(self: Box<Self>, _symbolized: &mut Profile) -> io::Result<()> {
        Ok(())
    }

    /// Returns whether the sink has stopped accepting samples. [`Self::finish`] returns the error.
    fn has_failed(&self) -> bool {
        false
    }
}
