//! Where `record` puts its profiles: the one at the end, and those that `--last` saves on a signal.
//!
//! The output is opened once, before recording begins, so that a pipe's reader sees no early end
//! and a bad path costs no recording.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};

use crate::analysis::{Filter, Selection};
use crate::profile::capture::Writer;
use crate::profile::{Detail, Name, Profile};
use crate::sys::output::{Access, Output, OutputFile};
use crate::ui::export::Format;
use crate::ui::page;

pub const DEFAULT_OUTPUT: &str = "profile.sysprof";

pub struct Destination {
    path: PathBuf,
    /// Nothing for a capture.
    format: Option<Format>,
    page: page::Options,
    /// Until the first profile has been written.
    first: Option<Output>,
    is_file: bool,
    is_pipe: bool,
    /// Set once the user wants the recording to end.
    pub is_ending: Arc<AtomicBool>,
}

/// How a profile was written.
pub struct Written {
    pub path: PathBuf,
    /// What the format could not hold.
    pub remark: Option<String>,
}

impl Destination {
    pub fn open(path: &Path, page: page::Options) -> Result<Self> {
        let format = Format::of_path(path);
        let is_ending = Arc::default();
        let mut output = Output::create(path, access(format))?;
        output.give_up_when(&is_ending);
        Ok(Self {
            path: path.into(),
            format,
            page,
            is_file: output.target().is_some(),
            is_pipe: output.is_pipe(),
            first: Some(output),
            is_ending,
        })
    }

    /// What has to be kept of the samples for the format, unless that is a capture.
    pub fn detail(&self) -> Option<Detail> {
        self.format.map(Format::detail)
    }

    /// The file to which a capture is written while it is recorded.
    pub fn stream(&self) -> Result<OutputFile> {
        let output = self.first.as_ref().context("the output is taken")?;
        Ok(output.file()?)
    }

    /// Puts the file of [`Self::stream`] in its place.
    pub fn begin_stream(&mut self) -> Result<()> {
        let output = self.first.take().context("the output is taken")?;
        self.commit(output, true)
    }

    /// Writes a profile. If the output is no file and does not take it, a new file does.
    pub fn write(&mut self, profile: &Profile) -> Result<Written> {
        let selection = Selection::new(profile, &Filter::default())?;
        if let Some(format) = self.format {
            format.check(&selection)?;
        }
        let is_first = self.first.is_some();
        let outcome = self.next_output().and_then(|mut output| {
            let remark = self.fill(&mut output, &selection)?;
            self.commit(output, is_first)?;
            Ok(remark)
        });
        let (path, remark) = match outcome {
            Ok(remark) => (self.path.clone(), remark),
            Err(error) if self.is_file => return Err(error),
            Err(error) => {
                let path = unused_name(&self.spare_name());
                let message = format!("{error:#}; writing {} instead", path.display());
                eprintln!("sysprof-rs: {}", Name::new(message));
                let mut output = Output::create(&path, access(self.format))?;
                let remark = self.fill(&mut output, &selection)?;
                output.commit()?;
                (path, remark)
            }
        };
        Ok(Written { path, remark })
    }

    fn next_output(&mut self) -> Result<Output> {
        if let Some(output) = self.first.take() {
            return Ok(output);
        }
        // Only a named pipe can have a new reader. Elsewhere two profiles would run together.
        let is_named_pipe = self.is_pipe && fs::canonicalize(&self.path).is_ok();
        anyhow::ensure!(
            self.is_file || is_named_pipe,
            "{} has had a profile already",
            self.path.display()
        );
        let mut output = Output::create_without_waiting(&self.path, access(self.format))?;
        output.give_up_when(&self.is_ending);
        Ok(output)
    }

    fn fill(&self, output: &mut Output, selection: &Selection) -> Result<Option<String>> {
        output.write(|out| match self.format {
            Some(format) => format.write(selection, &self.page, &self.path, out),
            None => Ok(Writer::save(out, selection.profile).map(|()| None)?),
        })
    }

    /// Moves aside a file that the user has not asked to replace, and puts the output in its place.
    fn commit(&self, output: Output, is_first: bool) -> Result<()> {
        if let Some(old) = output.target().filter(|it| it.is_file()) {
            let aside = if is_first {
                (self.path == Path::new(DEFAULT_OUTPUT)).then(|| with_infix(old, "old"))
            } else {
                Some(unused_name(old))
            };
            if let Some(aside) = aside {
                let outcome = fs::rename(old, &aside);
                outcome.with_context(|| format!("cannot write {}", aside.display()))?;
            }
        }
        output.commit()
    }

    /// A name in the current folder, with the ending of the format.
    fn spare_name(&self) -> PathBuf {
        let name = self.path.file_name().filter(|_| self.format.is_some());
        name.unwrap_or(DEFAULT_OUTPUT.as_ref()).into()
    }
}

fn access(format: Option<Format>) -> Access {
    match format {
        Some(_) => Access::Usual,
        None => Access::Private,
    }
}

/// `a.old.svg` for `a.svg`.
fn with_infix(path: &Path, infix: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{infix}."));
    name.push(path.extension().unwrap_or("sysprof".as_ref()));
    path.with_file_name(name)
}

/// The first of `a.1.svg`, `a.2.svg` and so on that is free.
fn unused_name(path: &Path) -> PathBuf {
    let mut names = (1..).map(|number: u64| with_infix(path, &number.to_string()));
    let name = names.find(|name| name.symlink_metadata().is_err());
    name.expect("the numbers do not end")
}
