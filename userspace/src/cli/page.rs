//! What the commands that can write the page share: its flag, and opening it in a browser.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::input::with_progress;
use crate::analysis::Selection;
use crate::code::symbols::Search;
use crate::ui::page::{self, Options};

#[derive(clap::Args)]
pub struct PageArgs {
    /// Leave source text and disassembly out of an HTML page
    #[arg(long)]
    pub no_source: bool,
}

impl PageArgs {
    pub fn options(&self, search: Search) -> Options {
        let no_source = self.no_source;
        Options { no_source, search }
    }
}

/// The file is private, and stays: nothing tells when the browser has read it.
pub fn open_in_browser(selection: &Selection, options: &Options) -> Result<()> {
    let mut name = tempfile::Builder::new();
    let file = name.prefix("sysprof-").suffix(".html").tempfile();
    let mut file = file.context("cannot make a temporary file")?;
    let remark = with_progress("Writing", || page::write(selection, options, &mut file))?;
    let (_, path) = file.keep()?;
    eprintln!("sysprof-rs: wrote {}", path.display());
    if let Some(remark) = remark {
        eprintln!("sysprof-rs: {remark}");
    }
    let advice = "open that file in a browser yourself";
    let mut opener = Command::new("xdg-open");
    let status = opener.arg(&path).stdin(Stdio::null()).status();
    let status = status.with_context(|| format!("cannot run xdg-open, so {advice}"))?;
    ensure!(status.success(), "xdg-open failed ({status}), so {advice}");
    Ok(())
}
