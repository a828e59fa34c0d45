//! Exports a profile as an HTML report or in another tool's format.

use std::io::Write;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::analysis::Selection;
use crate::formats;
use crate::profile::Detail;
use crate::sys::output::{Access, write_file};
use crate::ui::html;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Html,
    External(formats::Format),
}

impl ValueEnum for Format {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<Format>> = LazyLock::new(|| {
            let external = formats::Format::value_variants().iter().copied();
            std::iter::once(Format::Html)
                .chain(external.map(Format::External))
                .collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self {
            Self::Html => {
                let help = "Every view in one HTML report that works offline (.html)";
                Some(PossibleValue::new("html").help(help))
            }
            Self::External(format) => format.to_possible_value(),
        }
    }
}

impl Format {
    pub fn of_path(path: &Path) -> Option<Self> {
        let extension = path.extension().unwrap_or_default();
        if extension.eq_ignore_ascii_case("html") || extension.eq_ignore_ascii_case("htm") {
            return Some(Self::Html);
        }
        formats::Format::of_path(path).map(Self::External)
    }

    pub fn detail(self) -> Detail {
        match self {
            Self::Html => Detail::Timeline,
            Self::External(format) => format.detail(),
        }
    }

    /// Rejects an empty selection, except for HTML, which can explain why it is empty.
    pub fn check(self, selection: &Selection) -> Result<()> {
        match self {
            Self::Html => Ok(()),
            Self::External(_) => formats::ensure_samples(selection),
        }
    }

    /// Writes the contents for the file `path` to `out`. Returns a warning for the user, if any.
    pub fn write(
        self,
        selection: &Selection,
        options: &html::Options,
        path: &Path,
        out: &mut dyn Write,
    ) -> Result<Option<String>> {
        match self {
            Self::Html => html::write(selection, options, out),
            Self::External(format) => formats::write_for_path(selection, format, path, out),
        }
    }

    pub fn export(
        self,
        selection: &Selection,
        options: &html::Options,
        path: &Path,
    ) -> Result<Option<String>> {
        self.check(selection)?;
        write_file(path, Access::Default, |out| {
            self.write(selection, options, path, out)
        })
    }
}
