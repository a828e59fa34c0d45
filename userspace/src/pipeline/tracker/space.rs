//! What a process has mapped at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::code::address::{Address, FileOffset};
use crate::pipeline::event::{Backing, Mapping};

/// Mappings that do not overlap, by their start. A clone shares them until either side changes.
#[derive(Clone, Default)]
pub struct AddressSpace(Arc<BTreeMap<u64, Mapping>>);

impl AddressSpace {
    /// Adds a mapping, cutting away what it covers. Says whether that changed the meaning of any
    /// address of code.
    pub fn map(&mut self, new: Mapping) -> bool {
        if new.range.is_empty() {
            return false;
        }
        let mappings = Arc::make_mut(&mut self.0);
        let mut code_changed = false;
        while let Some((&start, old)) = mappings.range(..new.range.end).next_back()
            && old.range.end > new.range.start
        {
            let old = old.clone();
            mappings.remove(&start);
            code_changed |= replaces_code(&old, &new);
            if old.range.end > new.range.end {
                let above = Mapping {
                    range: new.range.end..old.range.end,
                    offset: old.offset.wrapping_add(new.range.end - start),
                    backing: old.backing.clone(),
                };
                mappings.insert(new.range.end, above);
            }
            if start < new.range.start {
                let range = start..new.range.start;
                mappings.insert(start, Mapping { range, ..old });
            }
        }
        mappings.insert(new.range.start, new);
        code_changed
    }

    pub fn find(&self, address: Address) -> Option<(&Backing, FileOffset)> {
        let (start, mapping) = self.0.range(..=address.0).next_back()?;
        let offset = FileOffset(mapping.offset.wrapping_add(address.0 - start));
        (address.0 < mapping.range.end).then_some((&mapping.backing, offset))
    }
}

fn replaces_code(old: &Mapping, new: &Mapping) -> bool {
    let shift = |mapping: &Mapping| mapping.offset.wrapping_sub(mapping.range.start);
    match (&old.backing, &new.backing) {
        (Backing::Image(a), Backing::Image(b)) => !Arc::ptr_eq(a, b) || shift(old) != shift(new),
        (Backing::Generated(a), Backing::Generated(b)) => !Arc::ptr_eq(a, b),
        (Backing::Image(_) | Backing::Generated(_), _) => true,
        (Backing::Data(_) | Backing::Anonymous, _) => false,
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_address_is_in_the_last_mapping_that_covered_it(
            ranges in prop::collection::vec((0..40u64, 0..20u64, 0..1000u64), 0..12),
        ) {
            let mut space = AddressSpace::default();
            let mut model = [const { None }; 64];
            for (number, (start, size, offset)) in ranges.into_iter().enumerate() {
                let path: Arc<Path> = Path::new(&number.to_string()).into();
                for into in 0..size {
                    model[(start + into) as usize] = Some((path.clone(), offset + into));
                }
                let backing = Backing::Data(path);
                space.map(Mapping { range: start..start + size, offset, backing });
            }
            for (address, expected) in (0..).zip(model) {
                let found = space.find(Address(address)).map(|found| match found {
                    (Backing::Data(path), offset) => (path.clone(), offset.0),
                    _ => unreachable!(),
                });
                prop_assert_eq!(found, expected);
            }
        }
    }
}
