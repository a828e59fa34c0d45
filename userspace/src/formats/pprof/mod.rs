//! Reads and writes pprof's `profile.proto`. Callers handle the usual gzip wrapper.

pub mod messages;
mod prune;
mod read;
#[cfg(test)]
pub mod tests;
mod write;

pub use read::{read, recognise};
pub(super) use write::for_pyroscope;
pub use write::write;
