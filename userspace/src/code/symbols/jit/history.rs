//! Records which JIT functions have occupied an address over time, and when each was loaded.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use crate::profile::Name;
use crate::profile::name::join_candidates;

/// Limit on the loads kept for all addresses together. Each address keeps its newest.
const MAX_LOADS: usize = 1 << 20;
const MIN_LOADS_PER_ADDRESS: usize = 8;
/// Limit on (record, address) matches. In a crafted file every record could cover every address.
const MAX_MATCHES: usize = 1 << 26;

/// One load of a function. It happened at some time within `loaded`, in sample-clock nanoseconds.
#[derive(Clone, Debug, PartialEq)]
struct Load<N> {
    /// `None` represents all earlier loads, which were evicted.
    name: Option<N>,
    loaded: RangeInclusive<u64>,
}

/// The loads at one address, oldest first. The first is assumed to be there from the beginning,
/// since a runtime that starts logging late lists its existing code.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History(Arc<[Load<Name>]>);

impl History {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the indices of the loads that may have occupied the address during `time`.
    pub fn candidates(&self, time: RangeInclusive<u64>) -> Range<usize> {
        // How many loads had certainly happened by the start of `time`, and possibly by its end.
        let certain = self.0.partition_point(|it| it.loaded.end() <= time.start());
        let possible = self.0.partition_point(|it| it.loaded.start() <= time.end());
        let first = certain.saturating_sub(1);
        first..possible.max(first + 1).min(self.0.len())
    }

    /// Joins the candidates' names, newest first, as in `new or old`.
    pub fn name(&self, candidates: Range<usize>) -> Option<Name> {
        let loads = &self.0[candidates];
        loads.last()?.name.as_ref()?;
        let evicted = Name::new("..");
        let names = loads.iter().map(|it| it.name.as_ref().unwrap_or(&evicted));
        join_candidates(names.rev())
    }
}

/// Builds the histories of given addresses from a file's records. Memory use depends on the number
/// of addresses, not on the file's size. `N` is a name or a reference to one.
pub struct HistoryBuilder<'a, N> {
    addresses: &'a [u64],
    sorted: Vec<u64>,
    /// Parallel to `sorted`.
    loads: Vec<VecDeque<Load<N>>>,
    matches: usize,
}

impl<'a, N: Clone> HistoryBuilder<'a, N> {
    pub fn new(addresses: &'a [u64]) -> Self {
        let mut sorted = addresses.to_vec();
        sorted.sort_unstable();
        Self {
            addresses,
            loads: vec![VecDeque::new(); sorted.len()],
            sorted,
            matches: 0,
        }
    }

    /// Adds the file's next record. Returns false if the caller should stop reading.
    pub fn add(
        &mut self,
        (start, size): (u64, u64),
        loaded: RangeInclusive<u64>,
        name: impl FnOnce() -> N,
    ) -> bool {
        let index = |address| self.sorted.partition_point(|&it| it < address);
        let covered = index(start)..index(start.saturating_add(size));
        if covered.is_empty() {
            return true;
        }
        self.matches += covered.len();
        let max_loads = (MAX_LOADS / self.sorted.len()).max(MIN_LOADS_PER_ADDRESS);
        let name = Some(name());
        let load = Load { name, loaded };
        for loads in &mut self.loads[covered] {
            if loads.len() == max_loads {
                loads.pop_front();
                loads[0].name = None;
            }
            loads.push_back(load.clone());
        }
        self.matches < MAX_MATCHES
    }

    /// Returns the histories in the order of the addresses.
    pub fn finish(self, mut resolve: impl FnMut(&N) -> Option<Name>) -> Vec<History> {
        if self.matches >= MAX_MATCHES {
            // An unread record could have replaced any name.
            return vec![History::default(); self.addresses.len()];
        }
        let history = |&address: &u64| {
            let loads = self.loads[self.sorted.partition_point(|&it| it < address)].iter();
            let loads = loads.map(|load| Load {
                name: load.name.as_ref().and_then(&mut resolve),
                loaded: load.loaded.clone(),
            });
            let mut loads: Vec<_> = loads.collect();
            loads.dedup_by(|later, earlier| later.name == earlier.name);
            History(loads.into())
        };
        self.addresses.iter().map(history).collect()
    }
}

#[cfg(test)]
impl History {
    pub fn name_at(&self, time: RangeInclusive<u64>) -> String {
        self.name(self.candidates(time)).unwrap_or_default().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_evicted_load_never_resolves_to_a_later_name() {
        let addresses: Vec<u64> = (0..MAX_LOADS as u64 / 8).collect();
        let mut histories = HistoryBuilder::new(&addresses);
        for time in 1..=20 {
            histories.add((0, 1), time..=time, || Name::new(format!("f{time}")));
        }
        let history = &histories.finish(|name| Some(name.clone()))[0];
        let names = [3..=3, 13..=13, 13..=14, 14..=14, 0..=30].map(|time| history.name_at(time));
        assert_eq!(
            names,
            ["", "", "f14 or ..", "f14", "f20 or f19 or f18 or .."]
        );
    }
}
