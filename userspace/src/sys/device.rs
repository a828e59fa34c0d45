//! The module's device: its ioctls, and its mappings as words of shared memory.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use sysprof_abi::{self as abi, SysprofConfig};

pub const PATH: &str = "/dev/sysprof-trace";
/// How long udev may take to make the device's node.
const NODE_WAIT: Duration = Duration::from_millis(500);

/// Whether this error from `open` means that the module is not loaded.
pub fn is_missing(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO)
    )
}

/// The cause and the remedy of an error from opening `path`, if it is one of the usual two.
pub fn refusal(path: &Path, error: &io::Error) -> Option<String> {
    let path = path.display();
    match error.kind() {
        _ if is_missing(error) => Some(format!(
            "the module is not loaded: there is no {path}. Load it with `make insert-module`"
        )),
        io::ErrorKind::PermissionDenied => Some(format!(
            "no permission to open {path}: run as root, or with CAP_PERFMON and access to that file"
        )),
        _ => None,
    }
}

/// Whether `modprobe`, with these options, succeeds for the module.
pub fn modprobe(options: &[&str]) -> bool {
    let run = |program| {
        let mut command = Command::new(program);
        command.args(options).args(["-q", "sysprof-module"]);
        command.stdin(Stdio::null()).stderr(Stdio::null()).status()
    };
    run("modprobe")
        .or_else(|_| run("/sbin/modprobe"))
        .is_ok_and(|status| status.success())
}

/// An open `/dev/sysprof-trace`: a session.
pub struct Device(File);

impl Device {
    /// Begins a classic session.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// Opens `/dev/sysprof-trace`, loading the module first if it is installed.
    pub fn load_and_open() -> io::Result<Self> {
        let mut outcome = Self::open(PATH);
        if outcome.as_ref().is_err_and(is_missing) && modprobe(&[]) {
            let start = Instant::now();
            outcome = Self::open(PATH);
            while outcome.as_ref().is_err_and(is_missing) && start.elapsed() < NODE_WAIT {
                std::thread::sleep(Duration::from_millis(10));
                outcome = Self::open(PATH);
            }
        }
        outcome
    }

    /// Configures the session. The size, version and arrays of `config` are filled in here.
    pub fn configure(
        &self,
        config: &mut SysprofConfig,
        threads: &[u32],
        cpu_mask: &[u8],
    ) -> io::Result<()> {
        let length = |length| u32::try_from(length).map_err(|_| io::ErrorKind::InvalidInput);
        (config.size, config.version) = (size_of_val(config) as u32, abi::ABI_VERSION);
        (config.threads, config.n_threads) = (threads.as_ptr() as u64, length(threads.len())?);
        (config.cpu_mask, config.cpu_mask_bytes) =
            (cpu_mask.as_ptr() as u64, length(cpu_mask.len())?);
        // SAFETY: The module writes only to the structure, whose size it is told, and reads only
        // that and the two arrays.
        let status = unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                abi::IOCTL_CONFIGURE as _,
                &raw mut *config,
            )
        };
        Ok(nix::Error::result(status).map(drop)?)
    }

    /// Starts a configured session.
    pub fn start(&self) -> io::Result<()> {
        self.command(abi::IOCTL_START)
    }

    /// Stops a configured session; its counts are then final.
    pub fn stop(&self) -> io::Result<()> {
        self.command(abi::IOCTL_STOP)
    }

    fn command(&self, number: u32) -> io::Result<()> {
        // SAFETY: These ioctls take no argument.
        let status = unsafe { libc::ioctl(self.0.as_raw_fd(), number as _, 0) };
        Ok(nix::Error::result(status).map(drop)?)
    }

    /// Makes `poll` wait for news from now on.
    pub fn mark_seen(&self) -> io::Result<()> {
        (&self.0).read(&mut [0]).map(drop)
    }

    /// `offset` is a multiple of the page size.
    pub fn map(&self, offset: u64, bytes: usize) -> io::Result<Mapping> {
        if !offset.is_multiple_of(super::page_size() as u64) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        MmapOptions::new()
            .offset(offset)
            .len(bytes)
            .map_raw_read_only(&self.0)
            .map(Mapping)
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Read-only memory that the module writes to. It keeps the session alive.
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Takes now the page faults that reading would take one by one, while samples come.
    pub(crate) fn populate(&self) {
        // A kernel that cannot do so only leaves them for later.
        let _ = self.0.advise(memmap2::Advice::PopulateRead);
    }

    /// Only relaxed loads are possible on these; a store ends the process.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: The mapping is page-aligned and lives as long as `self`, any bytes are a valid
        // atomic, and the module writes whole words.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}

/// Appends a copy of words of a [`Mapping`]. If the module is rewriting them the copy is torn, which
/// the ring's protocol tells afterwards.
#[inline]
pub fn append_words(to: &mut Vec<u64>, from: &[AtomicU64]) {
    // The compiler takes a `memcpy` that it knows of for one from memory that stands still.
    let copy = std::hint::black_box(libc::memcpy as unsafe extern "C" fn(_, _, _) -> _);
    to.reserve(from.len());
    let (old, end) = (to.len(), to.spare_capacity_mut().as_mut_ptr());
    // SAFETY: There is room for `from`, which is readable and no part of `to`. libc only loads from
    // it, and whatever bytes it finds are valid words.
    unsafe {
        copy(end.cast(), from.as_ptr().cast(), size_of_val(from));
        to.set_len(old + from.len());
    }
}
