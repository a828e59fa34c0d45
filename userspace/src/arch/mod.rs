//! What the unwinder and the symbolizer need to know of a processor, a file for each.
//!
//! Unwinding by tables and the naming of stubs exist for x86-64 and i386 code. Elsewhere stacks
//! come from the kernel's frame-pointer chain.

mod disassembly;
mod x86;
mod x86_code;
mod x86_frame;
mod x86_functions;

pub use disassembly::{Decoded, disassemble};
pub use x86::*;
pub use x86_code::*;
pub use x86_frame::{FrameShape, FrameShapes};
