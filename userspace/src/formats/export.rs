//! Exports a profile: selects the format's writer and applies compression.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::limits::Budget;
use super::{classic, firefox, folded, otlp, pprof, svg, syscap};
use crate::analysis::{CallTree, Grouping, Selection};
use crate::profile::Detail;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// An interactive flame graph that works offline (.svg)
    Svg,
    /// For pprof (.pprof, .pb.gz)
    Pprof,
    /// For the Firefox Profiler (.json, .json.gz)
    Firefox,
    /// For GNOME Sysprof (.syscap)
    Syscap,
    /// For sysprof 1.x and gprof2dot (.xml)
    Classic,
    /// Folded stacks (.folded)
    Folded,
    /// An OpenTelemetry request, as `sysprof-rs agent` pushes it (.otlp)
    Otlp,
}

impl Format {
    pub fn of_path(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let suffixes = [
            (".svg", Self::Svg),
            (".pprof", Self::Pprof),
            (".pprof.gz", Self::Pprof),
            (".pb", Self::Pprof),
            (".pb.gz", Self::Pprof),
            (".json", Self::Firefox),
            (".json.gz", Self::Firefox),
            (".syscap", Self::Syscap),
            (".xml", Self::Classic),
            (".folded", Self::Folded),
            (".otlp", Self::Otlp),
            (".otlp.gz", Self::Otlp),
        ];
        let found = suffixes.iter().find(|(suffix, _)| name.ends_with(suffix));
        found.map(|&(_, format)| format)
    }

    pub fn detail(self) -> Detail {
        match self {
            Self::Firefox | Self::Syscap => Detail::Timeline,
            _ => Detail::Totals,
        }
    }
}

/// Rejects an empty selection, since the tools that read these formats reject empty profiles.
pub fn ensure_samples(selection: &Selection) -> Result<()> {
    ensure!(
        selection.samples().any(|(_, weight)| weight > 0),
        "there are no samples to export: {}",
        match selection.unfiltered_weight() {
            0 => "the profile holds none of this event",
            _ => "none pass the filters",
        }
    );
    Ok(())
}

/// Like [`write()`], but gzips pprof and `.gz` paths. Both return a note for the user, if any.
pub fn write_for_path(
    selection: &Selection,
    format: Format,
    path: &Path,
    out: &mut dyn Write,
) -> Result<Option<String>> {
    let suffix = path.extension().unwrap_or_default();
    if format != Format::Pprof && !suffix.eq_ignore_ascii_case("gz") {
        return write(selection, format, out);
    }
    // Buffer the serialiser's many small writes, which are slow in the encoder.
    let mut zipped = std::io::BufWriter::new(GzEncoder::new(out, Compression::default()));
    let note = write(selection, format, &mut zipped)?;
    zipped.flush()?;
    zipped.get_mut().try_finish()?;
    Ok(note)
}

pub fn write(selection: &Selection, format: Format, out: &mut dyn Write) -> Result<Option<String>> {
    let profile = selection.profile;
    if matches!(format, Format::Pprof | Format::Otlp) {
        let samples = || selection.samples().map(|(sample, _)| sample);
        Budget::of(&profile.info).check_frames(profile, samples)?;
    }
    match format {
        Format::Svg => {
            let call_tree = CallTree::for_display(selection, Grouping::Name);
            return svg::write(&call_tree, &profile.info, out);
        }
        Format::Pprof => pprof::write(selection, out)?,
        Format::Otlp => out.write_all(&otlp::request(selection)?)?,
        Format::Firefox => firefox::write(selection, out)?,
        Format::Folded => {
            let call_tree = CallTree::new(&selection.with_interpreter()?, Grouping::Name);
            folded::check_size(&call_tree, 0, &profile.info)?;
            folded::write(&call_tree, 0, out)?;
        }
        Format::Syscap => return syscap::write(selection, out),
        Format::Classic => return classic::write(&CallTree::new(selection, Grouping::Name), out),
    }
    Ok(None)
}
