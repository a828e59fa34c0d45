//! Tests that need the module or the whole machine. `scripts/test-guest` runs them, one at a time.

#[path = "../support/mod.rs"]
mod support;

mod abi_check;
mod classic;
mod doctor;
mod dump;
mod kernel;
