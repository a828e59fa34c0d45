//! The formats that other tools speak, and the recognition of a file by its content.

pub mod folded;
mod load;
mod names;
#[cfg(test)]
mod testing;

pub use load::load;
