//! The recorder: one thread drains the kernel's ring buffers, another builds a profile from them.
//!
//! ```text
//! source -> drain thread -> queue -> pipeline thread -> sink
//!                                          `-> closed files -> symbolizer thread
//! ```
//!
//! The thread that requests a profile symbolizes it, after releasing the pipeline's lock.

mod collector;
#[cfg(test)]
mod collector_tests;
mod cuts;
mod drain;
pub mod host;
mod replay;
pub mod settings;
mod sink;
pub mod source;
mod store;
mod table_uploader;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod unmap_watcher;

pub use collector::Collector;
pub(crate) use collector::Finished;
pub use cuts::Cuts;
pub use replay::Replay;
pub use sink::SinkKind;
