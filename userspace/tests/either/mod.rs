//! Tests with known results that run on both backends: perf on the host, the module in the guest
//! (the QEMU test VM).

mod agent;
mod callers;
mod jit;
mod lifetimes;
mod processes;
mod shapes;
mod waits;
