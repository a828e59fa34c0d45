//! The module's device: its ioctls, and its mappings as words of shared memory.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use sysprof_abi::python::SysprofPython;
use sysprof_abi::table::{Row, SysprofTableList, SysprofTablePage, TABLE_VDSO};
use sysprof_abi::{self as abi, SysprofConfig, SysprofExtendedConfig};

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

/// The file that a page of an unwind table is for.
#[derive(Clone, Copy)]
pub enum TableFile<'a> {
    /// A file, with its metadata from before the rows were read from it.
    Open(BorrowedFd<'a>, &'a Metadata),
    /// The vDSO of 64-bit processes.
    Vdso,
}

/// The module's number for one file's unwind table.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableId(pub u64);

fn length<T>(array: &[T]) -> io::Result<u32> {
    u32::try_from(array.len()).map_err(|_| io::ErrorKind::InvalidInput.into())
}

/// Fills in a configuration's size, version and arrays.
fn complete(
    config: &mut SysprofConfig,
    size: usize,
    threads: &[u32],
    cpu_mask: &[u8],
) -> io::Result<()> {
    config.size = size as u32;
    config.version = abi::ABI_VERSION;
    config.threads = threads.as_ptr() as u64;
    config.n_threads = length(threads)?;
    config.cpu_mask = cpu_mask.as_ptr() as u64;
    config.cpu_mask_bytes = length(cpu_mask)?;
    Ok(())
}

/// An open `/dev/sysprof-trace`: a session.
pub struct Device(File);

impl Device {
    /// Begins a classic session.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// Begins a session that starts no timer until it is configured. A module of release 0.1.0
    /// ignores the flag, and begins a classic one.
    pub(crate) fn open_idle(path: impl AsRef<Path>) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_EXCL);
        options.open(path).map(Self)
    }

    /// Opens `/dev/sysprof-trace`, loading the module first if it is installed.
    pub fn load_and_open() -> io::Result<Self> {
        Self::load_and(|| Self::open(PATH))
    }

    /// Calls `open`. If the device is missing, it loads the module and calls it again.
    pub(crate) fn load_and(open: impl Fn() -> io::Result<Self>) -> io::Result<Self> {
        let mut outcome = open();
        if outcome.as_ref().is_err_and(is_missing) && modprobe(&[]) {
            let start = Instant::now();
            outcome = open();
            while outcome.as_ref().is_err_and(is_missing) && start.elapsed() < NODE_WAIT {
                std::thread::sleep(Duration::from_millis(10));
                outcome = open();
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
        complete(config, size_of::<SysprofConfig>(), threads, cpu_mask)?;
        // SAFETY: The module writes only to the structure, whose size it is told, and reads only
        // that and the two arrays.
        unsafe { self.ioctl(abi::IOCTL_CONFIGURE, config) }
    }

    /// The same with the later fields. A module that does not know one refuses all but zero there.
    pub(crate) fn configure_extended(
        &self,
        config: &mut SysprofExtendedConfig,
        threads: &[u32],
        cpu_mask: &[u8],
    ) -> io::Result<()> {
        let size = size_of_val(config);
        complete(&mut config.base, size, threads, cpu_mask)?;
        // SAFETY: As in `configure`.
        unsafe { self.ioctl(abi::IOCTL_CONFIGURE, config) }
    }

    /// Gives the module the rows for the 64 kB of a file from `offset` on. It keeps the file open
    /// until the table is dropped. A page that it has already stays as it is.
    ///
    /// All descriptors of one unchanged file give the same table. `docs/abi.md` lists the errors.
    pub(crate) fn add_table_page(
        &self,
        file: TableFile<'_>,
        offset: u64,
        rows: &[Row],
    ) -> io::Result<TableId> {
        let mut page = SysprofTablePage {
            fd: TABLE_VDSO,
            n_rows: length(rows)?,
            rows: rows.as_ptr() as u64,
            offset,
            ..SysprofTablePage::default()
        };
        if let TableFile::Open(fd, metadata) = file {
            page.fd = fd.as_raw_fd();
            page.ctime_seconds = metadata.ctime();
            page.ctime_nanoseconds = metadata.ctime_nsec() as u32;
        }
        // SAFETY: The module writes only to the structure, and reads only that and the rows.
        unsafe { self.ioctl(abi::IOCTL_ADD_TABLE, &mut page) }?;
        Ok(TableId(page.table))
    }

    /// Drops tables and lets their files go, passing over those that are gone already. Each call
    /// waits some milliseconds for running samples, so many are best dropped at once.
    pub(crate) fn drop_tables(&self, tables: &[TableId]) -> io::Result<()> {
        for part in tables.chunks(abi::table::MAX_TABLE_FILES as usize) {
            let mut list = SysprofTableList {
                tables: part.as_ptr() as u64,
                n_tables: length(part)?,
                flags: 0,
            };
            // SAFETY: The module only reads the structure and the numbers.
            unsafe { self.ioctl(abi::IOCTL_DROP_TABLES, &mut list) }?;
        }
        Ok(())
    }

    /// Tells the module where a process's interpreter is, or that it has none.
    pub(crate) fn set_python(&self, mut process: SysprofPython) -> io::Result<()> {
        // SAFETY: The module only reads the structure.
        unsafe { self.ioctl(abi::IOCTL_SET_PYTHON, &mut process) }
    }

    /// Another descriptor of the same session, for another thread.
    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// # Safety
    ///
    /// The ioctl writes to nothing but `argument`, and leaves a valid `T` there.
    unsafe fn ioctl<T>(&self, number: u32, argument: &mut T) -> io::Result<()> {
        // SAFETY: The caller vouches for it.
        let status = unsafe { libc::ioctl(self.0.as_raw_fd(), number as _, &raw mut *argument) };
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

    /// A hardware event's time running over its time enabled, up to the last stop. Nothing for other
    /// events, or from a module that does not report it.
    pub(crate) fn running_share(&self, event: usize) -> Option<f64> {
        let path = format!("/proc/self/fdinfo/{}", self.0.as_raw_fd());
        let fdinfo = std::fs::read_to_string(path).ok()?;
        let time = |kind: &str| {
            let key = format!("sysprof-time-{kind}-{event}:");
            let value = fdinfo.lines().find_map(|line| line.strip_prefix(&key))?;
            value.trim().parse::<f64>().ok()
        };
        Some(time("running")? / time("enabled")?)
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
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn append_words(to: &mut Vec<u64>, from: &[AtomicU64]) {
    to.reserve(from.len());
    let length = to.len() + from.len();
    let end = to.spare_capacity_mut().as_mut_ptr();
    // SAFETY: There is room for `from`, which is readable and no part of `to`. A `memcpy` that Rust
    // calls may not race with a writer. One that assembly calls is only the processor's loads, which
    // act as relaxed atomic loads of each byte, and any bytes are valid words. Without `nostack` the
    // stack is ready for a call, and `clobber_abi` covers all that the callee may change.
    unsafe {
        std::arch::asm!(
            "call {memcpy}",
            memcpy = in(reg) libc::memcpy as unsafe extern "C" fn(_, _, _) -> _,
            in("rdi") end,
            in("rsi") from.as_ptr(),
            in("rdx") size_of_val(from),
            clobber_abi("C"),
        );
        to.set_len(length);
    }
}

/// Appends a copy of words of a [`Mapping`], one atomic load at a time.
#[cfg(not(target_arch = "x86_64"))]
pub fn append_words(to: &mut Vec<u64>, from: &[AtomicU64]) {
    use std::sync::atomic::Ordering::Relaxed;
    to.extend(from.iter().map(|word| word.load(Relaxed)));
}
