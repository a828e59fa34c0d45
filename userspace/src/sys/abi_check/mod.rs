//! The unsafe code that only `abi-check` needs, to build processes with known stacks.

pub mod asm;
pub mod fork;
pub mod memory;
pub mod spinner;
