//! Turns events into a profile.

pub mod event;
pub mod interpret;
pub mod perf_record;
pub mod tracker;
