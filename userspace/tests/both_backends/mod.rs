//! Tests with known results that run on both backends: perf on the host, and the kernel module in
//! the guest (the QEMU test VM).

mod agent;
mod jit;
mod known_stacks;
mod off_cpu;
mod process_lifetimes;
mod processes;
mod python;
mod unusual_cfi;
