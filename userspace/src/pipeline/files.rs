//! Manages the lifetime of mapped files and their symbols: symbolizes and closes files that are no
//! longer mapped, and frees the symbols that no profile needs any more.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::assembler::Assembler;
use crate::code::address_cache::max_cached_instructions;
use crate::code::cache::{CodeCache, CodeFileId, IdleLimit};
use crate::code::symbols::{FileSymbols, RawProfile, SymbolSource, Symbolizer};
use crate::profile::{File, FileId, Profile};

/// Limit on closed files queued for symbolization, as a multiple of the idle-file limit, since
/// files are closed in bursts.
const BACKLOG_FACTOR: usize = 4;
const BACKLOG_NOTE: &str = "Programs exited faster than they could be symbolized, and the open \
    file limit was reached. Some symbols are missing: raise `ulimit -Hn`.";

/// When one profile of a continuous recording ends, the symbols of files that have not been sampled
/// for this long are freed.
const UNUSED_SYMBOLS_NS: u64 = 600_000_000_000;

#[derive(Default)]
pub(super) struct CachedSymbols {
    pub symbols: Arc<FileSymbols>,
    /// Timestamp of the last profile that contained the file.
    last_used: u64,
}

#[derive(Default)]
pub struct Files {
    pub cache: CodeCache,
    /// Symbolization results for the files that are open or in the profile.
    pub(super) symbols: FxHashMap<File, CachedSymbols>,
}

impl Files {
    /// Closes the idle files that are past `limit`, and returns those that had samples. Files that
    /// the profile refers to are first symbolized on a background thread.
    pub fn close_idle(
        &mut self,
        limit: IdleLimit,
        now: u64,
        assembler: &mut Assembler,
        symbolizer: &Symbolizer,
    ) -> Vec<CodeFileId> {
        let mut in_profile = FxHashMap::default();
        let closed = self.cache.close_idle(limit, now);
        let ids = closed.iter().map(|file| file.id).collect();
        for closed in closed {
            match assembler.close(&closed) {
                Some(id) => drop(in_profile.insert(id, (closed, Vec::new()))),
                None => drop(self.symbols.remove(&closed.profile_file)),
            }
        }
        if in_profile.is_empty() {
            return ids;
        }
        for location in &assembler.profile().locations {
            if let Some((_, offsets)) = in_profile.get_mut(&location.file) {
                offsets.push(location.offset);
            }
        }
        for (closed, offsets) in in_profile.into_values() {
            if symbolizer.backlog() >= BACKLOG_FACTOR * limit.files {
                // The final symbolization will reopen it by path.
                if !closed.profile_file.path.exists() {
                    assembler.profile().info.note(BACKLOG_NOTE);
                }
                continue;
            }
            let symbol_source = SymbolSource {
                symbols: self.symbols_of(&closed.profile_file),
                source: Some(closed.source),
            };
            symbolizer.symbolize_later(closed.profile_file, symbol_source, offsets);
        }
        ids
    }

    fn symbols_of(&mut self, file: &File) -> Arc<FileSymbols> {
        let cached = self.symbols.entry(file.clone()).or_default();
        cached.symbols.clone()
    }

    /// Bundles a profile that ends at timestamp `end` with the state needed to symbolize it on
    /// another thread.
    pub fn prepare_symbolization(&mut self, profile: Profile, end: u64) -> RawProfile {
        let open = self.cache.sampled_files();
        let mut open: FxHashMap<File, _> = open.map(|(a, b)| (a.clone(), b.clone())).collect();
        let mut files = FxHashMap::default();
        for (index, file) in profile.files.iter().enumerate() {
            if file.kind.is_elf() || file.kind.is_kernel() || file.kind.is_jit() {
                let source = SymbolSource {
                    symbols: self.symbols_of(file),
                    source: open.remove(file),
                };
                files.insert(FileId::new(index), source);
            }
        }
        let origin = (end / 1000).saturating_sub(profile.info.duration) * 1000;
        RawProfile {
            profile,
            files,
            origin,
        }
    }

    /// Limits the size of the caches that persist from one profile to the next.
    pub fn expire(&mut self, ended: &Profile, now: u64) {
        if self.cache.site_count() > max_cached_instructions(ended.locations.len()) {
            self.cache.clear_all_sites();
        }
        for file in &ended.files {
            if let Some(cached) = self.symbols.get_mut(file) {
                cached.last_used = now;
            }
        }
        // Drop JIT symbols, since their addresses may be reused for other code.
        self.symbols.retain(|file, cached| {
            !file.kind.is_jit() && now.saturating_sub(cached.last_used) < UNUSED_SYMBOLS_NS
        });
    }

    /// Frees the symbols of closed files that `profile` doesn't refer to.
    pub fn retain_for(&mut self, profile: &Profile) {
        self.cache.clear_jit_sites();
        let open = self.cache.sampled_files().map(|(file, _)| file);
        let needed: FxHashSet<&File> = open.chain(&profile.files).collect();
        self.symbols
            .retain(|file, _| file.kind.is_kernel() || needed.contains(file));
    }
}
