//! Tests the pipeline on synthetic batches. `Pipeline::cut` rotates the profile; the finished
//! profile of that interval is called a cut. A site is a PC in the unwinder's address cache.
//! `Cause::Count(n)` marks a timer or counter sample of weight `n`.

use std::path::Path;
use std::sync::Arc;

use proptest::prelude::*;

use super::event::{Backing, FileRead, Mapping};
use super::testing::{CODE_END, map_code, pipeline, sample, weights};
use super::*;
use crate::arch::{RegisterSet, Registers};
use crate::code::address::ElfAddress;
use crate::code::image::{Contents, Image, open_regular};
use crate::code::symbols::SymbolizeMode;
use crate::profile::Name;

const SECOND: u64 = 1_000_000_000;

#[test]
fn a_page_fault_is_attributed_to_its_file_or_swap_and_counted_once() {
    let page = crate::sys::page_size() as u64;
    let mut pipeline = pipeline();
    let mut batch = Batch::default();
    let path: Arc<Path> = Path::new("/data").into();
    for (start, backing) in [
        (page, Backing::Data(path.clone())),
        (2 * page, Backing::Anonymous),
    ] {
        let mapping = Mapping {
            range: start..start + page,
            offset: 7 * page,
            backing,
        };
        batch.push(0, 1, 1, EventData::Map(mapping));
    }
    let read = FileRead {
        path,
        offset: 7 * page,
        bytes: 4 * page,
        in_fault: true,
    };
    sample(&mut batch, 1, 1, Cause::Read(read.into()), &[]);
    sample(&mut batch, 1, 1, Cause::MajorFault(page + 5), &[]);
    sample(&mut batch, 1, 1, Cause::MajorFault(2 * page), &[]);
    pipeline.feed(&mut batch);
    let profile = &*pipeline.profile();
    let found = profile.samples.iter().map(|sample| {
        // The leaf frame.
        let last = &profile.locations[profile.walk(sample.stack).next().unwrap()];
        let file = profile.files[last.file].path.to_str().unwrap();
        (file, last.offset / page, sample.weight, sample.bytes / page)
    });
    let expected = [("/data", 7, 0, 4), ("/data", 7, 1, 0), ("[swap]", 0, 1, 1)];
    assert_eq!(found.collect::<Vec<_>>(), expected);
}

#[test]
fn compacting_drops_unreferenced_entries() {
    let mut pipeline = pipeline();
    let mut batch = Batch::default();
    for pid in 1..=1000 {
        batch.push(0, pid, pid, EventData::Exec(Name::new(format!("p{pid}"))));
        sample(&mut batch, 1, pid, Cause::Count(1), &[]);
    }
    pipeline.feed(&mut batch);
    pipeline.profile().samples.drain(..999);
    pipeline.compact();
    batch.clear();
    sample(&mut batch, 1, 5, Cause::Count(1), &[]);
    pipeline.feed(&mut batch);
    let profile = &*pipeline.profile();
    let threads = profile.samples.iter().map(|it| &profile.threads[it.thread]);
    let names: Vec<_> = threads.map(|thread| &*thread.process).collect();
    assert_eq!(names, ["p1000", "p5"]);
    assert_eq!((profile.threads.len(), profile.stacks.len()), (2, 1));
}

#[test]
fn a_late_sample_survives_a_cut_but_not_a_reset() {
    let mut pipeline = pipeline();
    let mut batch = Batch::default();
    sample(&mut batch, SECOND - 1, 1, Cause::Count(1), &[]);
    pipeline.cut(SECOND);
    pipeline.feed(&mut batch);
    assert_eq!(pipeline.profile().samples.len(), 1);
    pipeline.reset(2 * SECOND);
    pipeline.feed(&mut batch);
    assert_eq!(pipeline.profile().samples.len(), 0);
}

#[test]
fn python_code_counts_towards_a_batchs_size() {
    let mut batch = Batch::default();
    // Four 64-bit words of encoded Python code objects.
    batch.python_code.extend([0; 4]);
    assert_eq!(batch.bytes(), 32);
}

#[test]
fn a_sample_that_moves_to_a_later_batch_keeps_its_registers() {
    let (mut batch, mut later) = (Batch::default(), Batch::default());
    for time in [1, 3, 4] {
        sample(&mut batch, time, 7, Cause::Count(1), &[time]).registers = Some(Registers {
            others: RegisterSet(0b11),
            ..Registers::default()
        });
        batch.words.extend([10 * time, 100 * time]);
    }
    batch.move_events_after(2, &mut later);
    assert_eq!(later.words, [3, 30, 300, 4, 40, 400]);
    let EventData::Sample(last) = &later.events[1].data else {
        panic!("not a sample");
    };
    assert_eq!(last.other_registers(&later.words), [40, 400]);
}

fn entry_offset(image: &Image) -> u64 {
    let elf = image.elf().unwrap();
    ElfAddress(elf.entry).to_offset(&elf.segments).unwrap().0
}

/// Adds a process that maps a deleted file, is sampled at its entry point, and exits.
fn run_briefly(batch: &mut Batch, time: u64, pid: u32) -> std::sync::Weak<Image> {
    let contents = Contents::from(open_regular("/proc/self/exe").unwrap());
    let image = Arc::new(Image::opened(format!("/gone/{pid}").into(), Ok(contents)));
    let mapping = Mapping {
        range: 0..1 << 40,
        offset: 0,
        backing: Backing::Image(image.clone()),
    };
    batch.push(time, pid, pid, EventData::Map(mapping));
    sample(batch, time, pid, Cause::Count(1), &[entry_offset(&image)]);
    batch.push(time, pid, pid, EventData::Exit);
    Arc::downgrade(&image)
}

#[test]
fn a_file_is_closed_after_its_last_process_and_still_symbolized() {
    let mut pipeline = pipeline();
    let symbolizer = Symbolizer::default();
    let limit = IdleLimit {
        files: 8,
        nanoseconds: SECOND,
    };
    let mut batch = Batch::default();
    let first = run_briefly(&mut batch, SECOND, 1);
    pipeline.feed(&mut batch);
    batch.clear();
    for now in 4..=5 {
        assert!(first.strong_count() > 0);
        pipeline.housekeep(limit, now * SECOND, &symbolizer);
    }
    assert_eq!(pipeline.files.cache.open_files(), 0);
    // Another file reuses its site IDs.
    run_briefly(&mut batch, 6 * SECOND, 2);
    pipeline.feed(&mut batch);
    let profile = symbolizer.symbolize(pipeline.cut(7 * SECOND), SymbolizeMode::Final);
    assert_eq!(first.strong_count(), 0);
    let leaves = profile.samples.iter().map(|sample| {
        let location = &profile.locations[profile.walk(sample.stack).next().unwrap()];
        let function = &profile.functions[location.frames[0].function];
        format!("{} {}", profile.files[location.file].name(), function.name)
    });
    let expected = ["/gone/1 _start", "/gone/2 _start"];
    assert_eq!(leaves.collect::<Vec<_>>(), expected);
}

/// Symbolizes one profile per entry of `offsets`, with samples at this program's `entry` point and
/// at `entry + offset + 1 ..= entry + offset + 99`. Returns the peak numbers of cached sites and
/// symbols, and how often the symbol cache was cleared.
fn cache_peaks(offsets: impl Iterator<Item = u64>) -> (usize, usize, usize) {
    let (mut pipeline, symbolizer) = (pipeline(), Symbolizer::default());
    let mut batch = Batch::default();
    let entry = entry_offset(&run_briefly(&mut batch, 0, 1).upgrade().unwrap());
    batch.events.truncate(1);
    let (mut sites, mut symbols, mut clears, mut last_symbols) = (0, 0, 0, 0);
    for (second, first) in (1..).zip(offsets) {
        let now = second * SECOND;
        for offset in [0].into_iter().chain(first + 1..first + 100) {
            sample(&mut batch, now, 1, Cause::Count(1), &[entry + offset]);
        }
        pipeline.feed(&mut batch);
        batch.clear();
        let cut = symbolizer.symbolize_cut(pipeline.cut(now));
        let leaf = &cut.locations[cut.walk(cut.samples[0].stack).next().unwrap()];
        assert_eq!(&*cut.functions[leaf.frames[0].function].name, "_start");
        let files = pipeline.files.symbols.values();
        let cached: usize = files.map(|it| it.symbols.cached_offsets()).sum();
        clears += usize::from(cached < std::mem::replace(&mut last_symbols, cached));
        sites = sites.max(pipeline.files.cache.site_count());
        symbols = symbols.max(cached);
    }
    (sites, symbols, clears)
}

#[test]
fn cache_size_across_cuts_is_bounded_by_the_working_set() {
    // Each profile adds 99 sites, and the 42nd exceeds the cache's limit of 4,096.
    let always_new = (0..1000).map(|cut| 100 * cut);
    assert_eq!(cache_peaks(always_new), (1 + 41 * 99, 1 + 42 * 99, 23));
    let recurring = (0..1000).map(|cut| 100 * (cut % 10));
    assert_eq!(cache_peaks(recurring), (991, 991, 0));
}

#[derive(Clone, Debug)]
enum Step {
    Sample(Vec<u64>),
    Sleep(Vec<u64>),
    Wake,
    Exec,
}

/// Generates call chains from so few addresses that they share frames. Some addresses are not code.
fn chain() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(prop_oneof![20 => 1..3u64, 1 => Just(2 * CODE_END)], 0..8)
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => chain().prop_map(Step::Sample),
        2 => chain().prop_map(Step::Sleep),
        2 => Just(Step::Wake),
        1 => Just(Step::Exec),
    ]
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn cuts_add_up_to_the_whole_profile(
        steps in prop::collection::vec((1..3u32, step(), 0..5000u64, any::<bool>()), 0..60),
    ) {
        let mut whole = pipeline();
        let mut pieces = pipeline();
        let mut cuts = Vec::new();
        let mut batch = Batch::default();
        let mut is_asleep = [false; 3];
        let mut now = 0;
        (1..3).for_each(|pid| map_code(&mut batch, 0, pid));
        for (pid, step, pause, is_cut) in steps {
            now += pause;
            if std::mem::take(&mut is_asleep[pid as usize]) {
                batch.push(now, pid, pid, EventData::SwitchIn);
            }
            match step {
                Step::Sample(chain) => {
                    sample(&mut batch, now, pid, Cause::Count(1), &chain);
                }
                Step::Sleep(chain) => {
                    sample(&mut batch, now, pid, Cause::Switch, &chain);
                    is_asleep[pid as usize] = true;
                }
                Step::Wake => {}
                Step::Exec => {
                    batch.push(now, pid, pid, EventData::Exec(Name::new("new")));
                    map_code(&mut batch, now, pid);
                }
            }
            batch.losses.overrun = pause;
            whole.feed(&mut batch);
            pieces.feed(&mut batch);
            batch.clear();
            if is_cut {
                cuts.push(pieces.cut(now).profile);
            }
        }
        cuts.push(pieces.cut(now).profile);
        let whole = whole.cut(now).profile;
        prop_assert_eq!(weights(&cuts), weights([&whole]));
        let sum = |field: fn(&Info) -> u64| cuts.iter().map(|cut| field(&cut.info)).sum::<u64>();
        prop_assert_eq!(sum(|info| info.duration), whole.info.duration);
        prop_assert_eq!(sum(|info| info.losses.overrun), whole.info.losses.overrun);
    }

    #[test]
    fn frames_do_not_depend_on_the_previous_stack(
        chains in prop::collection::vec((chain(), any::<bool>()), 1..30),
    ) {
        let mut pipeline = pipeline();
        let mut batch = Batch::default();
        map_code(&mut batch, 0, 1);
        for (chain, is_truncated) in &chains {
            let chain = [&[50], &chain[..]].concat();
            sample(&mut batch, 1, 1, Cause::Count(1), &chain).fp_chain_truncated = *is_truncated;
        }
        pipeline.feed(&mut batch);
        let profile = &*pipeline.profile();
        prop_assert_eq!(profile.samples.len(), chains.len());
        let mut ids = std::collections::HashMap::new();
        for (sample, (chain, is_truncated)) in profile.samples.iter().zip(&chains) {
            // `to` is a return address, so `to - 1` is inside the call instruction.
            let calls = chain.iter().take_while(|&&to| to < CODE_END).map(|to| Some(to - 1));
            let mut expected: Vec<_> = [Some(50)].into_iter().chain(calls).collect();
            expected.extend((*is_truncated && expected.len() > chain.len()).then_some(None));
            let found = profile.walk(sample.stack).map(|id| {
                let location = &profile.locations[id];
                let is_code = profile.files[location.file].kind.is_jit();
                is_code.then_some(location.offset)
            });
            prop_assert_eq!(&found.collect::<Vec<_>>(), &expected);
            prop_assert_eq!(*ids.entry(expected).or_insert(sample.stack), sample.stack);
        }
    }
}
