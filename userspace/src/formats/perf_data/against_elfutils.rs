//! Differential test: unwinds `perf record` samples of real programs, and compares with elfutils.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::code::address::ElfAddress;
use crate::code::image::Image;
use crate::formats::ImportOptions;
use crate::profile::{Detail, FileKind, UnwindStatus};

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");
const QUERY: &str = "create table t(a, b); create index i on t(b);
    with recursive n(x) as (select 1 union all select x + 1 from n where x < 60000)
    insert into t select x, hex(randomblob(9)) || printf('%.3f', x / 7.0) from n;
    select count(distinct substr(b, 1, 5)), sum(length(json_object('b', b))) from t where b like '%1%'";

/// Frames as `PATH+OFFSET`, innermost first.
#[derive(Debug)]
struct Stack {
    frames: Vec<String>,
    is_complete: bool,
}

/// Runs `script` in `dir`, with [`TESTS`] as `$0` and [`QUERY`] as `$1`. Returns its stdout.
fn shell(dir: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script, TESTS, QUERY]).current_dir(dir);
    let output = command.env_remove("DEBUGINFOD_URLS").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{script}: {errors}\n`make setup` installs the tests' tools"
    );
    String::from_utf8(output.stdout).unwrap()
}

fn dir_with_unwinder() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    shell(
        dir.path(),
        r#"gcc "$0/host/readers/unwind.c" -o unwind -ldw"#,
    );
    dir
}

/// Records a single-process command into `perf.data`, and returns elfutils' stacks.
fn record(dir: &Path, environment: &str, command: &str) -> Vec<Stack> {
    let perf = "perf record -q -N -o perf.data --no-bpf-event --per-thread \
        -e cpu-clock:u -c 500000 --call-graph dwarf,32768";
    let lines = shell(
        dir,
        &format!("{environment} {perf} -- {command} >&2; ./unwind perf.data"),
    );
    let stack = |line: &str| {
        let mut frames: Vec<String> = line.split(' ').map(String::from).collect();
        let is_complete = frames.pop().unwrap() == "whole";
        Stack {
            frames,
            is_complete,
        }
    };
    lines.lines().map(stack).collect()
}

fn sysprof_stacks(dir: &Path) -> Vec<Stack> {
    let file = fs::File::open(dir.join("perf.data")).unwrap();
    let profile = super::read_file(file, &ImportOptions::new(Detail::Timeline)).unwrap();
    let stacks = profile.samples.iter().map(|sample| {
        let locations = profile.walk(sample.stack).map(|id| &profile.locations[id]);
        let locations = locations.filter(|it| profile.files[it.file].kind != FileKind::Pseudo);
        let describe = |it: &crate::profile::Location| {
            format!("{}+{:x}", profile.files[it.file].name(), it.offset)
        };
        Stack {
            frames: locations.map(describe).collect(),
            is_complete: sample.status == UnwindStatus::Complete,
        }
    });
    stacks.collect()
}

/// Asserts that no frame differs between the two unwinders. Returns the number of stacks that
/// elfutils unwinds completely, and how many of those sysprof also does.
fn compare(sysprof: &[Stack], elfutils: &[Stack]) -> (usize, usize) {
    assert_eq!(sysprof.len(), elfutils.len());
    let mut wrong = Vec::new();
    for (sysprof, elfutils) in sysprof.iter().zip(elfutils) {
        let is_right = match (sysprof.is_complete, elfutils.is_complete) {
            (true, true) => sysprof.frames == elfutils.frames,
            (false, true) => elfutils.frames.starts_with(&sysprof.frames),
            (true, false) => sysprof.frames.starts_with(&elfutils.frames),
            (false, false) => sysprof
                .frames
                .iter()
                .zip(&elfutils.frames)
                .all(|(a, b)| a == b),
        };
        if !is_right {
            wrong.push((sysprof, elfutils));
        }
    }
    assert!(
        wrong.is_empty(),
        "{} of {} differ: {:#?}",
        wrong.len(),
        sysprof.len(),
        &wrong[..wrong.len().min(3)]
    );
    let pairs = || {
        sysprof
            .iter()
            .zip(elfutils)
            .filter(|(_, elfutils)| elfutils.is_complete)
    };
    let complete = pairs().count();
    // The count depends on the machine's speed and on how many samples perf lost.
    assert!(complete > 0, "none of {} is complete", elfutils.len());
    (
        complete,
        pairs().filter(|(sysprof, _)| sysprof.is_complete).count(),
    )
}

#[test]
fn stacks_of_real_programs_match_elfutils() {
    let dir = dir_with_unwinder();
    let dir = dir.path();
    shell(
        dir,
        r#"gcc -O2 "$0/programs/callers.c" -o callers; truncate -s 60M zeros"#,
    );
    for command in [
        r#"sqlite3 :memory: "$1""#,
        "openssl dgst -sha3-256 zeros",
        "openssl dgst -sha1 zeros zeros zeros",
        "./callers signal",
        "./callers registers",
    ] {
        let elfutils = record(dir, "WORK=0.15", command);
        let (complete, matched) = compare(&sysprof_stacks(dir), &elfutils);
        assert_eq!(matched, complete, "{command}");
    }
}

/// The library's CFI is zeroed after elfutils has used it, so sysprof must unwind heuristically.
#[test]
fn a_real_library_without_cfi_gets_no_false_caller() {
    let dir = dir_with_unwinder();
    let dir = dir.path();
    shell(dir, r#"cp "$(gcc -print-file-name=libsqlite3.so.0)" ."#);
    let elfutils = record(dir, r#"LD_LIBRARY_PATH="$PWD""#, r#"sqlite3 :memory: "$1""#);
    let path = dir.join("libsqlite3.so.0");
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
    let (complete, matched) = compare(&sysprof_stacks(dir), &elfutils);
    println!("{matched} of {complete} stacks are complete without CFI");
    assert!(matched * 4 > complete);
}
