//! Commands that examine the machine and the module, and not a program.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod abi_check;
pub mod doctor;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod raw;
