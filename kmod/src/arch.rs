// SPDX-License-Identifier: GPL-2.0

//! What the walks need to know of the processor. It needs `core` alone.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A call leaves its return address in a register, and the function may sign it before saving it.
pub(crate) const HAS_LINK_REGISTER: bool = cfg!(target_arch = "aarch64");

/// How far below `sp` the innermost frame record may lie. On arm64, Go has it one word below.
pub(crate) const RECORD_BELOW_SP: u64 = if HAS_LINK_REGISTER { 8 } else { 0 };

static ADDRESS_MASK: AtomicU64 = AtomicU64::new(u64::MAX);

/// Says which bits a user address can have. To be called before any file can be opened.
pub(crate) fn set_address_mask(mask: u64) {
    ADDRESS_MASK.store(mask, Relaxed);
}

/// A return address without the signature of pointer authentication.
#[inline(always)]
pub(crate) fn unsigned(return_address: u64) -> u64 {
    if HAS_LINK_REGISTER {
        return_address & ADDRESS_MASK.load(Relaxed)
    } else {
        return_address
    }
}
