//! The kernel module's ABI conformance suite: one check per rule of `docs/abi.md`.
//!
//! Each check runs in its own process, so it may crash, hang or drop privileges.

mod checks;
mod context;
mod fixture;
mod outcome;
mod output;
mod workload;

use std::io::Write;

use anyhow::{Result, ensure};
pub use checks::Check;
pub use context::Context;
pub use outcome::Outcome;
pub use output::Format;

/// Returns the checks that match these check or group names, or all if `names` is empty.
pub fn select(names: &[String]) -> Result<Vec<Check>> {
    let is_named = |check: &Check, name: &String| check.group() == name || check.name() == *name;
    for name in names {
        ensure!(
            checks::all().any(|check| is_named(&check, name)),
            "there is no check or group named '{name}'\n`sysprof-rs abi-check --list` shows them."
        );
    }
    let is_wanted =
        |check: &Check| names.is_empty() || names.iter().any(|name| is_named(check, name));
    Ok(checks::all().filter(is_wanted).collect())
}

/// Runs the checks and prints their outcomes. Returns whether none failed.
pub fn run(checks: &[Check], context: &Context, format: Format, out: impl Write) -> Result<bool> {
    let mut printer = output::Printer::new(format, checks.len(), out)?;
    for check in checks {
        // A check may wait for several conditions in sequence.
        let outcome = Outcome::in_child(context.timeout * 4, || (check.run)(context))?;
        printer.add(check, outcome)?;
    }
    printer.finish()
}
