//! Prints `doctor`'s report: which features work on this machine, and how to fix the others.

mod advice;
mod machine;

use std::io::{self, Write};

pub use machine::Machine;

use crate::profile::Name;
use crate::ui::report::Style;

const TOPIC_WIDTH: usize = 19;

pub fn write(machine: &Machine, style: Style, out: &mut impl Write) -> io::Result<()> {
    let user = if machine.is_root { "root" } else { "a user" };
    let version = env!("CARGO_PKG_VERSION");
    let release = Name::new(&machine.release);
    writeln!(out, "sysprof-rs {version} on Linux {release}, as {user}\n")?;
    for (topic, finding) in advice::findings(machine) {
        let mark = if finding.works {
            style.bold("yes")
        } else {
            style.red("no ")
        };
        writeln!(out, "{topic:TOPIC_WIDTH$}{mark}  {}", finding.state)?;
        for remedy in finding.remedies {
            writeln!(out, "{:TOPIC_WIDTH$}     fix: {}", "", style.bold(remedy))?;
        }
    }
    match machine.backend() {
        Some(backend) => writeln!(out, "\n`sysprof-rs record` will use {backend}."),
        None => writeln!(
            out,
            "\n`sysprof-rs record` cannot work until the module or perf does."
        ),
    }
}
