//! Tests C and Rust clients of the kernel module's classic (sysprof 1.x) ABI, and of its extended
//! ABI as released in 0.1.0. A trace is one sampled stack in the module's ring.

use std::path::Path;

use crate::kernel::{load_module, program};
use crate::support::{BINARY, Scratch, stdout, with_32_bit};

#[test]
fn a_c_client_gets_correct_traces_in_both_word_sizes() {
    load_module();
    let scratch = Scratch::new();
    for (client, bits) in with_32_bit(("classic", 64), ("classic-32", 32)) {
        for profiled in with_32_bit("classic", "classic-32") {
            let output = stdout(scratch.command(program(client)).arg(program(profiled)));
            assert_eq!(
                output,
                format!("300 correct traces, read by a {bits}-bit program\n")
            );
        }
    }
}

#[test]
fn a_c_client_that_was_built_from_the_released_header_still_works() {
    load_module();
    for client in with_32_bit("released", "released-32") {
        let output = stdout(&mut Scratch::new().command(program(client)));
        assert_eq!(output, "20 correct traces\n");
    }
}

#[test]
fn the_example_prints_traces() {
    load_module();
    let example = Path::new(BINARY).with_file_name("examples/classic_reader");
    let script = r#"while :; do :; done & echo $!; "$1" 30; kill $!"#;
    let output = stdout(Scratch::new().sh(script).arg(example));
    let (pid, traces) = output.split_once('\n').unwrap();
    assert_eq!(traces.lines().count(), 30);
    assert!(
        traces
            .lines()
            .any(|line| line.starts_with(&format!("{pid}: 0x"))),
        "{output}"
    );
}
