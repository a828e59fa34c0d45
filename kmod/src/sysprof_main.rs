// SPDX-License-Identifier: GPL-2.0

//! The sysprof kernel module: samples stacks into `/dev/sysprof-trace` and `/proc/sysprof-trace`.
//!
//! ```text
//! session -> sampler -> handler, file_read -> trace -> rings -> unwind -> user_stack -> fp_walk
//! session, proc_file -> classic -> user_stack -> fp_walk
//! ```
//!
//! A session is one open file. A classic (sysprof 1.x) session has one ring for all CPUs, and a
//! configured session has one per CPU. Imports follow the arrows and are acyclic, which a host test
//! in `userspace/` checks.
//!
//! Lock order, outermost first: `Session::sampler`, `CpuSlots::counters`, the kernel's hotplug and
//! perf locks, the classic ring's spinlock. The unwind table mutex is never held with any of them.
//! `mmap` and page faults take no lock.

#![deny(unsafe_code)]

#[path = "../../shared-abi/src/abi.rs"]
#[allow(dead_code, unreachable_pub, reason = "user space uses the rest")]
mod abi;
mod arch;
mod classic;
mod config;
mod file_read;
mod fp_walk;
mod handler;
mod limits;
mod per_cpu;
mod proc_file;
mod python;
mod readiness;
mod rings;
mod sampler;
mod session;
mod sys;
mod timer;
mod trace;
mod uncached;
#[cfg_attr(not(sysprof_unwind), path = "unwind/stub.rs")]
mod unwind;
mod uretprobe;
mod user_stack;

use kernel::prelude::*;

use sys::compat::{self, FILE_NAME};
use sys::device::{MiscDevice, ProcFile};

const VERSION: &str = "0.2.0";

module! {
    type: Sysprof,
    name: "sysprof",
    description: "Stack traces for the sysprof profiler",
    license: "GPL",
}

/// Fields drop in this order, because the device and the `/proc` file must be unregistered before
/// the hotplug state is removed.
struct Sysprof {
    _device: MiscDevice,
    _proc_file: ProcFile,
    _hotplug: sys::hotplug::State,
}

impl kernel::Module for Sysprof {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let rate = compat::rate_parameter().into();
        if !(1..=abi::MAX_RATE).contains(&rate) {
            pr_err!("rate must be from 1 to {}\n", abi::MAX_RATE);
            return Err(EINVAL);
        }
        classic::set_rate(rate);
        arch::set_address_mask(sys::context::user_address_mask());
        // An open file does not pin a module whose init fails. The device can be opened as soon as
        // it is registered, so it is registered last.
        let module = Self {
            _hotplug: sys::hotplug::State::new()?,
            _proc_file: ProcFile::register::<proc_file::ProcSession>(FILE_NAME)?,
            _device: MiscDevice::register::<session::Session>(FILE_NAME)?,
        };
        proc_file::allow_open();
        pr_info!("loaded ({})\n", VERSION);
        Ok(module)
    }
}
