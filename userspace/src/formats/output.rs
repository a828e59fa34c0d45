//! Writes a file so that a failure leaves what was there before.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

/// Has `fill` write the file at `path`, or standard output for `-`.
pub fn write_file<T>(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let buffered = |out: &mut dyn Write| {
        let mut out = BufWriter::with_capacity(1 << 16, out);
        let result = fill(&mut out)?;
        out.flush()?;
        Ok(result)
    };
    let write = || -> Result<T> {
        let existing = fs::metadata(path).ok();
        if path == Path::new("-") || path == Path::new("/dev/stdout") {
            return buffered(&mut io::stdout().lock());
        }
        // A pipe or a device is written to, not replaced.
        if existing.as_ref().is_some_and(|file| !file.is_file()) {
            return buffered(&mut File::options().write(true).open(path)?);
        }
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = target.parent().unwrap_or(Path::new("/"));
        let mode = existing.map_or(0o666, |file| file.permissions().mode() & 0o777);
        let mut draft = tempfile::Builder::new()
            .prefix(".sysprof-rs")
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(folder)
            // The error would name the draft, which the user has never heard of.
            .map_err(|error| io::Error::from(error.kind()))
            .with_context(|| format!("cannot create a file in {}", folder.display()))?;
        let result = buffered(draft.as_file_mut())?;
        draft.persist(&target).map_err(|failure| failure.error)?;
        Ok(result)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_half_way_leaves_the_old_file_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        fs::write(&path, "old").unwrap();
        let outcome: Result<()> = write_file(&path, |out| {
            out.write_all(&[0; 1 << 17])?;
            anyhow::bail!("disk full")
        });
        assert!(outcome.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
