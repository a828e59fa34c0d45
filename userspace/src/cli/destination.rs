//! The output of `record`: the final profile, and the snapshots that `--last` saves on a signal.
//!
//! The output is opened once, before recording starts, so that a pipe's consumer sees no early EOF
//! and a bad path does not waste a recording.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};

use super::fallback_output::{MovableCapture, unused_name, with_infix, write_fallback};
use super::input::DEFAULT_FILE;
use crate::analysis::{Filter, Selection};
use crate::profile::capture::{self, Writer};
use crate::profile::{Detail, Profile};
use crate::record::Finished;
use crate::sys::output::{Access, Output};
use crate::ui::export::Format;
use crate::ui::html;

pub struct Destination {
    path: PathBuf,
    /// The export format, or `None` for a capture.
    format: Option<Format>,
    html: html::Options,
    /// The output opened at start-up, until the first profile is written.
    initial: Option<Output>,
    /// Set while a capture is streamed to a regular file.
    streamed: Option<MovableCapture>,
    is_file: bool,
    is_pipe: bool,
    /// Set by a stop signal, so that a write to a blocked pipe gives up.
    pub is_stopping: Arc<AtomicBool>,
    /// Set when the streamed capture has moved to a fallback file, because the output failed.
    pub has_moved: Arc<AtomicBool>,
}

pub struct Written {
    /// The path written: the requested one, or a fallback if writing to that failed.
    pub path: PathBuf,
    /// A note on data that the format could not represent.
    pub note: Option<String>,
}

impl Destination {
    pub fn open(path: &Path, html: html::Options) -> Result<Self> {
        let format = Format::of_path(path);
        let is_stopping = Arc::default();
        let mut output = Output::create(path, access(format))?;
        output.time_out_stalls_when(&is_stopping);
        Ok(Self {
            path: path.into(),
            format,
            html,
            is_file: output.target().is_some(),
            is_pipe: output.is_pipe(),
            initial: Some(output),
            streamed: None,
            is_stopping,
            has_moved: Arc::default(),
        })
    }

    /// Returns the sample detail that the export format needs, or `None` for a capture.
    pub fn detail(&self) -> Option<Detail> {
        self.format.map(Format::detail)
    }

    /// Returns the writer to stream a capture to while recording.
    pub fn stream(&mut self) -> Result<Box<dyn Write + Send + Sync>> {
        let file = self
            .initial
            .as_ref()
            .context("the output is already in use")?
            .file()?;
        if !self.is_file {
            return Ok(Box::new(file));
        }
        let capture = MovableCapture::new(file.into(), self.has_moved.clone());
        Ok(Box::new(self.streamed.insert(capture).clone()))
    }

    /// Renames the temporary file that [`Self::stream`] writes to, giving it the output path.
    pub fn begin_stream(&mut self) {
        let Some((output, capture)) = self.initial.take().zip(self.streamed.as_ref()) else {
            return;
        };
        let outcome = self.commit(output, true);
        capture.set_path(self.path.clone());
        if outcome.is_err() {
            // If this fails too, `end_stream` retries and reports the error.
            let _ = capture.ensure_linked();
        }
    }

    /// Finishes the stream. If streaming failed, saves the aggregated profile to a fallback file.
    pub fn end_stream(&self, finished: &mut Finished) -> Result<Written> {
        let written = std::mem::replace(&mut finished.write_result, Ok(()));
        let written = written.with_context(|| format!("cannot write {}", self.path.display()));
        let path = written.and_then(|()| match &self.streamed {
            Some(capture) => capture.ensure_linked(),
            None => Ok(self.path.clone()),
        });
        let path = match path {
            Ok(path) => path,
            Err(cause) => return save_fallback(&mut finished.profile, Detail::Totals, cause),
        };
        // If a JIT reused an address for several functions, rewrite the capture to attribute each
        // sample by its timestamp. If that fails, the address keeps all the symbols it ever had.
        if let Some(capture) = self
            .streamed
            .as_ref()
            .filter(|_| !finished.reuse.is_empty())
            && let Ok(mut profile) = capture.read()
        {
            finished.reuse.split(&mut profile);
            if capture::save(&path, &profile).is_ok() {
                finished.profile = profile;
            }
        }
        Ok(Written { path, note: None })
    }

    /// Writes a profile to the output, or to a fallback file if that fails.
    pub fn write(&mut self, profile: &mut Profile) -> Result<Written> {
        let selection = Selection::new(profile, &Filter::default())?;
        if let Some(format) = self.format {
            format.check(&selection)?;
        }
        let is_first = self.initial.is_some();
        let mut note = None;
        let outcome = self.next_output().and_then(|mut output| {
            note = output.write(|out| self.encode(out, &selection))?;
            self.commit(output, is_first)
        });
        let Err(cause) = outcome else {
            let path = self.path.clone();
            return Ok(Written { path, note });
        };
        // An encoding error would recur in any directory, so retry only output errors.
        let is_output_error = !self.is_file || cause.chain().any(|it| it.is::<std::io::Error>());
        if let Some(name) = self
            .path
            .file_name()
            .filter(|_| self.format.is_some() && is_output_error)
            && let Some((path, _)) = write_fallback(name.as_ref(), &cause, |out| {
                note = self.encode(out, &selection)?;
                Ok(())
            })
        {
            return Ok(Written { path, note });
        }
        save_fallback(profile, self.detail().unwrap_or(Detail::Timeline), cause)
    }

    fn next_output(&mut self) -> Result<Output> {
        if let Some(output) = self.initial.take() {
            return Ok(output);
        }
        // A named FIFO can be reopened for a new consumer. Other streams would get two profiles.
        let is_named_pipe = self.is_pipe && fs::canonicalize(&self.path).is_ok();
        anyhow::ensure!(
            self.is_file || is_named_pipe,
            "a profile was already written to {}",
            self.path.display()
        );
        let mut output = Output::create_without_waiting(&self.path, access(self.format))?;
        output.time_out_stalls_when(&self.is_stopping);
        Ok(output)
    }

    fn encode(&self, out: &mut dyn Write, selection: &Selection) -> Result<Option<String>> {
        match self.format {
            Some(format) => format.write(selection, &self.html, &self.path, out),
            None => Ok(Writer::save(out, selection.profile).map(|()| None)?),
        }
    }

    /// Renames `output` into place. First backs up an earlier snapshot or the default output file.
    fn commit(&self, output: Output, is_first: bool) -> Result<()> {
        if let Some(old) = output.target().filter(|it| it.is_file()) {
            let backup = if is_first {
                (self.path == Path::new(DEFAULT_FILE)).then(|| with_infix(old, "old"))
            } else {
                Some(unused_name(old))
            };
            if let Some(backup) = backup {
                let outcome = fs::rename(old, &backup);
                outcome.with_context(|| format!("cannot write {}", backup.display()))?;
            }
        }
        output.commit()
    }
}

/// Saves the profile as a capture in a fallback directory, as the last resort.
fn save_fallback(profile: &mut Profile, detail: Detail, cause: anyhow::Error) -> Result<Written> {
    if detail == Detail::Totals {
        // A duration of 0 marks a profile without sample timestamps.
        profile.info.duration = 0;
    }
    let saved = write_fallback(DEFAULT_FILE.as_ref(), &cause, |out| {
        Ok(Writer::save(out, profile)?)
    });
    let (path, _) =
        saved.ok_or_else(|| anyhow::anyhow!("{cause:#}; no fallback directory is writable"))?;
    Ok(Written { path, note: None })
}

fn access(format: Option<Format>) -> Access {
    match format {
        Some(_) => Access::Default,
        None => Access::Private,
    }
}
