//! Tests of the command line that need neither the module nor root.

#[path = "../support/mod.rs"]
mod support;

mod abi_check;
mod diff;
mod export;
mod import;
mod install;
mod report;
mod stacks;
mod view;
