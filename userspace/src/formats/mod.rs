//! The formats that other tools speak, and the recognition of a file by its content.

pub mod classic;
pub mod export;
mod fields;
mod firefox;
pub mod folded;
mod load;
mod names;
pub mod perf_data;
mod pprof;
mod quantum;
pub mod svg;
pub mod syscap;
#[cfg(test)]
pub mod testing;

pub use export::{Format, ensure_samples, export_selection, write_as_named};
pub use load::load;
