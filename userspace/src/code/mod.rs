//! Process-independent handling of executable code: addresses, ELF images, symbols and unwinding.

pub mod address;
pub mod address_cache;
pub mod cache;
pub mod image;
pub mod symbols;
mod trampolines;
pub mod unwind;
