//! Tests with known results that run on both backends: perf on the host, and the kernel module in
//! the guest (the QEMU test VM).

mod agent;
mod callers;
mod jit;
mod lifetimes;
mod processes;
mod shapes;
mod waits;
