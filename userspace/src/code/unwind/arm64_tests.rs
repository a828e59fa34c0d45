//! Tests arm64 unwinding on any host, against arm64's libc and on synthetic stacks.

use std::cell::Cell;
use std::path::Path;

use super::simple_fde::{Arm64, SimpleFdeRows};
use super::tests::{BASE, assert_lookups_agree, run_script, unwind_stack, user_stack};
use super::*;
use crate::code::image::{GotTarget, Image, RowScratch};

/// `make setup` installs this.
const LIBC: &str = "/usr/aarch64-linux-gnu/lib/libc.so.6";

fn leaf() -> Rule {
    Rule::Compact(CompactRule::leaf(0))
}

/// GCC's layout of a 32-byte frame: the frame record (saved FP and LR) is at `sp`.
fn framed() -> Rule {
    Rule::Compact(CompactRule::with_frame_record(false, 32, 24))
}

/// Returns the callers' function numbers. Function `n` has `rules[n]`, and is at `0x100 * (n + 1)`.
fn unwind(rules: &[Rule], bp: u64, lr: u64, words: &[u64]) -> (Vec<u64>, UnwindStatus) {
    let registers = Registers {
        bp,
        bx: lr,
        machine: Machine::Arm64,
        ..Registers::default()
    };
    let mut copy = StackCopy::new(BASE, words, 8, 0);
    copy.address_mask = (1 << 39) - 1;
    unwind_stack(rules, user_stack(registers, copy, &[]))
}

#[test]
fn a_leaf_returns_by_the_link_register_and_signatures_are_stripped() {
    let words = [0, 0x310 | 0x2a << 48, 0, 0];
    let rules = [leaf(), framed(), Rule::Outermost];
    let found = unwind(&rules, BASE, 0x210 | 1 << 39, &words);
    assert_eq!(found, (vec![1, 2], UnwindStatus::Complete));
}

#[test]
fn a_caller_or_an_unknown_link_register_gives_no_frame() {
    let rules = [leaf(), leaf(), Rule::Outermost];
    assert_eq!(
        unwind(&rules, 0, 0x210, &[]),
        (vec![1], UnwindStatus::Broken)
    );
    let found = unwind(&rules, 0, Registers::UNKNOWN, &[0, 0x310]);
    assert_eq!(found, (vec![], UnwindStatus::Broken));
}

/// Counts the words that a stack scan has tried as return addresses.
struct ScanCounter(Cell<usize>);

impl CodeLookup for ScanCounter {
    fn site_at(&mut self, _: Address) -> Option<Site> {
        None
    }

    fn cached_sites<'a>(&'a self) -> impl Fn(Address) -> Option<&'a Site> {
        |_| None
    }

    fn row(&self, _: u32) -> Option<&CfiRow> {
        None
    }

    fn locate(&self, _: Address) -> Option<CodeLocation<'_>> {
        self.0.update(|count| count + 1);
        None
    }
}

/// A stack scan validates each candidate by unwinding ahead from it. If that lookahead scanned too,
/// the two would recurse through any number of forged frames.
#[test]
fn lookahead_does_not_scan_for_a_leafs_caller() {
    let scanned = |lookahead| {
        let registers = Registers {
            bx: Registers::UNKNOWN,
            machine: Machine::Arm64,
            ..Registers::default()
        };
        let stack = user_stack(registers, StackCopy::new(BASE, &[0x210, 0x310], 8, 0), &[]);
        let leaf = stack.first_frame();
        let mut code = ScanCounter(Cell::new(0));
        let caller = stack.caller_arm64(&mut code, CompactRule::leaf(0), &leaf, lookahead);
        assert!(caller.is_err());
        code.0.get()
    };
    assert_eq!(scanned(Lookahead::Enabled), 2);
    assert_eq!(scanned(Lookahead::Disabled), 0);
}

#[test]
fn jit_code_is_unwound_by_its_frame_record() {
    let words = [9, 9, BASE + 32, 0x210, 0, 0x310, 0, 0];
    let rules = [Rule::FramePointer, framed(), Rule::Outermost];
    let found = unwind(&rules, BASE + 16, 0x120, &words);
    assert_eq!(found, (vec![1, 2], UnwindStatus::Complete));
}

#[test]
fn a_signal_frame_restores_a_leafs_link_register() {
    let signal = Rule::Compact(CompactRule::new(abi::Rule::LinkSignal));
    let mut words = [0; 80];
    words[68..72].copy_from_slice(&[0, 0x410, BASE + 600, 0x300]);
    let found = unwind(&[leaf(), signal, leaf(), Rule::Outermost], 0, 0x210, &words);
    assert_eq!(found, (vec![1, 2, 3], UnwindStatus::Complete));
}

/// A table page holds the kernel module's unwind rules for 64 kB of a file.
#[test]
fn table_pages_match_the_cfi_of_libc() {
    let kinds = assert_lookups_agree(LIBC.as_ref());
    assert!(kinds.contains(&abi::Rule::Outermost));
    assert_mostly_simple(LIBC.as_ref());
}

/// Checks that the fast decoder reaches the last row (of length `u64::MAX`) of nearly all FDEs.
fn assert_mostly_simple(path: &Path) {
    let image = Image::trusted(path.into());
    let entries = image
        .eh_frame()
        .unwrap()
        .entries(Machine::Arm64, 0..u64::MAX);
    let is_decoded = |(_, entry): (_, Option<_>)| {
        let mut rows = entry.into_iter().flat_map(SimpleFdeRows::<Arm64>::new);
        rows.any(|(length, _)| length == u64::MAX)
    };
    let (simple, other): (Vec<_>, Vec<_>) = entries.map(is_decoded).partition(|&it| it);
    let (simple, other) = (simple.len(), other.len());
    assert!(simple > 20 * other, "{simple} and {other}");
}

#[test]
fn table_pages_match_the_rules_of_llvm_and_go() {
    let dir = tempfile::tempdir().unwrap();
    let script = r#"clang-19 --target=aarch64-linux-gnu -isystem /usr/aarch64-linux-gnu/include -D_GNU_SOURCE \
            -w -O2 -mbranch-protection=standard -fPIC -shared -nostdlib -fuse-ld=lld "$0/known_stacks.c" -o llvm
        echo 'package main; func main() {}' >main.go
        GOCACHE=$PWD/cache GOARCH=arm64 CGO_ENABLED=0 go build -o go main.go"#;
    // Go's runtime takes seconds to compile, so its cache stays beside the tests.
    let cache = std::env::current_exe().unwrap().with_file_name("go-cache");
    std::fs::create_dir_all(&cache).unwrap();
    std::os::unix::fs::symlink(cache, dir.path().join("cache")).unwrap();
    run_script(script, dir.path());
    let path = |name| dir.path().join(name);
    assert_lookups_agree(&path("llvm"));
    assert_mostly_simple(&path("llvm"));
    let kinds = assert_lookups_agree(&path("go"));
    assert!(
        kinds.contains(&abi::Rule::LinkGoroutine { size: 16 }),
        "{kinds:?}"
    );
}

/// The compiler's CFI is the reference for the layouts that are inferred from instructions.
#[test]
fn decoded_frame_layouts_agree_with_cfi() {
    let image = Image::trusted(LIBC.into());
    let analyzer = CodeAnalyzer::of(&image).unwrap();
    let code = image.elf().unwrap().section(".text").unwrap();
    let range = ElfAddress(code.address)..ElfAddress(code.address + code.size);
    let runs = Rule::for_range(&image, range, &mut RowScratch::default(), |_| 0);
    let (mut all, mut known, mut wrong) = (0, 0, Vec::new());
    for pair in runs.windows(2) {
        let (start, rule) = (pair[0].0, table::to_table_rule(pair[0].1));
        let abi::Rule::Link {
            is_from_bp,
            offset,
            saved_at,
            ..
        } = rule
        else {
            continue;
        };
        for address in (start.0..pair[1].0.0).step_by(4) {
            let layout = analyzer.frame_layout(ElfAddress(address));
            let (offset, saved_at) = (u64::from(offset), u64::from(saved_at));
            // CFI may lag behind a store or a load while the register is still valid too.
            let is_lr_right =
                saved_at == 0 || layout.saved_lr.is_none_or(|it| it == saved_at as i64);
            let is_cfa_right = if is_from_bp {
                !layout.has_frame_pointer || layout.saved_bp == Some(offset)
            } else {
                !layout.is_exact || layout.depth == offset
            };
            all += 1;
            known += u32::from(layout.is_exact || layout.has_frame_pointer);
            if !(is_lr_right && is_cfa_right) {
                wrong.push(address);
            }
        }
    }
    println!("{known} of {all} known, {} wrong", wrong.len());
    assert!(all > 200_000 && known > all / 100 * 95, "{known} of {all}");
    // Assembly code has a few CFI rows that are one instruction late.
    assert!(wrong.len() < all as usize / 1000, "{wrong:x?}");
}

#[test]
fn each_plt_instruction_has_its_got_entry_and_rule() {
    let image = Image::trusted(LIBC.into());
    let elf = image.elf().unwrap();
    let plt = elf.section(".plt").unwrap();
    let rule = |offset| {
        let address = ElfAddress(plt.address + offset);
        Rule::find(&image, address, &mut RowScratch::default(), |_| 0)
    };
    let pushed = Rule::Compact(CompactRule::leaf(16));
    assert_eq!([0, 8, 28, 32].map(rule), [leaf(), pushed, pushed, leaf()]);
    let name = |offset| match image
        .got()?
        .target_of_stub(elf, ElfAddress(plt.address + offset))?
    {
        GotTarget::Import(name) => Some(String::from_utf8_lossy(name).into_owned()),
        GotTarget::Ifunc(address) => Some(format!("{address:x?}")),
    };
    let stubs: Vec<_> = (32..plt.size).step_by(16).collect();
    for &stub in &stubs {
        assert!(name(stub).is_some() && [4, 8, 12].iter().all(|it| name(stub + it) == name(stub)));
    }
    assert!(stubs.iter().any(|&it| name(it).unwrap() == "malloc"));
}
