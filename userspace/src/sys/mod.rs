//! Safe wrappers over the system calls that have none: all of this crate's `unsafe`.

#![allow(unsafe_code)]

pub mod child;
pub mod device;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod fork;
pub mod inherited;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod memory;
pub mod mount;
pub mod output;
pub mod perf;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod processor;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod spinner;
pub mod stderr;

use nix::unistd::{SysconfVar, sysconf};

pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .expect("Linux has a page size") as usize
}

/// Gives the heap's free pages back to the kernel. glibc would keep those of a past peak.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: The call takes no address, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Sets the calling thread's nice value, if it may.
pub fn try_to_set_nice(nice: i32) {
    // SAFETY: The call takes no address.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) };
}
