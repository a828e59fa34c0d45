//! Import and export of other tools' profile formats, with format detection and merging.

pub mod classic;
mod date;
pub mod export;
mod fields;
mod firefox;
pub mod folded;
mod import;
mod limits;
mod load;
mod merge;
mod names;
pub mod otlp;
pub mod perf_data;
pub mod perf_script;
mod period;
pub mod pprof;
pub mod pyroscope;
mod quantum;
mod series;
pub mod server;
mod sums;
pub mod svg;
pub mod syscap;
#[cfg(test)]
pub mod testing;
mod text;
mod unpack;
mod unsupported;

pub use date::iso_date;
pub use export::{Format, ensure_samples, write_as_named};
#[cfg(any(test, fuzzing))]
pub use import::Import;
pub use load::load;
#[cfg(any(test, fuzzing))]
pub use load::read_bytes;
pub use merge::merge;
pub use period::Period;
pub use series::{CAPTURE_ENDING, is_not_found, load_series};
