//! Mappings, seen as atomic words because the kernel and other processes change them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;

use super::check;

pub const PAGE: usize = 4096;
pub const PAGE_WORDS: usize = PAGE / 8;
const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// A mapping. Touching a part that is not there ends the process, which fails the scenario.
pub struct Region {
    address: usize,
    bytes: usize,
    /// With the guard page, if there is one.
    mapped: usize,
}

impl Region {
    fn map(at: u64, bytes: usize, prot: i32, flags: i32, fd: i32, offset: u64) -> io::Result<Self> {
        assert_eq!(flags & libc::MAP_FIXED, 0);
        // SAFETY: Without `MAP_FIXED`, this replaces nothing.
        let address = unsafe { libc::mmap(at as _, bytes, prot, flags, fd, offset as i64) };
        Ok(Self {
            address: check(address as i64)? as usize,
            bytes,
            mapped: bytes,
        })
    }

    fn guarded(pages: usize, flags: i32) -> Self {
        let flags = flags | libc::MAP_ANONYMOUS;
        let mut region = Self::map(0, (pages + 1) * PAGE, WRITABLE, flags, -1, 0).unwrap();
        region.bytes -= PAGE;
        // SAFETY: The last page is this region's, and nothing refers to it.
        check(unsafe { libc::mprotect((region.address + region.bytes) as _, PAGE, 0) }).unwrap();
        region
    }

    /// Untouched pages, with an inaccessible one after them.
    pub fn new(pages: usize) -> Self {
        Self::guarded(pages, libc::MAP_PRIVATE)
    }

    /// Pages that children share.
    pub fn shared(pages: usize) -> Self {
        Self::guarded(pages, libc::MAP_SHARED)
    }

    pub fn populated(pages: usize) -> Self {
        Self::guarded(pages, libc::MAP_PRIVATE | libc::MAP_POPULATE)
    }

    pub fn page_at(address: u64) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        Self::map(address, PAGE, WRITABLE, flags, -1, 0)
    }

    pub fn of(file: &File, offset: u64, bytes: usize, prot: i32, flags: i32) -> io::Result<Self> {
        Self::map(0, bytes, prot, flags, file.as_raw_fd(), offset)
    }

    pub fn read_only(file: &File, offset: u64, bytes: usize) -> io::Result<Self> {
        Self::of(file, offset, bytes, libc::PROT_READ, libc::MAP_SHARED)
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: The mapping is aligned and lives as long as `self`, and any bytes are valid.
        unsafe { std::slice::from_raw_parts(self.address as _, self.bytes / 8) }
    }

    pub fn protect(&mut self, prot: i32) -> io::Result<()> {
        // SAFETY: The mapping is ours, and nothing borrows it.
        check(unsafe { libc::mprotect(self.address as _, self.bytes, prot) }).map(drop)
    }

    /// Maps the start of another file in this place.
    pub fn replace(&mut self, file: &File, prot: i32) -> io::Result<()> {
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED;
        // SAFETY: The mapping that this replaces is ours, and nothing borrows it.
        let address = unsafe {
            libc::mmap(
                self.address as _,
                self.bytes,
                prot,
                flags,
                file.as_raw_fd(),
                0,
            )
        };
        check(address as i64).map(drop)
    }

    /// Maps a page of a file, writable and shared, in place of the last one.
    pub fn share_last_page(&mut self, file: &File, offset: u64) -> io::Result<()> {
        let (last, flags) = (
            self.address + self.bytes - PAGE,
            libc::MAP_SHARED | libc::MAP_FIXED,
        );
        let fd = file.as_raw_fd();
        // SAFETY: The page that this replaces is ours, and nothing borrows it.
        let address = unsafe { libc::mmap(last as _, PAGE, WRITABLE, flags, fd, offset as i64) };
        check(address as i64).map(drop)
    }

    pub fn advise(&mut self, advice: i32) -> io::Result<()> {
        // SAFETY: The mapping is ours, and nothing borrows it.
        check(unsafe { libc::madvise(self.address as _, self.bytes, advice) }).map(drop)
    }

    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: This changes no contents.
        check(unsafe { libc::mlock(self.address as _, self.bytes) }).map(drop)
    }

    pub fn resize(&mut self, bytes: usize) -> io::Result<()> {
        let may_move = libc::MREMAP_MAYMOVE;
        // SAFETY: The mapping is ours, and nothing borrows it.
        let address = unsafe { libc::mremap(self.address as _, self.mapped, bytes, may_move) };
        (self.address, self.bytes, self.mapped) = (check(address as i64)? as usize, bytes, bytes);
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: The mapping is ours, and nothing borrows it.
        unsafe { libc::munmap(self.address as _, self.mapped) };
    }
}

/// Takes whole pages out of the page table; private ones become zeros.
pub fn discard(words: &[AtomicU64]) {
    assert_eq!(size_of_val(words) % PAGE, 0);
    let start = words.as_ptr().cast_mut().cast();
    // SAFETY: These are atomics, to which anybody may store zeros.
    check(unsafe { libc::madvise(start, size_of_val(words), libc::MADV_DONTNEED) }).unwrap();
}
