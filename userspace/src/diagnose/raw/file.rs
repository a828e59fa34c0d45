//! Opens the kernel module's device, with advice on failure, and reads its `fdinfo`.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use crate::record::host::kernel;
use crate::sys::device::{self, Device};

/// Opens the device, loading the module if the default device node is missing.
pub fn open(path: &Path) -> Result<Device> {
    let is_other_file = fs::metadata(path).is_ok_and(|file| !file.file_type().is_char_device());
    ensure!(
        !is_other_file,
        "{} is not a character device",
        path.display()
    );
    let outcome = match path == Path::new(device::PATH) {
        true => Device::load_and_open(),
        false => Device::open(path),
    };
    outcome.map_err(|error| match kernel::explain_open_error(path, &error) {
        Some(reason) => anyhow!(reason),
        None => anyhow!("cannot open {}: {error}", path.display()),
    })
}

/// Returns the value of `sysprof-KEY` in a session's `fdinfo`.
pub fn fdinfo(device: impl AsFd, key: &str) -> Result<String> {
    let text = fs::read_to_string(format!("/proc/self/fdinfo/{}", device.as_fd().as_raw_fd()))?;
    let label = format!("sysprof-{key}:");
    let value = text.lines().find_map(|line| line.strip_prefix(&label));
    Ok(value
        .with_context(|| format!("fdinfo has no `{label}`"))?
        .trim()
        .to_owned())
}

/// Returns the number of traces (raw samples) that the session has written.
pub fn produced(device: impl AsFd) -> Result<u64> {
    Ok(fdinfo(device, "produced")?.parse()?)
}
