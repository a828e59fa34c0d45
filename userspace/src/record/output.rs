//! The file that a capture goes to. What was at its path stays until recording has really begun.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

use crate::capture::Writer;
use crate::profile::Profile;

pub struct Output {
    pub file: File,
    path: PathBuf,
    /// Absent for a pipe or a device, which is written to and not replaced.
    draft: Option<TempPath>,
}

/// The user and group that ran sudo.
pub fn sudo_caller() -> Option<(u32, u32)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    id("SUDO_UID")
        .zip(id("SUDO_GID"))
        .filter(|_| nix::unistd::geteuid().is_root())
}

impl Output {
    /// Makes a file of mode 0600 beside `path`, since a capture tells much about a machine.
    pub fn create(path: &Path) -> Result<Self> {
        let create = || {
            let existing = fs::metadata(path).ok();
            ensure!(
                !existing.as_ref().is_some_and(|it| it.is_dir()),
                "it is a folder: name a file with -o"
            );
            if existing.is_some_and(|it| !it.is_file()) {
                return Ok((File::options().write(true).open(path)?, None));
            }
            let absolute = std::path::absolute(path)?;
            let folder = absolute.parent().unwrap_or(Path::new("/"));
            let draft = tempfile::Builder::new()
                .prefix(".sysprof-rs")
                .tempfile_in(folder);
            // The error would name the draft, which the user has never heard of.
            let draft = draft.map_err(|error| io::Error::from(error.kind()));
            let advice = || {
                format!(
                    "cannot create a file in {}; -o names another place",
                    folder.display()
                )
            };
            let (file, draft) = draft.with_context(advice)?.into_parts();
            if let Some((user, group)) = sudo_caller() {
                // Some filesystems have no owners.
                let _ = fchown(&file, Some(user), Some(group));
            }
            Ok((file, Some(draft)))
        };
        let (file, draft) = create().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self {
            file,
            path: path.into(),
            draft,
        })
    }

    /// Puts the file in its place.
    pub fn commit(self) -> Result<()> {
        let outcome = self.draft.map_or(Ok(()), |draft| draft.persist(&self.path));
        (outcome.map_err(|failure| failure.error))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Writes a whole profile, and puts the file in its place.
    pub fn save(self, profile: &Profile) -> Result<()> {
        let outcome = Writer::save(BufWriter::new(&self.file), profile);
        outcome.with_context(|| format!("cannot write {}", self.path.display()))?;
        self.commit()
    }
}
