//! Runs `abi-check` against the kernel module. `scripts/test-faults` injects bugs into the module
//! to show that the checks can fail.

use std::fs;

use crate::kernel::load_module;
use crate::support::{Scratch, words};

#[test]
fn the_module_passes_every_check_and_none_is_skipped() {
    load_module();
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("disk")).unwrap();
    let script = r#"mkfs.ext2 -qF /dev/vda && mount /dev/vda disk && exec "$@""#;
    let mut command = scratch.command("unshare");
    command.args(["--mount", "sh", "-c", script, "sh", crate::support::BINARY]);
    let output = command
        .args(["abi-check", "--disruptive", "--scratch", "disk"])
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    let count = scratch.run(&["abi-check", "--list"]).lines().count();
    assert!(output.status.success(), "{text}{errors}");
    assert!(
        text.starts_with(&format!("KTAP version 1\n1..{count}\nok 1 ")),
        "{text}"
    );
    // Four checks need 32-bit code in a 64-bit process.
    let skipped = if cfg!(target_arch = "x86_64") { 0 } else { 4 };
    assert_eq!(text.matches("# SKIP only on x86-64").count(), skipped);
    let passed = count - skipped;
    assert!(
        text.ends_with(&format!("# Totals: pass:{passed} fail:0 skip:{skipped}\n")),
        "{text}"
    );
}

#[test]
fn another_device_node_can_be_specified() {
    load_module();
    let scratch = Scratch::new();
    scratch.shell("cp -a /dev/sysprof-trace /dev/sysprof-other");
    let json = scratch.run(&words("abi-check --device /dev/sysprof-other -f json mmap"));
    fs::remove_file("/dev/sysprof-other").unwrap();
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!([&json["pass"], &json["fail"]], [5, 0]);
}
