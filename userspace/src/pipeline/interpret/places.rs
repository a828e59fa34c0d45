//! Turns addresses into the profile's locations, and remembers the answers.

use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::address::{Address, FileOffset};
use crate::code::image::{FrameTable, Image, JitMap, Row, RowScratch};
use crate::code::symbols::Origin;
use crate::code::unwind::{Code, Rule, Site};
use crate::pipeline::event::Backing;
use crate::pipeline::tracker::AddressSpace;
use crate::profile::{Builder, File, FileId, FileKind, LocationId};

/// The slots for sites that were seen lately. One that has lost its slot costs a few lookups.
const RECENT: usize = 1 << 14;

/// By a hash of the address: the version of a process, an address in it, and its site.
struct Recent(Box<[(u64, Address, Site); RECENT]>);

impl Default for Recent {
    fn default() -> Self {
        let site = Site {
            location: LocationId(0),
            rule: Rule::FramePointer,
        };
        let slots = vec![(0, Address(0), site); RECENT].try_into();
        Self(slots.unwrap_or_else(|_| unreachable!("the length is right")))
    }
}

impl Recent {
    #[inline]
    fn place(version: u64, address: Address) -> usize {
        // The version keeps processes that share their addresses from sharing their slots.
        let hash = (address.0 as u32 ^ (version as u32).swap_bytes()).wrapping_mul(0x9e37_79b1);
        (hash >> (u32::BITS - RECENT.ilog2())) as usize
    }
}

/// A file of code that samples have been in.
struct Known {
    file: FileId,
    origin: Origin,
    sites: FxHashMap<FileOffset, Site>,
    /// The numbers of its rows in [`Places::rows`].
    rows: Vec<u32>,
}

#[derive(Default)]
pub struct Places {
    pub builder: Builder,
    /// Whether sites need their unwind rules.
    pub unwinds: bool,
    /// By the address of the image or map, which the entry keeps from being reused.
    known: FxHashMap<usize, Known>,
    rows: FxHashMap<u32, (Arc<Image>, Row)>,
    last_row: u32,
    recent: Recent,
    labels: FxHashMap<&'static str, LocationId>,
    context: RowScratch,
}

impl Places {
    /// The location of a remark, such as `[truncated]`.
    pub fn label(&mut self, text: &'static str) -> LocationId {
        *self.labels.entry(text).or_insert_with(|| {
            let file = self.builder.file(File::new(FileKind::Label, text));
            self.builder.location(file, 0)
        })
    }

    /// The location of a part of a file that was read.
    pub fn data(&mut self, path: &Path, offset: u64) -> LocationId {
        let file = File::new(FileKind::Data, path.as_os_str().as_encoded_bytes());
        let file = self.builder.file(file);
        self.builder.location(file, offset)
    }

    /// Where to read names from, for each file that is held open.
    pub fn origins(&self) -> impl Iterator<Item = (FileId, Origin)> {
        (self.known.values()).map(|known| (known.file, known.origin.clone()))
    }

    /// The files that no process has mapped any more.
    pub fn unmapped(&self) -> impl Iterator<Item = (FileId, Origin)> {
        let unmapped = self.known.values().filter(|known| known.is_unmapped());
        unmapped.map(|known| (known.file, known.origin.clone()))
    }

    /// Closes the files that [`Self::unmapped`] gives.
    pub fn close_unmapped(&mut self) {
        self.known.retain(|_, known| {
            let keep = !known.is_unmapped();
            if !keep {
                known
                    .rows
                    .iter()
                    .for_each(|row| drop(self.rows.remove(row)));
            }
            keep
        });
    }

    /// Goes on with another builder, in which `renumbered` finds the files that it kept.
    pub fn replace_builder(
        &mut self,
        builder: Builder,
        renumbered: impl Fn(FileId) -> Option<FileId>,
    ) {
        self.builder = builder;
        self.recent = Recent::default();
        self.labels.clear();
        self.rows.clear();
        self.known.retain(|_, known| {
            (known.sites, known.rows) = Default::default();
            renumbered(known.file)
                .map(|file| known.file = file)
                .is_some()
        });
    }

    fn in_image(&mut self, image: &Arc<Image>, offset: FileOffset) -> Site {
        let known = self.known.entry(Arc::as_ptr(image) as usize);
        let known = known.or_insert_with(|| {
            Known::new(
                self.builder.file(image.describe()),
                Origin::Image(image.clone()),
            )
        });
        if let Some(&site) = known.sites.get(&offset) {
            return site;
        }
        let segments = &self.builder.profile.files[known.file].segments;
        let rule = match offset.to_elf(segments).filter(|_| self.unwinds) {
            Some(address) => Rule::find(image, address, &mut self.context, |row| {
                self.last_row = self.last_row.wrapping_add(1);
                self.rows.insert(self.last_row, (image.clone(), row));
                known.rows.push(self.last_row);
                self.last_row
            }),
            None => Rule::FramePointer,
        };
        let location = self.builder.location(known.file, offset.0);
        *known.sites.entry(offset).or_insert(Site { location, rule })
    }

    fn in_generated(&mut self, map: &Arc<JitMap>, address: Address) -> Site {
        let known = self.known.entry(Arc::as_ptr(map) as usize);
        let known = known.or_insert_with(|| {
            Known::new(self.builder.file(map.describe()), Origin::Jit(map.clone()))
        });
        Site {
            location: self.builder.location(known.file, address.0),
            rule: Rule::FramePointer,
        }
    }
}

impl Known {
    fn new(file: FileId, origin: Origin) -> Self {
        Self {
            file,
            origin,
            sites: FxHashMap::default(),
            rows: Vec::new(),
        }
    }

    fn is_unmapped(&self) -> bool {
        match &self.origin {
            Origin::Image(image) => Arc::strong_count(image) == 1 + self.rows.len(),
            Origin::Jit(map) => Arc::strong_count(map) == 1,
        }
    }
}

/// The code of one process at one moment.
pub struct ProcessCode<'a> {
    pub places: &'a mut Places,
    pub space: &'a AddressSpace,
    /// The tracker's version of the process.
    pub version: u64,
}

impl ProcessCode<'_> {
    /// Gives `out` the locations of the calls in a chain, as far as its addresses are of code.
    #[inline(never)]
    pub fn calls(&mut self, chain: &[u64], out: &mut Vec<u64>) {
        out.clear();
        out.extend_from_slice(chain);
        let mut done = 0;
        while done < out.len() {
            let known_site = self.known_sites();
            for place in &mut out[done..] {
                let Some(site) = known_site(Address::of_call(*place)) else {
                    break;
                };
                (*place, done) = (site.location.0.into(), done + 1);
            }
            drop(known_site);
            let missed = chain
                .get(done)
                .map(|&to| self.new_site(Address::of_call(to)));
            if let Some(None) = missed {
                out.truncate(done);
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn new_site(&mut self, address: Address) -> Option<Site> {
        let site = match self.space.find(address)? {
            (Backing::Image(image), offset) => self.places.in_image(image, offset),
            (Backing::Generated(map), _) => self.places.in_generated(map, address),
            (Backing::Data(_) | Backing::Anonymous, _) => return None,
        };
        self.places.recent.0[Recent::place(self.version, address)] = (self.version, address, site);
        Some(site)
    }
}

impl Code for ProcessCode<'_> {
    #[inline(always)]
    fn site(&mut self, address: Address) -> Option<Site> {
        let known = self.known_sites()(address).copied();
        known.or_else(|| self.new_site(address))
    }

    #[inline(always)]
    fn known_sites<'a>(&'a self) -> impl Fn(Address) -> Option<&'a Site> {
        let (version, slots) = (self.version, &*self.places.recent.0);
        move |address| {
            let (its_version, known, site) = &slots[Recent::place(version, address)];
            (*known == address && *its_version == version).then_some(site)
        }
    }

    fn row(&self, number: u32) -> Option<(&FrameTable, &Row)> {
        let (image, row) = self.places.rows.get(&number)?;
        Some((image.frames()?, row))
    }
}
