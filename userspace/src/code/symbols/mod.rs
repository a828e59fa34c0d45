//! Symbolization: resolves a profile's locations to functions, inlined calls, files and lines.
//!
//! Code without a symbol gets a placeholder, never a neighbouring symbol. An error in one file is
//! recorded in its `SymbolStatus` and does not affect other files.

mod aliases;
mod debug_files;
mod debuginfod;
mod demangle;
mod dwarf;
mod dwarf_reader;
pub mod elf_resolver;
mod file_symbols;
mod intern;
pub mod jit;
pub mod kernel;
pub mod listing;
mod scopes;
mod symbolizer;
mod table;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

pub use debug_files::{has_local_symbols, installed_debug_file};
pub use debuginfod::Downloads;
pub use demangle::demangle;
pub use file_symbols::FileSymbols;
pub(super) use intern::TRAMPOLINE_PREFIX;
pub use kernel::{Kallsyms, boot_id, kernel_address, open_kallsyms, running_kernel, scan_kallsyms};
pub use symbolizer::{RawProfile, SymbolSource, SymbolizeMode, Symbolizer};

use crate::code::image::{Image, JitMap};
use crate::profile::{File, Name, UNKNOWN};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no symbolizer thread has panicked")
}

/// Options for finding debug files outside the standard directories.
#[derive(Clone, Debug, Default)]
pub struct SearchOptions {
    pub debug_dirs: Vec<PathBuf>,
    pub vmlinux: Option<PathBuf>,
    pub downloads: Downloads,
    /// Size limit on `.debug_info`. Above it, only the symbol table is used.
    pub max_debug_info: Option<u64>,
}

/// The source of mapped code's symbols: its ELF file, or a JIT's symbol files. It is held open.
#[derive(Clone)]
pub enum CodeSource {
    Image(Arc<Image>),
    Jit(Arc<JitMap>),
}

impl CodeSource {
    pub fn profile_file(&self) -> File {
        match self {
            Self::Image(image) => image.profile_file(),
            Self::Jit(map) => map.profile_file(),
        }
    }

    /// Returns a key shared by all clones, and unique for as long as one of them exists.
    pub fn identity(&self) -> usize {
        match self {
            Self::Image(image) => Arc::as_ptr(image) as usize,
            Self::Jit(map) => Arc::as_ptr(map) as usize,
        }
    }
}

/// A symbolized frame that has not yet been added to a profile.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResolvedFrame {
    name: Name,
    /// Whether `name` comes from a symbol, as opposed to being a placeholder.
    has_symbol: bool,
    inlined: bool,
    source: Option<(Name, u32)>,
    /// For a kernel frame, the loadable module that contains it.
    module: Option<Name>,
    /// For a frame found in kallsyms, its symbol's address.
    symbol_start: Option<u64>,
}

impl ResolvedFrame {
    fn with_name(name: Name) -> Self {
        Self {
            name,
            has_symbol: true,
            ..Self::default()
        }
    }

    fn jit(name: Option<Name>) -> Self {
        name.map_or_else(|| Self::placeholder(UNKNOWN), Self::with_name)
    }

    fn placeholder(text: impl AsRef<[u8]>) -> Self {
        Self {
            has_symbol: false,
            ..Self::with_name(Name::new(text))
        }
    }
}
