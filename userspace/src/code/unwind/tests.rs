//! Unwinds synthetic stacks. The integration tests unwind real ones.
//!
//! A chain is the return addresses that the kernel found by following frame pointers. The gap is
//! the omitted middle of a stack that was copied in two halves.

use proptest::prelude::*;

use super::*;
use crate::code::image::{Image, RowScratch};

pub const BASE: u64 = 0x7000;

fn leaf() -> Rule {
    Rule::frameless(8)
}

/// Function `n` is at `0x100 * (n + 1)` and has the `n`th rule.
struct Functions(Vec<Site>);

impl Functions {
    fn new(rules: &[Rule]) -> Self {
        let numbered = (0..).map(SiteId).zip(rules);
        Self(numbered.map(|(id, &rule)| Site { id, rule }).collect())
    }
}

impl CodeLookup for Functions {
    fn site_at(&mut self, address: Address) -> Option<Site> {
        self.cached_sites()(address).copied()
    }

    fn cached_sites<'a>(&'a self) -> impl Fn(Address) -> Option<&'a Site> {
        |address| self.0.get((address.0 / 0x100).checked_sub(1)? as usize)
    }

    fn row(&self, _: u32) -> Option<&CfiRow> {
        None
    }

    fn locate(&self, address: Address) -> Option<CodeLocation<'_>> {
        self.cached_sites()(address).map(|_| CodeLocation::Unreadable)
    }
}

fn unwind(rules: &[Rule], bp: u64, words: &[u64], chain: &[u64]) -> (Vec<u64>, UnwindStatus) {
    unwind_copy(rules, bp, StackCopy::new(BASE, words, 8, 0), chain)
}

fn unwind_copy(
    rules: &[Rule],
    bp: u64,
    copy: StackCopy,
    chain: &[u64],
) -> (Vec<u64>, UnwindStatus) {
    let registers = Registers {
        bp,
        machine: Machine::X86_64,
        ..Registers::default()
    };
    unwind_stack(rules, user_stack(registers, copy, chain))
}

/// Returns a stack that starts in function 0, with `sp` at the start of the stack copy.
pub fn user_stack<'a>(regs: Registers, copy: StackCopy<'a>, chain: &'a [u64]) -> UserStack<'a> {
    UserStack {
        registers: Registers {
            ip: 0x110,
            sp: BASE,
            ..regs
        },
        other_registers: &[],
        starts_at_caller: false,
        copy,
        chain,
        fp_chain_truncated: false,
    }
}

pub fn unwind_stack(rules: &[Rule], stack: UserStack) -> (Vec<u64>, UnwindStatus) {
    let mut callers = Vec::new();
    let end = stack.unwind(&mut Functions::new(rules), rules[0], &mut callers);
    (callers.iter().map(|id| id.0.into()).collect(), end)
}

#[test]
fn a_frameless_leaf_keeps_the_caller_that_the_chain_skips() {
    let rules = [leaf(), Rule::with_frame_pointer(), Rule::Outermost];
    let found = unwind(&rules, BASE + 8, &[0x210, 0, 0x310], &[0x110, 0x310]);
    assert_eq!(found, (vec![1, 2], UnwindStatus::Complete));
}

#[test]
fn a_large_frame_unwinds_only_if_its_return_address_is_past_the_gap() {
    let across = |frame_bytes| {
        let large = Rule::offset(Base::Sp, frame_bytes, 2, CalleeSavedSlots::NONE);
        let rules = [
            large,
            Rule::with_frame_pointer(),
            Rule::Outermost,
            Rule::Outermost,
        ];
        // The outer half is at `BASE + 1000`. The leaf's own `bp` would lead to the stale 0x410.
        let outer = [0x210, BASE + 1024, 0x210, 0, 0x310, 0x410];
        let copy = [[0; 6], outer].concat();
        let copy = StackCopy::new(BASE, &copy, 8, 1000 - 48);
        unwind_copy(&rules, BASE + 1032, copy, &[])
    };
    assert_eq!(across(1024), (vec![1, 2], UnwindStatus::Complete));
    assert_eq!(across(1008), (vec![1], UnwindStatus::Unknown));
    assert_eq!(across(1000), (vec![], UnwindStatus::PastStackCopy));
}

#[test]
fn heuristics_do_not_skip_the_frames_in_the_gap() {
    // `bp` is an ancestor's, and the leaf's own return address is in the gap.
    let copy = [0, 0, 0, 0, 0, 0x210];
    let copy = StackCopy::new(BASE, &copy, 8, 1000 - 24);
    let found = unwind_copy(&[Rule::NoCfi, Rule::Outermost], BASE + 1008, copy, &[]);
    assert_eq!(found, (vec![], UnwindStatus::PastStackCopy));
}

#[test]
fn a_frame_pointer_saved_in_the_gap_duplicates_no_frame() {
    let rules = [
        Rule::FramePointer,
        Rule::with_frame_pointer(),
        Rule::Outermost,
    ];
    let copy = [0, 0, 0, 0x210, 0, 0x310];
    let copy = StackCopy::new(BASE, &copy, 8, 1000 - 24);
    let found = unwind_copy(&rules, BASE + 992, copy, &[0x110, 0x210, 0x310]);
    assert_eq!(found, (vec![1], UnwindStatus::Unknown));
}

#[test]
fn a_call_at_the_very_end_of_a_function_belongs_to_it() {
    let rules = [leaf(), Rule::Outermost, Rule::with_frame_pointer()];
    assert_eq!(
        unwind(&rules, 0, &[0x300], &[]),
        (vec![1], UnwindStatus::Complete)
    );
}

#[test]
fn jit_code_is_unwound_by_its_frame_pointer() {
    let rules = [Rule::FramePointer, leaf(), Rule::Outermost];
    let found = unwind(&rules, BASE + 8, &[9, 0, 0x210, 0x310], &[]);
    assert_eq!(found, (vec![1, 2], UnwindStatus::Complete));
}

#[test]
fn the_chain_takes_over_past_the_copy_until_a_function_keeps_no_frame_pointer() {
    let (words, chain) = ([BASE + 0x900, 0x210], [0x110, 0x210, 0x310, 0x410]);
    let unwind = |rules: [Rule; 4]| unwind(&rules, BASE, &words, &chain);
    let framed = Rule::with_frame_pointer();
    let found = unwind([framed, framed, framed, Rule::Outermost]);
    assert_eq!(found, (vec![1, 2, 3], UnwindStatus::Complete));
    let found = unwind([framed, framed, leaf(), framed]);
    assert_eq!(found, (vec![1, 2], UnwindStatus::Unknown));
    let found = unwind([framed, leaf(), framed, framed]);
    assert_eq!(found, (vec![1], UnwindStatus::PastStackCopy));
}

#[test]
fn a_rule_and_a_site_stay_small() {
    assert_eq!((size_of::<Rule>(), size_of::<Site>()), (12, 16));
}

#[test]
fn a_stack_is_too_deep_only_when_a_frame_does_not_fit() {
    for (depth, status) in [(512, UnwindStatus::Complete), (513, UnwindStatus::TooDeep)] {
        let mut words = vec![0x110; depth - 2];
        words.push(0x210);
        let found = unwind(&[leaf(), Rule::Outermost], 0, &words, &[]);
        assert_eq!((found.0.len() + 1, found.1), (MAX_FRAMES, status));
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn garbage_ends_within_the_limit(
        bp in prop_oneof![BASE..BASE + 200, any::<u64>()],
        words in prop::collection::vec(prop_oneof![0x100..0x500u64, BASE..BASE + 200, any::<u64>()], 0..30),
    ) {
        let rules = [Rule::NoCfi, Rule::with_frame_pointer(), leaf(), Rule::FramePointer];
        prop_assert!(unwind(&rules, bp, &words, &words).0.len() < MAX_FRAMES);
    }
}

fn any_rule() -> impl Strategy<Value = Rule> {
    let base = prop_oneof![4 => Just(Base::Sp), 2 => Just(Base::Bp), 1 => Just(Base::Bx)];
    let offset = prop_oneof![20 => (1..4u32).prop_map(|words| 8 * words), 1 => 0..40u32];
    let plain = (base, offset, 0..5u8, 0..5u8).prop_map(|(base, offset, bp_slot, bx_slot)| {
        Rule::Compact(CompactRule::new(abi::Rule::Offset {
            base,
            offset,
            bp_slot,
            bx_slot,
        }))
    });
    prop_oneof![20 => plain, 1 => Just(Rule::FramePointer), 1 => Just(Rule::Outermost)]
}

fn any_word() -> impl Strategy<Value = u64> {
    let on_stack = (0..300u64).prop_map(|words| BASE + 8 * words);
    prop_oneof![20 => 0x101..0x700u64, 4 => on_stack, 1 => any::<u64>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::testing::seeded() })]

    /// `unwind_with_all_registers` is the reference: it never enters the fast loop.
    #[test]
    fn the_fast_loop_finds_what_single_steps_find(
        rules in prop::collection::vec(any_rule(), 6),
        (bp, bx) in (any_word(), any_word()),
        words in prop::collection::vec(any_word(), 0..300),
    ) {
        let registers = Registers { bp, bx, ..Registers::default() };
        let stack = user_stack(registers, StackCopy::new(BASE, &words, 8, 0), &[]);
        let mut code = Functions::new(&rules);
        let mut fast = Vec::new();
        let mut slow = Vec::new();
        prop_assert_eq!(
            stack.unwind(&mut code, rules[0], &mut fast),
            stack.unwind_with_all_registers(&mut code, rules[0], &mut slow)
        );
        prop_assert_eq!(fast, slow);
    }
}

/// Checks [`Rule::for_range`] against [`Rule::find`] at each address near the start of a file's
/// code (PLT stubs, entry point) and near its end. Then checks the table pages (the rules uploaded
/// to the kernel module, per 64 kB), and returns their distinct rules other than plain offsets.
pub fn assert_lookups_agree(path: &std::path::Path) -> Vec<abi::Rule> {
    let image = Image::trusted(path.into());
    // On arm64 the executable segment begins and ends with data.
    let sections = image.elf().unwrap().sections.iter().filter(|it| it.is_code);
    let last = sections.clone().next_back().unwrap();
    let code = sections.clone().next().unwrap().address..last.address + last.size;
    let mut scratch = RowScratch::default();
    let mut rows = Vec::new();
    let mut store_row = |row| {
        let known = rows.iter().position(|it| *it == row);
        known.unwrap_or_else(|| {
            rows.push(row);
            rows.len() - 1
        }) as u32
    };
    for start in [code.start, code.end.saturating_sub(6000)] {
        let range = ElfAddress(start)..ElfAddress(start + 8000);
        let runs = Rule::for_range(&image, range, &mut scratch, &mut store_row);
        assert!(runs.len() > 5 && runs.is_sorted_by(|a, b| a.0 < b.0 && a.1 != b.1));
        for address in (start..start + 8000).map(ElfAddress) {
            let run = runs[runs.partition_point(|run| run.0 <= address) - 1];
            let found = Rule::find(&image, address, &mut scratch, &mut store_row);
            assert_eq!(run.1, found, "{path:?} at {address:x?}");
        }
    }
    let all_code = ElfAddress(code.start)..ElfAddress(code.end);
    let runs = Rule::for_range(&image, all_code, &mut scratch, &mut store_row);
    let mut pages = std::collections::HashMap::new();
    let mut kinds = Vec::new();
    let ends = runs.iter().skip(1).map(|run| run.0.0).chain([code.end]);
    for (&(start, rule), end) in runs.iter().zip(ends) {
        let expected = match rule {
            Rule::Interpreted(number) => table::cfi_row_to_table_rule(&rows[number as usize]),
            _ => table::to_table_rule(rule),
        };
        // Go has frames of 16 MB and more, which don't fit a table row.
        let expected = abi::Row::new(0, expected).rule();
        if !matches!(expected, abi::Rule::Offset { .. } | abi::Rule::Link { .. })
            && !kinds.contains(&expected)
        {
            kinds.push(expected);
        }
        for address in [start.0, start.0.midpoint(end), end - 1] {
            let segments = &image.elf().unwrap().segments;
            let offset = ElfAddress(address).to_offset(segments).unwrap().0;
            let (index, page) = pages.entry(offset >> 16).or_insert_with(|| {
                let page = table_page(&image, offset & !0xffff);
                (abi::PageIndex::new(&page).unwrap(), page)
            });
            let found = index.find(page, offset as u16).unwrap().rule();
            assert_eq!(found, expected, "{path:?} at {address:x}");
        }
    }
    kinds
}

/// Runs a shell script in `dir`, with the directory of the test programs' sources as `$0`.
pub fn run_script(script: &str, dir: &std::path::Path) {
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
    let mut shell = std::process::Command::new("sh");
    let status = shell
        .args(["-ec", script, sources])
        .current_dir(dir)
        .status();
    assert!(
        status.unwrap().success(),
        "`make setup` installs the tests' tools"
    );
}

#[test]
fn range_and_single_address_lookups_agree() {
    let dir = tempfile::tempdir().unwrap();
    let script = r#"gcc -O2 -g -fno-asynchronous-unwind-tables -fuse-ld=lld "$0/known_stacks.c" -o debug-frame
        ln -s "$(gcc -print-file-name=libc.so.6)" libc
        ln -s "$(go env GOROOT)/bin/gofmt" go"#;
    run_script(script, dir.path());
    let kinds = |name| assert_lookups_agree(&dir.path().join(name));
    assert!(kinds("debug-frame").contains(&abi::Rule::Outermost));
    assert!(kinds("go").contains(&abi::Rule::FramePointer));
    let in_libc = kinds("libc");
    for kind in [
        abi::Rule::Signal,
        abi::Rule::Restart,
        abi::Rule::Plt { pushed_from: 11 },
    ] {
        assert!(in_libc.contains(&kind), "{in_libc:?}");
    }
}
