//! Opens and atomically replaces output files, for both captures and exports.
//!
//! A regular file is written to a temporary file (`O_TMPFILE` where supported) and renamed when
//! complete, so a failure preserves the old contents. Symlinks are followed, not replaced. Pipes,
//! devices and open fds such as `/dev/stdout` are written to directly.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::statfs::{PROC_SUPER_MAGIC, statfs};
use nix::unistd::linkat;
use tempfile::{NamedTempFile, TempPath};

const TEMP_PREFIX: &str = ".sysprof-rs-draft-";
/// The kernel's limit on a chain of symlinks.
const MAX_LINKS: usize = 40;
/// Timeout for a stalled pipe write, once the flag of [`Output::time_out_stalls_when`] is set.
const STALL_MILLISECONDS: u16 = 3000;

pub fn is_temp_file(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().starts_with(TEMP_PREFIX.as_bytes())
}

static LAST_TEMP_FILE: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Removes [`LAST_TEMP_FILE`] and calls `exit`, holding the lock so that no other can be created.
pub fn clean_up_and_exit(exit: impl FnOnce()) {
    let temp = LAST_TEMP_FILE.lock();
    if let Ok(Some(path)) = temp.as_deref() {
        let _ = fs::remove_file(path);
    }
    exit();
}

#[derive(Clone, Copy)]
pub enum Access {
    /// Owner only, because a capture reveals much about a machine.
    Private,
    /// The mode of the replaced file, or else the umask's default.
    Default,
}

pub struct Output {
    path: PathBuf,
    writer: OutputFile,
    /// For a regular file: the temporary file's path, if it has one, and the destination.
    temp: Option<(Option<TempPath>, PathBuf)>,
}

pub struct OutputFile {
    file: File,
    /// For a pipe: a flag that is set once the user has asked the program to exit.
    stop_flag: Option<Arc<AtomicBool>>,
}

impl Output {
    /// Opens `path`, where `-` is stdout. For a FIFO, this blocks until the read end is opened.
    pub fn create(path: &Path, access: Access) -> Result<Self> {
        Self::open(path, access, 0).with_context(|| cannot_write(path))
    }

    /// Like [`Self::create`], but fails if a FIFO's read end is not open.
    pub fn create_without_waiting(path: &Path, access: Access) -> Result<Self> {
        let output = Self::open(path, access, libc::O_NONBLOCK);
        output.with_context(|| cannot_write(path))
    }

    fn open(path: &Path, access: Access, flags: i32) -> Result<Self> {
        let output = |file, temp| Self {
            path: path.into(),
            writer: OutputFile {
                file,
                stop_flag: None,
            },
            temp,
        };
        if path == Path::new("-") {
            return Ok(output(duplicate(io::stdout())?, None));
        }
        let existing = match fs::metadata(path) {
            Ok(metadata) => Some(metadata),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let is_dir = existing.as_ref().is_some_and(|it| it.is_dir());
        ensure!(!is_dir, "it is a directory: name a file");
        let Some(target) = follow_links(path)? else {
            return Ok(output(open_descriptor(path, flags)?, None));
        };
        if existing.as_ref().is_some_and(|it| !it.is_file()) {
            return Ok(output(open_in_place(path, flags)?, None));
        }
        let mode = match access {
            Access::Private => 0o600,
            Access::Default => existing.map_or(0o666, |it| it.permissions().mode() & 0o777),
        };
        let (file, temp) = create_temp_file(&target, mode)?;
        Ok(output(file, Some((temp, target))))
    }

    /// Returns the regular file that [`Self::commit`] replaces or creates, with symlinks resolved.
    pub fn target(&self) -> Option<&Path> {
        self.temp.as_ref().map(|(_, target)| target.as_path())
    }

    pub fn is_pipe(&self) -> bool {
        let metadata = self.writer.file.metadata();
        metadata.is_ok_and(|it| it.file_type().is_fifo())
    }

    /// Makes writes to a stalled pipe time out once `flag` is set.
    pub fn time_out_stalls_when(&mut self, flag: &Arc<AtomicBool>) {
        self.writer.stop_flag = self.is_pipe().then(|| flag.clone());
    }

    /// Returns a second handle, for an output that keeps growing after [`Self::commit`].
    pub fn file(&self) -> io::Result<OutputFile> {
        Ok(OutputFile {
            file: self.writer.file.try_clone()?,
            stop_flag: self.writer.stop_flag.clone(),
        })
    }

    pub fn write<T>(&mut self, fill: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
        let mut out = BufWriter::with_capacity(1 << 16, &mut self.writer);
        let result = fill(&mut out).and_then(|value| Ok(out.flush().map(|()| value)?));
        // Dropping the `BufWriter` would retry a failed write.
        drop(out.into_parts());
        result.with_context(|| cannot_write(&self.path))
    }

    pub fn write_and_commit<T>(
        mut self,
        fill: impl FnOnce(&mut dyn Write) -> Result<T>,
    ) -> Result<T> {
        let value = self.write(fill)?;
        self.commit()?;
        Ok(value)
    }

    pub fn sync(&self) -> Result<()> {
        (self.writer.file.sync_data()).with_context(|| cannot_write(&self.path))
    }

    /// Gives the temporary file, if there is one, the destination's path.
    pub fn commit(self) -> Result<()> {
        let Some((temp, target)) = self.temp else {
            return Ok(());
        };
        // `linkat` cannot replace a file, so link to a temporary name and then rename.
        let open_file = format!("/proc/self/fd/{}", self.writer.file.as_raw_fd());
        let follow = AtFlags::AT_SYMLINK_FOLLOW;
        let link = |path: &Path| Ok(linkat(AT_FDCWD, &*open_file, AT_FDCWD, path, follow)?);
        let temp = temp.map_or_else(|| Ok(make_temp_name(&target, link)?.into_temp_path()), Ok);
        let outcome = temp.and_then(|it| it.persist(target).map_err(|failure| failure.error));
        outcome.with_context(|| cannot_write(&self.path))
    }
}

pub fn write_file<T>(
    path: &Path,
    access: Access,
    fill: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<T> {
    Output::create(path, access)?.write_and_commit(fill)
}

impl From<OutputFile> for File {
    fn from(output: OutputFile) -> Self {
        output.file
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(stop_flag) = &self.stop_flag else {
            return self.file.write(bytes);
        };
        loop {
            let is_last_try = stop_flag.load(Relaxed);
            let mut fds = [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)];
            match poll(&mut fds, STALL_MILLISECONDS) {
                Ok(0) if is_last_try => return Err(io::Error::other("the pipe has stalled")),
                Ok(0) | Err(Errno::EINTR) => {}
                // A pipe that polls as writable accepts `PIPE_BUF` bytes without blocking.
                Ok(_) => return self.file.write(&bytes[..bytes.len().min(libc::PIPE_BUF)]),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Resolves symlinks in the last component of `path`. The result need not exist. Returns `None` for
/// a link in `/proc`, which refers to an open file rather than to a path.
fn follow_links(path: &Path) -> Result<Option<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..=MAX_LINKS {
        let (Ok(link), Some(dir)) = (fs::read_link(&path), path.parent()) else {
            return Ok(Some(path));
        };
        if statfs(dir).is_ok_and(|it| it.filesystem_type() == PROC_SUPER_MAGIC) {
            return Ok(None);
        }
        ensure!(
            may_follow(&path, dir)?,
            "{} is another user's link in a shared directory: name another file",
            path.display()
        );
        path = dir.join(link);
    }
    bail!("it leads through too many symbolic links")
}

/// Applies the rule of `fs.protected_symlinks`, which `readlink` does not enforce.
fn may_follow(link: &Path, dir: &Path) -> io::Result<bool> {
    const SHARED: u32 = libc::S_ISVTX | libc::S_IWOTH;
    let (link, dir) = (fs::symlink_metadata(link)?, fs::metadata(dir)?);
    let trusted = [dir.uid(), nix::unistd::geteuid().as_raw()];
    Ok(dir.mode() & SHARED != SHARED || trusted.contains(&link.uid()))
}

fn duplicate(descriptor: impl AsFd) -> io::Result<File> {
    descriptor.as_fd().try_clone_to_owned().map(File::from)
}

/// Opens a `/proc` fd link. Stdout and stderr are duplicated instead, which keeps their offset and
/// works even if they cannot be reopened.
fn open_descriptor(path: &Path, flags: i32) -> Result<File> {
    let wanted = fs::metadata(path)?;
    let is_wanted = |file: &File| file.metadata().is_ok_and(|it| is_same_file(&it, &wanted));
    let std_streams = [duplicate(io::stdout()), duplicate(io::stderr())];
    match std_streams.into_iter().flatten().find(is_wanted) {
        Some(file) => Ok(file),
        None => open_in_place(path, flags),
    }
}

fn open_in_place(path: &Path, flags: i32) -> Result<File> {
    let mut options = File::options();
    // `fs.protected_fifos` rejects another user's FIFO in `/tmp` only with `O_CREAT`.
    options.append(true).create(true).mode(0o600);
    let file = match options.custom_flags(flags).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) => bail!("nobody is reading it"),
        file => file?,
    };
    // Clear `O_NONBLOCK`, which was meant only for the `open`.
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(file)
}

fn parent_dir(target: &Path) -> &Path {
    target.parent().unwrap_or(Path::new("/"))
}

/// Calls `make` to create a file with an unused name in the directory of `target`.
fn make_temp_name<T>(
    target: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    let mut last = LAST_TEMP_FILE.lock().expect("the lock is not poisoned");
    // `tempfile_in` would put the temporary name in its errors, which means nothing to the user.
    let temp = (tempfile::Builder::new().prefix(TEMP_PREFIX)).make_in(parent_dir(target), make)?;
    *last = Some(temp.path().into());
    Ok(temp)
}

/// Creates a temporary file in the directory of `target`, with `mode` less the umask.
fn create_temp_file(target: &Path, mode: u32) -> Result<(File, Option<TempPath>)> {
    let dir = parent_dir(target);
    let mut options = File::options();
    options.read(true).write(true).mode(mode);
    // Linking an `O_TMPFILE` file later requires `/proc`.
    let unnamed = options.clone().custom_flags(libc::O_TMPFILE).open(dir);
    let (file, temp) = match unnamed.ok().filter(|_| Path::new("/proc/self/fd").exists()) {
        Some(file) => (file, None),
        None => {
            let temp = make_temp_name(target, |path| options.create_new(true).open(path));
            let temp = temp.with_context(|| format!("cannot create a file in {}", dir.display()));
            let (file, name) = temp?.into_parts();
            (file, Some(name))
        }
    };
    if let Some((user, group)) = sudo_caller() {
        // Some filesystems do not support ownership.
        let _ = fchown(&file, Some(user), Some(group));
    }
    Ok((file, temp))
}

pub fn is_same_file(a: &fs::Metadata, b: &fs::Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

/// Returns whether a file is owned by this user or by the user who ran sudo.
pub fn is_owned_by_user(path: &Path) -> bool {
    let users = [
        Some(nix::unistd::geteuid().as_raw()),
        sudo_caller().map(|(user, _)| user),
    ];
    fs::metadata(path).is_ok_and(|it| users.contains(&Some(it.uid())))
}

fn sudo_caller() -> Option<(u32, u32)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    let caller = id("SUDO_UID").zip(id("SUDO_GID"));
    caller.filter(|_| nix::unistd::geteuid().is_root())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn write(path: &Path, text: &str) -> Result<()> {
        write_file(path, Access::Default, |out| Ok(write!(out, "{text}")?))
    }

    #[test]
    fn a_failed_write_leaves_only_the_old_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("out");
        fs::write(&path, "old").unwrap();
        let outcome: Result<()> = write_file(&path, Access::Default, |out| {
            out.write_all(&[0; 1 << 17])?;
            bail!("disk full")
        });
        assert!(outcome.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn symlinks_are_followed_not_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name| dir.path().join(name);
        symlink("second", path("first")).unwrap();
        symlink("target", path("second")).unwrap();
        for text in ["made", "replaced"] {
            write(&path("first"), text).unwrap();
            assert_eq!(fs::read_to_string(path("target")).unwrap(), text);
            assert!(path("first").is_symlink() && path("second").is_symlink());
        }
        symlink("loop", path("loop")).unwrap();
        assert!(write(&path("loop"), "").is_err());
    }

    #[test]
    fn a_link_to_an_open_fd_appends() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name| dir.path().join(name);
        let mut file = File::create(path("file")).unwrap();
        file.write_all(b"before ").unwrap();
        symlink(format!("/proc/self/fd/{}", file.as_raw_fd()), path("link")).unwrap();
        write(&path("link"), "after").unwrap();
        assert_eq!(fs::read_to_string(path("file")).unwrap(), "before after");
        assert!(path("link").is_symlink());
    }
}
