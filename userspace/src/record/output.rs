//! The file that a capture goes to. What was at its path stays until recording has really begun.

use std::fs::File;
use std::io::BufWriter;
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::profile::Profile;
use crate::profile::capture::Writer;
use crate::sys::atomic_file::AtomicFile;

pub struct Output {
    draft: AtomicFile,
    path: PathBuf,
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
        let draft = AtomicFile::create(path, 0o600).with_context(|| cannot_write(path))?;
        if let Some((user, group)) = sudo_caller().filter(|_| draft.is_new()) {
            // Some filesystems have no owners.
            let _ = fchown(&draft.file, Some(user), Some(group));
        }
        let path = path.into();
        Ok(Self { draft, path })
    }

    pub fn file(&self) -> &File {
        &self.draft.file
    }

    /// Puts the file in its place.
    pub fn commit(self) -> Result<()> {
        (self.draft.commit()).with_context(|| cannot_write(&self.path))
    }

    /// Writes a whole profile, and puts the file in its place.
    pub fn save(self, profile: &Profile) -> Result<()> {
        let outcome = Writer::save(BufWriter::new(self.file()), profile);
        outcome.with_context(|| cannot_write(&self.path))?;
        self.commit()
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
