//! Logs why the agent fell back from the kernel module to the perf backend.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use nix::sys::utsname::uname;

use super::Log;
use crate::sys::device;

/// Contains one directory per module version.
const DKMS_TREE: &str = "/var/lib/dkms/sysprof-rs";

/// Logs `why`, the kernel module's error. This is a warning only if DKMS failed to build the
/// module, since most hosts never install it.
pub fn log_fallback(log: Log, why: &str) {
    if Path::new(device::PATH).exists() {
        return log.info(&format!("the module is not used: {why}"));
    }
    let system = uname().ok();
    let release = system.as_ref().and_then(|it| it.release().to_str());
    let release = release.unwrap_or_default();
    match failed_build(DKMS_TREE.as_ref(), release) {
        Some(path) => log.warn(&format!(
            "the module is not used: DKMS could not build it for Linux {release}, and {} says why; \
             `dpkg-reconfigure sysprof-rs-dkms` tries again",
            path.display()
        )),
        None => log.info("the module is not used: it is not loaded; see `sysprof-rs doctor`"),
    }
}

/// Finds the log of a failed build for this kernel. DKMS removes `build/` after a success.
fn failed_build(tree: &Path, release: &str) -> Option<PathBuf> {
    let is_for_this_kernel = |path: &PathBuf| {
        let first_line = File::open(path)
            .ok()
            .and_then(|file| BufReader::new(file).lines().next()?.ok());
        first_line.is_some_and(|line| line.contains(&format!(" for kernel {release} (")))
    };
    let versions = fs::read_dir(tree).ok()?.flatten();
    (versions.map(|version| version.path().join("build/make.log"))).find(is_for_this_kernel)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_build_for_this_kernel_is_reported() {
        let tree = tempfile::tempdir().unwrap();
        let path = tree.path().join("0.2.0/build/make.log");
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        assert_eq!(failed_build(tree.path(), "7.3.11"), None);
        let text = "DKMS (dkms-3.2.2) make.log for sysprof-rs/0.2.0 for kernel 7.3.11 (x86_64)\n";
        fs::write(&path, text).unwrap();
        assert_eq!(failed_build(tree.path(), "7.3.1"), None);
        assert_eq!(failed_build(tree.path(), "7.3.11"), Some(path));
    }
}
