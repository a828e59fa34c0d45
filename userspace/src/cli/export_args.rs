//! Export flags that limit sensitive data, and the opening of an HTML report in a browser.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::input::with_progress;
use crate::analysis::Selection;
use crate::code::symbols::SearchOptions;
use crate::profile::Profile;
use crate::sys::stderr;
use crate::ui::html::{self, Options};

#[derive(clap::Args)]
pub struct ExportArgs {
    /// Omit source code and disassembly from an HTML report
    #[arg(long)]
    pub no_source: bool,
    /// Export full command lines, which may contain secrets [default: program and script names]
    #[arg(long)]
    pub command_lines: bool,
}

impl ExportArgs {
    /// Strips command-line arguments, unless requested. Call it on every exported profile.
    pub fn redact(&self, profile: &mut Profile) {
        if !self.command_lines {
            profile.redact_arguments();
        }
    }

    pub fn options(&self, search: SearchOptions) -> Options {
        let no_source = self.no_source;
        Options { no_source, search }
    }
}

/// Writes an HTML report to a private temporary file and opens it. The file is never deleted, as
/// the browser may read it at any later time.
pub fn open_in_browser(selection: &Selection, options: &Options) -> Result<()> {
    let mut builder = tempfile::Builder::new();
    let file = builder.prefix("sysprof-").suffix(".html").tempfile();
    let mut file = file.context("cannot make a temporary file")?;
    let note = with_progress("Writing", || html::write(selection, options, &mut file))?;
    let (_, path) = file.keep()?;
    stderr::print(format!("wrote {}", path.display()));
    if let Some(note) = note {
        stderr::print(note);
    }
    let advice = "open that file in a browser yourself";
    let mut opener = Command::new("xdg-open");
    let status = opener.arg(&path).stdin(Stdio::null()).status();
    let status = status.with_context(|| format!("cannot run xdg-open, so {advice}"))?;
    ensure!(status.success(), "xdg-open failed ({status}), so {advice}");
    Ok(())
}
