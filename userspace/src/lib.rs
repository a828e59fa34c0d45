//! A sampling profiler for Linux. A program records with a [`Collector`].

#[cfg(target_arch = "x86_64")]
mod abi_check;
mod address;
mod analysis;
mod arch;
mod capture;
mod cli;
mod collect;
mod doctor;
mod draft;
mod event;
mod formats;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod image;
mod interpret;
mod name;
mod profile;
#[cfg(target_arch = "x86_64")]
mod raw;
mod record;
mod report;
mod symbols;
mod sys;
mod top;
mod tracker;
mod unwind;
mod view;

#[doc(hidden)]
pub use cli::run as run_command_line;
pub use collect::{Backend, Settings, Target};
pub use record::Collector;
pub use sys::device::{Device, Mapping};
