// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The ABI of `/dev/sysprof-trace`, as specified in `docs/abi.md`. The kernel module compiles the
//! same source files, starting from `abi.rs`.

#![no_std]

mod abi;

pub use abi::*;
