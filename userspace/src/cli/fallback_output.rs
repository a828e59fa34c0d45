//! Saves a recording to another path if its output fails (full disk, deleted file, closed pipe).

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, anyhow};

use crate::profile::{Detail, Name, Profile, capture};
use crate::sys::output::{Access, Output, is_same_file};
use crate::sys::stderr;

/// Turns `a.svg` into `a.INFIX.svg`.
pub fn with_infix(path: &Path, infix: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{infix}."));
    name.push(path.extension().unwrap_or("sysprof".as_ref()));
    path.with_file_name(name)
}

/// Returns the first of `a.1.svg`, `a.2.svg`, ... that does not exist.
pub fn unused_name(path: &Path) -> PathBuf {
    let mut names = (1..).map(|number: u64| with_infix(path, &number.to_string()));
    let name = names.find(|name| name.symlink_metadata().is_err());
    name.expect("the range is unbounded")
}

/// Creates a private file, writes it with `fill` and returns it still open.
fn write_new(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<File> {
    let mut output = Output::create(path, Access::Private)?;
    output.write(fill)?;
    let file = output.file()?.into();
    output.commit()?;
    Ok(file)
}

/// Writes a new file named after `name` in the first writable fallback directory. Prints its path
/// and `cause` (why the requested output failed), even with `--quiet`.
pub fn write_fallback(
    name: &Path,
    cause: &anyhow::Error,
    mut fill: impl FnMut(&mut dyn Write) -> Result<()>,
) -> Option<(PathBuf, File)> {
    let dirs = [PathBuf::new(), std::env::temp_dir(), "/var/tmp".into()];
    let mut dirs = (dirs.into_iter().chain(std::env::home_dir())).chain(["/dev/shm".into()]);
    let (path, file) = dirs.find_map(|dir| {
        let path = unused_name(&dir.join(name));
        Some((path.clone(), write_new(&path, &mut fill).ok()?))
    })?;
    stderr::print(Name::new(format!(
        "{cause:#}; writing {} instead",
        path.display()
    )));
    Some((path, file))
}

/// A capture being streamed to a regular file. If a write fails, it continues in a copy elsewhere.
#[derive(Clone)]
pub struct MovableCapture(Arc<Mutex<State>>);

struct State {
    file: File,
    length: u64,
    /// The file's expected path. `None` until recording starts.
    path: Option<PathBuf>,
    has_moved: Arc<AtomicBool>,
}

impl MovableCapture {
    pub fn new(file: File, has_moved: Arc<AtomicBool>) -> Self {
        let state = State {
            file,
            length: 0,
            path: None,
            has_moved,
        };
        Self(Arc::new(state.into()))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no writer has panicked")
    }

    pub fn set_path(&self, path: PathBuf) {
        self.state().path = Some(path);
    }

    /// Returns the capture's path, first recreating the file if it was unlinked or replaced.
    pub fn ensure_linked(&self) -> Result<PathBuf> {
        let mut state = self.state();
        let path = state.path.clone().context("recording has not begun")?;
        if state.is_at(&path) {
            return Ok(path);
        }
        let cause = match path.symlink_metadata() {
            Ok(_) => anyhow!("{} was replaced by another file", path.display()),
            // The file was deleted, for example by `make clean`.
            Err(_) => match write_new(&path, |out| state.copy_to(out)) {
                Ok(file) => {
                    state.file = file;
                    return Ok(path);
                }
                Err(cause) => cause,
            },
        };
        state.relocate(&cause, &[]).ok_or(cause)
    }

    /// Reads back the finished capture, with sample timestamps.
    pub fn read(&self) -> Result<Profile> {
        let mut file = &self.state().file.try_clone()?;
        file.rewind()?;
        capture::read(BufReader::new(file), Detail::Timeline)
    }
}

impl State {
    fn is_at(&self, path: &Path) -> bool {
        let both = fs::metadata(path).ok().zip(self.file.metadata().ok());
        both.is_some_and(|(at_path, open)| is_same_file(&at_path, &open))
    }

    fn copy_to(&self, out: &mut dyn Write) -> Result<()> {
        (&self.file).rewind()?;
        io::copy(&mut (&self.file).take(self.length), out)?;
        Ok(())
    }

    /// Switches to a copy in a fallback directory, and appends `tail` to it.
    fn relocate(&mut self, cause: &anyhow::Error, tail: &[u8]) -> Option<PathBuf> {
        let old = self.path.clone()?;
        let (path, file) = write_fallback(old.file_name()?.as_ref(), cause, |out| {
            self.copy_to(out)?;
            Ok(out.write_all(tail)?)
        })?;
        // Delete an earlier fallback copy. The user's own file stays, as a truncated capture.
        if self.has_moved.swap(true, Relaxed) && self.is_at(&old) {
            let _ = fs::remove_file(old);
        }
        self.file = file;
        self.length += tail.len() as u64;
        self.path = Some(path.clone());
        Some(path)
    }
}

impl Write for MovableCapture {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.state();
        match state.file.write_all(bytes) {
            Ok(()) => state.length += bytes.len() as u64,
            Err(error) => {
                let path = state.path.clone().unwrap_or_default();
                let cause = anyhow!("cannot write {}: {error}", path.display());
                state.relocate(&cause, bytes).ok_or(error)?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
