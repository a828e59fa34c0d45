//! Filters perf's warnings out of `perf script` output that was redirected with `2>&1`.
//!
//! perf buffers stdout but not stderr, so a warning usually lands in the middle of a line. The two
//! halves of that line are rejoined.

use std::borrow::Cow;

use super::header::Header;

/// Prefix and suffix of each warning's first line.
const WARNINGS: [(&str, &str); 4] = [
    ("Warning:", "Warning:"),
    ("Failed to open ", "continuing without symbols"),
    ("no symbols found in ", "maybe install a debug package?"),
    ("addr2line ", "could not read first record"),
];

/// Substrings of the lines that follow `Warning:`.
const WARNING_TEXTS: [&str; 18] = [
    "Processed ",
    "Check IO/CPU overload!",
    " out of order events recorded",
    " unknown events!",
    "Is this an older tool",
    "If that is not the case",
    " samples with id not present",
    " invalid callchains",
    "Found invalid callchains",
    "events were discarded for this reason",
    "Consider reporting to",
    " unprocessable samples recorded",
    "Do you have a KVM guest running",
    "AUX data ",
    "Kernel address maps ",
    "Check /proc/sys/kernel/kptr_restrict",
    "kallsyms nor vmlinux was found",
    " can't be resolved",
];

#[inline]
pub fn find_warning(line: &str) -> Option<usize> {
    let (start, _) = WARNINGS.iter().find(|(_, end)| line.ends_with(end))?;
    line.rfind(start)
}

#[derive(Default)]
pub struct WarningFilter {
    /// While inside a warning, the partial line that it interrupted.
    interrupted: Option<String>,
    /// Number of skipped lines. `example` is the most informative one.
    pub count: u64,
    pub example: String,
}

impl WarningFilter {
    pub fn skip(&mut self, line: &str) {
        self.count += 1;
        let reports_loss = line.contains(" lost ") && !self.example.contains(" lost ");
        if matches!(&*self.example, "" | "Warning:") || reports_loss {
            self.example = line.trim().chars().take(100).collect();
        }
    }

    /// Returns the data lines that `line` completes: none, one or two.
    #[inline]
    pub fn filter<'a>(&mut self, line: &'a str) -> [Option<Cow<'a, str>>; 2] {
        if let Some(start) = find_warning(line) {
            self.skip(&line[start..]);
            self.interrupted
                .get_or_insert_default()
                .push_str(&line[..start]);
            return [None, None];
        }
        match self.interrupted.take() {
            None => [None, Some(line.into())],
            Some(before) => self.resume(before, line),
        }
    }

    fn resume<'a>(&mut self, before: String, line: &'a str) -> [Option<Cow<'a, str>>; 2] {
        if line.is_empty() || WARNING_TEXTS.iter().any(|text| line.contains(text)) {
            if !line.is_empty() {
                self.skip(line);
            }
            self.interrupted = Some(before);
            return [None, None];
        }
        // If the warning came just before a newline, that newline was mistaken for a blank line.
        let is_new_line =
            line.starts_with('\t') || before.ends_with(')') && Header::parse(line).is_some();
        match is_new_line && !before.trim().is_empty() {
            true => [Some(before.into()), Some(line.into())],
            false => [None, Some((before + line).into())],
        }
    }

    /// Takes the interrupted line, if one is left at the end of the input.
    pub fn unfinished(&mut self) -> Option<String> {
        self.interrupted.take()
    }
}
