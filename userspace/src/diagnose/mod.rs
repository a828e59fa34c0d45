//! Commands that examine the machine and the module, and not a program.

#[cfg(target_arch = "x86_64")]
pub mod abi_check;
pub mod doctor;
#[cfg(target_arch = "x86_64")]
pub mod raw;
