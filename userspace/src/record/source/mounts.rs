//! Turns the module's names of files, which start at the root of their filesystem, into paths.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::procfs::unescape;

/// The folder `root` of a filesystem is mounted at `point`.
pub struct Mount {
    root: PathBuf,
    point: PathBuf,
}

/// By device, read when it first turns up.
#[derive(Default)]
pub struct Mounts(FxHashMap<u64, Vec<Mount>>);

impl Mounts {
    pub fn path(&mut self, device: u64, inode: u64, name: Vec<u8>) -> Arc<Path> {
        let numbers = format!("{}:{}", libc::major(device), libc::minor(device));
        if name.is_empty() {
            return Path::new(&format!("[inode {inode} of device {numbers}]")).into();
        }
        let mounts = self.0.entry(device).or_insert_with(|| {
            of_device(
                &std::fs::read("/proc/self/mountinfo").unwrap_or_default(),
                &numbers,
            )
        });
        resolve(mounts, OsString::from_vec(name).into()).into()
    }
}

pub fn of_device(mountinfo: &[u8], numbers: &str) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let mut words = line.split(|&byte| byte == b' ').skip(2);
        words.next().filter(|&word| word == numbers.as_bytes())?;
        let mut path = || Some(OsString::from_vec(unescape(words.next()?, b" \t\n\\")).into());
        Some(Mount {
            root: path()?,
            point: path()?,
        })
    };
    mountinfo
        .split(|&byte| byte == b'\n')
        .filter_map(mount)
        .collect()
}

/// The name stays as it is if no mount of ours shows the file.
pub fn resolve(mounts: &[Mount], name: PathBuf) -> PathBuf {
    let through = |mount: &Mount| {
        let rest = name.strip_prefix(&mount.root).ok()?;
        Some(mount.point.components().chain(rest.components()).collect())
    };
    mounts.iter().find_map(through).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_goes_through_the_mount_that_shows_it() {
        let info = b"1 0 8:1 / / rw\n2 1 8:2 /sub /my\\040disk rw\n3 1 8:2 /one /file rw\n";
        let path = |name: &str| resolve(&of_device(info, "8:2"), name.into()).into_os_string();
        assert_eq!(path("/sub/a"), "/my disk/a");
        assert_eq!(path("/one"), "/file");
        assert_eq!(path("/subway"), "/subway");
    }
}
