//! Saves inherited state that this process changes, and restores it for the profiled command.
//!
//! Before `main`, Rust's runtime ignores `SIGPIPE` and opens `/dev/null` on each closed standard
//! fd. So both are saved even earlier, by an ELF constructor.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);
/// Indexed by fd.
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];
static FILE_LIMITS: OnceLock<Option<(libc::rlim_t, libc::rlim_t)>> = OnceLock::new();

// SAFETY: The section holds pointers to C functions, and `save` does not need Rust's runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static CONSTRUCTOR: extern "C" fn() = save;

extern "C" fn save() {
    // SAFETY: A zeroed `sigaction` is valid, and with a null new action the call only fills it in.
    let handler = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, std::ptr::null(), &raw mut action);
        action.sa_sigaction
    };
    IGNORED_SIGPIPE.store(handler == libc::SIG_IGN, Relaxed);
    for (descriptor, was_closed) in (0..).zip(&WAS_CLOSED) {
        // SAFETY: The call takes no pointer, and changes nothing.
        let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
        was_closed.store(flags < 0, Relaxed);
    }
}

/// Raises the soft `RLIMIT_NOFILE` to the hard limit, and returns the resulting limit.
pub fn raise_file_limit() -> usize {
    let limits = FILE_LIMITS.get_or_init(|| getrlimit(Resource::RLIMIT_NOFILE).ok());
    let raise =
        |(soft, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    limits.map_or(1024, raise).try_into().unwrap_or(usize::MAX)
}

/// Restores the fd limit, `SIGPIPE` and the closed standard fds. Async-signal-safe.
///
/// # Safety
///
/// The process must go on to `exec` or `_exit`, with no further use of the standard streams.
pub(super) unsafe fn restore() {
    if let Some(&Some((soft, hard))) = FILE_LIMITS.get() {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
    }
    if !IGNORED_SIGPIPE.load(Relaxed) {
        // SAFETY: The default action runs no handler.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    }
    for (descriptor, was_closed) in (0..).zip(&WAS_CLOSED) {
        if was_closed.load(Relaxed) {
            // SAFETY: Only the standard streams use this fd, and the caller is done with them.
            unsafe { libc::close(descriptor) };
        }
    }
}
