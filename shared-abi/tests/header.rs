//! The C header describes the same layout and constants as the Rust source.

use std::io::Write;
use std::mem::{offset_of, size_of};
use std::process::{Command, Stdio};

use sysprof_abi::*;

const HEADER: &str = include_str!("../include/sysprof.h");

fn field_size<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// Pairs of a C expression and the value that Rust gives it.
fn facts() -> Vec<(String, u64)> {
    let mut facts = Vec::new();
    macro_rules! layout {
        ($name:ident: $($field:ident)*) => {
            let name = stringify!($name);
            facts.push((format!("sizeof({name})"), size_of::<$name>() as u64));
            $(
                let field = stringify!($field);
                let size = field_size(|value: &$name| &value.$field);
                facts.push((format!("offsetof({name}, {field})"), offset_of!($name, $field) as u64));
                facts.push((format!("sizeof((({name} *)0)->{field})"), size as u64));
            )*
        };
    }
    macro_rules! constants {
        ($($name:ident)*) => {
            $(facts.push((format!("SYSPROF_{}", stringify!($name)), $name as u64));)*
        };
    }
    layout!(SysprofStackTrace: pid truncated n_addresses padding addresses);
    layout!(SysprofMmapArea: head padding traces);
    layout!(SysprofEvent: kind flags config period);
    layout!(SysprofConfig: size version flags stack_bytes n_events n_threads cpu_mask_bytes cgroup_fd
        threads cpu_mask events ring_bytes n_cpus padding);
    layout!(SysprofSample: sequence time tid event n_kernel stack_bytes name_bytes end flags payload
        weight sp bp bx data_address device inode reserved);
    layout!(SysprofRingControl: produced payload_reserved nested throttled reserved samples);
    constants!(N_TRACES MAX_ADDRESSES KERNEL_MARKER ABI_VERSION IOCTL_CONFIGURE IOCTL_START IOCTL_STOP
        CONFIG_INHERIT CONFIG_ON_EXEC CONFIG_KERNEL CONFIG_CGROUP KIND_HARDWARE KIND_SOFTWARE
        KIND_HW_CACHE KIND_RAW KIND_FILE_READ EVENT_FREQUENCY MAX_EVENTS MAX_THREADS
        MAX_CPU_MASK_BYTES MAX_STACK_BYTES MAX_RATE MAX_TOTAL_RATE MAX_SESSIONS MAX_CONFIG_BYTES
        CONTROL_OFFSET PAYLOAD_OFFSET END_OF_CHAIN END_UNREADABLE END_NO_PROGRESS END_FULL
        END_NO_USER_STACK SAMPLE_IN_KERNEL SAMPLE_32_BIT SAMPLE_IN_FAULT);
    facts
}

#[test]
fn the_header_agrees_for_64_bit_and_32_bit_programs() {
    let mut source = format!("#include <stddef.h>\n{HEADER}");
    for (expression, value) in facts() {
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }
    for bits in ["-m64", "-m32"] {
        let mut compiler = Command::new("cc")
            .args([
                bits,
                "-Wall",
                "-Wpadded",
                "-Werror",
                "-fsyntax-only",
                "-xc",
                "-",
            ])
            .stdin(Stdio::piped())
            .spawn()
            .expect("this test needs a C compiler");
        compiler
            .stdin
            .take()
            .unwrap()
            .write_all(source.as_bytes())
            .unwrap();
        assert!(
            compiler.wait().unwrap().success(),
            "the header differs with {bits}"
        );
    }
}

#[test]
fn every_number_in_the_header_is_compared() {
    let facts = facts();
    for line in HEADER.lines().filter(|line| !line.contains('"')) {
        if let ["#define", name, _] = line.split(' ').collect::<Vec<_>>()[..] {
            assert!(
                facts.iter().any(|(expression, _)| expression == name),
                "{name}"
            );
        }
    }
}

#[test]
fn the_view_puts_each_field_where_the_structure_has_it() {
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
}
