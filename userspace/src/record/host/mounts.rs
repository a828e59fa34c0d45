//! Parses `mountinfo`, to turn a path relative to its filesystem's root (as the kernel module
//! reports it) into an absolute one.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::procfs::unescape;

/// A mount of the filesystem's directory `root` at `mount_point`.
pub struct Mount {
    root: PathBuf,
    mount_point: PathBuf,
}

/// A lazily filled cache of the mounts of each device.
#[derive(Default)]
pub struct Mounts(FxHashMap<u64, Vec<Mount>>);

impl Mounts {
    pub fn path(&mut self, device: u64, inode: u64, name: Vec<u8>) -> Arc<Path> {
        let major_minor = format!("{}:{}", libc::major(device), libc::minor(device));
        if name.is_empty() {
            return Path::new(&format!("[inode {inode} of device {major_minor}]")).into();
        }
        let mounts = self.0.entry(device).or_insert_with(|| {
            let mountinfo = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
            of_device(&mountinfo, &major_minor)
        });
        resolve(mounts, OsString::from_vec(name).into()).into()
    }
}

/// Filters lines of the form `ID PARENT DEVICE ROOT POINT OPTIONS [TAG..] - TYPE SOURCE OPTIONS`.
fn matching(mountinfo: &[u8], is_wanted: impl Fn(&[&[u8]]) -> bool) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let path = |field: &[u8]| OsString::from_vec(unescape(field, b" \t\n\\")).into();
        match fields[..] {
            [_, _, _, root, point, ..] if is_wanted(&fields) => Some(Mount {
                root: path(root),
                mount_point: path(point),
            }),
            _ => None,
        }
    };
    let lines = mountinfo.split(|&byte| byte == b'\n');
    lines.filter_map(mount).collect()
}

pub fn of_device(mountinfo: &[u8], major_minor: &str) -> Vec<Mount> {
    matching(mountinfo, |fields| fields[2] == major_minor.as_bytes())
}

pub fn of_type(mountinfo: &[u8], wanted: &str, option: Option<&str>) -> Vec<Mount> {
    matching(mountinfo, |fields| {
        let [.., kind, _source, options] = *fields else {
            return false;
        };
        let mut options = options.split(|&byte| byte == b',');
        kind == wanted.as_bytes()
            && option.is_none_or(|option| options.any(|it| it == option.as_bytes()))
    })
}

/// Returns the path of a filesystem-relative `name` under the first mount that contains it.
pub fn find(mounts: &[Mount], name: &Path) -> Option<PathBuf> {
    mounts.iter().find_map(|mount| {
        let rest = name.strip_prefix(&mount.root).ok()?;
        Some(
            mount
                .mount_point
                .components()
                .chain(rest.components())
                .collect(),
        )
    })
}

/// Like [`find`], but returns `name` unchanged if no mount contains it.
pub fn resolve(mounts: &[Mount], name: PathBuf) -> PathBuf {
    find(mounts, &name).unwrap_or(name)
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
