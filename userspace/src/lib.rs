//! A sampling profiler for Linux. Use a [`Collector`] to record from your own program.

// `print!` and `eprint!` panic if their stream is closed.
#![cfg_attr(
    not(any(test, fuzzing)),
    deny(clippy::print_stderr, clippy::print_stdout)
)]

mod agent;
mod analysis;
mod arch;
mod cli;
mod code;
mod diagnose;
mod formats;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod http;
mod pipeline;
mod profile;
mod record;
mod runtimes;
mod sys;
#[cfg(test)]
mod testing;
mod ui;

#[doc(hidden)]
pub use cli::run as run_command_line;
pub use record::Collector;
pub use sys::device::{Device, Mapping};

pub use crate::record::settings::{Backend, Settings, Target};
