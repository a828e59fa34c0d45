//! The files of code that processes have mapped, and what has been worked out about their
//! instructions. None of it belongs to a profile, so it outlives every cut and reset.
//!
//! The cache alone holds those files open. It counts each file's mappings; a file with none is
//! *idle*, and stays open for a while because the same program is often run again.

use rustc_hash::FxHashMap;

use super::address::FileOffset;
use super::address_cache::AddressCache;
use super::image::{Row, RowScratch};
use super::python::Trampolines;
use super::symbols::CodeSource;
use super::unwind::{Rule, Site, SiteId};
use crate::profile::File;

/// How many instructions may stay cached, with their rules or their names, after a cut that has this
/// many locations. A long run samples ever more of a program's instructions, so without a limit the
/// caches would grow with its length, and not with its working set.
pub fn max_cached_instructions(locations: usize) -> usize {
    (4 * locations).clamp(1 << 12, 1 << 17)
}

/// A file in the cache. The id of a closed file is never given to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CodeId(u64);

/// Where a site is.
#[derive(Clone, Copy)]
pub struct Place {
    pub file: CodeId,
    /// A file offset; in generated code, an address.
    pub offset: u64,
}

/// How many idle files stay open, and for how long.
#[derive(Clone, Copy)]
pub struct IdleLimit {
    pub files: usize,
    pub nanoseconds: u64,
}

/// A file that samples have been in, as the cache lets go of it.
pub struct ClosedFile {
    pub id: CodeId,
    pub entry: File,
    pub source: CodeSource,
    /// Other instructions will get these ids.
    pub sites: Vec<SiteId>,
}

struct OpenFile {
    source: CodeSource,
    /// Its entry for a profile. That takes reading its headers, so it waits for the first sample.
    entry: Option<File>,
    mappings: usize,
    /// By [`Place::offset`].
    sites: FxHashMap<u64, KnownSite>,
    /// Python's, in generated code. They need not keep a frame pointer.
    trampolines: Trampolines,
}

struct KnownSite {
    id: SiteId,
    /// Found only once the reader has to step out of this frame. Most never need it: the kernel
    /// has unwound them, or their callers came by frame pointers.
    rule: Option<Rule>,
}

/// The address caches, which are filled by whoever knows the address space.
pub struct Recent {
    /// For unwinding.
    pub sites: AddressCache<Site>,
    /// For frames whose callers are known. By the word of a chain, as the module writes it.
    pub ids: AddressCache<SiteId>,
}

impl Default for Recent {
    fn default() -> Self {
        let id = SiteId::new(0);
        let rule = Rule::FramePointer;
        Self {
            sites: AddressCache::new(Site { id, rule }),
            ids: AddressCache::new(id),
        }
    }
}

#[derive(Default)]
pub struct CodeCache {
    files: FxHashMap<CodeId, OpenFile>,
    /// By [`CodeSource::identity`].
    ids: FxHashMap<usize, CodeId>,
    last_id: u64,
    /// The files with no mapping, and when [`Self::close_idle`] first saw them so.
    idle: FxHashMap<CodeId, Option<u64>>,
    /// By [`SiteId`].
    places: Vec<Place>,
    free_sites: Vec<SiteId>,
    /// The rows of the [`Rule::Interpreted`]s.
    rows: FxHashMap<u32, Row>,
    last_row: u32,
    scratch: RowScratch,
    pub recent: Recent,
    #[cfg(test)]
    pub rules_found: usize,
}

impl CodeCache {
    /// The id of a file, which is added if it is new. It is idle until [`Self::add_mapping`].
    pub fn add(&mut self, source: CodeSource) -> CodeId {
        *self.ids.entry(source.identity()).or_insert_with(|| {
            self.last_id += 1;
            let id = CodeId(self.last_id);
            let file = OpenFile {
                source,
                entry: None,
                mappings: 0,
                sites: FxHashMap::default(),
                trampolines: Trampolines::default(),
            };
            self.files.insert(id, file);
            self.idle.insert(id, None);
            id
        })
    }

    pub fn add_mapping(&mut self, id: CodeId) {
        let file = self.file_mut(id);
        file.mappings += 1;
        if file.mappings == 1 {
            self.idle.remove(&id);
        }
    }

    pub fn remove_mapping(&mut self, id: CodeId) {
        let file = self.file_mut(id);
        file.mappings -= 1;
        if file.mappings == 0 {
            self.idle.insert(id, None);
        }
    }

    fn file_mut(&mut self, id: CodeId) -> &mut OpenFile {
        self.files.get_mut(&id).expect("a mapped file is open")
    }

    pub fn open_files(&self) -> usize {
        self.files.len()
    }

    pub fn source(&self, id: CodeId) -> &CodeSource {
        &self.files[&id].source
    }

    /// The profile's entry for a file that has a site.
    pub fn entry(&self, id: CodeId) -> &File {
        let entry = self.files[&id].entry.as_ref();
        entry.expect("its first site has described the file")
    }

    /// The open files that samples have been in.
    pub fn sampled_files(&self) -> impl Iterator<Item = (&File, &CodeSource)> {
        let files = self.files.values();
        files.filter_map(|file| Some((file.entry.as_ref()?, &file.source)))
    }

    pub fn place(&self, site: SiteId) -> Place {
        self.places[site.index()]
    }

    pub fn row(&self, number: u32) -> Option<&Row> {
        self.rows.get(&number)
    }

    /// The id of the instruction at a place. It reads no more of the file than its headers.
    pub fn site_id(&mut self, place: Place) -> SiteId {
        let file = self
            .files
            .get_mut(&place.file)
            .expect("a mapped file is open");
        file.entry.get_or_insert_with(|| file.source.describe());
        let site = file.sites.entry(place.offset).or_insert_with(|| {
            let id = match self.free_sites.pop() {
                Some(id) => {
                    self.places[id.index()] = place;
                    id
                }
                None => {
                    self.places.push(place);
                    SiteId::new(self.places.len() - 1)
                }
            };
            KnownSite { id, rule: None }
        });
        site.id
    }

    /// The same with its rule, for which the file's unwind tables are read.
    pub fn site(&mut self, place: Place) -> Site {
        let id = self.site_id(place);
        let file = self
            .files
            .get_mut(&place.file)
            .expect("a mapped file is open");
        let site = file.sites.get_mut(&place.offset).expect("it has an id");
        let rule = *site.rule.get_or_insert_with(|| {
            #[cfg(test)]
            {
                self.rules_found += 1;
            }
            if let CodeSource::Jit(map) = &file.source {
                let rule = file.trampolines.rule_at(place.offset, || map.hold());
                return rule.unwrap_or(Rule::FramePointer);
            }
            let (CodeSource::Image(image), Some(entry)) = (&file.source, &file.entry) else {
                return Rule::FramePointer;
            };
            let Some(address) = FileOffset(place.offset).to_elf(&entry.segments) else {
                return Rule::FramePointer;
            };
            Rule::find(image, address, &mut self.scratch, |row| {
                self.last_row = self.last_row.wrapping_add(1);
                self.rows.insert(self.last_row, row);
                self.last_row
            })
        });
        Site { id, rule }
    }

    /// Closes the idle files that are past the limit, and returns those that had samples.
    pub fn close_idle(&mut self, limit: IdleLimit, now: u64) -> Vec<ClosedFile> {
        let mut due = Vec::new();
        let mut kept = Vec::new();
        for (&id, since) in &mut self.idle {
            let since = *since.get_or_insert(now);
            // Nothing has been read from a file with no sample, so keeping it would save nothing.
            let is_unused = self.files[&id].entry.is_none();
            if is_unused || now.saturating_sub(since) >= limit.nanoseconds {
                due.push(id);
            } else {
                kept.push((since, id));
            }
        }
        if kept.len() > limit.files {
            // Half of them at once, since each round of closing costs a pass over the profile.
            kept.sort_unstable();
            let excess = kept.len() - limit.files / 2;
            due.extend(kept[..excess].iter().map(|&(_, id)| id));
        }
        due.into_iter().filter_map(|id| self.close(id)).collect()
    }

    /// The address caches may keep the file's sites: no address space that is left has a version
    /// under which they were entered.
    fn close(&mut self, id: CodeId) -> Option<ClosedFile> {
        self.idle.remove(&id);
        let file = self.files.remove(&id)?;
        self.ids.remove(&file.source.identity());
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
            entry: file.entry?,
            source: file.source,
            sites,
        })
    }

    /// How many instructions have an id.
    pub fn known_sites(&self) -> usize {
        self.places.len() - self.free_sites.len()
    }

    /// Forgets the sites in generated code, whose number no file's size bounds. Whoever holds a
    /// [`SiteId`] has to forget it too.
    pub fn forget_generated_sites(&mut self) {
        self.forget_sites_in(|source| matches!(source, CodeSource::Jit(_)));
    }

    /// The same for all code.
    pub fn forget_all_sites(&mut self) {
        self.forget_sites_in(|_| true);
        self.rows.clear();
    }

    fn forget_sites_in(&mut self, is_meant: impl Fn(&CodeSource) -> bool) {
        let before = self.free_sites.len();
        for file in self.files.values_mut().filter(|it| is_meant(&it.source)) {
            let sites = std::mem::take(&mut file.sites);
            self.free_sites.extend(sites.values().map(|site| site.id));
        }
        if self.free_sites.len() > before {
            self.recent.sites.clear();
            self.recent.ids.clear();
        }
    }
}
