//! Imports `perf script` output: a header line per sample, then its frames, innermost first.
//!
//! ```text
//! app 4242/4243 [002] 100.001000:    1000000 cpu-clock:pppH:
//!             1190 parse+0x10 (/opt/demo/app)
//!             1060 main+0x10 (/opt/demo/app)
//! ```
//!
//! A sample without a call chain has its only frame in the header. This file classifies lines. An
//! unrecognised line is skipped with a note. If frames follow it, they could belong to another
//! sample, so the input is rejected.

mod frame;
mod header;
mod samples;
#[cfg(test)]
pub mod tests;
mod warnings;

use std::io::BufRead;

use anyhow::{Context, Result, bail};
use frame::Frame;
use header::{Header, first_word};
use samples::SampleBuilder;
use warnings::{WarningFilter, find_warning};

use super::import::ImportOptions;
use super::limits::{Budget, Resource};
use super::text::for_each_line;
use crate::profile::Profile;

const REMEDY: &str = "run `perf script` with its usual fields or at least -F tid,time,ip,sym, \
    and keep its standard error out of the file";

/// Returns whether `head` looks like `perf script` output, with any choice of fields.
pub fn recognise(head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    for line in head.trim_start_matches('\u{feff}').lines() {
        // `--header` and warnings may put a lot of text before the first sample.
        if line == "# ========" || find_warning(line).is_some() {
            return true;
        }
        if line.starts_with("# ") {
            continue;
        }
        // Folded stacks may start with a frame such as `Thread 12 worker: idle`.
        let is_stack = line.contains(';');
        if Header::parse(line)
            .is_some_and(|it| !is_stack || it.time.is_some() && !it.comm.contains(';'))
        {
            return true;
        }
        if is_stack {
            return false;
        }
        // perf right-aligns frame addresses and comms in 16 columns.
        let (is_frame, columns) = (
            line.starts_with('\t'),
            line.trim_start_matches('\t').as_bytes(),
        );
        let is_aligned = columns.get(15).is_some_and(|&it| it != b' ')
            && columns.get(16).map_or(is_frame, |&it| it == b' ');
        let is_padded =
            line.starts_with("  ") && (line.ends_with(' ') || !line.ends_with(char::is_numeric));
        let starts_with_address = first_word(line).0.len() >= 4 && Frame::parse(line).is_some();
        if is_padded && starts_with_address
            || is_aligned && (is_padded || is_frame && Frame::parse(line).is_some())
        {
            return true;
        }
    }
    false
}

pub fn read(input: impl BufRead, import: &ImportOptions) -> Result<Profile> {
    let mut parser = Parser {
        samples: SampleBuilder::new(import),
        budget: import.budget.clone(),
        warnings: WarningFilter::default(),
        state: State::Outside,
        header_style: None,
        frame_style: None,
        blank_lines: 0,
    };
    for_each_line(input, &import.budget, |line, _| {
        let line = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Into::into);
        let mut lines = parser.warnings.filter(&line).into_iter().flatten();
        lines.try_for_each(|line| parser.line(&line))
    })?;
    parser.finish()
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Between samples, where a frame is an error.
    Outside,
    /// In a non-sample record, whose continuation lines are skipped.
    InOtherRecord,
    /// After a sample's header or one of its frames.
    InSample,
}

/// The fields in the first header, used to tell headers from JIT frames such as `1190 JS: run`.
#[derive(Clone, Copy, PartialEq)]
struct HeaderStyle {
    has_comm: bool,
    has_time: bool,
}

/// The formatting of the first frame.
#[derive(Clone, Copy)]
struct FrameStyle {
    has_tab: bool,
    has_symbol: bool,
    has_file: bool,
    /// Number of blank lines before the first frame: 1 if the text is double-spaced. A longer gap
    /// ends a sample.
    spacing: u32,
}

struct Parser {
    samples: SampleBuilder,
    budget: Budget,
    warnings: WarningFilter,
    state: State,
    header_style: Option<HeaderStyle>,
    frame_style: Option<FrameStyle>,
    blank_lines: u32,
}

impl Parser {
    fn line(&mut self, untrimmed: &str) -> Result<()> {
        let raw = untrimmed.trim_ascii_end();
        let line = raw.trim_ascii_start();
        if line.is_empty() {
            self.blank_lines = self.blank_lines.saturating_add(1);
            return Ok(());
        }
        let blank_lines = std::mem::take(&mut self.blank_lines);
        if self.state == State::InSample
            && self.frame_style.is_some_and(|it| blank_lines > it.spacing)
        {
            self.state = State::Outside;
        }
        if is_source_code(raw) {
            return Ok(());
        }
        // perf starts a frame with a tab, which an editor may have expanded or removed.
        if !raw.starts_with('\t')
            && let Some(header) = self.parse_header(untrimmed.trim_ascii_start())
        {
            return self.header(&header);
        }
        if self.state != State::InOtherRecord
            && self.may_be_frame(raw)
            && self.frame(raw, blank_lines)?
        {
            return Ok(());
        }
        if raw.starts_with([' ', '\t'])
            && (self.state != State::Outside || self.frame_style.is_some())
        {
            // A source line, registers or a continuation. `-F +srcline` moves `(inlined)` here.
            if line.ends_with(" (inlined)") {
                self.samples.mark_last_frame_inlined();
            }
        } else if !line.starts_with("PERF_RECORD_") {
            self.state = State::Outside;
            if !line.starts_with('#') {
                self.warnings.skip(line);
            }
        }
        Ok(())
    }

    fn parse_header<'a>(&self, line: &'a str) -> Option<Header<'a>> {
        Header::parse(line).filter(|header| {
            let fits =
                |first: HeaderStyle| !first.has_time && first.has_comm != header.comm.is_empty();
            header.time.is_some() || !line.starts_with("# ") && self.header_style.is_none_or(fits)
        })
    }

    fn header(&mut self, header: &Header) -> Result<()> {
        self.budget.spend(Resource::Records, 1)?;
        self.samples.end()?;
        // `-F +metric` repeats a sample's header for each metric.
        if header.event.starts_with("PERF_RECORD_") || header.event == "metric" {
            let lost = header.rest.trim_ascii_start().strip_prefix("lost ");
            self.samples
                .add_lost(lost.and_then(|count| count.parse().ok()).unwrap_or(0));
            self.state = State::InOtherRecord;
            return Ok(());
        }
        // A header without a tid is ambiguous: the 2 in a comm such as `pool 2` would pass as one.
        let tid = header
            .tid
            .context("the sample has no thread id: give `perf script` -F +tid")?;
        self.header_style.get_or_insert(HeaderStyle {
            has_comm: !header.comm.is_empty(),
            has_time: header.time.is_some(),
        });
        self.state = State::InSample;
        self.samples.begin(header, tid)
    }

    /// Returns whether `raw` is formatted like a frame. Other lines may start with hex digits too.
    fn may_be_frame(&self, raw: &str) -> bool {
        if let Some(frame) = raw.strip_prefix('\t') {
            // `-F +brstackinsn` lists instructions, with a tab after the address.
            return frame.as_bytes().get(16) != Some(&b'\t');
        }
        if self.frame_style.is_some_and(|it| it.has_tab) {
            return false;
        }
        let (has_symbol, has_file) = match self.frame_style {
            Some(first) => (first.has_symbol, first.has_file),
            None => (true, self.state == State::Outside || !raw.starts_with(' ')),
        };
        (!has_symbol || !first_word(raw).1.is_empty())
            && (!has_file || raw.ends_with(')') || raw.contains("+0x"))
    }

    /// Adds a frame to the current sample. Returns false if the line is not a frame.
    fn frame(&mut self, raw: &str, blank_lines: u32) -> Result<bool> {
        let text = raw.trim_ascii_start();
        if self.state == State::Outside || self.frame_style.is_none() {
            let Some(frame) = Frame::parse(text) else {
                return Ok(false);
            };
            if self.state == State::Outside {
                bail!("it is a frame, but no sample header or other frame precedes it: {REMEDY}");
            }
            self.frame_style = Some(FrameStyle {
                has_tab: raw.starts_with('\t'),
                has_symbol: !frame.symbol.is_empty(),
                has_file: !frame.file.is_empty(),
                spacing: blank_lines,
            });
        }
        self.samples.add_frame(text)
    }

    fn finish(mut self) -> Result<Profile> {
        if let Some(line) = self.warnings.unfinished() {
            self.line(&line)?;
        }
        self.samples.end()?;
        let mut profile =
            (self.samples.finish()).with_context(|| format!("it holds no samples: {REMEDY}"))?;
        let WarningFilter { count, example, .. } = self.warnings;
        if count > 0 {
            profile.info.note(&format!(
                "Lines that belong to no sample were skipped ({count} in all), such as `{example}`."
            ));
        }
        Ok(profile)
    }
}

/// Detects `-F +srccode` lines: `|`, the line number in eight columns, then the source text.
fn is_source_code(line: &str) -> bool {
    let number = line
        .strip_prefix('|')
        .map(|rest| rest.get(..9).unwrap_or(rest));
    number.is_some_and(|it| it.trim_ascii_end().parse::<u32>().is_ok())
}
