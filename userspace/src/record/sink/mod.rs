//! Where the pipeline's samples go: to a file, into memory, into a window of the newest, or into a
//! series of cuts.

mod cutter;
mod memory;
mod stream;
mod window;

use std::io::{self, Write};
use std::time::Duration;

pub(super) use cutter::{Cutter, RawCut, Ticket};

use crate::pipeline::Pipeline;
use crate::profile::{Detail, Info, Profile};

/// What a recording keeps.
pub enum Keep {
    /// In memory. With [`Detail::Totals`], memory follows the distinct stacks and not the time.
    Memory(Detail),
    /// In memory, the samples of the last so long.
    Last(Duration),
    /// In a capture that is written as the samples come.
    Stream(Box<dyn Write + Send + Sync>),
    /// Nothing: it is handed on in cuts.
    Cuts(Cutter),
}

impl Keep {
    pub(super) fn into_sink(self, info: &Info) -> io::Result<Box<dyn Sink>> {
        Ok(match self {
            Self::Memory(detail) => Box::new(memory::Memory::new(detail)),
            Self::Last(length) => Box::new(window::Window::new(length)),
            Self::Stream(out) => Box::new(stream::Stream::new(out, info)?),
            Self::Cuts(mut cutter) => {
                cutter.lasting_notes = info.notes.len();
                Box::new(cutter)
            }
        })
    }
}

/// The profiles that a sink gives have no names.
pub(super) trait Sink: Send {
    /// Takes what it wants of the pipeline's profile. All events up to `now` have been fed.
    fn take(&mut self, pipeline: &mut Pipeline, now: u64);

    /// A copy of what it has in memory.
    fn snapshot(&mut self, pipeline: &mut Pipeline, now: u64) -> Profile;

    /// Drops what it has in memory.
    fn reset(&mut self);

    /// The last profile, for which no copy need be made.
    fn end(&mut self, pipeline: &mut Pipeline, now: u64) -> Profile {
        self.snapshot(pipeline, now)
    }

    /// Completes the sink with the profile of [`Self::end`], which has its names now.
    fn finish(self: Box<Self>, _named: &mut Profile) -> io::Result<()> {
        Ok(())
    }

    /// Whether it takes no more samples. [`Self::finish`] says why.
    fn has_failed(&self) -> bool {
        false
    }
}
