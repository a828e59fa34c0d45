//! CPython support: interpreter detection, struct layouts, code objects and perf trampolines.

mod code_object;
mod interpreter;
mod layouts;
mod lines;
#[cfg(test)]
mod tests;
mod trampolines;

pub use code_object::CodeObject;
pub use interpreter::{EvalLoop, Interpreter, Unsupported};
pub use trampolines::Trampolines;
