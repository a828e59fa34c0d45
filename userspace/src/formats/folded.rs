//! Reads and writes folded stacks: one line per stack, with frames root first, then a weight.
//!
//! ```text
//! app;main;parse_[i];read;ksys_read_[k] 42
//! ```
//!
//! The format does not mark process names, so the first frame is always read as a function.

use std::io::{self, BufRead, Write};

use anyhow::{Context, Error, Result, anyhow, ensure};
use rustc_hash::FxHashMap;

use super::limits::{Budget, MAX_DEPTH, Resource};
use super::symbolic;
use super::text::for_each_line;
use crate::analysis::{CallTree, Kind, NodeId, ROOT};
use crate::profile::{
    Builder, EMPTY_STACK, FileKind, Info, Language, LocationId, Name, Profile, StackId, Thread,
    ThreadId, Totals, UNKNOWN,
};

/// Fails if the output would exceed the size limit derived from the profile's input file.
pub fn check_size(call_tree: &CallTree, min_weight: u64, info: &Info) -> Result<()> {
    let tree = &call_tree.tree;
    let (mut lengths, mut size) = (vec![0u64], 0u64);
    for id in tree.ids().skip(1) {
        let length =
            lengths[tree[id].parent as usize] + call_tree.symbol_at(id).name.len() as u64 + 1;
        lengths.push(length);
        if tree[id].self_weight >= min_weight.max(1) {
            size = size.saturating_add(length);
        }
    }
    let outcome = Budget::of(info).check(Resource::Output, size);
    outcome.context("folded stacks repeat every caller's name, unlike pprof")
}

/// Writes the stacks whose weight is at least `min_weight`, sorted by their frames.
pub fn write(call_tree: &CallTree, min_weight: u64, out: &mut dyn Write) -> io::Result<()> {
    let push_node = |node: NodeId, line: &mut String| {
        let symbol = call_tree.symbol_at(node);
        push_frame(
            &symbol.name,
            symbol.kind,
            call_tree.tree[node].call.inlined(),
            line,
        );
    };
    let write_line = |node: NodeId, stack: &str| match call_tree.tree[node].self_weight {
        self_weight if self_weight < min_weight.max(1) => Ok(()),
        self_weight if node == ROOT => writeln!(out, "[unknown] {self_weight}"),
        self_weight => writeln!(out, "{stack} {self_weight}"),
    };
    let reaches_min_weight = |node| call_tree.tree[node].total >= min_weight.max(1);
    for_each_stack(call_tree, reaches_min_weight, push_node, write_line)
}

/// Visits wanted nodes in pre-order with their folded stacks. `push_node` appends one frame.
pub fn for_each_stack<E>(
    call_tree: &CallTree,
    is_wanted: impl Fn(NodeId) -> bool,
    mut push_node: impl FnMut(NodeId, &mut String),
    mut visit: impl FnMut(NodeId, &str) -> Result<(), E>,
) -> Result<(), E> {
    let tree = &call_tree.tree;
    let mut line = String::new();
    // Each entry is a node and the length of its parent's line.
    let mut pending: Vec<(NodeId, usize)> = vec![(ROOT, 0)];
    while let Some((node, length)) = pending.pop() {
        line.truncate(length);
        if length > 0 {
            line.push(';');
        }
        if node != ROOT {
            push_node(node, &mut line);
        }
        visit(node, &line)?;
        let first = pending.len();
        let wanted = tree.children(node).filter(|&id| is_wanted(id));
        pending.extend(wanted.map(|child| (child, line.len())));
        pending[first..].sort_unstable_by_key(|&(child, _)| {
            let symbol = call_tree.symbol_at(child);
            std::cmp::Reverse((&symbol.name, symbol.kind, tree[child].call.inlined()))
        });
    }
    Ok(())
}

pub fn push_frame(name: &str, kind: Kind, inlined: bool, line: &mut String) {
    match name {
        "" => line.push_str(UNKNOWN),
        name if name.contains(';') => line.push_str(&name.replace(';', ":")),
        name => line.push_str(name),
    }
    if inlined {
        line.push_str("_[i]");
    }
    match kind {
        Kind::Kernel => line.push_str("_[k]"),
        Kind::Jit => line.push_str("_[j]"),
        Kind::Runtime(language) => line.push_str(language.folded_suffix()),
        _ => {}
    }
}

/// Returns whether the first line of data has several frames or ends in a weight.
pub fn recognise(head: &[u8]) -> bool {
    let mut lines = head.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with(b"#"));
    first.is_none_or(|line| line.contains(&b';') || line.last().is_some_and(u8::is_ascii_digit))
}

#[cfg(any(test, fuzzing))]
pub fn read(input: impl BufRead) -> Result<Profile> {
    read_with_budget(input, &Budget::default())
}

pub fn read_with_budget(input: impl BufRead, budget: &Budget) -> Result<Profile> {
    let mut parser = Parser::new(budget);
    for_each_line(input, budget, |line, number| parser.line(line, number))?;
    parser.finish()
}

#[derive(Default)]
struct Parser {
    builder: Builder,
    budget: Budget,
    /// Aggregates lines with the same stack, so that memory grows only with distinct stacks.
    totals: Totals,
    locations: FxHashMap<Box<[u8]>, LocationId>,
    /// The previous stack's text, and each of its frames' end offset and stack id. Input is usually
    /// sorted, so reusing the common prefix saves most lookups.
    prev_text: Vec<u8>,
    prev_frames: Vec<(usize, StackId)>,
    total: u64,
    lines: u64,
    /// Number of stacks that end in what may be a second weight, and the first one's line number.
    numbered_leaves: (u64, u64),
}

impl Parser {
    fn new(budget: &Budget) -> Self {
        let mut builder = Builder::new(symbolic::info("folded"));
        builder.thread(Thread::default());
        Self {
            builder,
            budget: budget.clone(),
            ..Self::default()
        }
    }

    fn line(&mut self, line: &[u8], number: u64) -> Result<()> {
        let is_indented = line.first().is_some_and(u8::is_ascii_whitespace);
        let line = line.trim_ascii();
        let (mut stack, last_word) = split_last_word(line);
        let weight = parse_weight(last_word);
        let is_comment = line.starts_with(b"#")
            && (weight.is_none() || line.starts_with(b"# ") && !line.contains(&b';'));
        if line.is_empty() || is_comment {
            return Ok(());
        }
        let weight = weight.ok_or_else(|| bad_weight(last_word))?;
        if stack.is_empty() {
            // py-spy writes a space and a count for samples without Python frames.
            ensure!(is_indented, "there is a weight but no stack before it");
            stack = UNKNOWN.as_bytes();
        }
        self.total = (self.total.checked_add(weight))
            .filter(|&total| i64::try_from(total).is_ok())
            .context("the weights add up to more than 2^63: scale them down")?;
        self.lines += 1;
        let (before, last_word) = split_last_word(stack);
        if !before.is_empty() && !before.ends_with(b";") && last_word.iter().all(u8::is_ascii_digit)
        {
            let (count, first) = self.numbered_leaves;
            self.numbered_leaves = (count + 1, if count == 0 { number } else { first });
        }
        let stack = self.stack(stack.strip_suffix(b";").unwrap_or(stack))?;
        if let Some(sample) = symbolic::samples(ThreadId(0), stack, weight) {
            self.totals.add(&sample);
        }
        Ok(())
    }

    fn stack(&mut self, text: &[u8]) -> Result<StackId> {
        let shared = text.iter().zip(&self.prev_text).take_while(|(a, b)| a == b);
        let shared = shared.count();
        let kept = self.prev_frames.partition_point(|&(end, _)| end < shared);
        self.prev_frames.truncate(kept);
        let (mut start, mut stack) =
            (self.prev_frames.last()).map_or((0, EMPTY_STACK), |&(end, stack)| (end + 1, stack));
        for frame in text[start..].split(|&byte| byte == b';') {
            ensure!(
                self.prev_frames.len() < MAX_DEPTH,
                "the stack is deeper than the limit of {MAX_DEPTH} frames"
            );
            let location = match self.locations.get(frame) {
                Some(&location) => location,
                None => {
                    let location = locate(&mut self.builder, frame.trim_ascii());
                    self.locations.insert(frame.into(), location);
                    location
                }
            };
            stack = self.builder.stack(stack, location);
            self.prev_frames.push((start + frame.len(), stack));
            start += frame.len() + 1;
        }
        self.budget
            .spend(Resource::Tokens, self.prev_frames.len() - kept)?;
        self.budget.check_tables(&self.builder.profile)?;
        self.prev_text.clear();
        self.prev_text.extend_from_slice(text);
        Ok(stack)
    }

    fn finish(mut self) -> Result<Profile> {
        ensure!(self.lines > 0, "it holds no stacks");
        let (count, first) = self.numbered_leaves;
        ensure!(
            count < self.lines || self.lines == 1,
            "every line ends in two numbers, as in a differential profile: \
             give the two profiles to `sysprof-rs diff` instead"
        );
        if count > 0 {
            self.builder.profile.info.notes.push(Name::new(format!(
                "Line {first} ends in two numbers (such lines in total: {count}): the last was \
                 read as the weight, the other as part of a name."
            )));
        }
        (self.budget).check(Resource::Records, self.totals.samples.len() as u64)?;
        self.builder.profile.samples = self.totals.samples;
        Ok(self.builder.profile)
    }
}

fn split_last_word(line: &[u8]) -> (&[u8], &[u8]) {
    let space = line.iter().rposition(u8::is_ascii_whitespace);
    let (before, word) = line.split_at(space.map_or(0, |space| space + 1));
    (before.trim_ascii_end(), word)
}

fn parse_weight(word: &[u8]) -> Option<u64> {
    let text = str::from_utf8(word).unwrap_or_default();
    // `12.0` is twelve, but `12.000` may be twelve thousand.
    let whole = match text.split_once('.') {
        Some((whole, zeros)) if zeros.len() != 3 && zeros.bytes().all(|b| b == b'0') => whole,
        _ => text,
    };
    whole.parse().ok()
}

fn bad_weight(word: &[u8]) -> Error {
    let text = str::from_utf8(word).unwrap_or_default();
    let quoted = Name::new(&word[word.len().saturating_sub(40)..]);
    if text.contains(|c: char| c.is_ascii_digit())
        && text
            .bytes()
            .all(|byte| b"0123456789.,'_+-eE".contains(&byte))
    {
        return anyhow!(
            "the weight `{quoted}` is not a plain whole number from 0 to 2^63: \
             write it without separators, and scale fractions up"
        );
    }
    anyhow!("it ends in `{quoted}`, not in a space and a weight as `main;work 42` does")
}

fn locate(builder: &mut Builder, mut frame: &[u8]) -> LocationId {
    let (mut kind, mut inlined) = (FileKind::ELF, false);
    while let Some((name, suffix)) = frame
        .split_last_chunk()
        .filter(|(name, _)| !name.is_empty())
    {
        match suffix {
            b"_[k]" => kind = FileKind::KERNEL,
            b"_[j]" => kind = FileKind::JIT,
            b"_[p]" => kind = FileKind::runtime(Language::Python, ""),
            b"_[i]" => inlined = true,
            _ => break,
        }
        frame = name;
    }
    symbolic::locate(builder, frame, kind, inlined)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::testing::as_folded;

    fn reread(text: &str) -> String {
        as_folded(&read(text.as_bytes()).unwrap())
    }

    fn error_of(text: &str) -> String {
        format!("{:#}", read(text.as_bytes()).unwrap_err())
    }

    const CLEAN: &str = "app;main 1\napp;main;f(int, char)_[i];read_[k] 20\napp;mainly;js_[j] 3\n";

    #[test]
    fn clean_text_round_trips() {
        assert_eq!(reread(CLEAN), CLEAN);
    }

    #[test]
    fn untidy_text_reads_like_clean_text() {
        let untidy = "\u{feff}# made in 2024\r\n\r\napp;mainly;js_[j]\t3.0 \r\n  app; main; 1\r\
                      app;main;f(int, char)_[i];read_[k]   12\napp;gone 0\n\
                      app;main;f(int, char)_[i];read_[k] 8";
        assert_eq!(reread(untidy), CLEAN);
    }

    #[test]
    fn utf16_reads_like_utf8_and_a_lone_byte_order_mark_is_an_error() {
        let load = |bytes: &[u8]| crate::formats::read_bytes(bytes, crate::profile::Detail::Totals);
        for encode in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<u8> = "\u{feff}main;计算 3\r\n"
                .encode_utf16()
                .flat_map(encode)
                .collect();
            assert_eq!(as_folded(&load(&bytes).unwrap()), "main;计算 3\n");
            assert!(load(&bytes[..2]).is_err() && load(&bytes[..3]).is_err());
        }
    }

    #[test]
    fn frameless_py_spy_samples_are_counted() {
        let text = "<module> (a.py:3);work (a.py:1) 9\n 2\n";
        assert_eq!(
            reread(text),
            "<module> (a.py:3);work (a.py:1) 9\n[unknown] 2\n"
        );
        assert!(error_of("a 1\n2\n").contains("no stack"));
    }

    #[test]
    fn ambiguous_input_is_rejected_with_its_line_number() {
        assert!(error_of("a 1\nb 1,234\n").starts_with("line 2: the weight `1,234`"));
        assert!(error_of("a 1.000\n").starts_with("line 1: the weight `1.000`"));
        assert!(error_of("a 1\n\na;b\n").starts_with("line 3: it ends in `a;b`"));
        assert!(error_of("a 1 2\na;b 3 4\n").contains("differential"));
    }

    #[test]
    fn limits_are_enforced() {
        assert!(error_of(&format!("{}f 1", "f;".repeat(MAX_DEPTH))).contains("deeper"));
        assert!(error_of(&format!("a {0}\nb {0}\n", i64::MAX)).contains("add up"));
    }
}
