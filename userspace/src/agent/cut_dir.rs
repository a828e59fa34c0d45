//! The agent's directory of captures, one per interval (a "cut"). It doubles as the push queue.
//!
//! A cut is named by start time and sequence number: `20260504T031000Z-000123.sysprof`. Cuts are
//! ordered by number, since the clock may be set back. A [`Ledger`] file records what has been
//! pushed. Other files are never touched.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, NaiveDateTime};
use nix::time::ClockId;

use super::Log;
use super::ledger::{Ledger, RequestId};
use crate::formats::CAPTURE_EXTENSION;
use crate::sys::output::{Access, Output, is_temp_file};

/// The subdirectory for cuts that the server rejected, or whose push failed repeatedly.
const REFUSED: &str = "refused";
const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";

#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: u64,
    pub age: Duration,
}

#[derive(Clone, Copy)]
pub enum Limit {
    Size,
    Age,
}

#[derive(Clone, Copy)]
struct Entry {
    number: u64,
    /// Start time, in Unix seconds.
    started: i64,
    bytes: u64,
    /// Write time, in seconds since boot, so that a wall-clock step cannot expire every cut.
    written_at: f64,
    is_refused: bool,
}

pub struct CutDir {
    path: PathBuf,
    limits: Limits,
    ledger: Ledger,
    log: Log,
    has_queue: bool,
    /// Sorted by sequence number.
    cuts: VecDeque<Entry>,
    last_number: u64,
    pub bytes: u64,
    /// The number of deleted cuts, indexed by the [`Limit`] that caused the deletion.
    pub removed: [u64; 2],
    /// Like `removed`, but only the cuts that had not been pushed yet.
    pub dropped: [u64; 2],
}

/// The current wall-clock and boot time, used to compute the age of cuts.
#[derive(Clone, Copy)]
pub struct Clocks {
    wall: SystemTime,
    since_boot: f64,
}

impl Clocks {
    #[cfg(test)]
    pub const ZERO: Self = Self {
        wall: SystemTime::UNIX_EPOCH,
        since_boot: 0.0,
    };

    pub fn read() -> Self {
        let since_boot = ClockId::CLOCK_BOOTTIME.now();
        Self {
            wall: SystemTime::now(),
            since_boot: since_boot.map_or(0.0, |time| Duration::from(time).as_secs_f64()),
        }
    }
}

/// Returns whether `path` is an agent's directory, or holds those of several hosts.
pub fn has_cuts(path: &Path) -> bool {
    let now = Clocks::read();
    let mut entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.any(
        |entry| match entry.file_type().is_ok_and(|it| it.is_dir()) {
            true => has_cuts(&entry.path()),
            false => Entry::of(&entry, false, now).is_some(),
        },
    )
}

impl Entry {
    fn name(&self) -> String {
        let time = DateTime::from_timestamp(self.started, 0).unwrap_or_default();
        format!(
            "{}-{:06}.{CAPTURE_EXTENSION}",
            time.format(TIME_FORMAT),
            self.number
        )
    }

    fn of(file: &fs::DirEntry, is_refused: bool, now: Clocks) -> Option<Self> {
        let name = file.file_name().into_string().ok()?;
        let (time, number) = name.split_once('.')?.0.split_once('-')?;
        let time = NaiveDateTime::parse_from_str(time, TIME_FORMAT).ok()?;
        let metadata = file.metadata().ok().filter(|it| it.is_file())?;
        let age = now.wall.duration_since(metadata.modified().ok()?);
        let entry = Self {
            number: number.parse().ok().filter(|&it| it < u64::MAX / 2)?,
            started: time.and_utc().timestamp(),
            bytes: metadata.len(),
            written_at: now.since_boot - age.unwrap_or_default().as_secs_f64(),
            is_refused,
        };
        (entry.name() == name).then_some(entry)
    }
}

impl CutDir {
    pub fn open(
        path: &Path,
        limits: Limits,
        has_queue: bool,
        log: Log,
        now: Clocks,
    ) -> Result<Self> {
        fs::create_dir_all(path)
            .with_context(|| format!("cannot create directory {}", path.display()))?;
        let mut ledger = Ledger::open(path)?;
        if std::mem::replace(&mut ledger.is_running, true) {
            log.warn("the last agent did not end cleanly, so its unfinished capture is lost");
        }
        let mut cuts = Vec::new();
        let files =
            fs::read_dir(path).with_context(|| format!("cannot list {}", path.display()))?;
        for file in files.flatten() {
            if is_temp_file(&file.file_name()) {
                let _ = fs::remove_file(file.path());
            }
            cuts.extend(Entry::of(&file, false, now));
        }
        let refused = fs::read_dir(path.join(REFUSED))
            .into_iter()
            .flatten()
            .flatten();
        cuts.extend(refused.filter_map(|file| Entry::of(&file, true, now)));
        cuts.sort_by_key(|cut| cut.number);
        let dir = Self {
            path: path.into(),
            limits,
            log,
            has_queue,
            last_number: cuts
                .last()
                .map_or(0, |it| it.number)
                .max(ledger.done.last_cut()),
            bytes: cuts.iter().map(|cut| cut.bytes).sum(),
            cuts: cuts.into(),
            ledger,
            removed: [0; 2],
            dropped: [0; 2],
        };
        dir.save_ledger(true);
        Ok(dir)
    }

    fn path_of(&self, cut: &Entry) -> PathBuf {
        let subdir = if cut.is_refused { REFUSED } else { "" };
        self.path.join(subdir).join(cut.name())
    }

    pub fn cuts(&self) -> usize {
        self.cuts.len()
    }

    /// Writes a cut, evicting old ones as needed. `started` is in Unix seconds.
    pub fn add(&mut self, started: u64, capture: &[u8], now: Clocks) -> Result<()> {
        let bytes = capture.len() as u64;
        let fits = bytes <= self.limits.bytes;
        self.evict(if fits { bytes } else { 0 }, now);
        ensure!(
            fits,
            "its {bytes} bytes are more than --max-size: raise that, or lower --every"
        );
        let cut = Entry {
            number: self.last_number + 1,
            started: started as i64,
            bytes,
            written_at: now.since_boot,
            is_refused: false,
        };
        // The user may have deleted or emptied the directory to clear old cuts.
        if self.ledger.is_removed() {
            fs::create_dir_all(&self.path)?;
            let done = self.ledger.done.clone();
            self.ledger = Ledger::open(&self.path)?;
            self.ledger.is_running = true;
            self.ledger.done = done;
            self.save_ledger(true);
            let cuts = std::mem::take(&mut self.cuts).into_iter();
            self.cuts = cuts.filter(|it| self.path_of(it).exists()).collect();
            self.bytes = self.cuts.iter().map(|it| it.bytes).sum();
        }
        let mut output = Output::create(&self.path_of(&cut), Access::Private)?;
        output.write(|out| Ok(out.write_all(capture)?))?;
        output.sync()?;
        output.commit()?;
        self.last_number = cut.number;
        self.bytes += bytes;
        self.cuts.push_back(cut);
        Ok(())
    }

    /// Deletes expired cuts, then the oldest ones until `bytes` more fit.
    fn evict(&mut self, bytes: u64, now: Clocks) {
        let cutoff = now.since_boot - self.limits.age.as_secs_f64();
        while let Some(&cut) = self.cuts.front() {
            let (limit, flag) = if cut.written_at < cutoff {
                (Limit::Age, "--max-age")
            } else if self.bytes + bytes > self.limits.bytes {
                (Limit::Size, "--max-size")
            } else {
                return;
            };
            let path = self.path_of(&cut);
            if let Err(error) = fs::remove_file(&path)
                && error.kind() != io::ErrorKind::NotFound
            {
                self.log
                    .warn(&format!("cannot remove {}: {error}", path.display()));
            }
            self.cuts.pop_front();
            self.bytes -= cut.bytes;
            self.removed[limit as usize] += 1;
            if self.is_queued(&cut) {
                self.dropped[limit as usize] += 1;
                let name = cut.name();
                self.log
                    .warn(&format!("{flag} dropped {name} before it was pushed"));
            }
        }
    }

    fn is_queued(&self, cut: &Entry) -> bool {
        self.has_queue && !self.ledger.done.contains_cut(cut.number)
    }

    fn queued(&self) -> impl Iterator<Item = &Entry> {
        let first = if self.has_queue {
            (self.cuts).partition_point(|cut| cut.number <= self.ledger.done.watermark())
        } else {
            self.cuts.len()
        };
        self.cuts.range(first..).filter(|cut| self.is_queued(cut))
    }

    /// Returns the number and total size of the queued cuts.
    pub fn queue_size(&self) -> (u64, u64) {
        (self.queued()).fold((0, 0), |(cuts, bytes), cut| (cuts + 1, bytes + cut.bytes))
    }

    pub fn queue(&self) -> impl Iterator<Item = u64> {
        self.queued().map(|cut| cut.number)
    }

    fn index_of(&self, number: u64) -> Option<usize> {
        self.cuts
            .binary_search_by_key(&number, |cut| cut.number)
            .ok()
    }

    /// Returns the cut's path, or `None` if it was evicted.
    pub fn file(&self, number: u64) -> Option<PathBuf> {
        Some(self.path_of(&self.cuts[self.index_of(number)?]))
    }

    pub fn is_done(&self, request: RequestId) -> bool {
        self.ledger.done.contains(request)
    }

    pub fn finish_request(&mut self, request: RequestId) {
        let part = request.part + 1;
        (self.ledger.done).insert(request..RequestId { part, ..request });
        self.save_ledger(false);
    }

    pub fn finish_cut(&mut self, number: u64) {
        let range = RequestId::first_of(number)..RequestId::first_of(number + 1);
        self.ledger.done.insert(range);
        // Also mark evicted cuts as done, or they would leave permanent gaps in the ledger.
        let oldest = self.queue().next().unwrap_or(self.last_number + 1);
        (self.ledger.done).insert(RequestId::default()..RequestId::first_of(oldest));
        self.save_ledger(true);
    }

    pub fn is_refused(&self, number: u64) -> bool {
        (self.index_of(number)).is_some_and(|index| self.cuts[index].is_refused)
    }

    /// Moves a cut that cannot be fully pushed to `refused/`. It stays readable, has the same
    /// retention, and remains queued until [`Self::finish_cut`].
    pub fn move_to_refused(&mut self, number: u64) {
        let Some(index) = self.index_of(number) else {
            return;
        };
        let cut = self.cuts[index];
        let refused = Entry {
            is_refused: true,
            ..cut
        };
        let moved = fs::create_dir_all(self.path.join(REFUSED))
            .and_then(|()| fs::rename(self.path_of(&cut), self.path_of(&refused)));
        match moved {
            Ok(()) => self.cuts[index] = refused,
            Err(error) => self.log.warn(&format!(
                "cannot move {} to {REFUSED}/: {error}",
                cut.name()
            )),
        }
    }

    pub fn close(&mut self) {
        self.ledger.is_running = false;
        self.save_ledger(true);
    }

    fn save_ledger(&self, sync: bool) {
        if let Err(error) = self.ledger.save(sync) {
            let dir = self.path.display();
            self.log
                .warn(&format!("cannot save the agent's state in {dir}: {error}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    fn open(path: &Path) -> Result<CutDir> {
        open_at(path, Clocks::ZERO)
    }

    fn open_at(path: &Path, now: Clocks) -> Result<CutDir> {
        let limits = Limits {
            bytes: 30,
            age: DAY,
        };
        CutDir::open(path, limits, true, Log { is_quiet: true }, now)
    }

    fn names(path: &Path) -> Vec<String> {
        let names = path.read_dir().unwrap().map(|it| it.unwrap().file_name());
        let mut names: Vec<_> = names.map(|it| it.into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn eviction_is_in_write_order_and_ignores_other_files() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path();
        for name in ["mine.sysprof", ".sysprof-rs.headers", ".sysprof-rs-draft-x"] {
            fs::write(path.join(name), [0; 100]).unwrap();
        }
        let mut dir = open(path).unwrap();
        for started in [3600, 0, 60] {
            dir.add(started, &[0; 10], Clocks::ZERO).unwrap();
        }
        drop(dir);
        let mut dir = open(path).unwrap();
        dir.add(120, &[0; 10], Clocks::ZERO).unwrap();
        assert!(dir.add(180, &[0; 31], Clocks::ZERO).is_err());
        let kept = [
            ".agent",
            ".sysprof-rs.headers",
            "19700101T000000Z-000002.sysprof",
            "19700101T000100Z-000003.sysprof",
            "19700101T000200Z-000004.sysprof",
            "mine.sysprof",
        ];
        assert_eq!(names(path), kept);
        assert_eq!((dir.removed, dir.dropped), ([1, 0], [1, 0]));
    }

    #[test]
    fn the_queue_and_numbering_survive_restart_and_eviction() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path();
        let mut dir = open(path).unwrap();
        (0..3).for_each(|_| dir.add(0, &[0; 10], Clocks::ZERO).unwrap());
        dir.finish_cut(1);
        dir.move_to_refused(2);
        dir.finish_cut(2);
        assert!(open(path).is_err_and(|it| it.to_string().contains("another agent")));
        drop(dir);
        let mut dir = open(path).unwrap();
        assert_eq!((dir.bytes, dir.queue_size()), (30, (1, 10)));
        dir.finish_cut(3);
        dir.evict(30, Clocks::ZERO);
        assert_eq!((names(&path.join(REFUSED)).len(), dir.dropped), (0, [0, 0]));
        drop(dir);
        let mut dir = open(path).unwrap();
        dir.add(0, &[0], Clocks::ZERO).unwrap();
        assert_eq!(dir.queue().next(), Some(4));
    }

    #[test]
    fn out_of_order_progress_survives_a_restart() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path();
        let mut dir = open(path).unwrap();
        (0..4).for_each(|_| dir.add(0, &[0], Clocks::ZERO).unwrap());
        for (cut, part) in [(1, 0), (1, 2), (3, 1)] {
            dir.finish_request(RequestId { cut, part });
        }
        [2, 4].into_iter().for_each(|cut| dir.finish_cut(cut));
        drop(dir);
        fs::remove_file(path.join("19700101T000000Z-000004.sysprof")).unwrap();
        let mut dir = open(path).unwrap();
        dir.add(0, &[0], Clocks::ZERO).unwrap();
        assert!(dir.queue().eq([1, 3, 5]));
        let done = |cut| [0, 1, 2].map(|part| dir.is_done(RequestId { cut, part }));
        assert_eq!(
            [done(1), done(3)],
            [[true, false, true], [false, true, false]]
        );
        [5, 3, 1].into_iter().for_each(|cut| dir.finish_cut(cut));
        let ledger = fs::read_to_string(path.join(".agent")).unwrap();
        assert_eq!(ledger, "running 00000000000000000005\n");
    }

    #[test]
    fn expiry_ignores_wall_clock_steps() {
        let at = |wall_days: u32, since_boot| Clocks {
            wall: SystemTime::UNIX_EPOCH + wall_days * DAY,
            since_boot,
        };
        let scratch = tempfile::tempdir().unwrap();
        for (number, day) in [(1, 8), (2, 9)] {
            let name = format!("19700101T000000Z-00000{number}.sysprof");
            let file = fs::File::create(scratch.path().join(name)).unwrap();
            file.set_modified(at(day, 0.0).wall).unwrap();
        }
        let mut dir = open_at(scratch.path(), at(10, 0.0)).unwrap();
        for (now, removed) in [(at(10, 0.0), 1), (at(99, 0.0), 1), (at(99, 1.0), 2)] {
            dir.add(0, &[0], now).unwrap();
            assert_eq!(dir.removed, [0, removed]);
        }
        assert!(dir.queue().eq([3, 4, 5]));
    }

    #[test]
    fn a_deleted_directory_is_recreated() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("cuts");
        let mut dir = open(&path).unwrap();
        dir.add(0, &[0], Clocks::ZERO).unwrap();
        fs::remove_dir_all(&path).unwrap();
        dir.add(0, &[0], Clocks::ZERO).unwrap();
        assert_eq!(names(&path), [".agent", "19700101T000000Z-000002.sysprof"]);
        fs::remove_dir_all(&path).unwrap();
        fs::create_dir(&path).unwrap();
        dir.add(0, &[0], Clocks::ZERO).unwrap();
        assert!(open(&path).is_err_and(|it| it.to_string().contains("another agent")));
        assert_eq!(dir.cuts(), 1);
    }
}
