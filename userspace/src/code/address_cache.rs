//! A cache keyed by process and virtual address. Nearly every frame lookup hits here.

use super::address::Address;

/// The cache can be small, because an evicted address costs only a few lookups to resolve again.
const SLOTS: usize = 1 << 14;

/// Returns how many instructions may keep a cached unwind rule or symbol between two intervals of a
/// continuous recording, given the location count of the last interval's profile. Without a limit,
/// the caches would grow with a recording's duration rather than with its working set.
pub fn max_cached_instructions(locations: usize) -> usize {
    (4 * locations).clamp(1 << 12, 1 << 17)
}

/// Identifies one state of one process's code mappings. Changing it invalidates the process's cache
/// entries without scanning for them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MappingsVersion(u64);

impl MappingsVersion {
    /// Increments this counter and returns it. The result is never the default, which marks an
    /// empty cache slot.
    pub fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

#[derive(Clone, Copy)]
struct Slot<T> {
    version: MappingsVersion,
    address: Address,
    value: T,
}

/// A direct-mapped cache: each address has one slot, and evicts its previous occupant.
pub struct AddressCache<T>(Box<[Slot<T>; SLOTS]>);

impl<T: Copy> AddressCache<T> {
    /// `filler` initialises the empty slots, and is never returned.
    pub fn new(filler: T) -> Self {
        let empty = Slot {
            version: MappingsVersion::default(),
            address: Address(0),
            value: filler,
        };
        // Allocate through a `Vec`: the array is too large for a thread's stack.
        let slots = vec![empty; SLOTS].try_into();
        Self(slots.unwrap_or_else(|_| unreachable!("the length is right")))
    }

    #[inline(always)]
    pub fn lookup_fn<'a>(&'a self, version: MappingsVersion) -> impl Fn(Address) -> Option<&'a T> {
        let slots = &*self.0;
        move |address| {
            let slot = &slots[slot_index(version, address)];
            (slot.address == address && slot.version == version).then_some(&slot.value)
        }
    }

    pub fn insert(&mut self, version: MappingsVersion, address: Address, value: T) {
        self.0[slot_index(version, address)] = Slot {
            version,
            address,
            value,
        };
    }

    pub fn clear(&mut self) {
        for slot in &mut *self.0 {
            slot.version = MappingsVersion::default();
        }
    }
}

#[inline(always)]
fn slot_index(version: MappingsVersion, address: Address) -> usize {
    // Mix in the version, so that processes with the same addresses use different slots.
    let hash = (address.0 as u32 ^ (version.0 as u32).swap_bytes()).wrapping_mul(0x9e37_79b1);
    (hash >> (u32::BITS - SLOTS.ilog2())) as usize
}
