//! Tests `make install`, and the diagnostics of the kernel module's build for unsupported kernels.
//! In make targets and variables, "reader" means the `sysprof-rs` binary.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::{BINARY, Scratch, stderr, stdout, succeed};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
pub const GOOD_CONFIG: &str = "CONFIG_X86_64=y\nCONFIG_MODULES=y\nCONFIG_PERF_EVENTS=y\nCONFIG_RUST=y\n\
    CONFIG_RUSTC_VERSION_TEXT=\"rustc 1.0.0 (made up)\"\n";

/// Writes a shell script. [`make`] puts `earlier/` first in `PATH` and `later/` last.
pub fn write_script(scratch: &Scratch, name: &str, line: &str) {
    scratch.write(name, format!("#!/bin/sh\n{line}\n"));
    fs::set_permissions(scratch.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

/// Creates a checkout and mock kernel headers. Their Kbuild writes rustc's path into the `.ko`.
pub fn mock_kernel(release: &str, config: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("linux/.config", config);
    scratch.write(
        "linux/include/generated/utsrelease.h",
        format!("#define UTS_RELEASE \"{release}\"\n"),
    );
    scratch.write("linux/rust/libkernel.rmeta", "");
    scratch.write(
        "linux/Makefile",
        "modules:\n\techo $(RUSTC) >$(MO)/sysprof_module.ko\n",
    );
    write_script(&scratch, "later/rustc", "echo 'rustc 1.0.0 (made up)'");
    fs::create_dir(scratch.path("checkout")).unwrap();
    let parts =
        "Makefile Kbuild CHANGELOG.md COPYING LICENSE-MIT docs kmod packaging scripts shared-abi";
    let parts = parts.split(' ').map(|part| format!("{ROOT}/{part}"));
    succeed(scratch.command("cp").arg("-r").args(parts).arg("checkout"));
    scratch
}

pub fn make(scratch: &Scratch, target: &str) -> Command {
    let path = format!(
        "{}:{}:{}",
        scratch.path("earlier").display(),
        std::env::var("PATH").unwrap(),
        scratch.path("later").display()
    );
    let mut command = scratch.command("make");
    command.args(["-s", "-C", "checkout", target, "PREFIX=/opt/some where"]);
    command
        .env("KDIR", scratch.path("linux"))
        .env("DESTDIR", scratch.path("stage"));
    command
        .env("SYSPROF_CACHE", scratch.path("cache"))
        .env("SYSPROF_READER", BINARY);
    command
        .env("PATH", path)
        .env_remove("RUSTC")
        .env_remove("SYSPROF_KERNEL_SOURCE");
    command
}

pub fn build_error(scratch: &Scratch) -> String {
    let output = make(scratch, "module").output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

fn staged_files(scratch: &Scratch) -> String {
    stdout(scratch.command("find").args(["stage", "-type", "f"]))
}

#[test]
fn each_unsupported_kernel_gets_its_own_error() {
    for (line, cause) in [
        ("CONFIG_X86_64=y", "neither x86-64 nor arm64"),
        ("CONFIG_MODULES=y", "no CONFIG_MODULES"),
        ("CONFIG_RUST=y", "no CONFIG_RUST"),
        ("made up", "the very same compiler"),
    ] {
        let message = build_error(&mock_kernel("7.3.1", &GOOD_CONFIG.replace(line, "")));
        assert!(
            message.contains(cause) && message.contains("-b perf"),
            "{message}"
        );
    }
    let scratch = mock_kernel("7.3.1", GOOD_CONFIG);
    fs::remove_file(scratch.path("linux/rust/libkernel.rmeta")).unwrap();
    assert!(build_error(&scratch).contains("no Rust metadata"));
    fs::remove_file(scratch.path("linux/.config")).unwrap();
    assert!(build_error(&scratch).contains("no kernel headers"));
}

#[test]
fn the_kernels_rustc_is_found_later_in_path() {
    let scratch = mock_kernel("7.3.1", GOOD_CONFIG);
    let module = stdout(&mut make(&scratch, "module"));
    let compiler = fs::read_to_string(module.trim_end()).unwrap();
    assert_eq!(
        compiler.trim_end(),
        scratch.path("later/rustc").to_str().unwrap()
    );
}

#[test]
fn an_untested_kernel_version_builds_with_a_warning() {
    for (release, is_tested) in [("7.2.0+x", true), ("7.3.1", true), ("7.30.1", false)] {
        let message = stderr(&mut make(&mock_kernel(release, GOOD_CONFIG), "module"));
        assert_eq!(
            message.contains("untested on Linux 7.30"),
            !is_tested,
            "{message}"
        );
    }
}

#[test]
fn uninstall_removes_every_installed_file() {
    let scratch = mock_kernel("7.3.1", GOOD_CONFIG);
    succeed(&mut make(&scratch, "install"));
    let files = staged_files(&scratch);
    for name in [
        "/opt/some where/bin/sysprof-rs",
        "/opt/some where/include/sysprof.h",
        "/opt/some where/lib/udev/rules.d/60-sysprof-rs.rules",
        "/opt/some where/etc/default/sysprof-rs",
        "/opt/some where/lib/systemd/system/sysprof-rs-agent.service",
        "/opt/some where/share/man/man1/sysprof-rs.1",
        "/opt/some where/share/man/man1/sysprof-rs-report.1",
        "/opt/some where/share/zsh/site-functions/_sysprof-rs",
        "/lib/modules/7.3.1/updates/sysprof_module.ko",
    ] {
        assert!(
            files.contains(&format!("stage{name}\n")),
            "{name} is not in\n{files}"
        );
    }
    let script = r#". stage/opt/*/share/bash-completion/completions/sysprof-rs
        function=$(complete -p sysprof-rs | awk '{ print $(NF - 1) }')
        COMP_WORDS=(sysprof-rs abi-check --dis) COMP_CWORD=2
        $function sysprof-rs --dis abi-check
        echo $COMPREPLY"#;
    let completed = stdout(scratch.command("bash").args(["-c", script]));
    assert_eq!(completed, "--disruptive\n");
    succeed(&mut make(&scratch, "uninstall"));
    assert_eq!(staged_files(&scratch), "");
}

#[test]
fn the_agents_unit_has_installed_paths_and_edited_settings_are_kept() {
    let scratch = mock_kernel("7.3.1", GOOD_CONFIG);
    succeed(&mut make(&scratch, "install-reader"));
    let prefix = scratch.path("stage/opt/some where");
    let unit =
        fs::read_to_string(prefix.join("lib/systemd/system/sysprof-rs-agent.service")).unwrap();
    assert!(
        unit.contains("\nExecStart=\"/opt/some where/bin/sysprof-rs\" agent "),
        "{unit}"
    );
    assert!(
        unit.contains("\nEnvironmentFile=-/opt/some where/etc/default/sysprof-rs\n"),
        "{unit}"
    );
    let settings = prefix.join("etc/default/sysprof-rs");
    let examples = fs::read_to_string(&settings).unwrap();
    let help = scratch.run(&["agent", "--help"]);
    let flags = regex_lite::Regex::new(r"(?m)^#SYSPROF.*").unwrap();
    let words = flags
        .find_iter(&examples)
        .flat_map(|it| it.as_str().split([' ', '"']));
    for flag in words.filter(|word| word.starts_with("--")) {
        assert!(help.contains(flag), "{flag}");
    }
    fs::write(&settings, "mine").unwrap();
    succeed(&mut make(&scratch, "install-reader"));
    succeed(&mut make(&scratch, "uninstall"));
    assert_eq!(fs::read_to_string(settings).unwrap(), "mine");
}

#[test]
fn a_module_that_does_not_build_never_fails_a_kernels_installation() {
    let settings = fs::read_to_string(format!("{ROOT}/packaging/dkms.conf")).unwrap();
    assert!(
        !settings.contains("AUTOINSTALL="),
        "DKMS's own hook would fail"
    );
    let scratch = Scratch::new();
    scratch.shell("mkdir -p usr/src/sysprof-rs-@VERSION@/dkms.conf lib/modules/7.4/build");
    let hook = fs::read_to_string(format!("{ROOT}/packaging/kernel-hook")).unwrap();
    let hook = hook.replace("/usr/", "usr/").replace("/lib/", "lib/");
    for (kernel, status_output, exit_code, expected) in [
        (
            "7.4",
            "",
            10,
            "install 7.4\nsysprof-rs: Linux 7.4 gets no module",
        ),
        ("7.4", "sysprof-rs: added", 0, "install 7.4\n"),
        ("7.4", "sysprof-rs, 7.4, x86_64: installed", 0, ""),
        ("without-headers", "", 10, ""),
    ] {
        let dkms = format!(
            "[ $1 = status ] && echo '{status_output}' && return; echo $1 $7; return {exit_code}"
        );
        let script = format!("dkms() {{ {dkms}; }}\n{hook}");
        let output = succeed(scratch.command("sh").args(["-c", &script, "hook", kernel]));
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(message.split(',').next().unwrap(), expected);
        assert_eq!(output.stdout, b"");
    }
}

#[test]
fn install_reports_skipping_the_module() {
    let scratch = mock_kernel("7.3.1", &GOOD_CONFIG.replace("CONFIG_RUST=y", ""));
    let message = stderr(&mut make(&scratch, "install"));
    assert!(
        message.contains("no CONFIG_RUST") && message.contains("without the module"),
        "{message}"
    );
    assert!(
        staged_files(&scratch).contains("bin/sysprof-rs")
            && !staged_files(&scratch).contains(".ko")
    );
}
