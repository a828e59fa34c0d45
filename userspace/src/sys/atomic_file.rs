//! A file that takes its place only when told to, so that a failure leaves what was there before.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

pub struct AtomicFile {
    pub file: File,
    /// Where it is, and where it is to go. A pipe or a device is written to and not replaced.
    places: Option<(TempPath, PathBuf)>,
}

impl AtomicFile {
    /// Makes a file beside `path`, with what the umask leaves of `mode`.
    pub fn create(path: &Path, mode: u32) -> Result<Self> {
        if let Ok(existing) = fs::metadata(path)
            && !existing.is_file()
        {
            ensure!(!existing.is_dir(), "it is a folder: name a file");
            let file = File::options().write(true).open(path)?;
            return Ok(Self { file, places: None });
        }
        let target = std::path::absolute(path)?;
        let folder = target.parent().unwrap_or(Path::new("/"));
        let (file, draft) = tempfile::Builder::new()
            .prefix(".sysprof-rs")
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(folder)
            // The error would name the draft, which the user has never heard of.
            .map_err(|error| io::Error::from(error.kind()))
            .with_context(|| {
                let folder = folder.display();
                format!("cannot create a file in {folder}; name another place")
            })?
            .into_parts();
        let places = Some((draft, target));
        Ok(Self { file, places })
    }

    /// Whether the file was made by [`Self::create`].
    pub fn is_new(&self) -> bool {
        self.places.is_some()
    }

    /// Puts the file in its place.
    pub fn commit(self) -> io::Result<()> {
        let Some((draft, target)) = self.places else {
            return Ok(());
        };
        draft.persist(target).map_err(|failure| failure.error)
    }
}
