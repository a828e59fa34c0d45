//! Command-line tests on the host, without the kernel module. Those that need root are
//! `#[ignore]`d.

#[path = "../support/mod.rs"]
mod support;

#[path = "../both_backends/mod.rs"]
mod both_backends;

mod abi_check;
mod agent;
mod bench;
mod collector; // The library API.
mod compare;
mod cpu_time_coverage;
mod debuginfod;
mod decompression_bombs;
mod diff;
mod distro_headers;
mod export;
mod fallback_output;
mod fixtures;
mod html;
mod import;
mod install;
mod malicious_inputs;
mod mock_server;
mod module_layering;
mod perf_script;
mod programs;
mod push;
mod python;
mod record;
mod report;
mod rlimits_and_mock_hardware;
mod runtimes; // Python, Node and the JVM.
mod secret_leaks;
mod slow_symbolization;
mod special_output_files;
mod symbols;
mod target_environment;
mod top;
mod unprivileged_waits;
mod view;

use programs::{BACKEND, program};
