//! Memory mappings, accessed as atomic words because the kernel and other processes modify them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::check;

pub const PAGE: usize = 4096;
pub const PAGE_WORDS: usize = PAGE / 8;
const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const EXECUTABLE: i32 = libc::PROT_READ | libc::PROT_EXEC;

/// An owned mapping. Touching an unbacked part kills the process, which fails the scenario.
pub struct Region {
    address: usize,
    bytes: usize,
    /// Size including the guard page, if any.
    mapped_bytes: usize,
}

impl Region {
    fn map(at: u64, bytes: usize, prot: i32, flags: i32, fd: i32, offset: u64) -> io::Result<Self> {
        assert_eq!(flags & libc::MAP_FIXED, 0);
        // SAFETY: Without `MAP_FIXED`, this replaces nothing.
        let address = unsafe { libc::mmap(at as _, bytes, prot, flags, fd, offset as i64) };
        Ok(Self {
            address: check(address as i64)? as usize,
            bytes,
            mapped_bytes: bytes,
        })
    }

    fn guarded(pages: usize, flags: i32) -> Self {
        let flags = flags | libc::MAP_ANONYMOUS;
        let mut region = Self::map(0, (pages + 1) * PAGE, WRITABLE, flags, -1, 0).unwrap();
        region.bytes -= PAGE;
        // SAFETY: This region owns the last page, and nothing refers to it.
        check(unsafe { libc::mprotect((region.address + region.bytes) as _, PAGE, 0) }).unwrap();
        region
    }

    /// Maps untouched private pages, followed by a guard page.
    pub fn new(pages: usize) -> Self {
        Self::guarded(pages, libc::MAP_PRIVATE)
    }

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

    pub fn of_file(
        file: &File,
        offset: u64,
        bytes: usize,
        prot: i32,
        flags: i32,
    ) -> io::Result<Self> {
        Self::map(0, bytes, prot, flags, file.as_raw_fd(), offset)
    }

    pub fn read_only(file: &File, offset: u64, bytes: usize) -> io::Result<Self> {
        Self::of_file(file, offset, bytes, libc::PROT_READ, libc::MAP_SHARED)
    }

    /// Maps the start of `file` as executable code.
    pub fn code(file: &File, bytes: usize) -> Self {
        Self::of_file(file, 0, bytes, EXECUTABLE, libc::MAP_PRIVATE).unwrap()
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

    /// Stores `values` from the first word on, until they or the words run out.
    pub fn fill(&self, values: impl IntoIterator<Item = u64>) {
        for (word, value) in self.words().iter().zip(values) {
            word.store(value, Relaxed);
        }
    }

    pub fn protect(&mut self, prot: i32) -> io::Result<()> {
        // SAFETY: `self` owns the mapping, and nothing borrows it.
        check(unsafe { libc::mprotect(self.address as _, self.bytes, prot) }).map(drop)
    }

    /// Maps `file` over the last `bytes` of the region.
    fn map_over(&mut self, bytes: usize, prot: i32, flags: i32, file: &File, offset: u64) {
        let at = self.address + self.bytes.checked_sub(bytes).unwrap();
        let (flags, fd) = (flags | libc::MAP_FIXED, file.as_raw_fd());
        // SAFETY: `self` owns the replaced pages, and nothing borrows them.
        check(unsafe { libc::mmap(at as _, bytes, prot, flags, fd, offset as i64) } as i64)
            .unwrap();
    }

    /// Replaces the whole mapping with the start of `file`, as executable code.
    pub fn replace_code(&mut self, file: &File) {
        self.map_over(self.bytes, EXECUTABLE, libc::MAP_PRIVATE, file, 0);
    }

    /// Replaces the last page with a writable shared mapping of `file`.
    pub fn share_last_page(&mut self, file: &File, offset: u64) {
        self.map_over(PAGE, WRITABLE, libc::MAP_SHARED, file, offset);
    }

    pub fn advise(&mut self, advice: i32) -> io::Result<()> {
        // SAFETY: `self` owns the mapping, and nothing borrows it.
        check(unsafe { libc::madvise(self.address as _, self.bytes, advice) }).map(drop)
    }

    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: `mlock` does not change the contents.
        check(unsafe { libc::mlock(self.address as _, self.bytes) }).map(drop)
    }

    pub fn resize(&mut self, bytes: usize) -> io::Result<()> {
        let may_move = libc::MREMAP_MAYMOVE;
        // SAFETY: `self` owns the mapping, and nothing borrows it.
        let address =
            unsafe { libc::mremap(self.address as _, self.mapped_bytes, bytes, may_move) };
        (self.address, self.bytes, self.mapped_bytes) =
            (check(address as i64)? as usize, bytes, bytes);
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and nothing borrows it.
        unsafe { libc::munmap(self.address as _, self.mapped_bytes) };
    }
}

/// Zaps the PTEs of whole pages with `MADV_DONTNEED`. Private pages become zero.
pub fn discard(words: &[AtomicU64]) {
    assert_eq!(size_of_val(words) % PAGE, 0);
    let start = words.as_ptr().cast_mut().cast();
    // SAFETY: The words are atomics, so zeroing them through a shared reference is sound.
    check(unsafe { libc::madvise(start, size_of_val(words), libc::MADV_DONTNEED) }).unwrap();
}
