//! The agent's log, written to stderr one line at a time.

use crate::profile::Name;
use crate::sys::stderr;

#[derive(Clone, Copy)]
pub struct Log {
    pub is_quiet: bool,
}

impl Log {
    pub fn info(self, text: &str) {
        if !self.is_quiet {
            stderr::print(Name::new(text));
        }
    }

    pub fn warn(self, text: &str) {
        stderr::print(format!("warning: {}", Name::new(text)));
    }
}
