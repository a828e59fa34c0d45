//! A process's memory mappings, for translating addresses to file offsets.
//!
//! The [`CodeCache`] counts the mappings of each code file. Every mutation therefore takes the
//! cache, and an address space must be cleared before it is dropped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::code::address::{Address, FileOffset};
use crate::code::cache::{CodeCache, CodeFileId};
use crate::code::symbols::CodeSource;
use crate::pipeline::event::{Backing, Mapping};

#[derive(Clone, PartialEq)]
pub enum RegionContent {
    Code(CodeFileId),
    /// File-backed but not executable.
    Data(Arc<Path>),
    Anonymous,
}

#[derive(Clone)]
struct Region {
    end: u64,
    /// File offset minus address, which is unchanged when the region is split.
    bias: u64,
    content: RegionContent,
}

/// Non-overlapping regions, keyed by start address. Copy-on-write across a fork.
#[derive(Default)]
pub struct AddressSpace(Arc<BTreeMap<u64, Region>>);

impl AddressSpace {
    /// Adds a mapping, replacing any overlap. Returns whether an existing code mapping changed.
    pub fn map(&mut self, mapping: &Mapping, cache: &mut CodeCache) -> bool {
        let Range { start, end } = mapping.range;
        if start >= end {
            return false;
        }
        let mut bias = mapping.offset.wrapping_sub(start);
        let content = match &mapping.backing {
            Backing::Image(image) => {
                RegionContent::Code(cache.add(CodeSource::Image(image.clone())))
            }
            Backing::Jit(map) => {
                // JIT code is identified by address, whatever offset the kernel reports.
                bias = 0;
                RegionContent::Code(cache.add(CodeSource::Jit(map.clone())))
            }
            Backing::Data(path) => RegionContent::Data(path.clone()),
            Backing::Anonymous => RegionContent::Anonymous,
        };
        let new = Region { end, bias, content };
        let is_same = |old: &Region| old.content == new.content && old.bias == new.bias;
        let code_changed = self.remove_range(start..end, cache, is_same);
        self.insert(start, new, cache);
        code_changed
    }

    pub fn last_mapping_start(&self) -> u64 {
        self.0.last_key_value().map_or(0, |(&start, _)| start)
    }

    /// Removes a range. Returns whether it contained code.
    pub fn unmap(&mut self, range: Range<u64>, cache: &mut CodeCache) -> bool {
        !range.is_empty() && self.remove_range(range, cache, |_| false)
    }

    /// Removes a range. Returns whether it contained code for which `is_remapped` is false.
    fn remove_range(
        &mut self,
        range: Range<u64>,
        cache: &mut CodeCache,
        is_remapped: impl Fn(&Region) -> bool,
    ) -> bool {
        let mut code_changed = false;
        while let Some((&start, old)) = self.0.range(..range.end).next_back()
            && old.end > range.start
        {
            let old = old.clone();
            Arc::make_mut(&mut self.0).remove(&start);
            if let RegionContent::Code(file) = old.content {
                cache.remove_mapping(file);
                code_changed |= !is_remapped(&old);
            }
            if old.end > range.end {
                self.insert(range.end, old.clone(), cache);
            }
            if start < range.start {
                let end = range.start;
                self.insert(start, Region { end, ..old }, cache);
            }
        }
        code_changed
    }

    fn insert(&mut self, start: u64, region: Region, cache: &mut CodeCache) {
        if let RegionContent::Code(file) = region.content {
            cache.add_mapping(file);
        }
        Arc::make_mut(&mut self.0).insert(start, region);
    }

    fn code(&self) -> impl Iterator<Item = CodeFileId> {
        self.0.values().filter_map(|region| match region.content {
            RegionContent::Code(file) => Some(file),
            RegionContent::Data(_) | RegionContent::Anonymous => None,
        })
    }

    pub fn fork(&self, cache: &mut CodeCache) -> Self {
        self.code().for_each(|file| cache.add_mapping(file));
        Self(self.0.clone())
    }

    pub fn clear(&mut self, cache: &mut CodeCache) {
        self.code().for_each(|file| cache.remove_mapping(file));
        *self = Self::default();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn find(&self, address: Address) -> Option<(&RegionContent, FileOffset)> {
        let (_, region) = self.0.range(..=address.0).next_back()?;
        let offset = FileOffset(address.0.wrapping_add(region.bias));
        (address.0 < region.end).then_some((&region.content, offset))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::code::cache::IdleLimit;
    use crate::code::image::Image;
    use crate::profile::SymbolStatus;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// A step without an offset unmaps its range.
        #[test]
        fn the_latest_mapping_wins_and_only_mapped_files_stay_open(
            steps in prop::collection::vec((0..40u64, 0..20u64, prop::option::of(0..1000u64)), 0..12),
        ) {
            let mut cache = CodeCache::default();
            let mut space = AddressSpace::default();
            let mut model = [None; 64];
            for (start, size, offset) in steps {
                let range = start..start + size;
                let image = Arc::new(Image::opened("/a".into(), Err(SymbolStatus::Missing)));
                let file = cache.add(CodeSource::Image(image.clone()));
                for delta in 0..size {
                    model[(start + delta) as usize] = offset.map(|offset| (file, offset + delta));
                }
                let backing = Backing::Image(image);
                match offset {
                    Some(offset) => space.map(&Mapping { range, offset, backing }, &mut cache),
                    None => space.unmap(range, &mut cache),
                };
            }
            for (address, expected) in (0..).zip(model) {
                let found = space.find(Address(address)).map(|found| match found {
                    (&RegionContent::Code(file), offset) => (file, offset.0),
                    _ => unreachable!(),
                });
                prop_assert_eq!(found, expected);
            }
            let at_once = IdleLimit { files: 0, nanoseconds: 0 };
            let mut child = space.fork(&mut cache);
            space.clear(&mut cache);
            cache.close_idle(at_once, 0);
            let mapped: std::collections::HashSet<_> = model.iter().flatten().map(|it| it.0).collect();
            prop_assert_eq!(cache.open_files(), mapped.len());
            child.clear(&mut cache);
            cache.close_idle(at_once, 0);
            prop_assert_eq!(cache.open_files(), 0);
        }
    }
}
