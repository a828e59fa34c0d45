//! Safe wrappers for `/dev/sysprof-trace`: the kernel module's ioctls and its shared memory.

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
/// Maximum time to wait for udev to create the device node.
const NODE_TIMEOUT: Duration = Duration::from_millis(500);

pub fn is_module_missing(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO)
    )
}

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

#[derive(Clone, Copy)]
pub enum TableFile<'a> {
    /// An open file, with its metadata from before its CFI was read.
    Open(BorrowedFd<'a>, &'a Metadata),
    /// The vDSO of 64-bit processes.
    Vdso,
}

/// The module's id for one file's unwind table.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableId(pub u64);

fn length<T>(array: &[T]) -> io::Result<u32> {
    u32::try_from(array.len()).map_err(|_| io::ErrorKind::InvalidInput.into())
}

fn fill_header(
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

/// An open `/dev/sysprof-trace`. Each open is a separate sampling session.
pub struct Device(File);

impl Device {
    /// Opens a classic session, which has sysprof 1.x's ABI and starts sampling at once.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// Opens a session that starts no timer until it is configured. Module version 0.1.0 ignores
    /// `O_EXCL`, and opens a classic session.
    pub(crate) fn open_stopped(path: impl AsRef<Path>) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_EXCL);
        options.open(path).map(Self)
    }

    /// Opens `/dev/sysprof-trace`, loading the module first if necessary.
    pub fn load_and_open() -> io::Result<Self> {
        Self::with_module_loaded(|| Self::open(PATH))
    }

    /// Calls `open`. If the device is missing, loads the module and retries.
    pub(crate) fn with_module_loaded(open: impl Fn() -> io::Result<Self>) -> io::Result<Self> {
        let mut outcome = open();
        if outcome.as_ref().is_err_and(is_module_missing) && modprobe(&[]) {
            let start = Instant::now();
            outcome = open();
            while outcome.as_ref().is_err_and(is_module_missing) && start.elapsed() < NODE_TIMEOUT {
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
        fill_header(config, size_of::<SysprofConfig>(), threads, cpu_mask)?;
        // SAFETY: The module writes only to the struct, within its `size`, and reads only that and
        // the two arrays.
        unsafe { self.ioctl(abi::IOCTL_CONFIGURE, config) }
    }

    /// Like [`Self::configure`], with extended fields. The module rejects unknown ones unless 0.
    pub(crate) fn configure_extended(
        &self,
        config: &mut SysprofExtendedConfig,
        threads: &[u32],
        cpu_mask: &[u8],
    ) -> io::Result<()> {
        let size = size_of_val(config);
        fill_header(&mut config.base, size, threads, cpu_mask)?;
        // SAFETY: As in `configure`.
        unsafe { self.ioctl(abi::IOCTL_CONFIGURE, config) }
    }

    /// Uploads a table page: the unwind rows for the 64 kB of a file at `offset`. The module holds
    /// the file open until the table is dropped, and does not replace an existing table page.
    ///
    /// All fds of one unchanged file share a table. `docs/abi.md` lists the errors.
    pub(crate) fn add_table_page(
        &self,
        file: TableFile<'_>,
        offset: u64,
        rows: &[Row],
    ) -> io::Result<TableId> {
        let mut table_page = SysprofTablePage {
            fd: TABLE_VDSO,
            n_rows: length(rows)?,
            rows: rows.as_ptr() as u64,
            offset,
            ..SysprofTablePage::default()
        };
        if let TableFile::Open(fd, metadata) = file {
            table_page.fd = fd.as_raw_fd();
            table_page.ctime_seconds = metadata.ctime();
            table_page.ctime_nanoseconds = metadata.ctime_nsec() as u32;
        }
        // SAFETY: The module writes only to the struct, and reads only that and the rows.
        unsafe { self.ioctl(abi::IOCTL_ADD_TABLE, &mut table_page) }?;
        Ok(TableId(table_page.table))
    }

    /// Drops tables and releases their files, ignoring unknown ids. Each call waits a few
    /// milliseconds for samples in progress, so drop many at once.
    pub(crate) fn drop_tables(&self, tables: &[TableId]) -> io::Result<()> {
        for chunk in tables.chunks(abi::table::MAX_TABLE_FILES as usize) {
            let mut list = SysprofTableList {
                tables: chunk.as_ptr() as u64,
                n_tables: length(chunk)?,
                flags: 0,
            };
            // SAFETY: The module only reads the struct and the ids.
            unsafe { self.ioctl(abi::IOCTL_DROP_TABLES, &mut list) }?;
        }
        Ok(())
    }

    /// Registers or unregisters a process's Python interpreter.
    pub(crate) fn set_python(&self, mut process: SysprofPython) -> io::Result<()> {
        // SAFETY: The module only reads the struct.
        unsafe { self.ioctl(abi::IOCTL_SET_PYTHON, &mut process) }
    }

    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// # Safety
    ///
    /// The ioctl must write only to `argument`, and leave a valid `T` there.
    unsafe fn ioctl<T>(&self, number: u32, argument: &mut T) -> io::Result<()> {
        // SAFETY: Guaranteed by the caller.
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

    /// Returns a hardware event's `time_running / time_enabled` up to the last stop. Returns `None`
    /// for other events, or if the module does not report it.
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

    /// Marks the samples so far as seen, so that `poll` waits for new ones.
    pub fn mark_seen(&self) -> io::Result<()> {
        (&self.0).read(&mut [0]).map(drop)
    }

    /// Maps part of the device read-only. `offset` must be a multiple of the page size.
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
    /// Pre-faults the mapping, to avoid page faults while sampling.
    pub(crate) fn populate(&self) {
        // If the kernel does not support this, the pages are faulted in on demand.
        let _ = self.0.advise(memmap2::Advice::PopulateRead);
    }

    /// Returns the memory as words. Only relaxed loads are allowed; a store kills the process.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: The mapping is page-aligned and lives as long as `self`, any bytes are a valid
        // atomic, and the module writes whole words.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}

/// Appends a copy of words from a [`Mapping`]. If the module is overwriting them, the copy is torn,
/// which the ring protocol detects afterwards.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn append_words(to: &mut Vec<u64>, from: &[AtomicU64]) {
    to.reserve(from.len());
    let length = to.len() + from.len();
    let end = to.spare_capacity_mut().as_mut_ptr();
    // SAFETY: `to` has capacity for `from`, which is readable and does not overlap it. A `memcpy`
    // called from Rust must not race with a writer. Called from assembly it is just machine loads,
    // which act as relaxed atomic loads of each byte, and any bytes are valid words. Without
    // `nostack` the stack is ready for a call, and `clobber_abi` covers all that the callee may
    // change.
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

/// Appends a copy of words from a [`Mapping`], one atomic load at a time.
#[cfg(not(target_arch = "x86_64"))]
pub fn append_words(to: &mut Vec<u64>, from: &[AtomicU64]) {
    use std::sync::atomic::Ordering::Relaxed;
    to.extend(from.iter().map(|word| word.load(Relaxed)));
}
