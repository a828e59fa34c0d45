//! Test helpers that build synthetic batches and compare the resulting profiles.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Pipeline;
use super::event::{Backing, Batch, Cause, EventData, Mapping, RawSample};
use crate::code::image::JitMap;
use crate::profile::{EventKind, File, FileKind, Info, KERNEL, Profile, Unit, UnwindStatus};

/// End of the address range that [`map_code`] maps as code.
pub const CODE_END: u64 = 100;

/// Returns a pipeline that records the events `cpu` and `off-cpu`.
pub fn pipeline() -> Pipeline {
    let info = Info {
        events: vec![
            EventKind::count("cpu", Unit::Samples, None),
            EventKind::interval("off-cpu"),
        ],
        ..Info::default()
    };
    Pipeline::new(info, 0, File::new(FileKind::KERNEL, KERNEL))
}

/// Maps the addresses below [`CODE_END`] as JIT code, which needs no file.
pub fn map_code(batch: &mut Batch, time: u64, pid: u32) {
    let mapping = Mapping {
        range: 0..CODE_END,
        offset: 0,
        backing: Backing::Jit(JitMap::recorded(pid, u64::MAX).into()),
    };
    batch.push(time, pid, pid, EventData::Map(mapping));
}

/// Adds and returns a sample. `chain` is an instruction pointer followed by return addresses.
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

/// Like [`sample`], but uses [`Batch::push_counter_sample`], the kernel module's fast path for
/// timer and counter overflows. `cause` must be a [`Cause::Count`].
pub fn counter_sample<'a>(
    batch: &'a mut Batch,
    time: u64,
    pid: u32,
    cause: Cause,
    chain: &[u64],
) -> &'a mut RawSample {
    let sample = raw_sample(batch, cause, chain);
    batch.push_counter_sample(time, pid, pid, sample);
    last_sample(batch)
}

fn raw_sample(batch: &mut Batch, cause: Cause, chain: &[u64]) -> RawSample {
    let sample = RawSample {
        first_word: batch.words.len(),
        n_user_fp_frames: chain.len() as u16,
        ..RawSample::without_frames(
            matches!(cause, Cause::Switch | Cause::Asleep).into(),
            0,
            cause,
        )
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

/// TID, event index, whether the stack is complete, and its (file, offset) frames, innermost first.
pub type StackKey = (u32, u8, bool, Vec<(PathBuf, u64)>);

/// Sums the weights of each distinct stack over all `profiles`.
pub fn weights<'a>(profiles: impl IntoIterator<Item = &'a Profile>) -> BTreeMap<StackKey, u64> {
    let mut weights = BTreeMap::new();
    for profile in profiles {
        for sample in &profile.samples {
            let frames = profile.walk(sample.stack).map(|id| {
                let location = &profile.locations[id];
                (profile.files[location.file].path.clone(), location.offset)
            });
            let tid = profile.threads[sample.thread].tid;
            let is_complete = sample.status == UnwindStatus::Complete;
            let key = (tid, sample.event, is_complete, frames.collect());
            *weights.entry(key).or_default() += sample.weight;
        }
    }
    weights
}
