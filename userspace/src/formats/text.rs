//! Splits text input into lines, accepting any line ending and skipping byte order marks.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, ensure};

use super::limits::{Budget, Resource};

const MAX_LINE_BYTES: usize = 64 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Calls `visit` with each line, untrimmed but without its terminator, and its 1-based number.
pub fn for_each_line(
    mut input: impl BufRead,
    budget: &Budget,
    mut visit: impl FnMut(&[u8], u64) -> Result<()>,
) -> Result<()> {
    let mut text = Vec::new();
    let mut number = 0u64;
    loop {
        text.clear();
        let mut bounded = input.by_ref().take(MAX_LINE_BYTES as u64 + 1);
        if bounded.read_until(b'\n', &mut text)? == 0 {
            return Ok(());
        }
        ensure!(
            text.len() <= MAX_LINE_BYTES,
            "line {} is longer than the limit of {} MiB",
            number + 1,
            MAX_LINE_BYTES >> 20
        );
        let end = text.iter().rposition(|byte| !b"\r\n".contains(byte));
        // A lone carriage return ends a line too.
        for line in text[..end.map_or(0, |at| at + 1)].split(|&byte| byte == b'\r') {
            number += 1;
            budget.spend(Resource::Tokens, 1)?;
            // Files joined with `cat` may have a BOM at the start of each part.
            let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
            visit(line, number).with_context(|| format!("line {number}"))?;
        }
    }
}
