//! Diagnostics for the machine and the kernel module: `doctor`, `abi-check` and `dump`.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod abi_check;
pub mod doctor;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod raw;
