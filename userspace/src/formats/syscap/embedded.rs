//! Symbols embedded in a `.syscap`: JITMAP frames (Sysprof's term for records), and the embedded
//! files `__symbols__` and `/proc/kallsyms`.
//!
//! ```text
//! __symbols__   (begin, end, pid, name, tag, 0) records, an all-zero record, then the strings
//! ```

use std::io::{Cursor, Read};

use anyhow::{Context, Result, ensure};
use bytes::Buf;
use flate2::read::GzDecoder;
use rustc_hash::FxHashMap;

use super::{KALLSYMS, PATH_BYTES};
use crate::code::symbols::Kallsyms;
use crate::formats::fields::c_string;
use crate::formats::limits::{Budget, Resource};
use crate::profile::name::{self, Name};

const SYMBOLS: &str = "__symbols__";
/// Maximum size of an embedded file, compressed or not. kallsyms is about 15 MB.
const MAX_FILE_BYTES: usize = 256 << 20;

/// Collects JITMAP and FILE_CHUNK frames, which may appear anywhere in the file.
#[derive(Default)]
pub struct EmbeddedBuilder {
    jitmap: FxHashMap<u64, Name>,
    files: FxHashMap<Vec<u8>, Vec<u8>>,
}

impl EmbeddedBuilder {
    pub fn add_jitmap(&mut self, mut body: &[u8]) -> Option<()> {
        for _ in 0..body.try_get_u32_le().ok()? {
            self.jitmap
                .insert(body.try_get_u64_le().ok()?, Name::new(c_string(&mut body)));
        }
        Some(())
    }

    pub fn add_chunk(&mut self, mut body: &[u8], budget: &Budget) -> Result<()> {
        let mut parse = || {
            let length = body.split_off(..4)?.get(2..)?.try_get_u16_le().ok()?;
            let path = c_string(&mut body.split_off(..PATH_BYTES)?);
            Some((path, body.get(..length.into())?))
        };
        let Some((path, data)) = parse() else {
            return Ok(());
        };
        let plain = path.strip_suffix(b".gz").unwrap_or(path);
        if plain == SYMBOLS.as_bytes() || plain == KALLSYMS.as_bytes() {
            let file = self.files.entry(path.into()).or_default();
            file.extend_from_slice(data);
            check_size(file, budget)?;
        }
        Ok(())
    }

    fn file(&mut self, path: &str, budget: &Budget) -> Result<Vec<u8>> {
        let Some(compressed) = self.files.remove(format!("{path}.gz").as_bytes()) else {
            return Ok(self.files.remove(path.as_bytes()).unwrap_or_default());
        };
        let mut bytes = Vec::new();
        // Ignore errors: a truncated file still yields the symbols up to that point.
        let max = budget.limit(Resource::Buffered).min(MAX_FILE_BYTES as u64);
        let _ = (GzDecoder::new(&compressed[..]).take(max + 1)).read_to_end(&mut bytes);
        check_size(&bytes, budget).with_context(|| format!("in {path}.gz"))?;
        Ok(bytes)
    }

    pub fn finish(mut self, budget: &Budget) -> Result<Embedded> {
        let strings = self.file(SYMBOLS, budget)?;
        let record = |mut fields: &[u8]| {
            let (begin, end) = (fields.get_u64_le(), fields.get_u64_le());
            let (pid, name) = (fields.get_u32_le(), fields.get_u32_le());
            ((begin, end, pid, name) != (0, 0, 0, 0)).then_some(((pid, begin), end, name))
        };
        let mut symbols: Vec<_> = strings.chunks_exact(32).map_while(record).collect();
        symbols.sort_unstable();
        let mut kallsyms = Kallsyms::new(Cursor::new(self.file(KALLSYMS, budget)?));
        // Force the whole table to be parsed in one pass.
        kallsyms.look_up(&[0, u64::MAX]);
        Ok(Embedded {
            jitmap: self.jitmap,
            symbols,
            strings,
            kallsyms,
        })
    }
}

fn check_size(file: &[u8], budget: &Budget) -> Result<()> {
    ensure!(
        file.len() <= MAX_FILE_BYTES,
        "an embedded file is larger than the limit of {} MiB",
        MAX_FILE_BYTES >> 20
    );
    budget.check(Resource::Buffered, file.len() as u64)
}

pub struct Embedded {
    jitmap: FxHashMap<u64, Name>,
    /// Sorted entries of ((pid, start address), end address, offset of the name in `strings`).
    symbols: Vec<((u32, u64), u64, u32)>,
    strings: Vec<u8>,
    kallsyms: Kallsyms<Cursor<Vec<u8>>>,
}

impl Embedded {
    /// Returns the symbol that Sysprof resolved for `address` at recording time.
    pub fn name(&self, pid: u32, address: u64) -> Option<Name> {
        if let Some(name) = self.jitmap.get(&address) {
            return Some(name.clone());
        }
        // Ends are inclusive up to Sysprof 3.46 and exclusive after, so the later range wins.
        let after = (self.symbols).partition_point(|&(begin, ..)| begin <= (pid, address));
        let ((symbol_pid, _), end, name) = self.symbols[after.checked_sub(1)?];
        let text = self.strings.get(name as usize..)?;
        let text = c_string(&mut &text[..text.len().min(2 * name::MAX_BYTES)]);
        (symbol_pid == pid && address <= end && name != 0).then(|| Name::new(text))
    }

    pub fn kernel_symbol(&mut self, address: u64) -> Option<Name> {
        Some(self.kallsyms.look_up(&[address]).pop()??.0)
    }
}
