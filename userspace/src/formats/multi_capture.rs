//! Loads several recordings, such as a directory of captures (our profile files), as one profile
//! aligned by wall-clock time.
//!
//! Only each capture's first block is read to select those in the time range. They are then merged
//! one at a time, so memory grows with the number of distinct stacks, even for a week of data.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};

use super::merge::Merger;
use super::{TimeRange, load};
use crate::code::symbols::{SearchOptions, Symbolizer};
use crate::profile::{Detail, Info, Name, Profile, Totals, capture};

/// Extension of the files that are loaded from a directory.
pub const CAPTURE_EXTENSION: &str = "sysprof";
/// The shortest gap in microseconds. A start time may have only whole seconds.
const NOTABLE_GAP: u64 = 1_000_000;

/// A recording that overlaps the time range.
struct Input {
    path: PathBuf,
    info: Info,
    /// Set if the whole file had to be loaded to find its start and duration.
    profile: Option<Profile>,
}

struct Loader<'a> {
    range: TimeRange,
    search: &'a SearchOptions,
    inputs: Vec<Input>,
    /// Earliest start and latest end of all recordings, including those outside the range.
    extent: Option<(u64, u64)>,
    failures: Vec<Error>,
}

/// Loads and merges `paths`, clipped to `range`. Directories are searched recursively.
pub fn load_merged(
    paths: &[PathBuf],
    range: TimeRange,
    detail: Detail,
    search: &SearchOptions,
) -> Result<Profile> {
    let mut loader = Loader {
        range,
        search,
        inputs: Vec::new(),
        extent: None,
        failures: Vec::new(),
    };
    for path in paths {
        if path.is_dir() {
            loader.add_dir(path)?;
        } else {
            let profile = load(path, Detail::Timeline, search)?;
            loader.add(path, profile.info.clone(), Some(profile))?;
        }
    }
    if loader.inputs.is_empty() {
        let sources = paths.iter().map(|path| path.display().to_string());
        let sources = sources.take(3).collect::<Vec<_>>().join(", ");
        let Some((since, until)) = loader.extent else {
            return Err(loader.failures.pop().unwrap_or_else(|| {
                anyhow::anyhow!(
                    "{sources} is a directory with no captures, named *.{CAPTURE_EXTENSION}, in it"
                )
            }));
        };
        let available = TimeRange {
            since: Some(since),
            until: Some(until),
        };
        bail!(
            "nothing was recorded {range}: the recordings in {sources} cover the time {available}"
        );
    }
    loader.merge(detail)
}

impl Loader<'_> {
    fn add_dir(&mut self, dir: &Path) -> Result<()> {
        let cannot_list = || format!("cannot list {}", dir.display());
        for entry in fs::read_dir(dir).with_context(cannot_list)? {
            let entry = entry.with_context(cannot_list)?;
            let path = entry.path();
            // Don't follow symlinks to directories: they may form a cycle.
            let outcome = if entry.file_type().is_ok_and(|it| it.is_dir()) {
                if entry.file_name() == "lost+found" {
                    continue;
                }
                self.add_dir(&path)
            } else if path.extension().is_some_and(|it| it == CAPTURE_EXTENSION) && path.is_file() {
                self.add_capture(&path)
            } else {
                continue;
            };
            // Ignore a file that has vanished: `sysprof-rs agent` deletes its oldest captures.
            (self.failures).extend(outcome.err().filter(|error| !is_not_found(error)));
        }
        Ok(())
    }

    fn add_capture(&mut self, path: &Path) -> Result<()> {
        let info = (File::open(path).map_err(Error::from)).and_then(capture::read_first_info);
        let info = info.with_context(|| format!("cannot read {}", path.display()))?;
        if info.duration > 0 {
            return self.add(path, info, None);
        }
        let profile = load(path, Detail::Timeline, self.search)?;
        if profile.samples.is_empty() && profile.info.duration == 0 {
            return Ok(());
        }
        self.add(path, profile.info.clone(), Some(profile))
    }

    fn add(&mut self, path: &Path, mut info: Info, profile: Option<Profile>) -> Result<()> {
        ensure!(
            info.started > 0 && info.duration > 0,
            "{} has no start time or duration, so it cannot be aligned by wall-clock time",
            path.display()
        );
        let start = info.start_time();
        let end = start.saturating_add(info.duration);
        let (first, last) = self.extent.unwrap_or((start, end));
        self.extent = Some((first.min(start), last.max(end)));
        if !self.range.relative_to(&info).is_empty() {
            // Free the kernel symbol addresses and the notes: they are large, and are read again
            // with the profile.
            info.kernel_starts.clear();
            info.notes.clear();
            let path = path.into();
            self.inputs.push(Input {
                path,
                info,
                profile,
            });
        }
        Ok(())
    }

    /// Loads and symbolizes a recording, and clips it to the time range.
    fn read(&self, input: Input, detail: Detail) -> Result<Profile> {
        let is_inside = self.range.covers(&input.info);
        let detail = if is_inside { detail } else { Detail::Timeline };
        let mut profile = match input.profile {
            Some(profile) => profile,
            None => load(&input.path, detail, self.search)?,
        };
        if profile.locations.iter().any(|it| it.frames.is_empty()) {
            Symbolizer::new(self.search.clone()).resymbolize(&mut profile);
        }
        if !profile.info.incomplete.is_empty() {
            let (path, why) = (input.path.display(), &profile.info.incomplete);
            profile.info.incomplete = Name::new(format!("{path}: {why}"));
        }
        Ok(if is_inside {
            profile
        } else {
            self.range.clip(profile)
        })
    }

    fn merge(mut self, detail: Detail) -> Result<Profile> {
        let mut inputs = std::mem::take(&mut self.inputs);
        inputs.sort_by(|a, b| (a.info.start_time(), &a.path).cmp(&(b.info.start_time(), &b.path)));
        let mut merger = Merger::new(&inputs.iter().map(|it| &it.info).collect::<Vec<_>>())?;
        let mut totals = Totals::default();
        let mut first_start = None;
        let (mut end, mut gaps, mut count) = (0u64, Vec::new(), 0);
        for input in inputs {
            let profile = match self.read(input, detail) {
                Ok(profile) => profile,
                Err(error) => {
                    self.failures.push(error);
                    continue;
                }
            };
            let time = profile.info.start_time();
            let start = time.saturating_sub(*first_start.get_or_insert(time));
            merger.add(&profile, start)?;
            if detail == Detail::Totals {
                let samples = merger.builder.profile.samples.drain(..);
                samples.for_each(|sample| totals.add(&sample));
            }
            // Recordings from different hosts may overlap.
            gaps.extend((start.saturating_sub(end) >= NOTABLE_GAP).then_some(end..start));
            end = end.max(start.saturating_add(profile.info.duration));
            count += 1;
        }
        let Some(first_start) = first_start else {
            return Err(self.failures.remove(0));
        };
        let mut profile = merger.builder.profile;
        profile.samples.append(&mut totals.samples);
        let info = &mut profile.info;
        info.set_start_time(first_start);
        info.duration = end;
        info.gaps = Some(gaps);
        let recorded = info.recorded_time(0..end);
        let covered = TimeRange {
            since: Some(first_start),
            until: Some(first_start.saturating_add(end)),
        };
        let files = if count == 1 { "file" } else { "files" };
        let mut note = format!("Merged from {count} {files}, covering the time {covered}");
        if recorded < end {
            let seconds = (end - recorded) / 1_000_000;
            note += &format!("; {seconds} s of that time were not recorded");
        }
        info.note(&(note + "."));
        if let Some(error) = self.failures.first() {
            let count = self.failures.len();
            info.incomplete = Name::new(format!("Files left out: {count}. The first: {error:#}."));
        }
        Ok(profile)
    }
}

pub fn is_not_found(error: &Error) -> bool {
    let cause = error.downcast_ref::<io::Error>();
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::NotFound)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::folded;
    use crate::formats::testing::as_folded;
    use crate::profile::{EventKind, Sample};

    const SECOND: u64 = 1_000_000;

    /// Returns a ten-second profile that begins at `start`, with one sample per second.
    fn ten_second_profile(function: &str, start: u64) -> Profile {
        let mut profile = folded::read(format!("{function} 1\n").as_bytes()).unwrap();
        let sample = profile.samples[0];
        let at = |second| Sample {
            time: second * SECOND,
            ..sample
        };
        profile.samples = (0..10).map(at).collect();
        profile.info.set_start_time(start * SECOND);
        profile.info.duration = 10 * SECOND;
        profile.info.losses.overrun = 10;
        profile.info.usage.cpu_ns = 1000;
        profile
    }

    fn dir() -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("below")).unwrap();
        for (name, function, start) in [("z", "a", 100), ("below/y", "b", 110), ("x", "c", 130)] {
            let path = dir.path().join(format!("{name}.sysprof"));
            capture::save(&path, &ten_second_profile(function, start)).unwrap();
        }
        fs::write(dir.path().join("notes.txt"), "no capture").unwrap();
        dir
    }

    fn read(dir: &Path, since: Option<u64>, until: Option<u64>, detail: Detail) -> Result<Profile> {
        let [since, until] = [since, until].map(|time| time.map(|it| it * SECOND));
        load_merged(
            &[dir.into()],
            TimeRange { since, until },
            detail,
            &SearchOptions::default(),
        )
    }

    #[test]
    fn a_range_clips_the_first_and_last_captures_and_keeps_gaps() {
        let dir = dir();
        for detail in [Detail::Totals, Detail::Timeline] {
            let profile = read(dir.path(), Some(107), Some(132), detail).unwrap();
            assert_eq!(as_folded(&profile), "a 3\nb 10\nc 2\n");
            let info = &profile.info;
            assert_eq!((info.started, info.duration), (107, 25 * SECOND));
            assert_eq!(info.recorded_time(0..u64::MAX), 15 * SECOND);
            assert_eq!((info.losses.overrun, info.usage.cpu_ns), (15, 1500));
            assert!(info.notes[0].contains("10 s of that time were not recorded"));
            if detail == Detail::Timeline {
                assert_eq!(profile.samples.last().unwrap().time, 24 * SECOND);
            }
        }
    }

    #[test]
    fn an_empty_range_reports_the_available_range() {
        let error = read(dir().path(), Some(120), Some(130), Detail::Totals).unwrap_err();
        let available = "cover the time from 1970-01-01T00:01:40Z to 1970-01-01T00:02:20Z";
        assert!(error.to_string().ends_with(available), "{error}");
    }

    #[test]
    fn a_damaged_capture_is_skipped_and_reported() {
        let dir = dir();
        fs::write(dir.path().join("x.sysprof"), "").unwrap();
        let profile = read(dir.path(), None, None, Detail::Totals).unwrap();
        assert_eq!(as_folded(&profile), "a 10\nb 10\n");
        assert!(profile.info.incomplete.contains("x.sysprof"));
    }

    #[test]
    fn an_off_cpu_interval_is_clipped_to_the_range() {
        let mut profile = ten_second_profile("wait", 100);
        profile.info.events[0] = EventKind::interval("off-cpu");
        profile.samples.truncate(1);
        profile.samples[0].weight = 9 * SECOND;
        let range = TimeRange {
            since: Some(102 * SECOND),
            until: Some(105 * SECOND),
        };
        let wait = range.clip(profile).samples[0];
        assert_eq!((wait.time, wait.weight), (0, 3 * SECOND));
    }
}
