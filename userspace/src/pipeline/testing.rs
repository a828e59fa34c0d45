//! Made-up batches, and a way to compare the profiles that come of them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Pipeline;
use super::event::{Backing, Batch, Cause, EventData, Mapping, RawSample};
use crate::code::image::JitMap;
use crate::profile::{EventKind, File, Info, Name, Profile, StackEnd, Unit};

/// Addresses below this are of code, once [`map_code`] has been called.
pub const CODE_END: u64 = 100;

/// Its events are `cpu` and `off-cpu`.
pub fn pipeline() -> Pipeline {
    let event = |name, unit| EventKind {
        name: Name::new(name),
        unit,
        period_ns: None,
    };
    let info = Info {
        events: vec![
            event("cpu", Unit::Samples),
            event("off-cpu", Unit::Microseconds),
        ],
        ..Info::default()
    };
    Pipeline::new(info, 0, File::default())
}

pub fn map_code(batch: &mut Batch, time: u64, pid: u32) {
    let mapping = Mapping {
        range: 0..CODE_END,
        offset: 0,
        backing: Backing::Generated(JitMap::recorded(pid, u64::MAX).into()),
    };
    batch.push(time, pid, pid, EventData::Map(mapping));
}

/// Adds a sample with this instruction pointer and these return addresses, and lets the caller
/// change it.
pub fn sample<'a>(
    batch: &'a mut Batch,
    time: u64,
    pid: u32,
    cause: Cause,
    chain: &[u64],
) -> &'a mut RawSample {
    let sample = raw_sample(batch, cause, chain);
    batch.push(time, pid, pid, EventData::Sample(sample));
    last_sample(batch)
}

/// Like [`sample`], by [`Batch::push_plain`].
pub fn plain_sample<'a>(
    batch: &'a mut Batch,
    time: u64,
    pid: u32,
    cause: Cause,
    chain: &[u64],
) -> &'a mut RawSample {
    let sample = raw_sample(batch, cause, chain);
    batch.push_plain(time, pid, pid, sample);
    last_sample(batch)
}

fn raw_sample(batch: &mut Batch, cause: Cause, chain: &[u64]) -> RawSample {
    let sample = RawSample {
        event: matches!(cause, Cause::Switch).into(),
        cpu: 0,
        cause,
        in_kernel: false,
        first_word: batch.words.len(),
        n_kernel: 0,
        unwound: Default::default(),
        n_user: chain.len() as u16,
        n_stack: 0,
        chain_is_cut: false,
        copy_is_short: false,
        registers: None,
        stack_base: 0,
    };
    batch.words.extend(chain);
    sample
}

fn last_sample(batch: &mut Batch) -> &mut RawSample {
    match batch.events.last_mut().map(|event| &mut event.data) {
        Some(EventData::Sample(sample)) => sample,
        _ => unreachable!(),
    }
}

/// A thread id, an event, whether the stack is whole, and its files and offsets, innermost first.
pub type Key = (u32, u8, bool, Vec<(PathBuf, u64)>);

/// The weight of each distinct stack in these profiles together.
pub fn weights<'a>(profiles: impl IntoIterator<Item = &'a Profile>) -> BTreeMap<Key, u64> {
    let mut weights = BTreeMap::new();
    for profile in profiles {
        for sample in &profile.samples {
            let frames = profile.walk(sample.stack).map(|id| {
                let location = &profile.locations[id];
                (profile.files[location.file].path.clone(), location.offset)
            });
            let tid = profile.threads[sample.thread].tid;
            let is_whole = sample.end == StackEnd::Whole;
            let key = (tid, sample.event, is_whole, frames.collect());
            *weights.entry(key).or_default() += sample.weight;
        }
    }
    weights
}
