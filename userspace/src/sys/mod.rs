//! Safe wrappers over the system calls that have none: all of this crate's `unsafe`.

#![allow(unsafe_code)]

pub mod device;
#[cfg(target_arch = "x86_64")]
pub mod fork;
#[cfg(target_arch = "x86_64")]
pub mod memory;

use nix::unistd::{SysconfVar, sysconf};

pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .expect("Linux has a page size") as usize
}
