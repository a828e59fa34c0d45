//! The recorder: one thread drains the rings, another turns their events into a profile.
//!
//! ```text
//! source -> drain thread -> queue -> pipeline thread -> sink
//!                                          `-> closed files -> symbolizer's thread
//! ```
//!
//! Names are read by whoever asks for a profile, after the pipeline's lock has been released.

mod collector;
#[cfg(test)]
mod collector_tests;
mod cuts;
mod drain;
mod python_advice;
mod replay;
mod sink;
pub mod source;
#[cfg(test)]
mod source_tests;
mod store;
mod tables;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod unmaps;

pub use collector::Collector;
pub(crate) use collector::Finished;
pub use cuts::Cuts;
pub use replay::Replay;
pub use sink::Keep;
