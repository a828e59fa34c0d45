//! Workloads with known answers, which either backend must give: perf on the host, and the module
//! in the guest.

mod agent;
mod callers;
mod generated;
mod lives;
mod processes;
mod shapes;
mod waits;
