//! Tests the kernel module's build against mock header packages of several distributions.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::install::{GOOD_CONFIG, build_error, make, mock_kernel, write_script};
use crate::support::{Scratch, stdout};

const UBUNTU: &str = "CONFIG_VERSION_SIGNATURE=\"Ubuntu 7.3.0-15.15-generic 7.3.0\"\n";
const LLVM: &str = "CONFIG_CC_IS_CLANG=y\nCONFIG_CLANG_VERSION=990107\nCONFIG_LD_IS_LLD=y\n";
/// A mock Kbuild that writes its variables into the output file.
const ECHO_MAKEFILE: &str = "modules:\n\techo LLVM=$(LLVM) IAS=$(LLVM_IAS) CC=$(CC) LD=$(LD) \
    $(RUSTFLAGS_MODULE) >$(MO)/sysprof_module.ko\n";

fn without_metadata(release: &str, config: &str) -> Scratch {
    let scratch = mock_kernel(release, config);
    fs::remove_dir_all(scratch.path("linux/rust")).unwrap();
    scratch
}

/// Mocks `dpkg-query` so that a Debian or Ubuntu package appears to own the headers.
fn add_dpkg(scratch: &Scratch) {
    write_script(scratch, "earlier/dpkg-query", "echo linux-headers: /");
}

/// Runs the build `command` and returns the variables that it passed to Kbuild.
fn kbuild_variables(scratch: &Scratch, command: &mut Command) -> String {
    scratch.write("linux/Makefile", ECHO_MAKEFILE);
    let module = stdout(command.env_remove("CC").env_remove("LLVM"));
    fs::read_to_string(module.trim_end()).unwrap()
}

#[test]
fn ubuntus_metadata_package_is_suggested_then_found_despite_a_dangling_link() {
    let scratch = without_metadata("7.3.0-15-generic", &format!("{GOOD_CONFIG}{UBUNTU}"));
    add_dpkg(&scratch);
    let hwe = "../linux-hwe-7.3-lib-rust-7.3.0-15-generic/rust";
    symlink(hwe, scratch.path("linux/rust")).unwrap();
    let message = build_error(&scratch);
    assert!(
        message.contains("apt install linux-lib-rust-7.3.0-15-generic'")
            && !message.contains("apt update"),
        "{message}"
    );

    let dir = scratch.path("linux-lib-rust-7.3.0-15-generic/rust");
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("libkernel.rmeta"), "").unwrap();
    let variables = kbuild_variables(&scratch, &mut make(&scratch, "module"));
    assert!(
        variables.ends_with(&format!(" -L{}\n", dir.display())),
        "{variables}"
    );
}

#[test]
fn arch_gets_a_package_name_and_fedora_build_steps() {
    let arch = without_metadata("7.3.1-1-lts", GOOD_CONFIG);
    arch.write("pkgbase", "linux-lts\n");
    assert!(build_error(&arch).contains("pacman -S linux-lts-headers"));

    let message = build_error(&without_metadata("7.3.1-200.fc44.x86_64", GOOD_CONFIG));
    for step in [
        "download-build --arch=src kernel-7.3.1-200.fc44\n",
        "-name linux-7.3.1-200.fc44.x86_64)",
        "mrproper",
    ] {
        assert!(message.contains(step), "{message}");
    }
}

#[test]
fn missing_headers_are_reported_unless_the_kernel_is_too_old() {
    let scratch = mock_kernel("7.3.1", GOOD_CONFIG);
    scratch.write("modules/7.3.1-zen1/pkgbase", "linux-zen\n");
    for (release, advice) in [
        ("7.3.1-zen1", "pacman -S linux-zen-headers"),
        (
            "7.3.1-200.fc44.x86_64",
            "dnf install kernel-devel-7.3.1-200.fc44.x86_64",
        ),
        ("6.8.0-31-generic", "or later, and this is 6.8"),
    ] {
        let headers = scratch.path(format!("modules/{release}/build"));
        let output = make(&scratch, "module").env("KDIR", headers).output();
        let message = String::from_utf8(output.unwrap().stderr).unwrap();
        assert!(message.contains(advice), "{message}");
    }
}

#[test]
fn a_too_old_kernel_is_rejected_for_its_version() {
    let message = build_error(&mock_kernel(
        "6.12.57+deb13-amd64",
        &GOOD_CONFIG.replace("CONFIG_RUST=y", ""),
    ));
    assert!(
        message.contains("or later, and this is 6.12") && message.contains("-b perf"),
        "{message}"
    );
}

#[test]
fn advice_for_a_missing_rustc_matches_its_vendor() {
    const TARBALL: &str = " (built from a source tarball)";
    for (vendor, config, has_dpkg, advice) in [
        (
            " (Fedora 1.2.3-1.fc44)",
            "",
            false,
            "--arch=noarch rust-1.2.3-1.fc44'",
        ),
        (
            " (Arch Linux rust 1:1.2.3-1)",
            "",
            false,
            "rust 1:1.2.3-1 from",
        ),
        (TARBALL, UBUNTU, true, "apt install rustc-1.2'"),
        (TARBALL, "", true, "snapshot archive"),
        (TARBALL, "", false, "Install that rustc"),
        ("", "", true, "rustup toolchain install 1.2.3 "),
    ] {
        let version = format!("1.2.3 (0123abcde 2026-01-01){vendor}");
        let scratch = mock_kernel(
            "7.3.1",
            &(GOOD_CONFIG.replace("1.0.0 (made up)", &version) + config),
        );
        if has_dpkg {
            add_dpkg(&scratch);
        }
        let message = build_error(&scratch);
        assert!(message.contains(advice), "{message}");
    }
}

#[test]
fn a_module_is_built_with_its_kernels_tools() {
    let scratch = mock_kernel("7.3.1", &format!("{GOOD_CONFIG}{LLVM}"));
    write_script(&scratch, "later/clang-99", "");
    let message = build_error(&scratch);
    assert!(
        message.contains("missing: ld.lld-99 llvm-ar-99")
            && message.contains("apt install clang-99 lld-99 llvm-99"),
        "{message}"
    );
    for tool in ["ld.lld", "llvm-ar", "llvm-nm", "llvm-objcopy"] {
        write_script(&scratch, &format!("later/{tool}-99"), "");
    }
    for (config, expected) in [
        (LLVM.into(), "LLVM=-99 IAS= "),
        (
            LLVM.replace("LD_IS_LLD", "AS_IS_GNU"),
            "LLVM= IAS=0 CC=clang-99 LD=ld\n",
        ),
        (
            "CONFIG_LD_IS_LLD=y\n".into(),
            "LLVM= IAS= CC=gcc LD=ld.lld\n",
        ),
    ] {
        scratch.write("linux/.config", format!("{GOOD_CONFIG}{config}"));
        let variables = kbuild_variables(&scratch, &mut make(&scratch, "module"));
        assert!(variables.starts_with(expected), "{variables}");
    }
}
