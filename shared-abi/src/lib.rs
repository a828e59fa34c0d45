// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The interface of `/dev/sysprof-trace`, as `docs/abi.md` specifies it.
//!
//! The module compiles `abi.rs` and what is below it from these same files.

#![no_std]

mod abi;

pub use abi::*;
