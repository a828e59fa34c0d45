//! Tests `abi-check` and `dump` without the kernel module.

use crate::support::{Scratch, stdout, words};

#[test]
fn lists_a_group_with_its_rules() {
    let list = Scratch::new().run(&["abi-check", "--list", "mmap", "proc.poll"]);
    assert_eq!(list.lines().count(), 6);
    assert!(list.contains("SIGBUS"), "{list}");
}

#[test]
fn an_unknown_check_name_is_an_error() {
    let message = Scratch::new().fail(&["abi-check", "mmap.ofset"]);
    assert!(
        message.contains("'mmap.ofset'") && message.contains("--list"),
        "{message}"
    );
}

#[test]
fn a_missing_or_wrong_device_is_reported() {
    let scratch = Scratch::new();
    scratch.write("plain", "");
    for command in ["abi-check", "dump"] {
        let message = scratch.fail(&[command, "--device", "absent"]);
        let doctor = stdout(&mut scratch.sh("$0 doctor || true"));
        let cannot_load = doctor.contains("boot Debian's") || doctor.contains("modules_disabled");
        assert_eq!(
            message.contains("make insert-module"),
            !cannot_load,
            "{message}"
        );
        let message = scratch.fail(&[command, "--device", "plain"]);
        assert!(message.contains("not a character device"), "{message}");
    }
}

#[test]
fn a_device_that_is_not_the_module_fails_checks() {
    let arguments = words("abi-check --device /dev/null mmap.offset ioctl.on_classic");
    let output = Scratch::new().sysprof(&arguments).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        text.contains("# seen: START gave ENOTTY; expected EINVAL\nnot ok 2 "),
        "{text}"
    );
    assert!(text.ends_with("# Totals: pass:0 fail:2 skip:0\n"), "{text}");
}
