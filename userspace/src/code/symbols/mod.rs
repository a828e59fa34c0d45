//! Gives a profile's locations their names: functions, inlined functions, files and lines.
//!
//! Code that has no name gets a placeholder, never its neighbour's name. Whatever goes wrong with one
//! file is noted in its `SymbolStatus` and costs only that file's names.

mod aliases;
mod debug_files;
mod debuginfod;
mod demangle;
mod dwarf;
mod dwarf_reader;
mod entry;
mod file_symbols;
pub mod jit;
pub mod kernel;
pub mod listing;
pub mod program;
mod scopes;
mod symbolizer;
mod table;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

pub use debug_files::{has_local_names, hex, installed_debug_file};
pub use debuginfod::Downloads;
pub use demangle::demangle;
pub use file_symbols::FileSymbols;
pub use kernel::{Kallsyms, boot_id, kernel_address, running_kernel};
pub use symbolizer::{NameSource, Patience, Symbolizer, UnnamedProfile};

use crate::code::image::{Image, JitMap};
use crate::profile::{File, Name, UNKNOWN};

/// Where to look for names, beyond the usual places.
#[derive(Clone, Debug, Default)]
pub struct Search {
    pub debug_dirs: Vec<PathBuf>,
    pub vmlinux: Option<PathBuf>,
    pub downloads: Downloads,
    /// A file with a larger `.debug_info` is named by its symbols alone.
    pub max_debug_info: Option<u64>,
}

/// A file of code that has been held open since it was mapped.
#[derive(Clone)]
pub enum CodeSource {
    Image(Arc<Image>),
    Jit(Arc<JitMap>),
}

impl CodeSource {
    /// The entry for a profile's table of files.
    pub fn describe(&self) -> File {
        match self {
            Self::Image(image) => image.describe(),
            Self::Jit(map) => map.describe(),
        }
    }

    /// The same for all clones, and for no other source while one of them lives.
    pub fn identity(&self) -> usize {
        match self {
            Self::Image(image) => Arc::as_ptr(image) as usize,
            Self::Jit(map) => Arc::as_ptr(map) as usize,
        }
    }
}

/// A frame, before it is entered in a profile.
#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    name: Name,
    named: bool,
    inlined: bool,
    source: Option<(Name, u32)>,
    /// The kernel module that holds the function.
    module: Option<Name>,
    /// The address at which a kernel function starts.
    kernel_start: Option<u64>,
}

impl Found {
    fn named(name: Name) -> Self {
        Self {
            name,
            named: true,
            inlined: false,
            source: None,
            module: None,
            kernel_start: None,
        }
    }

    /// Of generated code, which may have no name.
    fn generated(name: Option<Name>) -> Self {
        name.map_or_else(|| Self::placeholder(UNKNOWN), Self::named)
    }

    fn placeholder(text: impl AsRef<[u8]>) -> Self {
        Self {
            named: false,
            ..Self::named(Name::new(text))
        }
    }
}
