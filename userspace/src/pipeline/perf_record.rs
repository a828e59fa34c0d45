//! Decodes `PERF_RECORD_*` records from a perf ring or a `perf.data` file. A record is passed as
//! 64-bit words, including its header. The results go into a `Batch`, as `EventData` records.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::arch::{Machine, Registers};
use crate::pipeline::event::{Batch, Cause, EventData, GUEST_FRAME, RawSample};
use crate::profile::Name;
use crate::sys::perf::{Header, abi};

const AFTER_TIME_IN_TRAILER: u32 = abi::PERF_SAMPLE_ID
    | abi::PERF_SAMPLE_STREAM_ID
    | abi::PERF_SAMPLE_CPU
    | abi::PERF_SAMPLE_IDENTIFIER;

/// The `perf_event_attr` settings that determine the layout of records.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecordLayout {
    pub sample_type: u64,
    pub read_format: u64,
    pub branch_sample_type: u64,
    pub user_registers: u64,
    /// The kernel's architecture, which defines the bits of `user_registers`.
    pub machine: Machine,
    /// The kernel's limit on callchain length.
    pub max_frames: usize,
    pub is_precise: bool,
    /// True if `attr.build_id` is known to be 0, so `MMAP2` records hold inodes. Then
    /// `PERF_RECORD_MISC_MMAP_BUILD_ID` is ignored: many kernels since 5.12 leak that flag from one
    /// perf event to the following ones, even those of another perf instance.
    pub no_build_ids: bool,
}

#[derive(Default)]
pub struct PerfSample<'a> {
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub cpu: u16,
    pub period: Option<u64>,
    pub data_address: u64,
    pub in_kernel: bool,
    in_guest: bool,
    /// Whether `ip` is the exact instruction that caused the event. The callchain starts at the
    /// later instruction that was interrupted (skid).
    is_precise: bool,
    ip: u64,
    chain: &'a [u64],
    max_frames: usize,
    /// `PERF_SAMPLE_RAW`: a 32-bit size, then the tracepoint's record.
    raw: &'a [u64],
    registers: Option<Registers>,
    other_registers: &'a [u64],
    stack: &'a [u64],
    /// `dyn_size < size`: the copy reached either the stack's top or a non-present page, so this
    /// alone does not show whether frames are missing.
    stack_copy_ended_early: bool,
}

/// A mapping, from `PERF_RECORD_MMAP`, `PERF_RECORD_MMAP2` or `/proc/PID/maps`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MapEntry {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub is_code: bool,
    /// Major and minor.
    pub device: (u32, u32),
    pub inode: u64,
    /// Set instead of `device` and `inode` if the perf event requested build IDs.
    pub build_id: Vec<u8>,
    pub path: Vec<u8>,
}

impl MapEntry {
    /// Returns the path of the mapping's file, or `None` for anonymous or SysV shared memory.
    pub fn file_path(&self) -> Option<&Path> {
        let path = self.path.strip_suffix(b" (deleted)").unwrap_or(&self.path);
        let is_memory = !path.starts_with(b"/")
            || [&b"//anon"[..], b"/dev/zero", b"/anon_hugepage"].contains(&path)
            || path.starts_with(b"/SYSV");
        (!is_memory).then(|| Path::new(OsStr::from_bytes(path)))
    }
}

pub enum SideBandRecord {
    Map(MapEntry),
    /// A task's comm change, exec, fork, exit or context switch.
    Change(EventData),
    /// Number of records dropped because the ring was full.
    Lost(u64),
    Throttled,
}

pub struct TimedRecord {
    pub time: u64,
    pub pid: u32,
    pub tid: u32,
    pub side_band: SideBandRecord,
}

#[inline]
fn split_u32s(word: u64) -> (u32, u32) {
    let [a, b, c, d, e, f, g, h] = word.to_ne_bytes();
    (
        u32::from_ne_bytes([a, b, c, d]),
        u32::from_ne_bytes([e, f, g, h]),
    )
}

fn bytes(words: &[u64]) -> impl Iterator<Item = u8> {
    words.iter().flat_map(|word| word.to_ne_bytes())
}

fn c_string(words: &[u64]) -> Vec<u8> {
    bytes(words).take_while(|&byte| byte != 0).collect()
}

struct Fields<'a>(&'a [u64]);

impl<'a> Fields<'a> {
    #[inline]
    fn word(&mut self) -> Option<u64> {
        self.0.split_off_first().copied()
    }

    /// Reads an optional word, or returns 0 if it is not present.
    #[inline]
    fn word_if(&mut self, is_present: bool) -> Option<u64> {
        if is_present { self.word() } else { Some(0) }
    }

    #[inline]
    fn words(&mut self, count: u64) -> Option<&'a [u64]> {
        self.0.split_off(..usize::try_from(count).ok()?)
    }
}

impl RecordLayout {
    #[inline]
    fn has(&self, field: u32) -> bool {
        self.sample_type & u64::from(field) != 0
    }

    /// Returns the word index of a record's timestamp. Needs `PERF_SAMPLE_TIME` and
    /// `sample_id_all`.
    pub fn time_index(&self, header: Header) -> Option<usize> {
        let count = |fields: u32| (self.sample_type & u64::from(fields)).count_ones() as usize;
        if header.kind == abi::PERF_RECORD_SAMPLE {
            let before = abi::PERF_SAMPLE_IDENTIFIER | abi::PERF_SAMPLE_IP | abi::PERF_SAMPLE_TID;
            return Some(1 + count(before));
        }
        usize::from(header.size / 8).checked_sub(1 + count(AFTER_TIME_IN_TRAILER))
    }

    #[inline]
    pub fn sample<'a>(&self, record: &'a [u64]) -> Option<PerfSample<'a>> {
        let (mut sample, rest) = self.sample_before_stack(record)?;
        let mut fields = Fields(rest);
        let stack_size = fields.word_if(self.has(abi::PERF_SAMPLE_STACK_USER))?;
        if stack_size != 0 {
            let stack = fields.words(stack_size / 8)?;
            sample.stack = stack.get(..usize::try_from(fields.word()? / 8).ok()?)?;
            sample.stack_copy_ended_early = sample.stack.len() < stack.len();
        }
        Some(sample)
    }

    /// Decodes a sample up to its stack copy, and returns the rest of the record too.
    #[inline(always)]
    pub fn sample_before_stack<'a>(
        &self,
        record: &'a [u64],
    ) -> Option<(PerfSample<'a>, &'a [u64])> {
        let mut fields = Fields(record);
        let misc = Header::of(fields.word()?).misc;
        let mode = misc & abi::PERF_RECORD_MISC_CPUMODE_MASK;
        let mut field = |field| fields.word_if(self.has(field));
        field(abi::PERF_SAMPLE_IDENTIFIER)?;
        let mut sample = PerfSample {
            in_kernel: mode != abi::PERF_RECORD_MISC_USER,
            in_guest: matches!(
                mode,
                abi::PERF_RECORD_MISC_GUEST_KERNEL | abi::PERF_RECORD_MISC_GUEST_USER
            ),
            is_precise: self.has(abi::PERF_SAMPLE_IP)
                && (self.is_precise || misc & abi::PERF_RECORD_MISC_EXACT_IP != 0),
            ip: field(abi::PERF_SAMPLE_IP)?,
            max_frames: self.max_frames,
            ..PerfSample::default()
        };
        (sample.pid, sample.tid) = split_u32s(field(abi::PERF_SAMPLE_TID)?);
        sample.time = field(abi::PERF_SAMPLE_TIME)?;
        sample.data_address = field(abi::PERF_SAMPLE_ADDR)?;
        field(abi::PERF_SAMPLE_ID)?;
        field(abi::PERF_SAMPLE_STREAM_ID)?;
        sample.cpu = split_u32s(field(abi::PERF_SAMPLE_CPU)?).0 as u16;
        sample.period = Some(field(abi::PERF_SAMPLE_PERIOD)?).filter(|&period| period != 0);
        if self.has(abi::PERF_SAMPLE_READ) {
            self.skip_read_values(&mut fields)?;
        }
        let count = fields.word_if(self.has(abi::PERF_SAMPLE_CALLCHAIN))?;
        sample.chain = fields.words(count)?;
        if self.has(abi::PERF_SAMPLE_RAW) {
            let size = u64::from(split_u32s(*fields.0.first()?).0);
            sample.raw = fields.words((size + 4).div_ceil(8))?;
        }
        if self.has(abi::PERF_SAMPLE_BRANCH_STACK) {
            let has = |flag: u32| u64::from(self.branch_sample_type & u64::from(flag) != 0);
            let entry_words = 3 + has(abi::PERF_SAMPLE_BRANCH_COUNTERS);
            let count = fields.word()?.checked_mul(entry_words)?;
            fields.words(count.checked_add(has(abi::PERF_SAMPLE_BRANCH_HW_INDEX))?)?;
        }
        let kind = fields.word_if(self.has(abi::PERF_SAMPLE_REGS_USER))?;
        if kind != 0 {
            let values = fields.words(self.user_registers.count_ones().into())?;
            let is_32_bit = kind == u64::from(abi::PERF_SAMPLE_REGS_ABI_32);
            let machine = self.machine.of_task(is_32_bit);
            let found =
                machine.and_then(|it| Registers::from_perf(it, self.user_registers, values));
            if let Some((registers, others)) = found {
                sample.registers = Some(registers);
                sample.other_registers = others;
            }
        }
        Some((sample, fields.0))
    }

    fn skip_read_values(&self, fields: &mut Fields<'_>) -> Option<()> {
        let count = |flags: u32| u64::from((self.read_format & u64::from(flags)).count_ones());
        let members = match count(abi::PERF_FORMAT_GROUP) {
            0 => 1,
            _ => fields.word()?,
        };
        fields.words(count(
            abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING,
        ))?;
        fields
            .words(members.checked_mul(1 + count(abi::PERF_FORMAT_ID | abi::PERF_FORMAT_LOST))?)?;
        Some(())
    }

    /// Decodes a side-band record (such as mmap, comm, fork or exit), or returns `None` for other
    /// types. Needs `sample_id_all`.
    pub fn side_band(&self, record: &[u64]) -> Option<TimedRecord> {
        let (&header, body) = record.split_first()?;
        let Header { kind, misc, .. } = Header::of(header);
        let in_trailer = abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME | AFTER_TIME_IN_TRAILER;
        let trailer_words = (self.sample_type & u64::from(in_trailer)).count_ones() as usize;
        let (body, trailer) = body.split_at(body.len().checked_sub(trailer_words)?);
        let mut trailer = Fields(trailer);
        let mut ids = split_u32s(trailer.word_if(self.has(abi::PERF_SAMPLE_TID))?);
        let time = trailer.word_if(self.has(abi::PERF_SAMPLE_TIME))?;
        let side_band = match (kind, body) {
            (
                abi::PERF_RECORD_MMAP | abi::PERF_RECORD_MMAP2,
                &[pid_tid, start, size, offset, ref rest @ ..],
            ) => {
                ids = split_u32s(pid_tid);
                let mut entry = MapEntry {
                    start,
                    end: start.saturating_add(size),
                    offset,
                    is_code: misc & abi::PERF_RECORD_MISC_MMAP_DATA == 0,
                    ..MapEntry::default()
                };
                let (identity, path) =
                    rest.split_at_checked(if kind == abi::PERF_RECORD_MMAP { 0 } else { 4 })?;
                entry.path = c_string(path);
                if let &[device, inode, _, _] = identity {
                    if self.no_build_ids || misc & abi::PERF_RECORD_MISC_MMAP_BUILD_ID == 0 {
                        (entry.device, entry.inode) = (split_u32s(device), inode);
                    } else {
                        let size = device.to_ne_bytes()[0].min(20);
                        entry.build_id = bytes(identity).skip(4).take(size.into()).collect();
                    }
                }
                SideBandRecord::Map(entry)
            }
            (abi::PERF_RECORD_COMM, [pid_tid, name @ ..]) => {
                ids = split_u32s(*pid_tid);
                let name = Name::new(c_string(name));
                SideBandRecord::Change(match misc & abi::PERF_RECORD_MISC_COMM_EXEC {
                    0 => EventData::Comm(name),
                    _ => EventData::Exec(name),
                })
            }
            (abi::PERF_RECORD_FORK | abi::PERF_RECORD_EXIT, &[pids, tids, ..]) => {
                let ((pid, parent_pid), (tid, parent_tid)) = (split_u32s(pids), split_u32s(tids));
                ids = (pid, tid);
                SideBandRecord::Change(match kind {
                    abi::PERF_RECORD_FORK => EventData::Fork {
                        parent_pid,
                        parent_tid,
                    },
                    _ => EventData::Exit,
                })
            }
            (abi::PERF_RECORD_SWITCH | abi::PERF_RECORD_SWITCH_CPU_WIDE, _) => {
                let preempted = misc & abi::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT != 0;
                SideBandRecord::Change(match misc & abi::PERF_RECORD_MISC_SWITCH_OUT {
                    0 => EventData::SwitchIn,
                    _ => EventData::SwitchOut { preempted, cpu: 0 },
                })
            }
            (abi::PERF_RECORD_LOST, &[_, count, ..]) => SideBandRecord::Lost(count),
            (abi::PERF_RECORD_THROTTLE, _) => SideBandRecord::Throttled,
            _ => return None,
        };
        let (pid, tid) = ids;
        Some(TimedRecord {
            time,
            pid,
            tid,
            side_band,
        })
    }
}

impl PerfSample<'_> {
    /// Returns `N` bytes at `offset` in the tracepoint's record.
    pub fn raw_bytes<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        let mut rest = bytes(self.raw).skip(4 + offset);
        let mut found = [0; N];
        for byte in &mut found {
            *byte = rest.next()?;
        }
        Some(found)
    }

    pub fn stack_pointer(&self) -> Option<u64> {
        self.registers.map(|registers| registers.sp)
    }

    /// Returns the callchain, innermost first, including its `PERF_CONTEXT_*` markers.
    pub fn chain(&self) -> &[u64] {
        self.chain
    }

    /// Appends the sample to `batch`. `event` is the perf event's index. `cause` is what triggered
    /// the sample; `Cause::Count(n)` is a timer or counter overflow with weight `n`.
    #[inline]
    pub fn add_to(&self, batch: &mut Batch, event: u8, cause: Cause) {
        let is_marker = |address: &u64| *address >= abi::PERF_CONTEXT_MAX;
        let context = |marker: u64| {
            let start = self
                .chain
                .iter()
                .position(|&it| it == marker)
                .map_or(self.chain.len(), |at| at + 1);
            let rest = &self.chain[start..];
            &rest[..rest.iter().position(is_marker).unwrap_or(rest.len())]
        };
        let mut kernel = if self.in_kernel {
            context(abi::PERF_CONTEXT_KERNEL)
        } else {
            &[]
        };
        let mut user = context(abi::PERF_CONTEXT_USER);
        let fp_chain_truncated = !user.is_empty() && kernel.len() + user.len() >= self.max_frames;
        let interrupted = if self.in_kernel {
            &mut kernel
        } else {
            &mut user
        };
        if interrupted.is_empty() {
            *interrupted = std::slice::from_ref(&self.ip);
        }
        if self.in_guest {
            // Any user frames belong to the host's vCPU thread.
            kernel = &[GUEST_FRAME];
        }
        let first_word = batch.words.len();
        let sample = RawSample {
            event,
            cpu: self.cpu,
            cause,
            in_kernel: self.in_kernel,
            first_word,
            // The counts fit, since a record is at most 64 kB.
            n_kernel_frames: kernel.len() as u16,
            unwound: Default::default(),
            runtime: Default::default(),
            n_user_fp_frames: user.len() as u16,
            n_stack_words: self.stack.len() as u32,
            fp_chain_truncated,
            stack_copy_ended_early: self.stack_copy_ended_early,
            registers: self.registers,
            stack_base: self.stack_pointer().unwrap_or(0),
        };
        for part in [kernel, user, self.stack, self.other_registers] {
            batch.words.extend_from_slice(part);
        }
        if self.is_precise && !self.in_guest {
            batch.words[first_word] = self.ip;
        }
        batch.push(self.time, self.pid, self.tid, EventData::Sample(sample));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn header(kind: u32, misc: u32) -> u64 {
        let ([a, b, c, d], [e, f]) = (kind.to_ne_bytes(), (misc as u16).to_ne_bytes());
        u64::from_ne_bytes([a, b, c, d, e, f, 0, 0])
    }

    /// Decodes a sample with IP 7 into its kernel frames, user frames and truncation flag.
    fn frames(mode: u32, chain: &[u64]) -> (Vec<u64>, Vec<u64>, bool) {
        let layout = RecordLayout {
            sample_type: (abi::PERF_SAMPLE_IP | abi::PERF_SAMPLE_CALLCHAIN).into(),
            max_frames: 4,
            ..RecordLayout::default()
        };
        let mut record = vec![header(abi::PERF_RECORD_SAMPLE, mode), 7, chain.len() as u64];
        record.extend(chain);
        let mut batch = Batch::default();
        let sample = layout.sample(&record).unwrap();
        sample.add_to(&mut batch, 0, Cause::Count(1));
        let EventData::Sample(sample) = &batch.events[0].data else {
            unreachable!();
        };
        let (kernel, user, _) = sample.parts(&batch.words);
        (kernel.into(), user.into(), sample.fp_chain_truncated)
    }

    #[test]
    fn context_markers_split_a_callchain_and_do_not_count_as_frames() {
        let chain = [abi::PERF_CONTEXT_KERNEL, 7, 8, abi::PERF_CONTEXT_USER, 1, 2];
        let mode = abi::PERF_RECORD_MISC_KERNEL;
        assert_eq!(frames(mode, &chain[..5]), (vec![7, 8], vec![1], false));
        assert_eq!(frames(mode, &chain), (vec![7, 8], vec![1, 2], true));
    }

    #[test]
    fn an_empty_callchain_falls_back_to_the_ip() {
        let (user, kernel) = (abi::PERF_RECORD_MISC_USER, abi::PERF_RECORD_MISC_KERNEL);
        assert_eq!(frames(user, &[]), (vec![], vec![7], false));
        assert_eq!(frames(kernel, &[]), (vec![7], vec![], false));
    }

    #[test]
    fn a_precise_sample_has_its_exact_ip_as_the_leaf() {
        let chain = [abi::PERF_CONTEXT_USER, 9, 2];
        let mode = abi::PERF_RECORD_MISC_USER;
        assert_eq!(frames(mode, &chain).1, [9, 2]);
        let exact = mode | abi::PERF_RECORD_MISC_EXACT_IP;
        assert_eq!(frames(exact, &chain).1, [7, 2]);
    }

    #[test]
    fn guest_addresses_are_not_treated_as_host_addresses() {
        let chain = [abi::PERF_CONTEXT_KERNEL, 7, abi::PERF_CONTEXT_USER, 1, 2];
        for mode in [
            abi::PERF_RECORD_MISC_GUEST_KERNEL,
            abi::PERF_RECORD_MISC_GUEST_USER,
        ] {
            let found = frames(mode, &chain);
            assert_eq!(found, (vec![GUEST_FRAME], vec![1, 2], false));
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn random_records_decode_to_no_more_than_their_size(
            (sample_type, read_format, user_registers) in any::<(u64, u64, u64)>(),
            (kind, misc) in (0..16u32, any::<u32>()),
            body in prop::collection::vec(prop_oneof![0..4u64, any::<u64>()], 0..40),
        ) {
            let layout = RecordLayout { sample_type, read_format, user_registers, ..RecordLayout::default() };
            let record = [&[header(kind, misc)], &body[..]].concat();
            let mut batch = Batch::default();
            if let Some(sample) = layout.sample(&record) {
                sample.add_to(&mut batch, 0, Cause::Count(1));
            }
            prop_assert!(batch.words.len() <= record.len());
            if let Some(TimedRecord { side_band: SideBandRecord::Map(entry), .. }) = layout.side_band(&record) {
                prop_assert!(entry.path.len() <= 8 * body.len());
            }
        }
    }
}
