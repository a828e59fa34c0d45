//! Options shared by all importers, and detection of binaries rebuilt since the recording.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::limits::Budget;
use crate::code::symbols::SearchOptions;
use crate::profile::{Detail, FileKind, FileStamp, Info, Profile};

/// Coarsest mtime granularity among filesystems, in seconds.
const MTIME_RESOLUTION: u64 = 2;

pub const DAMAGED_SAMPLES: &str = "Some of its samples are damaged, and were left out.";
const NO_BUILD_IDS: &str = "The recording has no build ids, so symbols come from the files at its \
    paths, unless those are newer than the recording.";

#[derive(Clone)]
pub struct ImportOptions {
    pub detail: Detail,
    pub search: SearchOptions,
    pub budget: Budget,
    /// The input's mtime in seconds since the epoch; `None` for a pipe.
    pub modified: Option<u64>,
}

impl ImportOptions {
    #[cfg(any(test, fuzzing))]
    pub fn new(detail: Detail) -> Self {
        Self {
            detail,
            search: SearchOptions::default(),
            budget: Budget::default(),
            modified: None,
        }
    }

    /// Returns whether the binary at `path` was modified after the recording. `ended` is the end of
    /// the recording in seconds since the epoch, if the input states it.
    pub fn was_rebuilt(&self, path: &Path, ended: Option<u64>) -> bool {
        let ended = ended.into_iter().chain(self.modified).min();
        let modified = fs::metadata(path).ok().map(|it| it.mtime().max(0) as u64);
        (ended.zip(modified)).is_some_and(|(ended, it)| it.saturating_sub(ended) > MTIME_RESOLUTION)
    }

    /// Prevents binaries without a build id from being symbolized against a later build.
    pub fn reject_rebuilt_programs(&self, profile: &mut Profile, ended: Option<u64>) {
        let unresolved = profile.locations.iter().filter(|it| it.frames.is_empty());
        let mut files: Vec<_> = unresolved.map(|location| location.file).collect();
        files.sort_unstable();
        files.dedup();
        files.retain(|&id| profile.files[id].build_id().is_empty());
        for id in files {
            note_missing_build_ids(&mut profile.info);
            let file = &mut profile.files[id];
            if self.was_rebuilt(&file.path, ended)
                && let FileKind::Elf { stamp, .. } = &mut file.kind
            {
                // No binary has size 0, so the symbolizer reports this one as changed.
                *stamp = Some(FileStamp {
                    size: 0,
                    modified: 1,
                });
            }
        }
    }
}

pub fn note_missing_build_ids(info: &mut Info) {
    info.note(NO_BUILD_IDS);
}
