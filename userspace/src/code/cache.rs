//! Caches the mapped code files and their *sites*: the distinct instructions seen in stacks, each
//! with an ID and an unwind rule. It outlives the individual profiles of a continuous recording.
//!
//! Only this cache holds the files open. It counts each file's mappings. A file with none is
//! *idle*, and stays open for a while because the same program is often run again.

use rustc_hash::FxHashMap;

use super::address::FileOffset;
use super::address_cache::AddressCache;
use super::image::{CfiRow, RowScratch};
use super::symbols::CodeSource;
use super::trampolines::Trampolines;
use super::unwind::{Rule, Site, SiteId};
use crate::profile::File;

/// Identifies a cached file. IDs are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CodeFileId(u64);

/// An instruction's position in a cached file.
#[derive(Clone, Copy)]
pub struct CodeOffset {
    pub file: CodeFileId,
    /// A file offset, or a virtual address in JIT code.
    pub offset: u64,
}

/// How many idle files may stay open, and for how long.
#[derive(Clone, Copy)]
pub struct IdleLimit {
    pub files: usize,
    pub nanoseconds: u64,
}

pub struct ClosedFile {
    pub id: CodeFileId,
    pub profile_file: File,
    pub source: CodeSource,
    /// The file's site IDs, which will be reused for other instructions.
    pub sites: Vec<SiteId>,
}

struct OpenFile {
    source: CodeSource,
    /// The entry for a profile's file table. It needs the ELF headers, so the first sample sets it.
    profile_file: Option<File>,
    mappings: usize,
    /// Keyed by [`CodeOffset::offset`].
    sites: FxHashMap<u64, CachedSite>,
    /// CPython's perf trampolines in JIT code, which may not keep a frame pointer.
    trampolines: Trampolines,
}

struct CachedSite {
    id: SiteId,
    /// Looked up only when user space has to unwind this frame. Most sites never need it, because
    /// the kernel module unwinds them or their callers come from a frame-pointer chain.
    rule: Option<Rule>,
}

/// Caches of sites by virtual address. The pipeline fills them, since it has the address spaces.
pub struct AddressCaches {
    /// For unwinding stack copies.
    pub sites: AddressCache<Site>,
    /// For frames that are already unwound. The key is the raw frame word, with its flag bits.
    pub site_ids: AddressCache<SiteId>,
}

impl Default for AddressCaches {
    fn default() -> Self {
        let id = SiteId::new(0);
        let rule = Rule::FramePointer;
        Self {
            sites: AddressCache::new(Site { id, rule }),
            site_ids: AddressCache::new(id),
        }
    }
}

#[derive(Default)]
pub struct CodeCache {
    files: FxHashMap<CodeFileId, OpenFile>,
    /// Keyed by [`CodeSource::identity`].
    ids_by_source: FxHashMap<usize, CodeFileId>,
    last_id: u64,
    /// Files without mappings, and the timestamp at which [`Self::close_idle`] first saw each.
    idle: FxHashMap<CodeFileId, Option<u64>>,
    /// Indexed by [`SiteId`].
    positions: Vec<CodeOffset>,
    free_sites: Vec<SiteId>,
    /// The CFI rows that [`Rule::Interpreted`] refers to.
    rows: FxHashMap<u32, CfiRow>,
    last_row_id: u32,
    scratch: RowScratch,
    pub by_address: AddressCaches,
    #[cfg(test)]
    pub rule_lookups: usize,
}

fn file_mut(files: &mut FxHashMap<CodeFileId, OpenFile>, id: CodeFileId) -> &mut OpenFile {
    files.get_mut(&id).expect("a mapped file is open")
}

impl CodeCache {
    /// Returns a file's ID, adding the file if it is new. It is idle until [`Self::add_mapping`].
    pub fn add(&mut self, source: CodeSource) -> CodeFileId {
        *self
            .ids_by_source
            .entry(source.identity())
            .or_insert_with(|| {
                self.last_id += 1;
                let id = CodeFileId(self.last_id);
                let file = OpenFile {
                    source,
                    profile_file: None,
                    mappings: 0,
                    sites: FxHashMap::default(),
                    trampolines: Trampolines::default(),
                };
                self.files.insert(id, file);
                self.idle.insert(id, None);
                id
            })
    }

    pub fn add_mapping(&mut self, id: CodeFileId) {
        let file = file_mut(&mut self.files, id);
        file.mappings += 1;
        if file.mappings == 1 {
            self.idle.remove(&id);
        }
    }

    pub fn remove_mapping(&mut self, id: CodeFileId) {
        let file = file_mut(&mut self.files, id);
        file.mappings -= 1;
        if file.mappings == 0 {
            self.idle.insert(id, None);
        }
    }

    pub fn open_files(&self) -> usize {
        self.files.len()
    }

    pub fn source(&self, id: CodeFileId) -> &CodeSource {
        &self.files[&id].source
    }

    /// Returns the record for a profile's file table. The file must have at least one site.
    pub fn profile_file(&self, id: CodeFileId) -> &File {
        let profile_file = self.files[&id].profile_file.as_ref();
        profile_file.expect("a file with a site has an entry")
    }

    pub fn sampled_files(&self) -> impl Iterator<Item = (&File, &CodeSource)> {
        let files = self.files.values();
        files.filter_map(|file| Some((file.profile_file.as_ref()?, &file.source)))
    }

    pub fn offset_of(&self, site: SiteId) -> CodeOffset {
        self.positions[site.index()]
    }

    pub fn row(&self, number: u32) -> Option<&CfiRow> {
        self.rows.get(&number)
    }

    /// Returns the site ID of an instruction. Reads only the file's headers.
    pub fn site_id(&mut self, position: CodeOffset) -> SiteId {
        let file = file_mut(&mut self.files, position.file);
        file.profile_file
            .get_or_insert_with(|| file.source.profile_file());
        let site = file.sites.entry(position.offset).or_insert_with(|| {
            let id = match self.free_sites.pop() {
                Some(id) => {
                    self.positions[id.index()] = position;
                    id
                }
                None => {
                    self.positions.push(position);
                    SiteId::new(self.positions.len() - 1)
                }
            };
            CachedSite { id, rule: None }
        });
        site.id
    }

    /// Returns an instruction's site ID and unwind rule. May read the file's CFI.
    pub fn site(&mut self, position: CodeOffset) -> Site {
        let id = self.site_id(position);
        let file = file_mut(&mut self.files, position.file);
        let site = file.sites.get_mut(&position.offset).expect("it has an id");
        let rule = *site.rule.get_or_insert_with(|| {
            #[cfg(test)]
            {
                self.rule_lookups += 1;
            }
            if let CodeSource::Jit(map) = &file.source {
                let rule = file
                    .trampolines
                    .rule_at(position.offset, || map.open_and_keep());
                return rule.unwrap_or(Rule::FramePointer);
            }
            let (CodeSource::Image(image), Some(profile_file)) = (&file.source, &file.profile_file)
            else {
                return Rule::FramePointer;
            };
            let Some(address) = FileOffset(position.offset).to_elf(profile_file.segments()) else {
                return Rule::FramePointer;
            };
            Rule::find(image, address, &mut self.scratch, |row| {
                self.last_row_id = self.last_row_id.wrapping_add(1);
                self.rows.insert(self.last_row_id, row);
                self.last_row_id
            })
        });
        Site { id, rule }
    }

    /// Closes the idle files that exceed the limit, and returns those that had samples.
    pub fn close_idle(&mut self, limit: IdleLimit, now: u64) -> Vec<ClosedFile> {
        let mut expired = Vec::new();
        let mut kept = Vec::new();
        for (&id, since) in &mut self.idle {
            let since = *since.get_or_insert(now);
            // An unsampled file has not been parsed, so keeping it open would save nothing.
            let is_unused = self.files[&id].profile_file.is_none();
            if is_unused || now.saturating_sub(since) >= limit.nanoseconds {
                expired.push(id);
            } else {
                kept.push((since, id));
            }
        }
        if kept.len() > limit.files {
            // Close half at once, since each round of closing costs a pass over the profile.
            kept.sort_unstable();
            let excess = kept.len() - limit.files / 2;
            expired.extend(kept[..excess].iter().map(|&(_, id)| id));
        }
        expired
            .into_iter()
            .filter_map(|id| self.close(id))
            .collect()
    }

    /// The file's sites may stay in `by_address`: they are tagged with outdated mapping versions.
    fn close(&mut self, id: CodeFileId) -> Option<ClosedFile> {
        self.idle.remove(&id);
        let file = self.files.remove(&id)?;
        self.ids_by_source.remove(&file.source.identity());
        let mut sites = Vec::with_capacity(file.sites.len());
        for site in file.sites.into_values() {
            if let Some(Rule::Interpreted(number)) = site.rule {
                self.rows.remove(&number);
            }
            sites.push(site.id);
        }
        self.free_sites.extend(&sites);
        Some(ClosedFile {
            id,
            profile_file: file.profile_file?,
            source: file.source,
            sites,
        })
    }

    pub fn site_count(&self) -> usize {
        self.positions.len() - self.free_sites.len()
    }

    /// Drops the sites in JIT code, whose number is not bounded by a file size. The caller must
    /// discard any [`SiteId`] it holds.
    pub fn clear_jit_sites(&mut self) {
        self.clear_sites_in(|source| matches!(source, CodeSource::Jit(_)));
    }

    pub fn clear_all_sites(&mut self) {
        self.clear_sites_in(|_| true);
        self.rows.clear();
    }

    fn clear_sites_in(&mut self, filter: impl Fn(&CodeSource) -> bool) {
        let before = self.free_sites.len();
        for file in self.files.values_mut().filter(|it| filter(&it.source)) {
            let sites = std::mem::take(&mut file.sites);
            self.free_sites.extend(sites.values().map(|site| site.id));
        }
        if self.free_sites.len() > before {
            self.by_address.sites.clear();
            self.by_address.site_ids.clear();
        }
    }
}
