//! Tests that malicious profiles and ELF files cannot exhaust memory or CPU time.

use std::fs;
use std::io::Write;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use object::{Object, ObjectSection};

use crate::support::{Scratch, succeed};

const MAX_MEGABYTES: u64 = 600;
/// CPU time, so that load on the machine does not matter.
const MAX_SECONDS: u32 = 30;

/// Runs `sysprof-rs` under both limits, feeding it `head` and then `endless` (if not empty)
/// repeated forever. Returns whether it succeeded, and its stderr.
fn run_limited(
    scratch: &Scratch,
    arguments: &[&str],
    head: &[u8],
    endless: &[u8],
) -> (bool, String) {
    let line = format!(r#"ulimit -t {MAX_SECONDS}; exec "$0" "$@" 2>messages"#);
    let mut child = scratch
        .sh(&line)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let mut input = child.stdin.take().unwrap();
    let (head, endless) = (head.to_vec(), endless.repeat(1 << 16));
    thread::spawn(move || {
        let _ = input.write_all(&head);
        while !endless.is_empty() && input.write_all(&endless).is_ok() {}
    });
    let status = loop {
        let proc_status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let peak = proc_status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"));
        let peak = peak.map_or(0, |it| it.trim_end_matches("kB").trim().parse().unwrap());
        if peak > MAX_MEGABYTES << 10 {
            child.kill().unwrap();
            child.wait().unwrap();
            panic!("it took more than {MAX_MEGABYTES} MB");
        }
        match child.try_wait().unwrap() {
            Some(status) => break status,
            None => thread::sleep(Duration::from_millis(5)),
        }
    };
    let messages = scratch.read("messages");
    assert!(matches!(status.code(), Some(0 | 1)), "{status}: {messages}");
    (status.success(), messages)
}

#[track_caller]
fn assert_rejected(head: impl AsRef<[u8]>, endless: &[u8], reason: &str) {
    let (succeeded, messages) =
        run_limited(&Scratch::new(), &["report", "-"], head.as_ref(), endless);
    assert!(!succeeded && messages.contains(reason), "{messages}");
}

#[test]
fn folded_stacks_past_a_limit_are_rejected() {
    assert_rejected("", b"a", "longer than the limit");
    assert_rejected("a;".repeat(1 << 20) + "a 1\n", b"", "deeper than the limit");
}

#[test]
fn xml_past_a_limit_is_rejected() {
    assert_rejected("<profile>", b"<a>", "nest too deeply");
    for start in ["", "<!--", "<![CDATA[", "<a b='", "<"] {
        assert_rejected(format!("<profile>{start}"), b"a", "longer than the limit");
    }
    let pieces = format!("{}&amp;", "a".repeat(200));
    assert_rejected("<profile>", pieces.as_bytes(), "longer than the limit");
    let laughs = "<!DOCTYPE profile [<!ENTITY a '&a;&a;'>]><profile>&a;</profile>";
    assert_rejected(laughs, b"", "&a; is unknown");
}

/// Encodes a capture from (type, contents) blocks, as specified in `docs/capture.md`.
fn capture(blocks: &[(u8, &[u8])]) -> Vec<u8> {
    let mut bytes = b"SYSPROF\x1a\x01\0\0\0".to_vec();
    for &(kind, raw) in blocks {
        let packed = zstd::bulk::compress(raw, 1).unwrap();
        let sizes = [packed.len(), raw.len()].map(|size| (size as u32).to_le_bytes());
        let header = [&[kind], sizes.as_flattened()].concat();
        let checksum = crc32fast::hash(&[&header[..], &packed].concat());
        bytes.extend([&header[..], &checksum.to_le_bytes(), &packed].concat());
    }
    bytes
}

#[test]
fn a_capture_past_a_limit_is_rejected() {
    const DATA: u8 = 2;
    let zeros = vec![0; 30 << 20];
    assert_rejected(capture(&[(99, &zeros[..]); 12]), b"", "times its size");
    // First 2^35 threads; then no threads, files or locations, but a stack of 2^21 frames.
    let threads = [&[0x80, 0x80, 0x80, 0x80, 0x80, 1], &zeros[..]].concat();
    assert_rejected(capture(&[(DATA, &threads)]), b"", "times its size");
    let stack = [&[0, 0, 0, 0x80, 0x80, 0x80, 1], &zeros[..]].concat();
    assert_rejected(capture(&[(DATA, &stack)]), b"", "deeper than the limit");
    assert_rejected(capture(&[]), b"\xff", "is damaged");
}

/// A short-running program whose ELF file the tests corrupt.
struct Program(Scratch);

impl Program {
    fn new() -> Self {
        let program = Self(Scratch::new());
        let source = "#include <time.h>
            int main(void) { while (clock() < 200000) for (volatile int i = 0; i < 1e6; i++); }";
        program.0.write("app.c", source);
        program.shell("gcc -g -Wl,--build-id=none app.c -o app");
        program
    }

    fn shell(&self, line: &str) -> Vec<u8> {
        succeed(&mut self.0.sh(line)).stdout
    }

    /// Writes with `dd`: another test's fork could inherit a write descriptor and cause ETXTBSY.
    fn patch(&self, offset: u64, bytes: &[u8]) {
        self.0.write("patch", bytes);
        let options = "bs=1M oflag=seek_bytes conv=notrunc";
        self.shell(&format!("dd if=patch of=app seek={offset} {options}"));
    }

    /// Returns the file offset of a section's header, or of section 0's for `None`.
    fn header(&self, name: Option<&str>) -> u64 {
        let bytes = self.shell("head -c 100000 app");
        let file = object::File::parse(&bytes[..]).unwrap();
        let index = name.map_or(0, |name| file.section_by_name(name).unwrap().index().0);
        u64::from_le_bytes(bytes[0x28..0x30].try_into().unwrap()) + 64 * index as u64
    }

    fn set_extent(&self, header: u64, offset: u64, size: u64) {
        self.patch(
            header + 24,
            [offset, size].map(u64::to_le_bytes).as_flattened(),
        );
    }

    /// Asserts that the program yields samples, with or without symbols.
    fn assert_recorded(&self) {
        let arguments = ["record", "-b", "perf", "-o", "out", "--", "./app"];
        let (succeeded, messages) = run_limited(&self.0, &arguments, b"", b"");
        assert!(succeeded, "{messages}");
        let folded = self.0.run(&["report", "out", "--format", "folded"]);
        assert!(
            folded.contains(";main") || folded.contains(";app+0x"),
            "{folded}"
        );
    }
}

#[test]
fn a_program_may_claim_a_hundred_million_sections() {
    let program = Program::new();
    // If `e_shnum`, at 0x3c, is 0, then section 0's size is the section count.
    program.set_extent(program.header(None), 0, 100_000_000);
    program.patch(0x3c, &[0, 0]);
    program.shell("truncate -s 8G app");
    program.assert_recorded();
}

#[test]
fn a_program_may_have_a_section_that_is_one_huge_hole() {
    let program = Program::new();
    program.set_extent(program.header(Some(".debug_info")), 1 << 20, 3 << 30);
    program.shell("truncate -s 4G app");
    program.assert_recorded();
}

#[test]
fn a_program_may_link_to_a_debug_file_that_is_one_huge_hole() {
    let program = Program::new();
    program.shell("cp app debug; strip app; objcopy --add-gnu-debuglink=debug app");
    program.shell("truncate -s 1T debug");
    program.assert_recorded();
}

#[test]
fn a_program_may_have_a_section_that_claims_to_unpack_to_gigabytes() {
    const COMPRESSED: u64 = 0x800;
    const ZSTD: u64 = 2;
    let program = Program::new();
    let header = program.header(Some(".debug_info"));
    let mut section = [ZSTD, 2_000_000_000, 1].map(u64::to_le_bytes).concat();
    section.resize(1 << 20, 1);
    program.patch(1 << 20, &section);
    program.patch(header + 8, &COMPRESSED.to_le_bytes());
    program.set_extent(header, 1 << 20, 1 << 20);
    program.assert_recorded();
}

#[test]
fn a_program_may_have_mini_debug_info_that_unpacks_to_gigabytes() {
    let program = Program::new();
    let packed = program.shell("head -c 2000000 /dev/zero | xz -0 -T1");
    // The headers are followed by one LZMA2 chunk, which resets the state and so can be repeated.
    let (headers, rest) = packed.split_at(24);
    let chunk = &rest[..7 + usize::from(u16::from_be_bytes([rest[3], rest[4]]))];
    let bomb = [headers, &chunk.repeat(4000)].concat();
    program.0.write("bomb", bomb);
    program.shell("strip app; objcopy --add-section .gnu_debugdata=bomb app");
    program.assert_recorded();
}

#[test]
fn a_program_may_give_a_million_symbols_one_huge_name() {
    let program = Program::new();
    let [symbols, names] = [".symtab", ".strtab"].map(|name| program.header(Some(name)));
    let text = (program.header(Some(".text")) - program.header(None)) / 64;
    // A global function symbol in `.text` with `st_name` 0.
    let symbol = [(0x12 << 32) | (text << 48), 0, 1]
        .map(u64::to_le_bytes)
        .concat();
    program.patch(1 << 20, &[vec![b'a'; 16 << 20], vec![0]].concat());
    program.patch(32 << 20, &symbol.repeat(1_000_000));
    program.set_extent(names, 1 << 20, (16 << 20) + 1);
    program.set_extent(symbols, 32 << 20, 24_000_000);
    program.assert_recorded();
}

#[test]
fn a_program_may_nest_a_million_inlined_calls() {
    let program = Program::new();
    // A CU and a subprogram covering all addresses, then a million nested inlined subroutines.
    let dwarf = r#"
        .section .note.GNU-stack
        .section .debug_abbrev
        .byte 1, 0x11, 1, 0x11, 1, 0x12, 1, 0, 0
        .byte 2, 0x2e, 1, 0x11, 1, 0x12, 1, 0, 0
        .byte 3, 0x1d, 1, 0, 0, 0
        .section .debug_info
        .long 1f - 0f
    0:  .short 4
        .long 0
        .byte 8, 1
        .quad 1, 1 << 40
        .byte 2
        .quad 1, 1 << 40
        .fill 1000000, 1, 3
    1:
    "#;
    program.0.write("nest.s", dwarf);
    program.shell("gcc app.c nest.s -o app");
    program.assert_recorded();
}
