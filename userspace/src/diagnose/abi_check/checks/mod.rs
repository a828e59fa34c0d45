//! The checks of the kernel module's ABI, one file per group, in the order of `docs/abi.md`. A
//! check's ID is `file.function`.

/// `check!(function, "the rule that it checks")`
macro_rules! check {
    ($run:ident, $rule:literal) => {
        Check {
            module: module_path!(),
            function: stringify!($run),
            rule: $rule,
            run: $run,
        }
    };
}

mod access;
mod classic;
mod config;
mod event;
mod file_read;
mod ioctl;
mod limit;
mod link;
mod mmap;
mod payload;
mod proc;
mod python;
mod reading;
mod ring;
mod sample;
mod session;
mod table;
mod target;
mod unwind;

mod prelude {
    pub use std::time::Duration;

    pub use anyhow::{Context as _, Result, ensure};
    pub use nix::errno::Errno;
    pub use sysprof_abi::protocol::{Shared, Word};
    pub use sysprof_abi::{self as abi, SysprofEvent};

    pub use super::Check;
    pub use crate::diagnose::abi_check::context::{Context, RATE, timer};
    pub use crate::diagnose::abi_check::outcome::{
        READY, equal, expect_fdinfo, fails_with, fatal_signal, is_ready, poll_now, same_words, skip,
    };
    pub use crate::diagnose::abi_check::workload::{
        BUSY_LOOP, Faults, Spec, Workload, cpus, data_addresses, fork_stopped, resume,
    };
    pub use crate::diagnose::raw::{
        ClassicReader, Record, RingReader, Setup, clock, fdinfo, produced,
    };
    pub use crate::sys::abi_check::asm::Loop;
    pub use crate::sys::abi_check::memory::Memory;
    pub use crate::sys::page_size;
}

#[derive(Clone, Copy)]
pub struct Check {
    module: &'static str,
    function: &'static str,
    pub rule: &'static str,
    pub(super) run: fn(&super::Context) -> anyhow::Result<()>,
}

impl Check {
    pub fn group(&self) -> &'static str {
        self.module.rsplit("::").next().unwrap_or_default()
    }

    pub fn name(&self) -> String {
        format!("{}.{}", self.group(), self.function)
    }
}

pub fn all() -> impl Iterator<Item = Check> {
    let groups = [
        access::CHECKS,
        session::CHECKS,
        classic::CHECKS,
        mmap::CHECKS,
        proc::CHECKS,
        ioctl::CHECKS,
        config::CHECKS,
        target::CHECKS,
        event::CHECKS,
        file_read::CHECKS,
        ring::CHECKS,
        sample::CHECKS,
        payload::CHECKS,
        reading::CHECKS,
        table::CHECKS,
        unwind::CHECKS,
        link::CHECKS,
        python::CHECKS,
        limit::CHECKS,
    ];
    groups.into_iter().flatten().copied()
}
