//! Creates detached mounts with `fsopen` and `fsmount`.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const CLOEXEC: libc::c_uint = 1;
const FSCONFIG_CMD_CREATE: libc::c_uint = 6;
const MOUNT_ATTR_RDONLY: libc::c_uint = 1;

/// Mounts a kernel filesystem such as tracefs read-only, and returns its root. The mount is in no
/// mount namespace, and disappears when the fd is closed. Requires `CAP_SYS_ADMIN`.
pub fn detached(kind: &CStr) -> io::Result<OwnedFd> {
    let none = std::ptr::null::<libc::c_char>();
    // SAFETY: `kind` is NUL-terminated, and all other pointers are null. Each fd is new, and
    // nothing else owns it.
    unsafe {
        let context = nix::Error::result(libc::syscall(libc::SYS_fsopen, kind.as_ptr(), CLOEXEC))?;
        let context = OwnedFd::from_raw_fd(context as i32);
        let fd = context.as_raw_fd();
        let created = libc::syscall(libc::SYS_fsconfig, fd, FSCONFIG_CMD_CREATE, none, none, 0);
        nix::Error::result(created)?;
        let root = libc::syscall(libc::SYS_fsmount, fd, CLOEXEC, MOUNT_ATTR_RDONLY);
        Ok(OwnedFd::from_raw_fd(nix::Error::result(root)? as i32))
    }
}
