//! Parses the `perf.data` header: event attributes, and feature sections with the metadata.
//!
//! Byte offsets: magic at 0, header size at 8, size of an attribute at 16, attributes section at
//! 24, data section at 40, feature bits at 72.
//!
//! A section is an (offset, size) pair. After the data comes a table with one section for each
//! feature bit that is set. Pipe mode has no sections: attributes and features arrive as records.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use bytes::Buf;
use rustc_hash::FxHashMap;

use super::events::{SOFTWARE, default_name, merge_hybrid};
use crate::arch::Machine;
use crate::formats::fields::{c_string, words};
use crate::pipeline::perf_record::RecordLayout;
use crate::profile::{EventKind, Info, Name, Unit};
use crate::sys::perf::abi;

/// A sample's event index is stored in one byte.
const MAX_EVENTS: usize = 256;
/// Size limit for each feature section, and for all event ids together.
const MAX_SECTION_BYTES: u64 = 64 << 20;
const HEADER_BYTES: u64 = 104;

// Feature bits: perf's `HEADER_*`.
const BUILD_ID: u64 = 2;
const HOSTNAME: u64 = 3;
const OSRELEASE: u64 = 4;
const ARCH: u64 = 6;
const NRCPUS: u64 = 7;
const CMDLINE: u64 = 11;
const EVENT_DESC: u64 = 12;
const STAT: u64 = 19;
const DIR_FORMAT: u64 = 24;
const CLOCK_DATA: u64 = 29;

const DUMMY: u64 = 9;
const FLAG_FREQUENCY: u64 = 1 << 10;
const FLAG_SAMPLE_ID_ALL: u64 = 1 << 18;
const FLAG_USE_CLOCKID: u64 = 1 << 25;
const MISC_BUILD_ID_SIZE: u16 = 1 << 15;
/// The default of `kernel.perf_event_max_stack`.
const DEFAULT_MAX_STACK: usize = 127;

/// The `perf_event_attr` fields that identify an event and determine its record layout.
#[derive(Clone)]
pub struct Attribute {
    kind: u32,
    config: u64,
    period_or_freq: u64,
    flags: u64,
    clock_id: i32,
    pub stack_bytes: u32,
    pub layout: RecordLayout,
    name: Option<Name>,
    /// Event index before hybrid events are merged; `None` for a dummy (side-band only) event.
    pub event: Option<u8>,
}

impl Attribute {
    /// Parses an attr. Older versions are shorter, and their missing fields read as zero.
    fn parse(bytes: &[u8]) -> Self {
        let u64_at = |at: usize| bytes.get(at..).and_then(|it| words(it).next()).unwrap_or(0);
        Self {
            kind: u64_at(0) as u32,
            config: u64_at(8),
            period_or_freq: u64_at(16),
            flags: u64_at(40),
            stack_bytes: u64_at(88) as u32,
            clock_id: (u64_at(88) >> 32) as i32,
            layout: RecordLayout {
                machine: Machine::default(),
                sample_type: u64_at(24),
                read_format: u64_at(32),
                branch_sample_type: u64_at(72),
                user_registers: u64_at(80),
                max_frames: match (u64_at(104) >> 32) as u16 {
                    0 => DEFAULT_MAX_STACK,
                    max => max.into(),
                },
                // The two bits of `precise_ip`.
                is_precise: u64_at(40) >> 15 & 3 != 0,
                // Ignore `attr.build_id`: `perf inject` adds build ids without setting it.
                no_build_ids: false,
            },
            name: None,
            event: None,
        }
    }

    /// Returns whether non-sample records end in a `sample_id` (tid, timestamp, id).
    pub fn has_sample_id_all(&self) -> bool {
        self.flags & FLAG_SAMPLE_ID_ALL != 0
    }

    /// Returns whether this is `cpu-clock` or `task-clock`, whose samples all have equal weight.
    fn is_clock(&self) -> bool {
        self.kind == SOFTWARE && self.config <= 1
    }

    /// Returns a sample's weight, given its `PERF_SAMPLE_PERIOD` value.
    pub fn weight(&self, period: Option<u64>) -> u64 {
        match self.flags & FLAG_FREQUENCY {
            _ if self.is_clock() => 1,
            0 => period.unwrap_or(self.period_or_freq.max(1)),
            _ => period.unwrap_or(1),
        }
    }

    /// Identifies the PMU: by the upper half of `config` for generic events, otherwise by type.
    fn pmu(&self) -> u64 {
        self.config & !0xffff_ffff | u64::from(self.kind)
    }

    fn event_kind(&self) -> EventKind {
        let default_name = || Name::new(default_name(self.kind, self.config));
        let period = match self.flags & FLAG_FREQUENCY {
            0 => self.period_or_freq,
            _ => 1_000_000_000 / self.period_or_freq.max(1),
        };
        let name = self.name.clone().unwrap_or_else(default_name);
        if self.is_clock() {
            EventKind::count(&name, Unit::Samples, Some(period))
        } else {
            EventKind::count(&name, Unit::Events, None)
        }
    }
}

#[derive(Default)]
pub struct Header {
    pub attributes: Vec<Attribute>,
    /// Index into `attributes`, by sample id.
    pub ids: FxHashMap<u64, usize>,
    /// Build ids by path.
    pub build_ids: FxHashMap<Vec<u8>, Vec<u8>>,
    /// The recording's metadata, except for `events`.
    pub info: Info,
}

fn section(fields: &mut &[u8]) -> Option<Range<u64>> {
    let start = fields.try_get_u64_le().ok()?;
    Some(start..start.checked_add(fields.try_get_u64_le().ok()?)?)
}

fn read_section(file: &File, range: Range<u64>) -> Option<Vec<u8>> {
    let size = range.end - range.start;
    let fits = size <= MAX_SECTION_BYTES && range.end <= file.metadata().ok()?.len();
    let mut bytes = fits.then(|| vec![0; size as usize])?;
    file.read_exact_at(&mut bytes, range.start).ok()?;
    Some(bytes)
}

/// Reads a `perf_header_string`: a length, then NUL-padded text.
fn string<'a>(fields: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = fields.try_get_u32_le().ok()?;
    Some(c_string(&mut fields.split_off(..length as usize)?))
}

impl Header {
    /// Reads the header and features. Also returns the data range, empty if perf did not finish.
    pub fn read(file: &File) -> Result<(Self, Range<u64>)> {
        let bytes = read_section(file, 0..HEADER_BYTES).context("its header is truncated")?;
        let mut fields = &bytes[16..];
        let mut parse = || {
            Some((
                fields.try_get_u64_le().ok()?,
                section(&mut fields)?,
                section(&mut fields)?,
            ))
        };
        let (entry_bytes, attributes, data) = parse().context("its header is damaged")?;

        let mut header = Self::default();
        let table = read_section(file, attributes).filter(|_| entry_bytes > 16);
        for entry in table
            .context("its list of events is damaged")?
            .chunks_exact(entry_bytes as usize)
        {
            let (attribute, mut ids) = entry.split_at(entry.len() - 16);
            let ids = section(&mut ids).and_then(|ids| read_section(file, ids));
            header.add_attribute(attribute, &ids.context("its list of events is damaged")?)?;
        }
        let bits = words(&bytes[72..]).next().filter(|_| !data.is_empty());
        let features = (0..64).filter(|feature| bits.unwrap_or(0) >> feature & 1 == 1);
        for (index, feature) in (0u64..).zip(features) {
            let at = data.end.saturating_add(16 * index);
            let entry = read_section(file, at..at.saturating_add(16)).unwrap_or_default();
            let body = section(&mut &entry[..]).and_then(|body| read_section(file, body));
            header.add_feature(feature, &body.unwrap_or_default())?;
        }
        Ok((header, data))
    }

    pub fn add_attribute(&mut self, bytes: &[u8], ids: &[u8]) -> Result<()> {
        ensure!(
            self.attributes.len() < MAX_EVENTS,
            "it has more than the limit of {MAX_EVENTS} events"
        );
        ensure!(
            (self.ids.len() * 8 + ids.len()) as u64 <= MAX_SECTION_BYTES,
            "its events have too many ids"
        );
        let mut attribute = Attribute::parse(bytes);
        let sampled = self.attributes.iter().filter(|other| other.event.is_some());
        let is_dummy = (attribute.kind, attribute.config) == (SOFTWARE, DUMMY);
        attribute.event = (!is_dummy).then_some(sampled.count() as u8);
        let index = self.attributes.len();
        self.ids.extend(words(ids).map(|id| (id, index)));
        self.attributes.push(attribute);
        Ok(())
    }

    pub fn add_feature(&mut self, feature: u64, body: &[u8]) -> Result<()> {
        ensure!(
            feature != STAT,
            "it holds the counts of `perf stat record`, not samples"
        );
        ensure!(
            feature != DIR_FORMAT,
            "`perf record --threads` spread it over several files: record without that option"
        );
        // Ignore a damaged feature: only its metadata is lost.
        self.parse_feature(feature, &mut &*body);
        // Register numbers depend on the architecture.
        if let Some(machine) = Machine::of_kernel(&self.info.machine) {
            (self.attributes.iter_mut()).for_each(|it| it.layout.machine = machine);
        } else if !self.info.machine.is_empty() && self.has_stack_copies() {
            let unwinding = u64::from(abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER);
            (self.attributes.iter_mut()).for_each(|it| it.layout.sample_type &= !unwinding);
            self.info.notes.push(Name::new(
                "Its stack copies are not unwound: only x86 and arm64 are supported.",
            ));
        }
        Ok(())
    }

    /// Returns whether timestamps use `CLOCK_MONOTONIC`, as with `perf record -k mono`.
    pub fn is_monotonic(&self) -> bool {
        (self.attributes.first()).is_some_and(|it| {
            it.flags & FLAG_USE_CLOCKID != 0 && it.clock_id == libc::CLOCK_MONOTONIC
        })
    }

    fn parse_feature(&mut self, feature: u64, fields: &mut &[u8]) -> Option<()> {
        match feature {
            HOSTNAME => self.info.host = Name::new(string(fields)?),
            OSRELEASE => self.info.kernel = Name::new(string(fields)?),
            ARCH => self.info.machine = Name::new(string(fields)?),
            NRCPUS => self.info.cpus = fields.get(4..)?.try_get_u32_le().ok()?,
            CLOCK_DATA => {
                self.info.started = fields.get(8..)?.try_get_u64_le().ok()? / 1_000_000_000
            }
            CMDLINE => {
                let argv: Option<Vec<_>> = (0..fields.try_get_u32_le().ok()?)
                    .map(|_| string(fields))
                    .collect();
                // Skip perf's own path.
                let arguments = argv?.get(1..)?.join(&b' ');
                self.info.target = Name::new([b"perf ", &arguments[..]].concat());
            }
            BUILD_ID => loop {
                let mut header = fields.split_off(..8)?.get(4..)?;
                let (misc, size) = (header.get_u16_le(), header.get_u16_le());
                self.add_build_id(misc, fields.split_off(..size.checked_sub(8)?.into())?);
            },
            EVENT_DESC => {
                let (count, attribute_bytes) =
                    (fields.try_get_u32_le().ok()?, fields.try_get_u32_le().ok()?);
                for index in 0..count as usize {
                    fields.split_off(..attribute_bytes as usize)?;
                    let ids = fields.try_get_u32_le().ok()?;
                    self.attributes.get_mut(index)?.name = Some(Name::new(string(fields)?));
                    fields.split_off(..(ids as usize).checked_mul(8)?)?;
                }
            }
            _ => {}
        }
        Some(())
    }

    /// Parses the body of a build-id record: a pid, 24 bytes for the id, and a path.
    pub fn add_build_id(&mut self, misc: u16, mut body: &[u8]) -> Option<()> {
        let id = &body.split_off(..28)?[4..];
        let length = if misc & MISC_BUILD_ID_SIZE != 0 {
            id[20].min(20)
        } else {
            20
        };
        self.build_ids
            .insert(c_string(&mut body).into(), id[..length.into()].into());
        Some(())
    }

    fn samples_have(&self, field: u32) -> bool {
        (self.attributes.iter()).any(|it| it.layout.sample_type & u64::from(field) != 0)
    }

    pub fn has_callchains(&self) -> bool {
        self.samples_have(abi::PERF_SAMPLE_CALLCHAIN)
    }

    /// Returns whether the group leader's samples carry the counts of its whole group.
    pub fn has_group_counts(&self) -> bool {
        self.samples_have(abi::PERF_SAMPLE_READ) && self.events().0.len() > 1
    }

    pub fn has_stack_copies(&self) -> bool {
        self.samples_have(abi::PERF_SAMPLE_STACK_USER)
    }

    /// Returns whether `PERF_FORMAT_LOST` is set, which lets perf read the kernel's loss totals.
    pub fn has_format_lost(&self) -> bool {
        (self.attributes.iter())
            .any(|it| it.layout.read_format & u64::from(abi::PERF_FORMAT_LOST) != 0)
    }

    /// Returns the profile's events, and the index among them of each [`Attribute::event`].
    pub fn events(&self) -> (Vec<EventKind>, Vec<u8>) {
        let sampled = self.attributes.iter().filter(|it| it.event.is_some());
        let events: Vec<_> = sampled.clone().map(Attribute::event_kind).collect();
        let pmus: Vec<_> = sampled.map(Attribute::pmu).collect();
        merge_hybrid(&events, &pmus)
    }
}
