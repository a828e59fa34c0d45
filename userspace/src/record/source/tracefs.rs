//! The numbers of tracepoints, which only tracefs tells.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// The second is inside debugfs, where older systems have it.
const MOUNT_POINTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

/// Why no tracepoint can be looked up.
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

/// The folder that holds a folder for each group of tracepoints.
pub fn events_folder() -> Result<PathBuf, Unavailable> {
    let folders = MOUNT_POINTS.map(|point| Path::new(point).join("events"));
    if let Some(folder) = folders.iter().find(|folder| fs::read_dir(folder).is_ok()) {
        return Ok(folder.clone());
    }
    let filesystems = fs::read_to_string("/proc/filesystems").unwrap_or_default();
    Err(match fs::read_dir(&folders[0]) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Unavailable::Forbidden,
        _ if filesystems.contains("tracefs") => Unavailable::NotMounted,
        _ => Unavailable::NotInKernel,
    })
}

/// A tracepoint's `config`, or a message.
pub fn id(group: &str, name: &str) -> Result<u64, String> {
    let unavailable = |why: Unavailable| {
        let cause = why.cause();
        format!("a tracepoint cannot be found, as {cause}: {}", why.remedy())
    };
    let path = events_folder().map_err(unavailable)?;
    let path = path.join(group).join(name).join("id");
    let text = fs::read_to_string(&path).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => unavailable(Unavailable::Forbidden),
        _ => format!("no such tracepoint ({}: {error})", path.display()),
    })?;
    let id = text.trim().parse();
    id.map_err(|_| format!("{} holds no number", path.display()))
}
