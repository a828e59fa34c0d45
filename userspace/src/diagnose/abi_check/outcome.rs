//! Runs an ABI check in a child process and collects its outcome. Also has the assertion helpers.

use std::fmt::{self, Debug};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_dumpable;
use nix::sys::signal::Signal;
use nix::sys::wait::WaitStatus;
use serde::{Deserialize, Serialize};

use crate::diagnose::raw::fdinfo;
use crate::sys::abi_check::fork::Fork;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "result", content = "detail", rename_all = "lowercase")]
pub enum Outcome {
    Pass,
    Fail(String),
    Skip(String),
}

/// The error that a check returns if it cannot run on this machine.
#[derive(Debug)]
pub struct Skip(String);

impl fmt::Display for Skip {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

pub fn skip(reason: impl Into<String>) -> anyhow::Error {
    Skip(reason.into()).into()
}

impl Outcome {
    pub(super) fn in_child(limit: Duration, body: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (mut input, mut output) = io::pipe()?;
        let mut child = Fork::new(move || {
            let outcome = match body().map_err(anyhow::Error::downcast) {
                Ok(()) => Self::Pass,
                Err(Ok(Skip(reason))) => Self::Skip(reason),
                Err(Err(error)) => Self::Fail(format!("{error:#}")),
            };
            let _ = output.write_all(&serde_json::to_vec(&outcome).unwrap_or_default());
        })?;
        if revents(&input, limit)?.is_empty() {
            child.abandon();
            return Ok(Self::Fail(format!("still running after {limit:?}")));
        }
        let mut message = Vec::new();
        input.read_to_end(&mut message)?;
        Ok(match child.wait()? {
            WaitStatus::Exited(_, 0) => serde_json::from_slice(&message)?,
            WaitStatus::Signaled(_, signal, _) => Self::Fail(format!("killed by {signal}")),
            _ => Self::Fail("the check itself panicked".into()),
        })
    }

    pub(super) fn into_result(self) -> Result<()> {
        match self {
            Self::Pass => Ok(()),
            Self::Fail(message) => Err(anyhow!(message)),
            Self::Skip(reason) => Err(skip(reason)),
        }
    }
}

/// Runs `body` in a child, and returns the signal that killed it, if any.
pub fn fatal_signal(body: impl FnOnce()) -> Result<Option<Signal>> {
    let mut child = Fork::new(|| {
        // An expected crash should not dump core.
        let _ = set_dumpable(false);
        body();
    })?;
    Ok(match child.wait()? {
        WaitStatus::Signaled(_, signal, _) => Some(signal),
        _ => None,
    })
}

/// Polls a file for up to `limit`, and returns `revents`.
pub fn revents(file: impl AsFd, limit: Duration) -> Result<PollFlags> {
    let mut files = [PollFd::new(file.as_fd(), READY | PollFlags::POLLOUT)];
    poll(&mut files, limit.try_into().unwrap_or(PollTimeout::MAX))?;
    Ok(files[0].revents().unwrap_or(PollFlags::all()))
}

/// The result of `poll` when there is a trace to read.
pub const READY: PollFlags = PollFlags::POLLIN.union(PollFlags::POLLRDNORM);

pub fn poll_now(file: impl AsFd) -> Result<PollFlags> {
    revents(file, Duration::ZERO)
}

pub fn is_ready(file: impl AsFd) -> Result<bool> {
    Ok(!poll_now(file)?.is_empty())
}

pub fn fails_with<T>(
    what: &str,
    result: Result<T, impl Into<io::Error>>,
    errno: Errno,
) -> Result<()> {
    let Err(error) = result else {
        bail!("{what} succeeded; expected {errno:?}");
    };
    let found = Errno::from_raw(error.into().raw_os_error().unwrap_or_default());
    ensure!(found == errno, "{what} gave {found:?}; expected {errno:?}");
    Ok(())
}

pub fn equal<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Result<()> {
    ensure!(
        found == expected,
        "{what} is {found:?}; expected {expected:?}"
    );
    Ok(())
}

pub fn expect_fdinfo(device: impl AsFd, key: &str, expected: &str) -> Result<()> {
    let found = fdinfo(device, key)?;
    equal(&format!("sysprof-{key}"), found.as_str(), expected)
}

/// Like [`equal`] for long arrays of addresses or stack words: reports only the first difference.
pub fn same_words(what: &str, found: &[u64], expected: &[u64]) -> Result<()> {
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        ensure!(
            found == expected,
            "{what}[{index}] is {found:#x}; expected {expected:#x}"
        );
    }
    equal(
        &format!("the length of {what}"),
        found.len(),
        expected.len(),
    )
}
