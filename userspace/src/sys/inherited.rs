//! The state that this process was started with and has changed since. A command gets it back.
//!
//! Before `main`, Rust's runtime ignores SIGPIPE and opens `/dev/null` on each standard descriptor
//! that is closed. So both are read earlier still, by a constructor.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);
/// By standard descriptor.
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];
static FILE_LIMITS: OnceLock<Option<(libc::rlim_t, libc::rlim_t)>> = OnceLock::new();

// SAFETY: The section holds pointers to C functions, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static CONSTRUCTOR: extern "C" fn() = save;

extern "C" fn save() {
    // SAFETY: Zeros are a valid `sigaction`, and with no new action the call only fills it.
    let handler = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, std::ptr::null(), &raw mut action);
        action.sa_sigaction
    };
    IGNORED_SIGPIPE.store(handler == libc::SIG_IGN, Relaxed);
    for (descriptor, was_closed) in (0..).zip(&WAS_CLOSED) {
        // SAFETY: The call takes no address, and changes nothing.
        was_closed.store(
            unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0,
            Relaxed,
        );
    }
}

/// Allows this process as many open files as it may have, and returns how many.
pub fn raise_file_limit() -> usize {
    let limits = FILE_LIMITS.get_or_init(|| getrlimit(Resource::RLIMIT_NOFILE).ok());
    let raise =
        |(soft, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    limits.map_or(1024, raise).try_into().unwrap_or(usize::MAX)
}

/// Puts that state back. It is async-signal-safe.
///
/// # Safety
///
/// The process must go on to `exec` or `_exit`, with no further use of the standard streams.
pub(super) unsafe fn restore() {
    if let Some(&Some((soft, hard))) = FILE_LIMITS.get() {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
    }
    if !IGNORED_SIGPIPE.load(Relaxed) {
        // SAFETY: The default action runs no code of ours.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    }
    for (descriptor, was_closed) in (0..).zip(&WAS_CLOSED) {
        if was_closed.load(Relaxed) {
            // SAFETY: Only the standard streams use it, and the caller is done with those.
            unsafe { libc::close(descriptor) };
        }
    }
}
