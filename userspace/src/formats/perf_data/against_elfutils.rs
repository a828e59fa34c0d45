//! Differential test: unwinds `perf record` samples of real programs, and compares with elfutils.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::code::address::ElfAddress;
use crate::code::image::Image;
use crate::formats::Import;
use crate::profile::{Detail, FileKind, StackEnd};

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");
const QUERY: &str = "create table t(a, b); create index i on t(b);
    with recursive n(x) as (select 1 union all select x + 1 from n where x < 60000)
    insert into t select x, hex(randomblob(9)) || printf('%.3f', x / 7.0) from n;
    select count(distinct substr(b, 1, 5)), sum(length(json_object('b', b))) from t where b like '%1%'";

/// Frames as `PATH+OFFSET`, innermost first.
#[derive(Debug)]
struct Stack {
    frames: Vec<String>,
    is_whole: bool,
}

fn shell(folder: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command
        .args(["-ec", script, TESTS, QUERY])
        .current_dir(folder);
    let output = command.env_remove("DEBUGINFOD_URLS").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{script}: {errors}\n`make setup` installs the tests' tools"
    );
    String::from_utf8(output.stdout).unwrap()
}

fn folder_with_unwinder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    shell(
        folder.path(),
        r#"gcc "$0/host/readers/unwind.c" -o unwind -ldw"#,
    );
    folder
}

/// Records a single-process command into `perf.data`, and returns elfutils' stacks.
fn record(folder: &Path, environment: &str, command: &str) -> Vec<Stack> {
    let perf = "perf record -q -N -o perf.data --no-bpf-event --per-thread \
        -e cpu-clock:u -c 500000 --call-graph dwarf,32768";
    let lines = shell(
        folder,
        &format!("{environment} {perf} -- {command} >&2; ./unwind perf.data"),
    );
    let stack = |line: &str| {
        let mut frames: Vec<String> = line.split(' ').map(String::from).collect();
        let is_whole = frames.pop().unwrap() == "whole";
        Stack { frames, is_whole }
    };
    lines.lines().map(stack).collect()
}

fn our_stacks(folder: &Path) -> Vec<Stack> {
    let file = fs::File::open(folder.join("perf.data")).unwrap();
    let profile = super::read_file(file, &Import::new(Detail::Timeline)).unwrap();
    let stacks = profile.samples.iter().map(|sample| {
        let places = profile.walk(sample.stack).map(|id| &profile.locations[id]);
        let places = places.filter(|it| profile.files[it.file].kind != FileKind::Label);
        let text = |it: &crate::profile::Location| {
            format!("{}+{:x}", profile.files[it.file].name(), it.offset)
        };
        Stack {
            frames: places.map(text).collect(),
            is_whole: sample.end == StackEnd::Whole,
        }
    });
    stacks.collect()
}

/// Asserts that no frame differs between the two unwinders. Returns the number of stacks that
/// elfutils unwinds completely, and how many of those sysprof also does.
fn compare(ours: &[Stack], theirs: &[Stack]) -> (usize, usize) {
    assert_eq!(ours.len(), theirs.len());
    let mut wrong = Vec::new();
    for (ours, theirs) in ours.iter().zip(theirs) {
        let is_right = match (ours.is_whole, theirs.is_whole) {
            (true, true) => ours.frames == theirs.frames,
            (false, true) => theirs.frames.starts_with(&ours.frames),
            (true, false) => ours.frames.starts_with(&theirs.frames),
            (false, false) => ours.frames.iter().zip(&theirs.frames).all(|(a, b)| a == b),
        };
        if !is_right {
            wrong.push((ours, theirs));
        }
    }
    assert!(
        wrong.is_empty(),
        "{} of {} differ: {:#?}",
        wrong.len(),
        ours.len(),
        &wrong[..wrong.len().min(3)]
    );
    let pairs = || {
        ours.iter()
            .zip(theirs)
            .filter(|(_, theirs)| theirs.is_whole)
    };
    let whole = pairs().count();
    // The count depends on the machine's speed and on how many samples perf lost.
    assert!(whole > 0, "none of {} is complete", theirs.len());
    (whole, pairs().filter(|(ours, _)| ours.is_whole).count())
}

#[test]
fn every_stack_of_real_programs_is_that_of_elfutils() {
    let folder = folder_with_unwinder();
    let folder = folder.path();
    shell(
        folder,
        r#"gcc -O2 "$0/programs/callers.c" -o callers; truncate -s 60M zeros"#,
    );
    for command in [
        r#"sqlite3 :memory: "$1""#,
        "openssl dgst -sha3-256 zeros",
        "openssl dgst -sha1 zeros zeros zeros",
        "./callers signal",
        "./callers registers",
    ] {
        let theirs = record(folder, "WORK=0.15", command);
        let (whole, also_ours) = compare(&our_stacks(folder), &theirs);
        assert_eq!(also_ours, whole, "{command}");
    }
}

/// elfutils sees the library's CFI but sysprof does not, so it must unwind heuristically.
#[test]
fn a_real_library_that_has_lost_its_rows_gets_no_false_caller() {
    let folder = folder_with_unwinder();
    let folder = folder.path();
    shell(folder, r#"cp "$(gcc -print-file-name=libsqlite3.so.0)" ."#);
    let theirs = record(
        folder,
        r#"LD_LIBRARY_PATH="$PWD""#,
        r#"sqlite3 :memory: "$1""#,
    );
    let path = folder.join("libsqlite3.so.0");
    let image = Image::trusted(path.clone());
    let file = fs::File::options().write(true).open(path).unwrap();
    let elf = image.elf().unwrap();
    for name in [".eh_frame", ".eh_frame_hdr"] {
        let section = elf.section(name).unwrap();
        let offset = ElfAddress(section.address)
            .to_offset(&elf.segments)
            .unwrap();
        file.write_all_at(&vec![0; section.size as usize], offset.0)
            .unwrap();
    }
    let (whole, also_ours) = compare(&our_stacks(folder), &theirs);
    println!("{also_ours} of {whole} stacks are complete without CFI");
    assert!(also_ours * 4 > whole);
}
