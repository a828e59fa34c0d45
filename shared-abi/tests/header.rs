//! Checks that the C header and the Rust source agree on layouts and constants.

use std::io::Write;
use std::mem::{offset_of, size_of};
use std::process::{Command, Stdio};

use sysprof_abi::python::*;
use sysprof_abi::table::*;
use sysprof_abi::*;

const HEADER: &str = include_str!("../include/sysprof.h");

fn field_size<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! layout {
    ($checks:ident, $name:ident: $($field:ident)*) => {
        let name = stringify!($name);
        $checks.push((format!("sizeof({name})"), size_of::<$name>() as u64));
        $(
            let field = stringify!($field);
            let size = field_size(|value: &$name| &value.$field);
            $checks.push((format!("offsetof({name}, {field})"), offset_of!($name, $field) as u64));
            $checks.push((format!("sizeof((({name} *)0)->{field})"), size as u64));
        )*
    };
}

macro_rules! constants {
    ($checks:ident, $($name:ident)*) => {
        $($checks.push((format!("SYSPROF_{}", stringify!($name)), $name as u64));)*
    };
}

/// Returns C expressions from the released header, which must never change, with their Rust values.
fn released_checks() -> Vec<(String, u64)> {
    let mut checks = Vec::new();
    layout!(checks, SysprofStackTrace: pid truncated n_addresses padding addresses);
    layout!(checks, SysprofMmapArea: head padding traces);
    layout!(checks, SysprofEvent: kind flags config period);
    layout!(checks, SysprofConfig: size version flags stack_bytes n_events n_threads cpu_mask_bytes cgroup_fd
        threads cpu_mask events ring_bytes n_cpus padding);
    layout!(checks, SysprofSample: sequence time tid event n_kernel stack_bytes name_bytes end flags payload
        weight sp bp bx data_address device inode reserved);
    layout!(checks, SysprofRingControl: produced payload_reserved nested throttled reserved samples);
    constants!(checks, N_TRACES MAX_ADDRESSES KERNEL_MARKER ABI_VERSION IOCTL_CONFIGURE IOCTL_START IOCTL_STOP
        CONFIG_INHERIT CONFIG_ON_EXEC CONFIG_KERNEL CONFIG_CGROUP KIND_HARDWARE KIND_SOFTWARE
        KIND_HW_CACHE KIND_RAW KIND_FILE_READ EVENT_FREQUENCY MAX_EVENTS MAX_THREADS
        MAX_CPU_MASK_BYTES MAX_STACK_BYTES MAX_RATE MAX_TOTAL_RATE MAX_SESSIONS MAX_CONFIG_BYTES
        CONTROL_OFFSET PAYLOAD_OFFSET END_OF_CHAIN END_UNREADABLE END_NO_PROGRESS END_FULL
        END_NO_USER_STACK SAMPLE_IN_KERNEL SAMPLE_32_BIT SAMPLE_IN_FAULT);
    checks
}

/// Returns the same pairs for definitions that are not in the released header.
fn unreleased_checks() -> Vec<(String, u64)> {
    let mut checks = Vec::new();
    layout!(checks, SysprofExtendedConfig: base payload_bytes table_bytes);
    layout!(checks, SysprofUnwind: n_unwound end padding stack_gap address);
    layout!(checks, SysprofTablePage: fd n_rows rows offset ctime_seconds ctime_nanoseconds flags table);
    layout!(checks, SysprofTableList: tables n_tables flags);
    constants!(checks, IOCTL_ADD_TABLE IOCTL_DROP_TABLES CONFIG_CPU_CLOCKS CONFIG_INTERRUPTS
        CONFIG_SWITCH_STACKS CONFIG_REGISTERS CONFIG_LATE_RINGS CONFIG_UNWIND CONFIG_COMPARE
        MAX_PAYLOAD_BYTES DEFAULT_TABLE_BYTES SAMPLE_REGISTERS N_REGISTERS CONTROL_N_RINGS UNWIND_NONE
        UNWIND_OUTERMOST UNWIND_FULL UNWIND_NO_TABLE UNWIND_NO_RULE UNWIND_BUSY UNWIND_BROKEN SAMPLE_IN_GUEST
        FRAME_INTERRUPTED TABLE_PAGE_BYTES MAX_TABLE_OFFSET MAX_TABLE_FILES TABLE_VDSO RULE_STOP RULE_SP
        RULE_BP RULE_BX RULE_OUTERMOST RULE_PLT RULE_SIGNAL RULE_FRAME_POINTER RULE_RESTART RULE_LINK_SP
        RULE_LINK_BP RULE_LINK_SIGNAL RULE_LINK_GOROUTINE
        LINK_WORDS LINK_FROM_BASE LINK_SAVES_BP);
    let rule = Rule::Offset {
        base: Base::Bp,
        offset: 0xabcdef,
        bp_slot: 0xfe,
        bx_slot: 0xfd,
    };
    let row = "SYSPROF_ROW(0xfedc, SYSPROF_RULE_BP, 0xabcdef, 0xfe, 0xfd)";
    checks.push((row.into(), Row::new(0xfedc, rule).0));
    checks
}

fn python_checks() -> Vec<(String, u64)> {
    let mut checks = Vec::new();
    layout!(checks, SysprofPython: pid style flags padding runtime code_type salt offsets);
    layout!(checks, SysprofPythonPart: payload description_bytes n_frames end padding);
    layout!(checks, SysprofPythonCode: key first_line style name_width file_width name_bytes file_bytes line_bytes);
    constants!(checks, IOCTL_SET_PYTHON CONFIG_PYTHON SAMPLE_PYTHON MAX_PYTHON_PROCESSES MAX_PYTHON_FRAMES
        MAX_PYTHON_BYTES MIN_PYTHON_PAYLOAD_BYTES MAX_PYTHON_OBJECT_BYTES PYTHON_DESCRIPTION_NS PYTHON_NONE
        PYTHON_FRAME_OBJECTS PYTHON_ENTRY_FLAG PYTHON_ENTRY_FRAME PYTHON_INDIRECT N_PYTHON_OFFSETS
        PYTHON_LONG_HEADER PYTHON_INTERNED_BYTE
        PYTHON_END_WHOLE PYTHON_END_FULL PYTHON_END_BROKEN PYTHON_IS_ENTRY PYTHON_NO_CODE);
    let fields = [
        ("FIRST_INTERPRETER", Field::FirstInterpreter),
        ("NEXT_INTERPRETER", Field::NextInterpreter),
        ("FIRST_THREAD", Field::FirstThread),
        ("NEXT_THREAD", Field::NextThread),
        ("THREAD_ID", Field::ThreadId),
        ("THREAD_FRAME", Field::ThreadFrame),
        ("CFRAME_FRAME", Field::CFrameFrame),
        ("FRAME_PREVIOUS", Field::FramePrevious),
        ("FRAME_CODE", Field::FrameCode),
        ("FRAME_INSTRUCTION", Field::FrameInstruction),
        ("FRAME_MARK", Field::FrameMark),
        ("CODE_NAME", Field::CodeName),
        ("CODE_FILE", Field::CodeFile),
        ("CODE_LINES", Field::CodeLines),
        ("CODE_FIRST_LINE", Field::CodeFirstLine),
        ("CODE_INSTRUCTIONS", Field::CodeInstructions),
        ("ASCII_TEXT", Field::AsciiText),
        ("WIDE_TEXT", Field::WideText),
        ("THREAD_BASE_FRAME", Field::ThreadBaseFrame),
        ("CODE_COPIES", Field::CodeCopies),
        ("FRAME_COPY_INDEX", Field::FrameCopyIndex),
    ];
    checks.extend(fields.map(|(name, field)| (format!("SYSPROF_FIELD_{name}"), field as u64)));
    checks
}

fn checks() -> Vec<(String, u64)> {
    [released_checks(), unreleased_checks(), python_checks()].concat()
}

#[test]
fn the_header_agrees_for_64_bit_and_32_bit_programs() {
    assert_agrees(HEADER, checks());
}

#[test]
fn nothing_in_the_released_header_has_changed() {
    assert_agrees(include_str!("released/sysprof.h"), released_checks());
}

fn assert_agrees(header: &str, checks: Vec<(String, u64)>) {
    let mut source = format!("#include <stddef.h>\n{header}");
    for (expression, value) in checks {
        source += &format!("_Static_assert({expression} == {value}ULL, \"{expression}\");\n");
    }
    for bits in ["-m64", "-m32"] {
        let mut compiler = Command::new("cc")
            .args(["-Wall", "-Wpadded", "-Werror"])
            .args([bits, "-fsyntax-only", "-xc", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .expect("this test needs a C compiler");
        let stdin = compiler.stdin.as_mut().unwrap();
        stdin.write_all(source.as_bytes()).unwrap();
        let status = compiler.wait().unwrap();
        assert!(status.success(), "the header differs with {bits}");
    }
}

#[test]
fn every_number_in_the_header_is_compared() {
    let checks = checks();
    for line in HEADER.lines().filter(|line| !line.contains('"')) {
        if let ["#define", name, _] = line.split(' ').collect::<Vec<_>>()[..] {
            let is_compared = checks.iter().any(|(expression, _)| expression == name);
            assert!(is_compared, "{name}");
        }
    }
}

#[test]
fn the_ring_view_matches_the_struct_layout() {
    let words: Vec<_> = (0..PAYLOAD_OFFSET / 8)
        .map(|_| Default::default())
        .collect();
    let ring = Ring::new(&words).unwrap();
    let sample = SysprofSample {
        time: 1,
        tid: 2,
        event: 3,
        n_kernel: 4,
        stack_bytes: 5,
        name_bytes: 6,
        end: 7,
        flags: 8,
        payload: 9,
        weight: 10,
        sp: 11,
        bp: 12,
        bx: 13,
        data_address: 14,
        device: 15,
        inode: 16,
        ..Default::default()
    };
    ring.set_sample(256 + 3, &sample);
    assert_eq!(ring.sample(3), sample);
    let unwind = SysprofUnwind {
        n_unwound: 17,
        end: 18,
        address: 19,
        stack_gap: 20,
        ..Default::default()
    };
    ring.set_unwind(3, &unwind);
    assert_eq!(ring.unwind(3), unwind);

    let bytes: Vec<u8> = words
        .into_iter()
        .flat_map(|word| word.into_inner().to_le_bytes())
        .collect();
    let slot = CONTROL_OFFSET + offset_of!(SysprofRingControl, samples) + 3 * size_of_val(&sample);
    macro_rules! check {
        ($($field:ident)*) => {
            $(assert_eq!(bytes[slot + offset_of!(SysprofSample, $field)], sample.$field as u8);)*
        };
    }
    check!(time tid event n_kernel stack_bytes name_bytes end flags payload weight sp bp bx
        data_address device inode);
    let reserved = &bytes[slot + offset_of!(SysprofSample, reserved)..];
    assert_eq!(reserved[offset_of!(SysprofUnwind, n_unwound)], 17);
    assert_eq!(reserved[offset_of!(SysprofUnwind, end)], 18);
    assert_eq!(reserved[offset_of!(SysprofUnwind, address)], 19);
    assert_eq!(reserved[offset_of!(SysprofUnwind, stack_gap)], 20);
}
