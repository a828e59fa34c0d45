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
#[doc(hidden)]
#[path = "python_walk.rs"]
pub mod python_walk;
#[path = "ring.rs"]
mod ring;
#[path = "table.rs"]
pub mod table;

pub use classic::*;
pub use config::*;
pub use ring::*;
