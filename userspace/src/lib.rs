//! A sampling profiler for Linux.

mod analysis;
mod cli;
mod formats;
mod name;
mod profile;
mod report;
mod sys;
mod view;

#[doc(hidden)]
pub use cli::run as run_command_line;
