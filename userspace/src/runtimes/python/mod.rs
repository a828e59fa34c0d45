//! CPython support: interpreter detection, struct layouts, code objects, and which native frames to hide.

mod advice;
mod code_object;
mod internals;
mod interpreter;
mod layouts;
mod lines;
#[cfg(test)]
mod tests;

pub use advice::{NO_FRAMES_NOTE, advise};
pub use code_object::CodeObject;
pub use internals::{internal_functions, is_library};
pub use interpreter::{EvalLoop, EvalPart, Interpreter, apply_copy_relocations};
