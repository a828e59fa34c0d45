//! Gets names and callers out of Python, Node and the JVM, where that takes their help.
//!
//! The module reads Python's frames with no help; `source::python` sees to that.

mod advice;
mod jvm;
mod launch;

pub use advice::advise;
pub use jvm::JvmMaps;
pub use launch::Launch;
