//! Import and export of other tools' profile formats, with format detection and merging. `classic`
//! is sysprof 1.x's XML, and `symbolic` helps with formats that have no addresses.

mod aggregate;
pub mod classic;
mod date;
mod decompress;
pub mod export;
mod fields;
mod firefox;
pub mod folded;
mod import;
mod limits;
mod load;
mod merge;
mod multi_capture;
pub mod otlp;
pub mod perf_data;
pub mod perf_script;
pub mod pprof;
pub mod pyroscope;
mod rounding;
pub mod server;
pub mod svg;
mod symbolic;
pub mod syscap;
#[cfg(test)]
pub mod testing;
mod text;
mod time_range;
mod unsupported;

pub use date::iso_date;
pub use export::{Format, ensure_samples, write_for_path};
#[cfg(any(test, fuzzing))]
pub use import::ImportOptions;
pub use load::load;
#[cfg(any(test, fuzzing))]
pub use load::read_bytes;
pub use merge::merge;
pub use multi_capture::{CAPTURE_EXTENSION, is_not_found, load_merged};
pub use time_range::TimeRange;
