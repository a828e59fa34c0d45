//! CPython support: interpreter detection, struct layouts, code objects and perf trampolines.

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
