// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Root of the ABI definitions, which both the kernel module and user space compile.

// Explicit paths find these siblings whether this file is included by name or through `#[path]`.
#[path = "classic.rs"]
mod classic;
#[path = "config.rs"]
mod config;
#[path = "protocol.rs"]
pub mod protocol;
#[path = "python.rs"]
pub mod python;
#[path = "ring.rs"]
mod ring;
#[doc(hidden)]
#[path = "runtimes/mod.rs"]
pub mod runtimes;
#[path = "table.rs"]
pub mod table;

pub use classic::*;
pub use config::*;
pub use ring::*;
