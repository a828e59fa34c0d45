//! What was found lately at each address of each process. Nearly every frame is found here.

use super::address::Address;

/// An address that has lost its slot costs a few lookups to find again.
const SLOTS: usize = 1 << 14;

/// One state of one process's code. It changes whenever an address of code changes its meaning,
/// which voids the process's entries without a search for them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpaceVersion(u64);

impl SpaceVersion {
    /// Never the default, which marks an empty slot.
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

#[derive(Clone, Copy)]
struct Slot<T> {
    version: SpaceVersion,
    address: Address,
    value: T,
}

/// Direct-mapped: an address has one slot, and takes it from whichever had it.
pub struct AddressCache<T>(Box<[Slot<T>; SLOTS]>);

impl<T: Copy> AddressCache<T> {
    /// `filler` is for the empty slots, and is never found.
    pub fn new(filler: T) -> Self {
        let empty = Slot {
            version: SpaceVersion::default(),
            address: Address(0),
            value: filler,
        };
        // Through a vector, since the array is too large for a thread's stack.
        let slots = vec![empty; SLOTS].try_into();
        Self(slots.unwrap_or_else(|_| unreachable!("the length is right")))
    }

    /// Looks up the addresses of one process.
    #[inline(always)]
    pub fn of_process<'a>(&'a self, version: SpaceVersion) -> impl Fn(Address) -> Option<&'a T> {
        let slots = &*self.0;
        move |address| {
            let slot = &slots[slot_index(version, address)];
            (slot.address == address && slot.version == version).then_some(&slot.value)
        }
    }

    pub fn insert(&mut self, version: SpaceVersion, address: Address, value: T) {
        self.0[slot_index(version, address)] = Slot {
            version,
            address,
            value,
        };
    }

    pub fn clear(&mut self) {
        for slot in &mut *self.0 {
            slot.version = SpaceVersion::default();
        }
    }
}

#[inline(always)]
fn slot_index(version: SpaceVersion, address: Address) -> usize {
    // The version keeps processes that share their addresses from sharing their slots.
    let hash = (address.0 as u32 ^ (version.0 as u32).swap_bytes()).wrapping_mul(0x9e37_79b1);
    (hash >> (u32::BITS - SLOTS.ilog2())) as usize
}
