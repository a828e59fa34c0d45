//! What every importer is given besides the file's bytes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::limits::Budget;
use crate::code::symbols::Search;
use crate::profile::{Detail, Info, Profile, Stamp};

/// Some filesystems round a file's times to this many seconds.
const MTIME_RESOLUTION: u64 = 2;

const NO_BUILD_IDS: &str = "The recording lacks build ids, so names come from the files now at its \
    paths, unless those are newer than the recording.";

#[derive(Clone)]
pub struct Import {
    pub detail: Detail,
    pub search: Search,
    pub budget: Budget,
    /// The file's mtime in seconds since 1970. A pipe has none.
    pub modified: Option<u64>,
}

impl Import {
    /// For input of unknown size and age.
    #[cfg(any(test, fuzzing))]
    pub fn new(detail: Detail) -> Self {
        Self {
            detail,
            search: Search::default(),
            budget: Budget::default(),
            modified: None,
        }
    }

    /// Whether the program at `path` was written after the recording, and so is not what ran.
    /// `ended` is the recording's end in seconds since 1970, if the file states it.
    pub fn predates(&self, path: &Path, ended: Option<u64>) -> bool {
        let ended = ended.into_iter().chain(self.modified).min();
        let modified = fs::metadata(path).ok().map(|it| it.mtime().max(0) as u64);
        (ended.zip(modified)).is_some_and(|(ended, it)| it.saturating_sub(ended) > MTIME_RESOLUTION)
    }

    /// Keeps the addresses in programs with no build id from being named from a later build.
    pub fn reject_rebuilt_programs(&self, profile: &mut Profile, ended: Option<u64>) {
        let unnamed = profile.locations.iter().filter(|it| it.frames.is_empty());
        let mut files: Vec<_> = unnamed.map(|location| location.file).collect();
        files.sort_unstable();
        files.dedup();
        files.retain(|&id| profile.files[id].build_id.is_empty());
        for id in files {
            note_missing_build_ids(&mut profile.info);
            let file = &mut profile.files[id];
            if self.predates(&file.path, ended) {
                // No program is empty, so the symbolizer reports this one as changed.
                file.stamp = Stamp::File {
                    size: 0,
                    modified: 1,
                };
            }
        }
    }
}

pub fn note_missing_build_ids(info: &mut Info) {
    info.note(NO_BUILD_IDS);
}
