//! Reads tracepoint ids and record formats from tracefs.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::sys::mount;

/// Older systems mount tracefs only inside debugfs.
const MOUNT_POINTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    NotInKernel,
    NotMounted,
    Forbidden,
}

impl Unavailable {
    pub fn cause(self) -> &'static str {
        match self {
            Self::NotInKernel => "this kernel has no tracefs",
            Self::NotMounted => "tracefs is not mounted",
            Self::Forbidden => "this user may not read tracefs",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::NotInKernel => "boot one with CONFIG_FTRACE",
            Self::NotMounted => "sudo mount -t tracefs none /sys/kernel/tracing",
            Self::Forbidden => "run with sudo",
        }
    }
}

pub fn events_dir() -> Result<PathBuf, Unavailable> {
    let dirs = MOUNT_POINTS.map(|point| Path::new(point).join("events"));
    if let Some(dir) = dirs.iter().find(|dir| fs::read_dir(dir).is_ok()) {
        return Ok(dir.clone());
    }
    let filesystems = fs::read_to_string("/proc/filesystems").unwrap_or_default();
    Err(match fs::read_dir(&dirs[0]) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Unavailable::Forbidden,
        _ if filesystems.contains("tracefs") => Unavailable::NotMounted,
        _ => Unavailable::NotInKernel,
    })
}

/// Returns a tracepoint's id for `perf_event_attr.config`, or an error message.
pub fn id(group: &str, name: &str) -> Result<u64, String> {
    let unavailable = |why: Unavailable| {
        let cause = why.cause();
        format!("a tracepoint cannot be found, as {cause}: {}", why.remedy())
    };
    let path = events_dir().map_err(unavailable)?;
    let path = path.join(group).join(name).join("id");
    let text = fs::read_to_string(&path).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => unavailable(Unavailable::Forbidden),
        _ => format!("no such tracepoint ({}: {error})", path.display()),
    })?;
    let id = text.trim().parse();
    id.map_err(|_| format!("{} holds no number", path.display()))
}

/// Returns a tracepoint's `format` file. If tracefs is not mounted, root uses a detached mount.
pub fn format(group: &str, name: &str) -> Result<String> {
    let mount_fd;
    let dir = match events_dir() {
        Ok(dir) => dir,
        Err(why) => {
            let Ok(root) = mount::detached(c"tracefs") else {
                bail!("{}: {}", why.cause(), why.remedy());
            };
            mount_fd = root;
            format!("/proc/self/fd/{}/events", mount_fd.as_raw_fd()).into()
        }
    };
    let text = fs::read_to_string(dir.join(group).join(name).join("format"));
    text.with_context(|| format!("the tracepoint {group}:{name} cannot be read"))
}

/// Parses a field's offset from the line `field:TYPE NAME; offset:N; ..` of a `format` file.
pub fn field_offset(format: &str, name: &str) -> Option<usize> {
    format.lines().find_map(|line| {
        let mut parts = line.split(';');
        let declared = parts.next()?.rsplit(' ').next();
        declared.filter(|&it| it == name)?;
        parts.next()?.trim().strip_prefix("offset:")?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_by_its_whole_name() {
        let format = "\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\
                      \tfield:pid_t pid;\toffset:24;\tsize:4;\tsigned:1;\n";
        assert_eq!(field_offset(format, "pid"), Some(24));
        assert_eq!(field_offset(format, "prio"), None);
    }
}
