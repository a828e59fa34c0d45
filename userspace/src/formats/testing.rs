//! Test helpers shared by all formats.

use anyhow::Result;

use super::folded;
use crate::analysis::{Calls, Filter, Grouping, Quality, Selection};
use crate::profile::Profile;

pub fn as_folded(profile: &Profile) -> String {
    let selection = Selection::new(profile, &Filter::default()).unwrap();
    let mut text = Vec::new();
    folded::write(&Calls::new(&selection, Grouping::Name), 0, &mut text).unwrap();
    String::from_utf8(text).unwrap()
}

/// Returns a copy of `good` with up to three small mutations, determined by `seed`.
pub fn mutated(good: &[u8], seed: u64) -> Vec<u8> {
    let mut random = crate::testing::random(seed);
    let mut bytes = good.to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        let end = (at + random.usize(1..=8)).min(bytes.len());
        match random.u8(..12) {
            0 => bytes.truncate(at + 1),
            1 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            2 => drop(bytes.drain(at + 1..end)),
            3 | 4 => bytes[at..end].fill(random.choice([0, 0xff, b'9']).unwrap()),
            5..8 => bytes[at] = good[random.usize(..good.len())],
            _ => bytes[at] = random.u8(..),
        }
    }
    bytes
}

/// Checks that each of many mutations of a valid file is rejected or yields consistent totals.
pub fn survives_mutation(good: &[u8], read: impl Fn(&[u8]) -> Result<Profile>) {
    read(good).unwrap();
    let rounds = std::env::var("SYSPROF_MUTATIONS").map_or(2000, |text| text.parse().unwrap());
    for seed in 0..rounds {
        let bytes = mutated(good, seed);
        let Ok(profile) = read(&bytes) else { continue };
        let selection = Selection::new(&profile, &Filter::default()).unwrap();
        let calls = Calls::new(&selection, Grouping::Function);
        let selves: u64 = calls.functions().iter().map(|cost| cost.own).sum();
        assert_eq!(selves, calls.weight(), "seed {seed}");
        assert_eq!(
            Quality::new(&selection).samples,
            calls.samples,
            "seed {seed}"
        );
    }
}
