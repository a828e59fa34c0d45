//! Parses the header line of a `perf script` sample. `-F` may omit any of its fields:
//!
//! ```text
//! comm  pid/tid  [cpu]  misc  tod  time:  period  event:  the rest
//! ```
//!
//! A comm may contain spaces, digits and colons, so the parser finds the timestamp (or the event)
//! and reads the preceding fields from right to left. perf's column widths resolve ambiguity.

/// Maximum offset of the timestamp or event: enough for a long comm and all preceding fields.
const MAX_PREFIX_BYTES: usize = 128;
/// Field widths, including the leading space: perf prints `%5d` and `%10lu`.
const TID_WIDTH: usize = 6;
const PERIOD_WIDTH: usize = 11;

#[derive(Debug, Default, PartialEq)]
pub struct Header<'a> {
    pub comm: &'a str,
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub cpu: u16,
    /// Timestamp in microseconds.
    pub time: Option<u64>,
    pub period: Option<u64>,
    pub event: &'a str,
    /// The remaining text (a frame, tracepoint fields, etc.), with its leading spaces.
    pub rest: &'a str,
}

/// Splits off the first word. The remainder keeps its leading whitespace.
pub fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim_ascii_start();
    let end = text.bytes().position(|byte| byte.is_ascii_whitespace());
    text.split_at(end.unwrap_or(text.len()))
}

/// Returns the text before the last word, that word, and its width including leading whitespace.
fn last_word(text: &str) -> (&str, &str, usize) {
    let text = text.trim_ascii_end();
    let space = text.bytes().rposition(|byte| byte.is_ascii_whitespace());
    let (before, word) = text.split_at(space.map_or(0, |at| at + 1));
    let before = before.trim_ascii_end();
    (before, word, text.len() - before.len())
}

/// Splits `line` around the first word within `MAX_PREFIX_BYTES` that `parse` accepts.
fn find_word<T>(line: &str, parse: impl Fn(&str, &str) -> Option<T>) -> Option<(&str, T, &str)> {
    let mut rest = line;
    while !rest.is_empty() && line.len() - rest.len() < MAX_PREFIX_BYTES {
        let before = &line[..line.len() - rest.len()];
        let word;
        (word, rest) = first_word(rest);
        if let Some(value) = parse(before, word) {
            return Some((before, value, rest));
        }
    }
    None
}

fn is_number(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_event(word: &str) -> bool {
    word.len() > 1 && word.ends_with(':') || word.starts_with("PERF_RECORD_")
}

/// Parses `TID` or `PID/TID`. perf prints -1 for a thread that has exited.
fn parse_ids(word: &str) -> Option<(Option<u32>, u32)> {
    let id = |text: &str| text.parse::<i32>().ok().map(|id| id.max(0) as u32);
    match word.split_once('/') {
        Some((pid, tid)) => Some((Some(id(pid)?), id(tid)?)),
        None => Some((None, id(word)?)),
    }
}

fn parse_cpu(word: &str) -> Option<u16> {
    let number: i32 = word.strip_prefix('[')?.strip_suffix(']')?.parse().ok()?;
    Some(number.try_into().unwrap_or(0))
}

/// Parses seconds with six or nine decimals and a trailing colon into microseconds.
fn parse_time(word: &str) -> Option<u64> {
    let (seconds, fraction) = word.strip_suffix(':')?.split_once('.')?;
    let microseconds: u32 = fraction.get(..6)?.parse().ok()?;
    let seconds: u64 = seconds.parse().ok()?;
    // Reject uptimes of over a thousand years, which a capture could not store.
    (seconds < 1 << 35).then(|| seconds * 1_000_000 + u64::from(microseconds))
}

impl<'a> Header<'a> {
    /// Returns `None` unless the line has a timestamp, or a tid followed by an event.
    pub fn parse(line: &'a str) -> Option<Self> {
        // Unless its whitespace was trimmed, a line has a space after the event, and another before
        // a frame.
        let is_padded = line.ends_with(": ") || line.contains(":  ");
        let line = line.trim_ascii();
        if let Some((before, time, rest)) = find_word(line, |_, word| parse_time(word)) {
            let mut header = Self::parse_prefix(before);
            header.time = Some(time);
            header.rest = rest;
            header.take_period();
            header.take_event();
            return Some(header);
        }
        let has_thread = |before: &str, word: &str| {
            let is_named = word.starts_with(|c: char| c.is_ascii_alphabetic());
            (is_named && is_event(word)).then_some(())?;
            Header::parse_prefix(split_period(before, is_padded).0)
                .tid
                .map(drop)
        };
        let (before, (), _) = find_word(line, has_thread)?;
        let (thread, period) = split_period(before, is_padded);
        let mut header = Self::parse_prefix(thread);
        header.period = period;
        header.rest = &line[before.len()..];
        header.take_event();
        Some(header)
    }

    /// Parses the fields from the comm to the time of day.
    fn parse_prefix(mut text: &'a str) -> Self {
        let mut header = Self::default();
        // `-F +tod` gives `2024-05-04 03:10:59.286361`.
        let (before, clock, _) = last_word(text);
        let (before, date, _) = last_word(before);
        if clock.as_bytes().get(2) == Some(&b':') && date.as_bytes().get(4) == Some(&b'-') {
            text = before;
        }
        // `-F +misc` gives letters for the CPU's mode and the record's flags.
        let (before, misc, _) = last_word(text);
        if !before.is_empty() && misc.bytes().all(|byte| b"KUHGgMESp".contains(&byte)) {
            text = before;
        }
        let (before, cpu, width) = last_word(text);
        let (_, previous, previous_width) = last_word(before);
        // `--Latency` prints a bare CPU number: `%3d`, with no brackets.
        let is_bare = width == 4 && previous_width >= TID_WIDTH && parse_ids(previous).is_some();
        if let Some(cpu) = parse_cpu(cpu).or_else(|| cpu.parse().ok().filter(|_| is_bare)) {
            (header.cpu, text) = (cpu, before);
        }
        let (before, ids, _) = last_word(text);
        if let Some((pid, tid)) = parse_ids(ids) {
            (header.pid, header.tid, text) = (pid, Some(tid), before);
        }
        header.comm = text.trim_ascii_end();
        header
    }

    /// Consumes the period. An address may consist of decimal digits too, but it is at least 16
    /// columns wide, and no event follows it.
    fn take_period(&mut self) {
        let (word, after) = first_word(self.rest);
        let width = self.rest.len() - after.len();
        let fits = (PERIOD_WIDTH..16).contains(&width) || after.is_empty() && width < 16;
        if is_number(word) && (fits || is_event(first_word(after).0)) {
            (self.period, self.rest) = (word.parse().ok(), after);
        }
    }

    fn take_event(&mut self) {
        let (mut word, mut after) = first_word(self.rest);
        // perf prints an unnamed raw event as `raw 0x1c0`.
        if word == "raw" {
            (word, after) = first_word(after);
        }
        if is_event(word) {
            let event = &self.rest[..self.rest.len() - after.len()];
            (self.event, self.rest) = (event.trim_ascii_start().trim_end_matches(':'), after);
        }
    }
}

/// Splits the period, if any, off the fields before the event in a line without a timestamp.
fn split_period(text: &str, is_padded: bool) -> (&str, Option<u64>) {
    let (before, word, width) = last_word(text);
    let (_, previous, previous_width) = last_word(before);
    // In `pool 2 32677 cycles: `, only the second number is wide enough to be a tid, provided that
    // the line still has perf's padding.
    let ends_in_id =
        is_padded && is_number(previous) && previous_width < TID_WIDTH && width >= TID_WIDTH;
    let is_period = is_number(word)
        && (width >= PERIOD_WIDTH || !ends_in_id && Header::parse_prefix(before).tid.is_some());
    match is_period {
        true => (before, word.parse().ok()),
        false => (text, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_field_may_be_absent_or_present() {
        let check = |line, comm, cpu, period, event| {
            let it = Header::parse(line).unwrap();
            let fields = (it.comm, it.tid, it.cpu, it.period, it.event);
            assert_eq!(fields, (comm, Some(12), cpu, period, event), "{line}");
        };
        check("cc1 12 cycles:", "cc1", 0, None, "cycles");
        check("cc1 12 77 cycles:", "cc1", 0, Some(77), "cycles");
        check("cc1 12 250000 cycles:", "cc1", 0, Some(250_000), "cycles");
        check("pool 2    12 cycles: ", "pool 2", 0, None, "cycles");
        check("a 3 12 1.000000: 77 cycles:", "a 3", 0, Some(77), "cycles");
        check("a 12 1.000000: 1060 main (/a)", "a", 0, None, "");
        check("a 12 [0] 1.000000: sched:x: id=1", "a", 0, None, "sched:x");
        check("   12 [003] 1.000000: 9p:req:", "", 3, None, "9p:req");
        check("     app    12   3 1.000000: x:", "app", 3, None, "x");
        let number_in_comm = "pool 2    12         77 cycles:";
        check(number_in_comm, "pool 2", 0, Some(77), "cycles");
        let colon_in_comm = "tmux: server 12 1.000000: cycles:";
        check(colon_in_comm, "tmux: server", 0, None, "cycles");
        let cpu_and_misc = "a    12 [003] U             77 cycles:";
        check(cpu_and_misc, "a", 3, Some(77), "cycles");
        let period_without_event = "a 12 1.000000:         77     1060 main (/a)";
        check(period_without_event, "a", 0, Some(77), "");
        let raw_event = "a 12 1.000000:          7 raw 0x1c0:";
        check(raw_event, "a", 0, Some(7), "raw 0x1c0");
        let time_of_day = "K 12 K 2024-05-04 03:10:59.286361 1.000000: x:";
        check(time_of_day, "K", 0, None, "x");
    }
}
