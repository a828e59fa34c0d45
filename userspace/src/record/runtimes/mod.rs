//! Gets names and callers out of Python, Node and the JVM, where that takes their help.
//!
//! The module reads Python's frames with no help; `source::python` sees to that.

mod advice;
mod jvm;
mod launch;

pub use advice::advise;
pub use jvm::JvmMaps;
pub use launch::Launch;

/// Whether runtimes get any special treatment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Runtimes {
    /// Show Python's functions, and have Node and the JVM name their code
    #[default]
    Auto,
    /// Change nothing in the command, and read nothing of a runtime
    Off,
}
