//! Checks whether the running kernel can load sysprof's kernel module, and which packages are
//! needed to build it.
//!
//! `scripts/lab/distribution.sh` detects distributions in the same way.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use flate2::read::GzDecoder;

use crate::profile::Name;
use crate::sys::device;

const OLDEST_LINUX: (u32, u32) = (6, 18);

/// The required Kconfig options, each with its name for messages.
const OPTIONS: [(&str, &str); 2] = [
    ("CONFIG_RUST=y", "Rust"),
    ("CONFIG_PERF_EVENTS=y", "perf events"),
];

#[derive(Clone)]
pub struct Kernel {
    pub is_supported_arch: bool,
    pub supports_modules: bool,
    /// Whether `kernel.modules_disabled` is set, which lasts until reboot.
    pub modules_disabled: bool,
    /// Whether the kernel's config was found. If not, `missing_option` is `None`.
    pub has_config: bool,
    pub missing_option: Option<&'static str>,
    /// Commands that install any missing kernel headers and Rust metadata.
    pub install_commands: Vec<String>,
}

impl Kernel {
    /// `root` is the root directory: `/`, except in tests.
    pub fn examine(root: &Path, release: &str) -> Self {
        let read = |path: &str| fs::read_to_string(root.join(path)).ok();
        let exists = |path: &str| root.join(path).exists();
        let modules = format!("lib/modules/{release}");
        let build_config = format!("{modules}/build/.config");
        let config = File::open(root.join("proc/config.gz"))
            .and_then(|file| io::read_to_string(GzDecoder::new(file)))
            .ok()
            .or_else(|| read(&build_config))
            .or_else(|| read(&format!("{modules}/config")))
            .or_else(|| read(&format!("boot/config-{release}")));
        let has_line = |start| {
            let mut lines = config.iter().flat_map(|config| config.lines());
            lines.any(|line| line.starts_with(start))
        };

        let mut install_commands = Vec::new();
        if !exists(&build_config) {
            install_commands.push(if let Some(package) = read(&format!("{modules}/pkgbase")) {
                format!("sudo pacman -S {}-headers", Name::new(package.trim()))
            } else if release.contains(".fc") {
                "sudo dnf install kernel-devel-$(uname -r)".into()
            } else if exists("etc/debian_version") {
                "sudo apt install linux-headers-$(uname -r)".into()
            } else {
                "install this kernel's headers".into()
            });
        }
        let has_metadata = exists(&format!("{modules}/build/rust/libkernel.rmeta"))
            || exists(&format!(
                "usr/src/linux-lib-rust-{release}/rust/libkernel.rmeta"
            ));
        if !has_metadata && has_line("CONFIG_VERSION_SIGNATURE=\"Ubuntu") {
            install_commands.push("sudo apt install linux-lib-rust-$(uname -r)".into());
        }

        let missing = OPTIONS.iter().find(|(line, _)| !has_line(line));
        let disabled = read("proc/sys/kernel/modules_disabled");
        Self {
            is_supported_arch: cfg!(any(target_arch = "x86_64", target_arch = "aarch64")),
            supports_modules: exists("proc/modules"),
            modules_disabled: disabled.is_some_and(|value| value.trim() == "1"),
            has_config: config.is_some(),
            missing_option: config.as_ref().and(missing).map(|&(_, name)| name),
            install_commands,
        }
    }

    /// Returns why the module cannot be built for this kernel or loaded into it, if that is known.
    pub fn obstacle(&self, release: &str) -> Option<String> {
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        let is_old = matches!((numbers.next(), numbers.next()),
            (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < OLDEST_LINUX);
        Some(if !self.is_supported_arch {
            "it supports x86-64 and arm64 only".into()
        } else if !self.supports_modules {
            "this kernel cannot load modules".into()
        } else if is_old {
            let (major, minor) = OLDEST_LINUX;
            format!("it supports Linux {major}.{minor} and later")
        } else {
            format!("this kernel was built without {}", self.missing_option?)
        })
    }
}

/// Returns why the running kernel cannot have the module, unless it has or might have it.
pub fn why_no_module() -> Option<String> {
    if Path::new(device::PATH).exists() || Path::new("/sys/class/misc/sysprof-trace").exists() {
        return None;
    }
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let kernel = Kernel::examine(Path::new("/"), release.trim());
    let is_disabled = || (kernel.modules_disabled).then(|| "kernel.modules_disabled is set".into());
    kernel.obstacle(&release).or_else(is_disabled)
}

/// Returns the cause and remedy if opening `path` failed for a missing module or permission.
pub fn explain_open_error(path: &Path, error: &io::Error) -> Option<String> {
    let path_text = path.display();
    Some(match error.kind() {
        _ if device::is_module_missing(error) => match why_no_module() {
            Some(why) => {
                format!("the module cannot be loaded here: {why}. `sysprof-rs doctor` says more")
            }
            None => format!(
                "the module is not loaded: there is no {path_text}. Load it with `make insert-module`"
            ),
        },
        io::ErrorKind::PermissionDenied => format!(
            "no permission to open {path_text}: run as root, or with CAP_PERFMON and access to that file"
        ),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const SUPPORTED: &str = "CONFIG_PERF_EVENTS=y\nCONFIG_RUST=y\n";

    /// Examines a fake root with these files. `@` in a path is replaced by `release`.
    fn examine(release: &str, files: &[(&str, &[u8])]) -> Kernel {
        let root = tempfile::tempdir().unwrap();
        for (path, bytes) in files {
            let path = root.path().join(path.replace('@', release));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        Kernel::examine(root.path(), release)
    }

    #[test]
    fn install_commands_match_the_distribution() {
        let config =
            format!("{SUPPORTED}CONFIG_VERSION_SIGNATURE=\"Ubuntu 7.0.0-15.15-generic 7.0.0\"\n");
        let mut ubuntu = vec![
            ("etc/debian_version", &b""[..]),
            ("boot/config-@", config.as_bytes()),
        ];
        let commands = |release, files: &[(&str, &[u8])]| examine(release, files).install_commands;
        assert_eq!(
            commands("7.0.0-15-generic", &ubuntu),
            [
                "sudo apt install linux-headers-$(uname -r)",
                "sudo apt install linux-lib-rust-$(uname -r)"
            ]
        );
        ubuntu.push(("lib/modules/@/build/.config", config.as_bytes()));
        ubuntu.push(("usr/src/linux-lib-rust-@/rust/libkernel.rmeta", b""));
        assert!(commands("7.0.0-15-generic", &ubuntu).is_empty());

        let arch = commands("6.18.9-1-lts", &[("lib/modules/@/pkgbase", b"linux-lts\n")]);
        assert_eq!(arch, ["sudo pacman -S linux-lts-headers"]);
        let fedora = commands("7.2.4-200.fc44.x86_64", &[]);
        assert_eq!(fedora, ["sudo dnf install kernel-devel-$(uname -r)"]);
    }

    #[test]
    fn an_option_is_missing_only_if_a_config_was_found() {
        let unknown = examine("7.3.1", &[]);
        assert_eq!((unknown.has_config, unknown.missing_option), (false, None));
        let supported = examine("7.3.1", &[("boot/config-@", SUPPORTED.as_bytes())]);
        assert_eq!(
            (supported.has_config, supported.missing_option),
            (true, None)
        );

        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(b"CONFIG_PERF_EVENTS=y\nCONFIG_RUST_IS_AVAILABLE=y\n")
            .unwrap();
        let without = examine("7.3.1", &[("proc/config.gz", &gzip.finish().unwrap())]);
        assert_eq!(without.missing_option, Some("Rust"));
    }
}
