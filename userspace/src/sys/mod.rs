//! Safe wrappers for system calls. All of this crate's `unsafe` code is in this module.

#![allow(unsafe_code)]

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod abi_check;
pub mod child;
pub mod device;
pub mod inherited;
pub mod mount;
pub mod output;
pub mod perf;
pub mod sched;
pub mod stderr;

use nix::unistd::{SysconfVar, sysconf};

pub fn page_size() -> usize {
    let bytes = sysconf(SysconfVar::PAGE_SIZE).ok().flatten();
    bytes.expect("Linux has a page size") as usize
}

/// Returns free heap pages to the kernel. glibc would otherwise keep them after a peak.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: The call takes no pointer, and touches only free memory.
    unsafe {
        libc::malloc_trim(0)
    };
}

pub fn try_to_set_nice(nice: i32) {
    // SAFETY: The call takes no pointer.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) };
}
