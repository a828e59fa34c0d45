//! The output formats of a comparison, shared by `diff` and `bench`.

use std::io::Write;
use std::path::Path;

use anyhow::Result;

use crate::analysis::{Basis, CallTree, Filter, Grouping, Selection};
use crate::formats::{self, svg};
use crate::profile::Profile;
use crate::sys::stderr;
use crate::ui::report::Style;
use crate::ui::report::diff::Diff;
use crate::ui::{export, html};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// Tables of the functions that got slower or faster
    Text,
    /// The change and noise estimate of every function
    Json,
    /// A differential flame graph
    Svg,
    /// An HTML report with the changes and both profiles
    Html,
}

impl Format {
    pub fn of_path(path: &Path) -> Self {
        match export::Format::of_path(path) {
            Some(export::Format::Html) => Self::Html,
            Some(export::Format::External(formats::Format::Svg)) => Self::Svg,
            Some(export::Format::External(formats::Format::Firefox)) => Self::Json,
            _ => Self::Text,
        }
    }

    /// Returns whether writing this format needs the profiles of a side: 0 is before, 1 after.
    pub fn draws(self, side: usize) -> bool {
        self == Self::Html || self == Self::Svg && side == 1
    }
}

/// What the pictures of a comparison are drawn from.
pub struct Sources {
    /// The profiles of the sides that the format [draws](Format::draws).
    pub profiles: [Vec<Profile>; 2],
    pub filter: Filter,
    pub options: html::Options,
}

impl Sources {
    /// Consumes the profiles that `format` draws.
    pub fn write(
        &mut self,
        diff: &Diff,
        format: Format,
        style: Style,
        out: &mut dyn Write,
    ) -> Result<()> {
        let mut merged = |side: usize| formats::merge(std::mem::take(&mut self.profiles[side]));
        match format {
            Format::Text => Ok(diff.write_text(style, out)?),
            Format::Json => Ok(writeln!(out, "{:#}", diff.json())?),
            Format::Html => {
                let (before, after) = (merged(0)?, merged(1)?);
                let before = Selection::new(&before, &self.filter)?;
                let after = Selection::new(&after, &self.filter)?;
                let (runs, sides) = (diff.runs(), [&before, &after]);
                if let Some(remark) =
                    html::write_difference(diff, &runs, sides, &self.options, out)?
                {
                    stderr::print(remark);
                }
                Ok(())
            }
            Format::Svg => {
                let after = merged(1)?;
                let after = Selection::new(&after, &self.filter)?;
                let tree = CallTree::for_display(&after.without_preemption(), Grouping::Name);
                let deltas = (diff.comparison).node_deltas(&diff.runs(), &tree, diff.basis);
                let title = match diff.basis {
                    Basis::Amount => diff.headline(),
                    Basis::Share => "Changes in each stack's share of its own profile".into(),
                };
                svg::write_difference(&tree, &deltas, &title, out)
            }
        }
    }
}
