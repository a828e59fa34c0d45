//! Feeds the records of a `perf.data` to the pipeline in timestamp order.
//!
//! In each round, perf drains every CPU's ring in turn, then writes `PERF_RECORD_FINISHED_ROUND`.
//! All records up to the latest timestamp of one round have been written by the end of the next.

use anyhow::{Context, Result, ensure};
use bytes::Buf;

use super::header::{Attribute, Header};
use super::local_files::LocalFiles;
use super::records::Record;
use crate::code::cache::IdleLimit;
use crate::code::symbols::{SymbolizeMode, Symbolizer};
use crate::formats::fields::words;
use crate::formats::import::{DAMAGED_SAMPLES, ImportOptions, note_missing_build_ids};
use crate::formats::limits::{Budget, Resource};
use crate::formats::symbolic::NO_CALL_STACKS;
use crate::pipeline::Pipeline;
use crate::pipeline::event::{Batch, Cause, EventData};
use crate::pipeline::perf_record::{RecordLayout, SideBandRecord, TimedRecord};
use crate::profile::{Detail, File, FileKind, Info, KERNEL, Losses, Name, Profile, Totals};
use crate::sys::perf::abi;

const CALLCHAIN_DEFERRED: u32 = 22;
const USER_TYPE_START: u32 = 64;
const HEADER_ATTR: u32 = 64;
const HEADER_BUILD_ID: u32 = 67;
const FINISHED_ROUND: u32 = 68;
const HEADER_FEATURE: u32 = 80;
/// Flag on a `LOST_SAMPLES` record for samples that a BPF filter dropped on purpose.
const MISC_LOST_SAMPLES_BPF: u16 = 1 << 15;

/// In `branch_sample_type`, for `--call-graph lbr`.
const BRANCH_CALL_STACK: u64 = 1 << 11;

/// Queue limit, for old files without rounds. When it is exceeded, the older half is flushed.
const MAX_QUEUED_BYTES: usize = 256 << 20;
/// Limit on files that stay open after their last mapping is removed.
const IDLE_LIMIT: IdleLimit = IdleLimit {
    files: 256,
    nanoseconds: u64::MAX,
};

pub struct Replay {
    header: Header,
    budget: Budget,
    files: LocalFiles,
    /// Created at the end of the first round, when a pipe-mode file's attributes are known.
    pipeline: Option<Pipeline>,
    symbolizer: Symbolizer,
    totals: Option<Totals>,
    queued: Batch,
    scratch: Batch,
    /// The current record, including its header.
    words: Vec<u64>,
    /// Latest timestamp so far. `round_end` is its value at the end of the previous round.
    latest: u64,
    round_end: u64,
    /// Timestamps of the first and last samples.
    time_span: Option<(u64, u64)>,
    losses: Losses,
    /// Total of the `LOST_SAMPLES` records. The `LOST` records are counted in `losses`.
    lost_samples: u64,
}

impl Replay {
    pub fn new(header: Header, import: &ImportOptions) -> Self {
        crate::sys::inherited::raise_file_limit();
        let mut queued = Batch::default();
        queued.push(0, 0, 0, EventData::Comm(Name::new("swapper")));
        Self {
            header,
            budget: import.budget.clone(),
            files: LocalFiles::new(import),
            pipeline: None,
            symbolizer: Symbolizer::new(import.search.clone()),
            totals: (import.detail == Detail::Totals).then(Totals::default),
            queued,
            scratch: Batch::default(),
            words: Vec::new(),
            latest: 0,
            round_end: 0,
            time_span: None,
            losses: Losses::default(),
            lost_samples: 0,
        }
    }

    pub fn process(&mut self, record: Record) -> Result<()> {
        let (kind, misc, mut body) = (record.kind, record.misc, record.body);
        match kind {
            CALLCHAIN_DEFERRED => self.header.info.note(
                "Deferred call chains are not read, so stacks lack their user frames: give the \
                 output of `perf script` instead.",
            ),
            ..USER_TYPE_START => {
                self.budget.spend(Resource::Records, 1)?;
                self.words.clear();
                self.words.push(u64::from(kind) | u64::from(misc) << 32);
                self.words.extend(words(body));
                if self.decode(kind, misc).is_none() && kind == abi::PERF_RECORD_SAMPLE {
                    self.header.info.note(DAMAGED_SAMPLES);
                }
                if self.queued.bytes() > MAX_QUEUED_BYTES {
                    let events = &mut self.queued.events;
                    events.sort_by_key(|event| event.time);
                    let middle = events[events.len() / 2].time;
                    self.feed(middle)?;
                }
            }
            FINISHED_ROUND => {
                let until = std::mem::replace(&mut self.round_end, self.latest);
                self.feed(until)?;
            }
            HEADER_ATTR => {
                let size = words(body).next().map(|it| it >> 32);
                let parts = size.and_then(|size| body.split_at_checked(size as usize));
                let (attribute, ids) = parts.context("one of its events is damaged")?;
                self.header.add_attribute(attribute, ids)?;
            }
            HEADER_FEATURE => self
                .header
                .add_feature(body.try_get_u64_le().unwrap_or(0), body)?,
            HEADER_BUILD_ID => drop(self.header.add_build_id(misc, body)),
            _ => {}
        }
        Ok(())
    }

    /// Returns the current record's attribute, by its id, which all attributes put at one position.
    fn attribute(&self, is_sample: bool) -> Option<&Attribute> {
        let first = self.header.attributes.first()?;
        let count =
            |fields: u32| (first.layout.sample_type & u64::from(fields)).count_ones() as usize;
        let before = abi::PERF_SAMPLE_IP
            | abi::PERF_SAMPLE_TID
            | abi::PERF_SAMPLE_TIME
            | abi::PERF_SAMPLE_ADDR;
        let after = abi::PERF_SAMPLE_STREAM_ID | abi::PERF_SAMPLE_CPU;
        let (from_start, from_end) = match count(abi::PERF_SAMPLE_IDENTIFIER) {
            _ if self.header.attributes.len() == 1 => return Some(first),
            0 if count(abi::PERF_SAMPLE_ID) == 0 => return Some(first),
            0 => (count(before), count(after)),
            _ => (0, 0),
        };
        let id = match is_sample {
            true => self.words.get(1 + from_start),
            false => self.words.iter().nth_back(from_end),
        };
        // Records that perf synthesises for existing processes have no id.
        let index = id.and_then(|id| self.header.ids.get(id));
        Some(index.map_or(first, |&index| &self.header.attributes[index]))
    }

    fn decode(&mut self, kind: u32, misc: u16) -> Option<()> {
        if kind == abi::PERF_RECORD_LOST_SAMPLES && misc & MISC_LOST_SAMPLES_BPF == 0 {
            self.lost_samples = self.lost_samples.saturating_add(*self.words.get(1)?);
        }
        let attribute = self.attribute(kind == abi::PERF_RECORD_SAMPLE)?;
        if kind == abi::PERF_RECORD_SAMPLE {
            let (sample, event) = (attribute.layout.sample(&self.words)?, attribute.event?);
            let cause = Cause::Count(attribute.weight(sample.period));
            sample.add_to(&mut self.queued, event, cause);
            let (first, last) = self.time_span.unwrap_or((u64::MAX, 0));
            self.time_span = Some((first.min(sample.time), last.max(sample.time)));
            self.latest = self.latest.max(sample.time);
            return Some(());
        }
        let TimedRecord {
            time,
            pid,
            tid,
            side_band,
        } = match attribute.has_sample_id_all() {
            true => attribute.layout.side_band(&self.words)?,
            false => TimedRecord {
                time: self.latest,
                ..RecordLayout::default().side_band(&self.words)?
            },
        };
        self.latest = self.latest.max(time);
        match side_band {
            SideBandRecord::Map(mmap) => {
                let mapping = self.files.mapping(pid, mmap, &self.header)?;
                self.queued.push(time, pid, tid, EventData::Map(mapping));
            }
            SideBandRecord::Change(data) => self.queued.push(time, pid, tid, data),
            SideBandRecord::Lost(count) => {
                self.losses.overrun = self.losses.overrun.saturating_add(count)
            }
            SideBandRecord::Throttled => self.losses.throttles += 1,
        }
        Some(())
    }

    /// Feeds events up to timestamp `until` to the pipeline, and keeps later ones queued.
    fn feed(&mut self, until: u64) -> Result<()> {
        let (due, later) = (&mut self.queued, &mut self.scratch);
        due.move_events_after(until, later);
        let pipeline = self.pipeline.get_or_insert_with(|| {
            let kernel = File::new(FileKind::KERNEL, KERNEL);
            Pipeline::new(Info::default(), 0, kernel)
        });
        pipeline.feed(due);
        pipeline.housekeep(IDLE_LIMIT, until.min(self.latest), &self.symbolizer);
        due.clear();
        std::mem::swap(due, later);

        let needs_timestamps = pipeline.needs_timestamps();
        let profile = pipeline.profile();
        if let Some(totals) = self.totals.as_mut().filter(|_| !needs_timestamps) {
            profile
                .samples
                .drain(..)
                .for_each(|sample| totals.add(&sample));
        }
        self.budget.check_tables(profile)
    }

    pub fn finish(mut self) -> Result<Profile> {
        let (events, indices) = self.header.events();
        ensure!(
            !events.is_empty(),
            "it lists no event that could be sampled"
        );
        self.feed(u64::MAX)?;
        if self.time_span.is_some() && !self.header.has_callchains() {
            self.header.info.unwind = Name::new("none");
            self.header.info.note(NO_CALL_STACKS);
        }
        if self.time_span.is_some() && !self.files.has_build_ids {
            note_missing_build_ids(&mut self.header.info);
        }
        let is_lbr = |it: &Attribute| it.layout.branch_sample_type & BRANCH_CALL_STACK != 0;
        if self.header.attributes.iter().any(is_lbr) {
            self.header
                .info
                .note("Stacks from LBR are not read: give the output of `perf script` instead.");
        }
        if self.header.has_group_counts() {
            self.header.info.note("Only the leader of a group sampled with :S is read: record without :S to see the others.");
        }
        // Since 6.1, perf appends loss totals that repeat the `LOST` records. Don't count both.
        self.losses.overrun = match self.header.has_format_lost() {
            true => self.losses.overrun.max(self.lost_samples),
            false => self.losses.overrun.saturating_add(self.lost_samples),
        };
        let (first, last) = self
            .time_span
            .map_or((0, 0), |(first, last)| (first / 1000, last / 1000));
        let mut pipeline = self.pipeline.context("it holds no records")?;
        let profile = pipeline.profile();
        let earlier_notes = std::mem::take(&mut profile.info.notes);
        profile.info = Info {
            backend: Name::new("perf.data"),
            events,
            duration: if last == 0 { 0 } else { last - first + 1 },
            losses: self.losses,
            ..self.header.info.clone()
        };
        let stack_sizes = self.header.attributes.iter().map(|it| it.stack_bytes);
        profile.info.setup.stack_bytes = stack_sizes.max().unwrap_or(0);
        profile.info.notes.extend(earlier_notes);
        profile.rebase_times(first);
        if let Some(totals) = self.totals {
            totals.prepend_to(&mut profile.samples);
        }
        for sample in &mut profile.samples {
            sample.event = indices[usize::from(sample.event)];
        }
        self.files.relocate_kernel(&self.header, profile);
        let profile = std::mem::take(profile);
        let end = (first + profile.info.duration).saturating_mul(1000);
        Ok(self.symbolizer.symbolize(
            pipeline.prepare_symbolization(profile, end),
            SymbolizeMode::Final,
        ))
    }
}
