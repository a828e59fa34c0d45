//! Interns frames in the profile that the assembler is building from samples.
//!
//! An instruction has two IDs: a *site* in the [`CodeCache`], which outlives the profile, and a
//! *location* in the profile. User frames, including the leaf, arrive as sites. All of this state
//! is discarded when the profile ends.

use std::path::Path;

use rustc_hash::FxHashMap;

use crate::code::address::Address;
use crate::code::cache::{ClosedFile, CodeCache, CodeFileId};
use crate::code::unwind::SiteId;
use crate::pipeline::event::GUEST_FRAME;
use crate::pipeline::unwinder::UserFrames;
use crate::profile::{
    Builder, EMPTY_STACK, File, FileId, FileKind, GUEST, KERNEL, LocationId, NO_LOCATION,
    StackCursor, StackId, SymbolStatus, TRUNCATED, UNKNOWN,
};

#[inline(always)]
fn cached_location(locations: &[LocationId], site: SiteId) -> LocationId {
    locations.get(site.index()).copied().unwrap_or(NO_LOCATION)
}

#[derive(Default)]
pub struct Stacks {
    pub builder: Builder,
    /// Indexed by [`SiteId`].
    locations: Vec<LocationId>,
    files: FxHashMap<CodeFileId, FileId>,
    kernel: Option<FileId>,
    pseudo_frames: FxHashMap<&'static str, LocationId>,
}

impl Stacks {
    pub fn new(builder: Builder) -> Self {
        Self {
            builder,
            ..Self::default()
        }
    }

    /// Interns a user stack, and moves `cursor` from the previous stack's callers to this one's.
    #[inline]
    pub fn user_stack(
        &mut self,
        cache: &CodeCache,
        cursor: &mut StackCursor,
        frames: &UserFrames<'_>,
    ) -> StackId {
        if frames.shared_depth == 0 {
            let root = if frames.is_truncated() {
                self.with_pseudo(EMPTY_STACK, TRUNCATED)
            } else {
                EMPTY_STACK
            };
            cursor.restart(root);
        } else {
            cursor.rewind(frames.shared_depth);
        }
        if !frames.callers.is_empty() {
            self.descend(cache, cursor, frames.callers);
        }
        let leaf = match frames.leaf {
            Some(site) => self.location(cache, site),
            None => self.pseudo_frame(UNKNOWN),
        };
        self.builder.stack(cursor.stack(), leaf)
    }

    #[inline(never)]
    fn descend(&mut self, cache: &CodeCache, cursor: &mut StackCursor, mut sites: &[SiteId]) {
        loop {
            let locations = &self.locations[..];
            sites = cursor.descend(&mut self.builder, sites, |site| {
                cached_location(locations, site)
            });
            let Some(&site) = sites.last() else {
                return;
            };
            self.new_location(cache, site);
        }
    }

    #[inline(always)]
    pub fn location(&mut self, cache: &CodeCache, site: SiteId) -> LocationId {
        match cached_location(&self.locations, site) {
            NO_LOCATION => self.new_location(cache, site),
            location => location,
        }
    }

    #[cold]
    fn new_location(&mut self, cache: &CodeCache, site: SiteId) -> LocationId {
        let pos = cache.offset_of(site);
        let file = self.files.entry(pos.file);
        let file = *file.or_insert_with(|| self.builder.file(cache.profile_file(pos.file).clone()));
        let location = self.builder.location(file, pos.offset);
        if site.index() >= self.locations.len() {
            self.locations.resize(2 * site.index() + 1, NO_LOCATION);
        }
        self.locations[site.index()] = location;
        location
    }

    /// Invalidates a closed file's site IDs, which the cache will reuse.
    pub fn invalidate(&mut self, closed: &ClosedFile) {
        self.files.remove(&closed.id);
        for site in &closed.sites {
            if let Some(location) = self.locations.get_mut(site.index()) {
                *location = NO_LOCATION;
            }
        }
    }

    /// Appends kernel frames (an instruction pointer, then return addresses) to a user stack. If
    /// there are none, or kernel addresses are hidden, appends one placeholder frame.
    #[inline(never)]
    pub fn with_kernel_frames(&mut self, user: StackId, kernel: &File, frames: &[u64]) -> StackId {
        if frames == [GUEST_FRAME] {
            return self.with_pseudo(user, GUEST);
        }
        let builder = &mut self.builder;
        let frames = frames.split_first();
        let Some((&ip, callers)) = frames.filter(|_| kernel.symbol_status != SymbolStatus::Hidden)
        else {
            let hidden = builder.file(File {
                symbol_status: SymbolStatus::Hidden,
                ..File::new(FileKind::Pseudo, KERNEL)
            });
            let location = builder.location(hidden, 0);
            return builder.stack(user, location);
        };
        let file = *self
            .kernel
            .get_or_insert_with(|| builder.file(kernel.clone()));
        let calls = callers.iter().rev().map(|&to| Address::of_call(to).0);
        calls.chain([ip]).fold(user, |stack, address| {
            let location = builder.location(file, address);
            builder.stack(stack, location)
        })
    }

    pub fn with_pseudo(&mut self, stack: StackId, text: &'static str) -> StackId {
        let frame = self.pseudo_frame(text);
        self.builder.stack(stack, frame)
    }

    pub fn pseudo_frame(&mut self, text: &'static str) -> LocationId {
        *self.pseudo_frames.entry(text).or_insert_with(|| {
            let file = self.builder.file(File::new(FileKind::Pseudo, text));
            self.builder.location(file, 0)
        })
    }

    /// Appends a pseudo-frame for the file and offset that a disk read or major fault accessed.
    pub fn with_file_offset(&mut self, stack: StackId, path: &Path, offset: u64) -> StackId {
        let file = File::new(FileKind::Data, path.as_os_str().as_encoded_bytes());
        let file = self.builder.file(file);
        let location = self.builder.location(file, offset);
        self.builder.stack(stack, location)
    }
}
