//! Compares symbols, inlined calls and lines with llvm-symbolizer's on real binaries.

use std::path::Path;
use std::process::Command;

use rustc_hash::FxHashMap;

use super::aliases::source_function;
use super::demangle::demangle;
use super::program::ProgramNames;
use super::*;
use crate::code::address::ElfAddress;
use crate::profile::name::ALTERNATIVE;

const ADDRESSES: u64 = 5000;

fn output(command: &mut Command) -> Vec<u8> {
    let output = command
        .output()
        .expect("`make setup` installs the tests' tools");
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

/// Function name, source file name and line.
type Place = (Name, String, u64);

fn place(name: Name, path: &str, line: u64) -> Place {
    let file = path.rsplit('/').next().filter(|_| line != 0);
    (name, file.unwrap_or_default().into(), line)
}

fn compare(path: &Path) {
    let image = Arc::new(Image::trusted(path.into()));
    let (file, elf, search) = (image.describe(), image.elf().unwrap(), Search::default());
    let mut names = ProgramNames::new(&file, image.clone(), &search, &mut Vec::new());
    let text = elf.section(".text").unwrap();
    let addresses = (0..ADDRESSES).map(|step| text.address + step * text.size / ADDRESSES);
    let debug = debug_files::find(path, &file.build_id, Some(elf), &search, &mut Vec::new());
    // Given the stripped file, llvm-symbolizer would not read the debug file's symbols.
    let with_names = debug.as_ref().unwrap_or(elf);
    let mut command = Command::new("llvm-symbolizer-19");
    command
        .args([
            "--output-style=JSON",
            "--no-demangle",
            "--no-debuginfod",
            "--obj",
        ])
        .arg(with_names.contents.path().unwrap());
    let answers = output(command.args(addresses.clone().map(|address| format!("{address:#x}"))));
    let answers: Vec<serde_json::Value> = serde_json::from_slice(&answers).unwrap();

    let mut starts: FxHashMap<Name, Vec<u64>> = FxHashMap::default();
    with_names.symbols(".symtab", |symbol| {
        starts
            .entry(demangle(source_function(symbol.name)))
            .or_default()
            .push(symbol.address);
    });
    let are_aliases = |a: &Name, b: &Name| {
        (starts.get(a).zip(starts.get(b)))
            .is_some_and(|(a, b)| a.iter().any(|start| b.contains(start)))
    };
    let (mut compared, mut inlined, mut folded, mut wrong) = (0, 0, 0, Vec::new());
    for (address, answer) in addresses.zip(answers) {
        let theirs = answer["Symbol"]
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .map(|frame| {
                let text = |key: &str| frame[key].as_str().unwrap();
                place(
                    demangle(source_function(text("FunctionName").as_bytes())),
                    text("FileName"),
                    frame["Line"].as_u64().unwrap(),
                )
            });
        let mut theirs: Vec<Place> = theirs.collect();
        let found = names.find(ElfAddress(address).to_offset(&file.segments).unwrap());
        // Neither symbolizer resolves the padding between functions.
        if !found[0].named
            && (theirs[0].0.is_empty()
                || image
                    .frames()
                    .unwrap()
                    .function(ElfAddress(address))
                    .is_none())
        {
            continue;
        }
        let ours = found.into_iter().map(|frame| {
            let (path, line) = frame.source.unwrap_or_default();
            place(frame.name, &path, line.into())
        });
        let ours: Vec<Place> = ours.collect();
        if let Some((first, _)) = ours[0].0.split_once(ALTERNATIVE) {
            // LLVM picks one of several functions merged by identical code folding.
            assert!(
                are_aliases(&Name::new(first), &theirs[0].0),
                "{ours:?} {theirs:?}"
            );
            folded += 1;
            continue;
        }
        if are_aliases(&ours[0].0, &theirs[0].0) {
            theirs[0].0 = ours[0].0.clone();
        }
        compared += 1;
        inlined += usize::from(ours.len() > 1);
        if ours != theirs {
            wrong.push((address, ours, theirs));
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
fn libc_with_its_compressed_debug_file_reads_as_to_llvm() {
    let path = output(Command::new("gcc").arg("-print-file-name=libc.so.6"));
    compare(Path::new(str::from_utf8(&path).unwrap().trim()));
}

#[test]
fn names_and_lines_are_the_same_after_the_lookups_are_forgotten() {
    let path = output(Command::new("gcc").arg("-print-file-name=libc.so.6"));
    let image = Arc::new(Image::trusted(str::from_utf8(&path).unwrap().trim().into()));
    let (file, search) = (image.describe(), Search::default());
    let mut names = ProgramNames::new(&file, image.clone(), &search, &mut Vec::new());
    let text = image.elf().unwrap().section(".text").unwrap();
    let find_all = |names: &mut ProgramNames| -> Vec<Found> {
        let addresses = (0..100).map(|step| ElfAddress(text.address + step * text.size / 100));
        let offsets = addresses.map(|it| it.to_offset(&file.segments).unwrap());
        offsets.flat_map(|offset| names.find(offset)).collect()
    };
    let before = find_all(&mut names);
    assert!(before.iter().any(|it| it.inlined && it.source.is_some()));
    names.forget_lookups();
    assert_eq!(find_all(&mut names), before);
}

#[test]
fn an_optimised_rust_program_reads_as_to_llvm() {
    let folder = tempfile::tempdir().unwrap();
    let source = r#"fn main() { let mut all: Vec<_> = std::env::args().collect(); all.sort(); println!("{all:?}") }"#;
    std::fs::write(folder.path().join("app.rs"), source).unwrap();
    output(
        Command::new("rustc")
            .args(["-O", "-g", "app.rs"])
            .current_dir(&folder),
    );
    compare(&folder.path().join("app"));
}
