//! Writes messages to stderr. Unlike `eprintln!`, this does not panic if stderr is closed or full.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes `text` in one call, since other threads and the profiled command share the stream.
pub fn write(text: impl AsRef<[u8]>) {
    let _ = io::stderr().write_all(text.as_ref());
}

pub fn print(message: impl Display) {
    write(format!("sysprof-rs: {message}\n"));
}
