// SPDX-License-Identifier: GPL-2.0

//! Architecture differences for the stack walkers. Uses only `core`.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// True on arm64: calls put the return address in the link register (LR), which the callee may sign
/// before saving it.
pub(crate) const HAS_LINK_REGISTER: bool = cfg!(target_arch = "aarch64");

/// Bytes by which the innermost frame record may be below `sp`. Go on arm64 puts it one word below.
pub(crate) const FRAME_BELOW_SP: u64 = if HAS_LINK_REGISTER { 8 } else { 0 };

static ADDRESS_MASK: AtomicU64 = AtomicU64::new(u64::MAX);

/// Sets the mask of valid user address bits. Must be called before the device can be opened.
pub(crate) fn set_address_mask(mask: u64) {
    ADDRESS_MASK.store(mask, Relaxed);
}

/// Strips the pointer authentication code (PAC) from a return address.
#[inline(always)]
pub(crate) fn strip_pac(return_address: u64) -> u64 {
    if HAS_LINK_REGISTER {
        return_address & ADDRESS_MASK.load(Relaxed)
    } else {
        return_address
    }
}
