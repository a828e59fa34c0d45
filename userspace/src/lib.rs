//! A sampling profiler for Linux.

mod cli;
mod name;
mod profile;

#[doc(hidden)]
pub use cli::run as run_command_line;
