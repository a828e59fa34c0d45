//! Reads the state of this machine and its processes from `/proc`, `/sys` and the clocks.

pub mod cgroup;
pub mod clock;
pub mod fd_limit;
pub mod kallsyms;
pub mod kernel;
pub mod mounts;
pub mod privileges;
pub mod procfs;
pub mod tracefs;
