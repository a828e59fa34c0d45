//! Reads source lines for reports, rejecting files that may differ from what was compiled.
//!
//! Debug information has only paths and line numbers, so a file modified after the build or after
//! the recording is not shown: its lines may have moved.

use std::io::{self, Read, Write};

use rustc_hash::FxHashMap;

use super::{Report, Style};
use crate::code::image::open_regular;
use crate::profile::{FileKind, FileStamp, FunctionId, Name};

const MAX_SOURCE_BYTES: u64 = 64 << 20;
const SECOND_NS: u64 = 1_000_000_000;

pub struct SourceFile {
    pub text: Vec<u8>,
    /// The mtime, in nanoseconds since the Unix epoch.
    pub modified: u64,
}

pub type SourceReader = fn(&str) -> Option<SourceFile>;

/// Reads a source file. The path is untrusted and may name a pipe, a device or a huge file.
pub fn read_source(path: &str) -> Option<SourceFile> {
    let file = open_regular(path).ok()?;
    let metadata = file.metadata().ok()?;
    let size = metadata.len();
    let modified = FileStamp::of(&metadata).modified;
    if !(1..=MAX_SOURCE_BYTES).contains(&size) {
        return None;
    }
    let mut text = Vec::new();
    file.take(size).read_to_end(&mut text).ok()?;
    Some(SourceFile { text, modified })
}

/// A file's text and the offset of each line.
type SourceText = (Vec<u8>, Vec<usize>);

pub struct Sources {
    read: SourceReader,
    /// The latest acceptable mtime, and a description of that moment for the warning.
    max_mtime: Option<(u64, String)>,
    is_compiled: bool,
    /// `None` if the file is missing or has changed.
    files: FxHashMap<Name, Option<SourceText>>,
    pub warnings: Vec<String>,
}

impl Sources {
    pub fn new(report: &Report, function: FunctionId) -> Self {
        let profile = report.selection.profile;
        let file = &profile.files[profile.functions[function].file];
        let modified = |path| Some(FileStamp::of(&std::fs::metadata(path).ok()?).modified);
        let built = match file.kind {
            // perf.data has no mtimes. The binary on disk is at least as new as the one that ran.
            FileKind::Elf { stamp: None, .. } => modified(&file.path),
            FileKind::Kernel { .. } => report.options.search.vmlinux.as_ref().and_then(modified),
            _ => file.stamp().map(|stamp| stamp.modified),
        };
        // Reproducible builds and some container images set mtimes to a meaningless 0 or 1.
        let built = built.filter(|&time| time > SECOND_NS);
        let built = built.map(|time| (time, format!("{} was built", file.short_name())));
        // The start time has a resolution of one second.
        let started = Some(profile.info.started).filter(|&seconds| seconds > 0);
        let started = started.map(|it| it.saturating_add(1).saturating_mul(SECOND_NS));
        let recorded = started.map(|time| (time, "the recording".to_string()));
        Self {
            read: report.options.read_source,
            max_mtime: built.into_iter().chain(recorded).min(),
            is_compiled: !file.kind.is_runtime(),
            files: FxHashMap::default(),
            warnings: Vec::new(),
        }
    }

    /// Returns the 1-based line `number`, escaped for printing.
    pub fn line(&mut self, path: &Name, number: u32) -> Option<Name> {
        if !self.files.contains_key(path) {
            let file = self.open(path);
            self.files.insert(path.clone(), file);
        }
        let (text, starts) = self.files[path].as_ref()?;
        let start = *starts.get(number.checked_sub(1)? as usize)?;
        let line = text[start..].split(|&byte| byte == b'\n').next()?;
        let pieces: Vec<_> = line.trim_ascii_end().split(|&byte| byte == b'\t').collect();
        Some(Name::new(pieces.join(&b"    "[..])))
    }

    fn open(&mut self, path: &Name) -> Option<(Vec<u8>, Vec<usize>)> {
        let SourceFile { text, modified } = (self.read)(path)?;
        if let Some((_, moment)) = self.max_mtime.as_ref().filter(|(time, _)| modified > *time) {
            self.warnings.push(format!(
                "{path} has changed since {moment}, according to its mtime, so its text is \
                 not shown: {} again.",
                if self.is_compiled {
                    "build and record"
                } else {
                    "record"
                }
            ));
            return None;
        }
        let ends = (1..).zip(&text).filter(|(_, byte)| **byte == b'\n');
        let starts = std::iter::once(0)
            .chain(ends.map(|(next, _)| next))
            .collect();
        Some((text, starts))
    }

    pub fn write_warnings(&self, style: Style, out: &mut dyn Write) -> io::Result<()> {
        let write = |warning| writeln!(out, "{}", style.wrap(&format!("  {warning}")));
        self.warnings.iter().try_for_each(write)
    }
}
