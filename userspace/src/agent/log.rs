//! The agent's log, written to stderr one line at a time.

use std::io::{self, Write};

use crate::profile::Name;

#[derive(Clone, Copy)]
pub struct Log {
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

/// Uses one write, as threads share stderr. Ignores errors, which must not stop the agent.
fn write_line(level: &str, text: &str) {
    let line = format!("sysprof-rs: {level}{}\n", Name::new(text));
    let _ = io::stderr().write_all(line.as_bytes());
}
