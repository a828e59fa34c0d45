//! Resolves one process's addresses to sites (instruction IDs) and unwind rules, by combining its
//! address space with the [`CodeCache`].

use sysprof_abi::FRAME_INTERRUPTED;

use crate::code::address::{Address, FileOffset};
use crate::code::address_cache::MappingsVersion;
use crate::code::cache::{CodeCache, CodeOffset};
use crate::code::image::{CfiRow, CodeAnalyzer};
use crate::code::symbols::CodeSource;
use crate::code::unwind::{CodeLocation, CodeLookup, Site, SiteId};
use crate::pipeline::tracker::{AddressSpace, Process, RegionContent};

pub struct ProcessCode<'a> {
    cache: &'a mut CodeCache,
    address_space: &'a AddressSpace,
    version: MappingsVersion,
}

impl<'a> ProcessCode<'a> {
    #[inline]
    pub fn new(cache: &'a mut CodeCache, process: &'a Process) -> Self {
        Self {
            cache,
            address_space: &process.address_space,
            version: process.version,
        }
    }

    /// Returns `None` if the address is not in a code mapping.
    pub fn offset_at(&self, address: Address) -> Option<CodeOffset> {
        match self.address_space.find(address)? {
            (&RegionContent::Code(file), offset) => Some(CodeOffset {
                file,
                offset: offset.0,
            }),
            (RegionContent::Data(_) | RegionContent::Anonymous, _) => None,
        }
    }

    /// Returns the mask that strips pointer authentication bits from an address. It is inferred
    /// from the mappings: the dynamic linker and the vDSO are in the top half of the valid range.
    pub fn address_mask(&self) -> u64 {
        const MIN_MASK: u64 = (1 << 36) - 1;
        u64::MAX >> (self.address_space.last_mapping_start() | MIN_MASK).leading_zeros()
    }

    pub fn offset_of(&self, site: SiteId) -> CodeOffset {
        self.cache.offset_of(site)
    }

    /// Resolves a return address or, if [`FRAME_INTERRUPTED`] is set, an instruction's own address.
    /// The cache is keyed by `frame` with that flag, so a hit needs no decoding.
    #[inline(always)]
    pub fn site_id(&mut self, frame: u64) -> Option<SiteId> {
        let cached =
            self.cache.by_address.site_ids.lookup_fn(self.version)(Address(frame)).copied();
        cached.or_else(|| self.new_site_id(frame))
    }

    /// Resolves `chain` into `sites`. Stops and returns false at the first non-code address.
    #[inline(never)]
    pub fn site_ids(&mut self, chain: &[u64], sites: &mut Vec<SiteId>) -> bool {
        // Resizing up front keeps capacity checks out of the loop.
        sites.resize(chain.len(), SiteId::new(0));
        let mut done = 0;
        loop {
            let cached = self.cache.by_address.site_ids.lookup_fn(self.version);
            let slots = &mut sites[..chain.len()];
            while let Some(&id) = chain.get(done).and_then(|&frame| cached(Address(frame))) {
                slots[done] = id;
                done += 1;
            }
            drop(cached);
            let Some(&uncached) = chain.get(done) else {
                return true;
            };
            if self.new_site_id(uncached).is_none() {
                sites.truncate(done);
                return false;
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn new_site_id(&mut self, frame: u64) -> Option<SiteId> {
        let address = if frame & FRAME_INTERRUPTED == 0 {
            Address::of_call(frame)
        } else {
            Address(frame & !FRAME_INTERRUPTED)
        };
        let id = self.cache.site_id(self.offset_at(address)?);
        self.cache
            .by_address
            .site_ids
            .insert(self.version, Address(frame), id);
        Some(id)
    }

    #[cold]
    #[inline(never)]
    fn new_site(&mut self, address: Address) -> Option<Site> {
        let site = self.cache.site(self.offset_at(address)?);
        self.cache
            .by_address
            .sites
            .insert(self.version, address, site);
        Some(site)
    }
}

impl CodeLookup for ProcessCode<'_> {
    #[inline(always)]
    fn site_at(&mut self, address: Address) -> Option<Site> {
        let cached = self.cached_sites()(address).copied();
        cached.or_else(|| self.new_site(address))
    }

    #[inline(always)]
    fn cached_sites<'a>(&'a self) -> impl Fn(Address) -> Option<&'a Site> {
        self.cache.by_address.sites.lookup_fn(self.version)
    }

    fn row(&self, number: u32) -> Option<&CfiRow> {
        self.cache.row(number)
    }

    fn locate(&self, address: Address) -> Option<CodeLocation<'_>> {
        let pos = self.offset_at(address)?;
        let CodeSource::Image(image) = self.cache.source(pos.file) else {
            return Some(CodeLocation::Unreadable);
        };
        let in_file = || {
            let address = FileOffset(pos.offset).to_elf(&image.elf().ok()?.segments)?;
            Some(CodeLocation::File(CodeAnalyzer::of(image)?, address))
        };
        Some(in_file().unwrap_or(CodeLocation::Unreadable))
    }
}
