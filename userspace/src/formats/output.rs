//! Where an export goes: a file, whose links and mode are kept, or standard output.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::sys::atomic_file::AtomicFile;

/// Has `fill` write the file at `path`, or standard output for `-`.
pub fn write_file<T>(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let buffered = |out: &mut dyn Write| {
        let mut out = BufWriter::with_capacity(1 << 16, out);
        let result = fill(&mut out)?;
        out.flush()?;
        Ok(result)
    };
    let write = || -> Result<T> {
        if path == Path::new("-") || path == Path::new("/dev/stdout") {
            return buffered(&mut io::stdout().lock());
        }
        let mode = fs::metadata(path).map_or(0o666, |file| file.permissions().mode() & 0o777);
        let target = fs::canonicalize(path);
        let mut draft = AtomicFile::create(target.as_deref().unwrap_or(path), mode)?;
        let result = buffered(&mut draft.file)?;
        draft.commit()?;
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
