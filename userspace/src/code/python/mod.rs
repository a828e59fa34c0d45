//! CPython: how to tell an interpreter, where its structures' fields are, and what its code objects
//! and its trampolines for perf say.

mod description;
mod interpreter;
mod layouts;
mod lines;
#[cfg(test)]
mod tests;
mod trampolines;

pub use description::Description;
pub use interpreter::{EvalLoop, Interpreter, Unsupported};
pub use trampolines::Trampolines;
