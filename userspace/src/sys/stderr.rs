//! Messages on standard error. Unlike `eprintln!`, these do not panic when it is closed or full.

use std::fmt::Display;
use std::io::{self, Write};

/// In one piece, since threads and the command share the stream.
pub fn write(text: impl AsRef<[u8]>) {
    let _ = io::stderr().write_all(text.as_ref());
}

/// A line that begins with the program's name.
pub fn say(message: impl Display) {
    write(format!("sysprof-rs: {message}\n"));
}
