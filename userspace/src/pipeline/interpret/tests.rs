use std::path::Path;

use proptest::prelude::*;

use super::*;
use crate::pipeline::event::{Backing, FileRead, Mapping, RawSample};
use crate::profile::{FileKind, Name};

fn interpreter() -> Interpreter {
    Interpreter::new(Info::default(), 0, File::default(), false)
}

fn sample(batch: &mut Batch, pid: u32, cause: Cause) {
    let sample = RawSample {
        event: 0,
        cpu: 0,
        cause,
        in_kernel: false,
        first_word: 0,
        n_kernel: 0,
        unwound: Default::default(),
        n_user: 0,
        n_stack: 0,
        chain_is_cut: false,
        registers: None,
        stack_base: 0,
    };
    batch.push(1, pid, pid, EventData::Sample(sample));
}

#[test]
fn a_fault_ends_in_its_file_or_in_swap_and_its_bytes_count_once() {
    let page = crate::sys::page_size() as u64;
    let (mut interpreter, mut batch) = (interpreter(), Batch::default());
    let path: std::sync::Arc<Path> = Path::new("/data").into();
    for (start, backing) in [
        (page, Backing::Data(path.clone())),
        (2 * page, Backing::Anonymous),
    ] {
        let (range, offset) = (start..start + page, 7 * page);
        batch.push(
            0,
            1,
            1,
            EventData::Map(Mapping {
                range,
                offset,
                backing,
            }),
        );
    }
    let read = FileRead {
        path,
        offset: 7 * page,
        bytes: 4 * page,
        in_fault: true,
    };
    sample(&mut batch, 1, Cause::Read(read.into()));
    sample(&mut batch, 1, Cause::MajorFault(page + 5));
    sample(&mut batch, 1, Cause::MajorFault(2 * page));
    interpreter.feed(&mut batch);
    let profile = &*interpreter.profile();
    let found = profile.samples.iter().map(|sample| {
        let last = &profile.locations[profile.walk(sample.stack).next().unwrap().index()];
        let file = profile.files[last.file].path.to_str().unwrap();
        (file, last.offset / page, sample.weight, sample.bytes / page)
    });
    let expected = [("/data", 7, 0, 4), ("/data", 7, 1, 0), ("[swap]", 0, 1, 1)];
    assert_eq!(found.collect::<Vec<_>>(), expected);
}

#[test]
fn compacting_keeps_only_what_the_remaining_samples_need() {
    let (mut interpreter, mut batch) = (interpreter(), Batch::default());
    for pid in 1..=1000 {
        batch.push(0, pid, pid, EventData::Exec(Name::new(format!("p{pid}"))));
        sample(&mut batch, pid, Cause::Count(1));
    }
    interpreter.feed(&mut batch);
    interpreter.profile().samples.drain(..999);
    interpreter.compact();
    sample(&mut batch, 5, Cause::Count(1));
    interpreter.feed(&mut batch);
    let profile = &*interpreter.profile();
    let names = profile
        .samples
        .iter()
        .map(|it| &*profile.threads[it.thread].process);
    assert_eq!(names.collect::<Vec<_>>(), ["p1000", "p5"]);
    assert_eq!((profile.threads.len(), profile.stacks.len()), (2, 1));
}

proptest! {
    /// Addresses from 100 on are not of code. Few others, so that chains share their outer frames.
    #[test]
    fn each_chain_gives_its_own_frames_whatever_came_before(
        chains in prop::collection::vec(
            (prop::collection::vec(prop_oneof![20 => 1..3u64, 1 => Just(200)], 0..8), any::<bool>()),
            1..30,
        ),
    ) {
        let (mut interpreter, mut batch) = (interpreter(), Batch::default());
        let backing = Backing::Generated(crate::code::image::JitMap::recorded(1, 0).into());
        batch.push(0, 1, 1, EventData::Map(Mapping { range: 0..100, offset: 0, backing }));
        for (chain, is_cut) in &chains {
            sample(&mut batch, 1, Cause::Count(1));
            let Some(Event { data: EventData::Sample(raw), .. }) = batch.events.last_mut() else {
                unreachable!()
            };
            (raw.first_word, raw.n_user) = (batch.words.len(), 1 + chain.len() as u16);
            raw.chain_is_cut = *is_cut;
            batch.words.extend([50].iter().chain(chain));
        }
        interpreter.feed(&mut batch);
        let profile = &*interpreter.profile();
        prop_assert_eq!(profile.samples.len(), chains.len());
        let mut ids = std::collections::HashMap::new();
        for (sample, (chain, is_cut)) in profile.samples.iter().zip(&chains) {
            let calls = chain.iter().take_while(|&&to| to < 100).map(|to| Some(to - 1));
            let mut expected: Vec<_> = [Some(50)].into_iter().chain(calls).collect();
            expected.extend((*is_cut && expected.len() > chain.len()).then_some(None));
            let found = profile.walk(sample.stack).map(|id| {
                let location = &profile.locations[id];
                let is_code = profile.files[location.file].kind == FileKind::Jit;
                is_code.then_some(location.offset)
            });
            prop_assert_eq!(&found.collect::<Vec<_>>(), &expected);
            prop_assert_eq!(*ids.entry(expected).or_insert(sample.stack), sample.stack);
        }
    }
}
