//! The agent's log: a line on standard error for each thing that an operator should know.

use std::io::{self, Write};

use crate::profile::Name;

#[derive(Clone, Copy)]
pub struct Log {
    /// Only warnings are written.
    pub is_quiet: bool,
}

impl Log {
    pub fn info(self, text: &str) {
        if !self.is_quiet {
            write_line("", text);
        }
    }

    pub fn warn(self, text: &str) {
        write_line("warning: ", text);
    }
}

/// In one piece, since threads share the log. One that is closed or full must not end the agent.
fn write_line(level: &str, text: &str) {
    let line = format!("sysprof-rs: {level}{}\n", Name::new(text));
    let _ = io::stderr().write_all(line.as_bytes());
}
