//! The conformance suite: a named check for each rule of `docs/abi.md`, run against whatever module
//! is loaded.
//!
//! Each check runs in a process of its own, so it may crash, hang or give up its privileges.

mod checks;
mod context;
mod outcome;
mod output;
mod scene;
mod subject;

use std::io::Write;

use anyhow::{Result, ensure};

pub use checks::Check;
pub use context::Context;
pub use outcome::Outcome;
pub use output::Format;

/// The checks with one of these names or groups; all of them for no name.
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
        // A check waits for several things in turn.
        let outcome = Outcome::in_child(context.patience * 4, || (check.run)(context))?;
        printer.add(check, outcome)?;
    }
    printer.finish()
}
