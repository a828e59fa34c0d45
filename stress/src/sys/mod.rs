//! Wrappers for system calls that `std` does not provide. All of this program's `unsafe` is here.

#![allow(unsafe_code)]

pub mod forged_regs;
pub mod memory;
pub mod process;

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;

use sysprof_abi::SysprofConfig;
use sysprof_abi::table::{Row, SysprofTableList, SysprofTablePage};

use memory::Region;

fn check(status: impl Into<i64>) -> io::Result<i64> {
    match status.into() {
        -1 => Err(io::Error::last_os_error()),
        status => Ok(status),
    }
}

pub fn load_module(file: &File) -> io::Result<()> {
    // SAFETY: The parameters are a C string.
    check(unsafe { libc::syscall(libc::SYS_finit_module, file.as_raw_fd(), c"".as_ptr(), 0) })
        .map(drop)
}

pub fn unload_module(name: &CStr) -> io::Result<()> {
    // SAFETY: The name is a C string.
    check(unsafe { libc::syscall(libc::SYS_delete_module, name.as_ptr(), libc::O_NONBLOCK) })
        .map(drop)
}

/// A pointer argument through which a kernel write cannot corrupt this process.
#[derive(Clone, Copy)]
pub struct UserPtr<'a>(u64, std::marker::PhantomData<&'a Region>);

impl<'a> UserPtr<'a> {
    pub const NULL: Self = Self(0, std::marker::PhantomData);

    /// Points into `region`, whose guard page stops a write that overruns it.
    pub fn inside(region: &'a Region, offset: usize) -> Self {
        assert!(offset <= region.bytes());
        Self(region.address() + offset as u64, std::marker::PhantomData)
    }

    /// Returns a non-user address: `bits` with the top bit set.
    pub fn outside_user_space(bits: u64) -> Self {
        Self(bits | (1 << 63), std::marker::PhantomData)
    }
}

pub fn ioctl(file: &File, number: u32, argument: UserPtr<'_>) -> io::Result<()> {
    // SAFETY: See `UserPtr`.
    check(unsafe { libc::ioctl(file.as_raw_fd(), number as _, argument.0) }).map(drop)
}

pub fn read(file: &File, into: UserPtr<'_>, bytes: usize) -> io::Result<usize> {
    // SAFETY: See `UserPtr`.
    check(unsafe { libc::read(file.as_raw_fd(), into.0 as _, bytes) } as i64).map(|n| n as usize)
}

pub fn configure(file: &File, config: &mut SysprofConfig) -> io::Result<()> {
    let number = sysprof_abi::IOCTL_CONFIGURE;
    // SAFETY: The module writes only to this struct, for which any bit pattern is valid.
    check(unsafe { libc::ioctl(file.as_raw_fd(), number as _, &raw mut *config) }).map(drop)
}

/// Uploads the unwind rules for 64 kB of `file` (a "table page" in the ABI) with the file's current
/// ctime, and returns the unwind table's number.
pub fn add_table(device: &File, file: &File, offset: u64, rows: &[Row]) -> io::Result<u64> {
    let metadata = file.metadata()?;
    let mut page = SysprofTablePage {
        fd: file.as_raw_fd(),
        n_rows: rows.len() as u32,
        rows: rows.as_ptr() as u64,
        offset,
        ctime_seconds: metadata.ctime(),
        ctime_nanoseconds: metadata.ctime_nsec() as u32,
        ..SysprofTablePage::default()
    };
    let number = sysprof_abi::IOCTL_ADD_TABLE;
    // SAFETY: The module writes only to this struct, for which any bit pattern is valid.
    check(unsafe { libc::ioctl(device.as_raw_fd(), number as _, &raw mut page) })?;
    Ok(page.table)
}

pub fn drop_tables(device: &File, tables: &[u64]) -> io::Result<()> {
    let list = SysprofTableList {
        tables: tables.as_ptr() as u64,
        n_tables: tables.len() as u32,
        flags: 0,
    };
    let number = sysprof_abi::IOCTL_DROP_TABLES;
    // SAFETY: The module only reads the argument.
    check(unsafe { libc::ioctl(device.as_raw_fd(), number as _, &raw const list) }).map(drop)
}

pub fn config_words(config: SysprofConfig) -> [u64; 32] {
    // SAFETY: The structure holds only integers, and has no padding.
    unsafe { std::mem::transmute(config) }
}

/// Returns whether `fd` became readable in time. Another thread may close it meanwhile.
pub fn poll(fd: RawFd, milliseconds: i32) -> bool {
    let mut entry = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: There is one entry.
    unsafe { libc::poll(&raw mut entry, 1, milliseconds) };
    entry.revents & libc::POLLIN != 0
}

/// Creates an epoll instance that stays on `file`'s wait queue without holding a reference to it.
pub fn epoll(file: &File) -> io::Result<File> {
    let mut event = libc::epoll_event {
        events: libc::EPOLLIN as u32,
        u64: 0,
    };
    // SAFETY: The new descriptor has no other owner, and the event is only read.
    unsafe {
        let set = check(libc::epoll_create1(libc::EPOLL_CLOEXEC))? as RawFd;
        let owned = std::os::fd::FromRawFd::from_raw_fd(set);
        let add = libc::EPOLL_CTL_ADD;
        check(libc::epoll_ctl(set, add, file.as_raw_fd(), &raw mut event))?;
        Ok(owned)
    }
}

/// Drops a file's clean pages from the page cache.
pub fn evict(file: &File) {
    // SAFETY: The call takes no pointers.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
}
