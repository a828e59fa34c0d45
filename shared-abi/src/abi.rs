// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Everything that the module and its readers share.

// The paths make these files siblings whether this one is found by name or through `#[path]`.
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
