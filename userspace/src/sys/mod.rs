//! Safe wrappers over the system calls that have none: all of this crate's `unsafe`.

#![allow(unsafe_code)]

pub mod device;

use nix::unistd::{SysconfVar, sysconf};

pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .expect("Linux has a page size") as usize
}
