//! A sampling profiler for Linux.

#[cfg(target_arch = "x86_64")]
mod abi_check;
mod analysis;
mod cli;
mod formats;
mod name;
mod profile;
#[cfg(target_arch = "x86_64")]
mod raw;
mod report;
mod sys;
mod view;

#[doc(hidden)]
pub use cli::run as run_command_line;
pub use sys::device::{Device, Mapping};
