//! Mappings with arbitrary protection, and ioctls with raw pointers. `abi-check` uses them to test
//! that the kernel module rejects bad input.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};
use sysprof_abi::SysprofConfig;

use super::asm;
use crate::sys::page_size;

/// A mapping that is accessed only as atomic words. An access that violates its protection, or is
/// beyond the end of its file, kills the process with a signal.
pub struct Memory {
    start: NonNull<c_void>,
    bytes: usize,
}

// SAFETY: A shared reference accesses the memory only through atomics and system calls.
unsafe impl Sync for Memory {}

impl Memory {
    /// Maps anonymous memory, untouched and without huge pages, where 32-bit x86 code can use it.
    pub fn low(bytes: usize) -> nix::Result<Self> {
        let flags = MapFlags::MAP_PRIVATE | asm::LOW_MAPPING;
        let length = NonZeroUsize::new(bytes).ok_or(Errno::EINVAL)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: The kernel picks a free address.
        let start = unsafe { mman::mmap_anonymous(None, length, protection, flags) }?;
        // SAFETY: This advice changes no contents. It fails on a kernel without huge pages.
        let _ = unsafe { mman::madvise(start, bytes, MmapAdvise::MADV_NOHUGEPAGE) };
        Ok(Self { start, bytes })
    }

    /// Maps part of a file as private, writable and executable, at a low address too.
    pub fn low_code(file: impl AsFd, offset: i64, bytes: usize) -> nix::Result<Self> {
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE | ProtFlags::PROT_EXEC;
        let flags = MapFlags::MAP_PRIVATE | asm::LOW_MAPPING;
        Self::of_file(file, offset as u64, bytes, protection, flags)
    }

    pub fn of_file(
        file: impl AsFd,
        offset: u64,
        bytes: usize,
        protection: ProtFlags,
        flags: MapFlags,
    ) -> nix::Result<Self> {
        let length = NonZeroUsize::new(bytes).ok_or(Errno::EINVAL)?;
        let offset = offset.try_into().map_err(|_| Errno::EINVAL)?;
        let flags = flags & (MapFlags::MAP_SHARED | MapFlags::MAP_PRIVATE | asm::LOW_MAPPING);
        // SAFETY: Without `MAP_FIXED`, the kernel picks a free address.
        let start = unsafe { mman::mmap(None, length, protection, flags, file, offset) }?;
        Ok(Self { start, bytes })
    }

    pub fn address(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: The mapping is page-aligned and lives as long as `self`; any bytes are valid.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.bytes / 8) }
    }

    /// Loads a word, even if the value is unused.
    pub fn load(&self, offset: usize) -> u64 {
        std::hint::black_box(self.words()[offset / 8].load(Relaxed))
    }

    pub fn store(&self, offset: usize, value: u64) {
        self.words()[offset / 8].store(value, Relaxed);
    }

    fn page(&self, index: usize) -> NonNull<c_void> {
        NonNull::from(&self.words()[index * page_size() / 8]).cast()
    }

    pub fn protect(&self, page: usize, protection: ProtFlags) -> nix::Result<()> {
        // SAFETY: `self` owns the page, and the type documents that a forbidden access is fatal.
        unsafe { mman::mprotect(self.page(page), page_size(), protection) }
    }

    /// Discards a page, so that it is not present, as if it had never been touched.
    pub fn discard(&self, page: usize) -> nix::Result<()> {
        // SAFETY: `self` owns the page, and atomics may change while they are borrowed.
        unsafe { mman::madvise(self.page(page), page_size(), MmapAdvise::MADV_DONTNEED) }
    }

    /// Returns whether the page is resident, which for a file means in the page cache.
    pub fn is_resident(&self, page: usize) -> nix::Result<bool> {
        let mut state = 0;
        // SAFETY: The page is mapped, and the kernel writes one byte for it.
        Errno::result(unsafe {
            libc::mincore(self.page(page).as_ptr(), page_size(), &raw mut state)
        })?;
        Ok(state & 1 != 0)
    }

    /// Reads each resident page. `fork` clears the accessed bit in the child's PTEs, and unless the
    /// CPU sets it in hardware, the module cannot read a page until the child has read it.
    pub fn touch_resident(&self) {
        let pages = 0..self.bytes.div_ceil(page_size());
        for page in pages.filter(|&page| self.is_resident(page) == Ok(true)) {
            self.load(page * page_size());
        }
    }

    pub fn store_config(&self, offset: usize, config: SysprofConfig) {
        // SAFETY: The struct consists of integers without padding, and `transmute` checks the size.
        let words: [u64; 32] = unsafe { std::mem::transmute(config) };
        for (index, word) in words.into_iter().enumerate() {
            self.store(offset + index * 8, word);
        }
    }

    /// Issues a device ioctl whose argument is at `offset`. There must be space for a
    /// `SysprofConfig` there, which is the most that the module writes.
    pub fn ioctl(&self, device: impl AsFd, number: u32, offset: usize) -> nix::Result<()> {
        let argument = self.words()[offset / 8..][..size_of::<SysprofConfig>() / 8].as_ptr();
        // SAFETY: The module can write only within this mapping, which holds only atomics.
        let status = unsafe { libc::ioctl(device.as_fd().as_raw_fd(), number as _, argument) };
        Errno::result(status).map(drop)
    }

    /// Issues a 32-bit (compat) ioctl. Without 32-bit system calls, this raises `SIGSEGV` or fails.
    pub fn ioctl_32(&self, device: impl AsFd, number: u32) -> nix::Result<()> {
        let argument = self.words()[..size_of::<SysprofConfig>() / 8].as_ptr() as u64;
        let argument = u32::try_from(argument).map_err(|_| Errno::EFAULT)?;
        // SAFETY: As in `ioctl`.
        unsafe { asm::ioctl_32(device.as_fd().as_raw_fd(), number, argument) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and nothing borrows from it any more.
        let _ = unsafe { mman::munmap(self.start, self.bytes) };
    }
}
