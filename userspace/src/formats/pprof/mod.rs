//! pprof's `profile.proto`, without the gzip that is usually around it.

pub mod messages;
mod prune;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub use read::{read, recognise};
pub(super) use write::for_pyroscope;
pub use write::write;
