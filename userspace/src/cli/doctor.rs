//! `sysprof-rs doctor`: reports which profiling features work on this machine.

use std::io;
use std::process::ExitCode;

use anyhow::Result;

use crate::diagnose::doctor::{self, Machine};
use crate::ui::report::Style;

pub fn run() -> Result<ExitCode> {
    let machine = Machine::examine();
    doctor::write(&machine, Style::of(&io::stdout()), &mut io::stdout().lock())?;
    Ok(match machine.backend() {
        Some(_) => ExitCode::SUCCESS,
        None => ExitCode::FAILURE,
    })
}
