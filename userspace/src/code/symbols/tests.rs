//! Compares symbols, inlined calls and lines with llvm-symbolizer's on real binaries.

use std::path::Path;
use std::process::Command;

use rustc_hash::FxHashMap;

use super::aliases::strip_suffixes;
use super::demangle::demangle;
use super::elf_resolver::ElfResolver;
use super::*;
use crate::code::address::ElfAddress;
use crate::profile::name::CANDIDATE_SEPARATOR;

const ADDRESSES: u64 = 5000;

fn output(command: &mut Command) -> Vec<u8> {
    let output = command
        .output()
        .expect("`make setup` installs the tests' tools");
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

/// Function name, source file name and line.
type SourceFrame = (Name, String, u64);

fn source_frame(name: Name, path: &str, line: u64) -> SourceFrame {
    let file = path.rsplit('/').next().filter(|_| line != 0);
    (name, file.unwrap_or_default().into(), line)
}

fn libc() -> PathBuf {
    let path = output(Command::new("gcc").arg("-print-file-name=libc.so.6"));
    str::from_utf8(&path).unwrap().trim().into()
}

fn open(path: &Path) -> (Arc<Image>, ElfResolver) {
    let (image, search) = (Arc::new(Image::trusted(path.into())), Default::default());
    let resolver = ElfResolver::new(
        &image.profile_file(),
        image.clone(),
        &search,
        &mut Vec::new(),
    );
    (image, resolver)
}

fn compare(path: &Path) {
    let (image, mut resolver) = open(path);
    let elf = image.elf().unwrap();
    let text = elf.section(".text").unwrap();
    let addresses = (0..ADDRESSES).map(|step| text.address + step * text.size / ADDRESSES);
    let debug = installed_debug_file(path, elf);
    // Given the stripped file, llvm-symbolizer would not read the debug file's symbols.
    let with_symbols = debug.as_ref().unwrap_or(elf);
    let mut command = Command::new("llvm-symbolizer-19");
    command.args(["--output-style=JSON", "--no-demangle", "--no-debuginfod"]);
    command
        .arg("--obj")
        .arg(with_symbols.contents.path().unwrap());
    let answers = output(command.args(addresses.clone().map(|address| format!("{address:#x}"))));
    let answers: Vec<serde_json::Value> = serde_json::from_slice(&answers).unwrap();

    let mut starts: FxHashMap<Name, Vec<u64>> = FxHashMap::default();
    with_symbols.symbols(".symtab", |symbol| {
        let name = demangle(strip_suffixes(symbol.name));
        starts.entry(name).or_default().push(symbol.address);
    });
    let are_aliases = |a: &Name, b: &Name| {
        (starts.get(a).zip(starts.get(b)))
            .is_some_and(|(a, b)| a.iter().any(|start| b.contains(start)))
    };
    let (mut compared, mut inlined, mut folded, mut wrong) = (0, 0, 0, Vec::new());
    for (address, answer) in addresses.zip(answers) {
        let llvm = answer["Symbol"].as_array().unwrap().iter().map(|frame| {
            let text = |key: &str| frame[key].as_str().unwrap();
            let name = demangle(strip_suffixes(text("FunctionName").as_bytes()));
            source_frame(name, text("FileName"), frame["Line"].as_u64().unwrap())
        });
        let mut llvm: Vec<SourceFrame> = llvm.rev().collect();
        let found = resolver.find_address(ElfAddress(address));
        let function = image.eh_frame().unwrap().function(ElfAddress(address));
        // Neither symbolizer resolves the padding between functions.
        if !found[0].has_symbol && (llvm[0].0.is_empty() || function.is_none()) {
            continue;
        }
        let sysprof = found.into_iter().map(|frame| {
            let (path, line) = frame.source.unwrap_or_default();
            source_frame(frame.name, &path, line.into())
        });
        let sysprof: Vec<SourceFrame> = sysprof.collect();
        if let Some((first, _)) = sysprof[0].0.split_once(CANDIDATE_SEPARATOR) {
            // LLVM picks one of several functions merged by identical code folding.
            assert!(
                are_aliases(&Name::new(first), &llvm[0].0),
                "{sysprof:?} {llvm:?}"
            );
            folded += 1;
            continue;
        }
        if are_aliases(&sysprof[0].0, &llvm[0].0) {
            llvm[0].0 = sysprof[0].0.clone();
        }
        compared += 1;
        inlined += usize::from(sysprof.len() > 1);
        if sysprof != llvm {
            wrong.push((address, sysprof, llvm));
        }
    }
    assert!(
        compared > 4000 && inlined > 300 && folded < 100,
        "{compared} compared, {inlined} inlined, {folded} folded"
    );
    assert!(
        wrong.is_empty(),
        "{} of {compared} differ: {:x?}",
        wrong.len(),
        &wrong[..wrong.len().min(4)]
    );
}

#[test]
fn libc_with_a_compressed_debug_file_matches_llvm() {
    compare(&libc());
}

#[test]
fn results_are_unchanged_after_clearing_the_lookup_cache() {
    let (image, mut resolver) = open(&libc());
    let text = image.elf().unwrap().section(".text").unwrap();
    let find_all = |resolver: &mut ElfResolver| -> Vec<ResolvedFrame> {
        let addresses = (0..100).map(|step| ElfAddress(text.address + step * text.size / 100));
        addresses.flat_map(|it| resolver.find_address(it)).collect()
    };
    let before = find_all(&mut resolver);
    assert!(before.iter().any(|it| it.inlined && it.source.is_some()));
    resolver.clear_lookups();
    assert_eq!(find_all(&mut resolver), before);
}

#[test]
fn an_optimised_rust_program_matches_llvm() {
    let dir = tempfile::tempdir().unwrap();
    let source = r#"fn main() { let mut all: Vec<_> = std::env::args().collect(); all.sort(); println!("{all:?}") }"#;
    std::fs::write(dir.path().join("app.rs"), source).unwrap();
    output(
        Command::new("rustc")
            .args(["-O", "-g", "app.rs"])
            .current_dir(&dir),
    );
    compare(&dir.path().join("app"));
}
