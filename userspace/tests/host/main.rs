//! Command-line tests on the host, without the kernel module. Those that need root are
//! `#[ignore]`d.

#[path = "../support/mod.rs"]
mod support;

#[path = "../both_backends/mod.rs"]
mod both_backends;

mod abi_check;
mod agent;
mod collector; // The library API.
mod compare;
mod coverage;
mod debuginfod;
mod diff;
mod distributions;
mod expansion;
mod export;
mod fallback_output;
mod html;
mod import;
mod install;
mod layers;
mod limits;
mod machines;
mod mock_server;
mod outputs;
mod perf_script;
mod programs;
mod push;
mod record;
mod report;
mod runtimes; // Python, Node and the JVM.
mod secrets;
mod stacks;
mod stalls;
mod symbols;
mod top;
mod transparency;
mod view;

use programs::{BACKEND, program};
