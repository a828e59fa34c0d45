//! Writes a self-contained `.syscap`, which needs no files from the recorded machine. Sysprof
//! calls the file's records "frames", as in `write_frame`.
//!
//! Sysprof keeps one address map per process for the whole recording, which `exec` and `dlclose`
//! invalidate. So all addresses are synthetic: user functions are entries of JITMAP records, and
//! kernel functions are entries of a synthetic `/proc/kallsyms`, because Sysprof ignores JITMAP in
//! kernel context.

use std::io::{self, Write};

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::{
    FILE_CHUNK, FRAME_HEADER_BYTES, HEADER_BYTES, JITMAP, JITMAP_MARK, KALLSYMS, KERNEL_CONTEXT,
    LOG, MAGIC, PATH_BYTES, PROCESS, SAMPLE, USER_CONTEXT,
};
use crate::analysis::{Kind, Selection};
use crate::formats::iso_date;
use crate::formats::limits::{Budget, Resource, depths};
use crate::formats::rounding::WeightRounder;
use crate::profile::{StackId, TRUNCATED, Unit};

/// Approximate cap on samples written. The format has no weights, so samples are repeated.
const MAX_REPEATS: u64 = 5_000_000;
/// Sysprof omits longer samples from its call graph. Context markers count as addresses.
const MAX_ADDRESSES: usize = 1024;
const CHUNK_BYTES: usize = 32_000;

/// Timestamp of the start. Sysprof treats zero as "no timestamp".
const START_NS: u64 = 1_000_000_000;
const KERNEL_BASE: u64 = 0xffff_ffff_8100_0000;
const KERNEL_SYMBOL_BYTES: u64 = 16;
/// Base of synthetic pids, above any real one.
const SYNTHETIC_PIDS: u32 = 1 << 22;

#[derive(Clone, Copy)]
struct FrameHeader {
    cpu: i16,
    pid: u32,
    time: u64,
}

/// The header of a frame that belongs to no CPU or process.
const GLOBAL: FrameHeader = FrameHeader {
    cpu: -1,
    pid: u32::MAX,
    time: START_NS,
};

/// Returns a note for the user if the weights had to be scaled.
pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<Option<String>> {
    let (profile, unit) = (selection.profile, selection.measure.unit);
    let total: u64 = selection.samples().map(|(_, weight)| weight).sum();
    let count: u64 = selection.samples().map(|(s, _)| u64::from(s.count)).sum();
    let min_step = match unit {
        Unit::Samples => 1,
        Unit::Events => total / count.max(1),
        Unit::Microseconds => 1000.min(total / 1000),
    };
    let max_count = max_repeats(selection, total).max(profile.samples.len() as u64);
    let mut rounder = WeightRounder::new(unit, total, min_step, max_count);

    // Space samples without timestamps one millisecond apart.
    let is_untimed = profile.info.duration == 0;
    let duration = match is_untimed {
        true => total.min(max_count) * 1000,
        false => profile.info.duration,
    };
    write_header(profile.info.started, duration, out)?;
    write_loss(profile.info.losses.samples(), out)?;
    let addresses = write_symbols(selection, out)?;
    let mut comms = FxHashMap::default();
    let mut written = 0;
    for (sample, weight) in selection.samples() {
        let thread = &profile.threads[sample.thread];
        let or_synthetic = |id: u32| {
            if id == 0 {
                SYNTHETIC_PIDS + sample.thread.0
            } else {
                id
            }
        };
        let mut frame = FrameHeader {
            cpu: sample.cpu as i16,
            pid: or_synthetic(thread.pid),
            time: nanoseconds(selection.start(sample)),
        };
        if comms.insert(frame.pid, &thread.process) != Some(&thread.process) {
            let name = [thread.process.as_bytes(), &[0]].concat();
            write_frame(PROCESS, frame, &name, out)?;
        }
        let callchain = callchain(selection, sample.stack, &addresses);
        let mut body = (callchain.len() as u32).to_le_bytes().to_vec();
        body.extend(or_synthetic(thread.tid).to_le_bytes());
        body.extend(callchain.iter().flat_map(|address| address.to_le_bytes()));
        let repeats = rounder.round(weight);
        // Spread the samples of an off-CPU interval over it, so that any time range gets its share.
        let length = if selection.is_wait(sample) { weight } else { 0 };
        for repeat in 0..repeats {
            let time = selection
                .start(sample)
                .saturating_add(length / repeats * repeat);
            frame.time = nanoseconds(if is_untimed { written * 1000 } else { time });
            write_frame(SAMPLE, frame, &body, out)?;
            written += 1;
        }
    }
    Ok(rounder.note())
}

/// Returns how many samples of mean depth fit in a quarter of the export size limit.
fn max_repeats(selection: &Selection, total: u64) -> u64 {
    let depths = depths(selection.profile);
    let bytes = selection.samples().map(|(sample, weight)| {
        let depth = depths
            .get(sample.stack.index())
            .map_or(0, |&it| it as usize);
        weight as f64 * (FRAME_HEADER_BYTES + 16 + 8 * depth.min(MAX_ADDRESSES)) as f64
    });
    let mean = bytes.sum::<f64>() / total.max(1) as f64;
    let max_bytes = Budget::of(&selection.profile.info).limit(Resource::Output) / 4;
    ((max_bytes as f64 / mean) as u64).clamp(1, MAX_REPEATS)
}

fn nanoseconds(microseconds: u64) -> u64 {
    microseconds.saturating_mul(1000).saturating_add(START_NS)
}

fn write_header(started: u64, duration: u64, out: &mut dyn Write) -> io::Result<()> {
    let mut header = [0; HEADER_BYTES];
    header[..4].copy_from_slice(&MAGIC);
    // Version 1, little-endian.
    header[4..6].copy_from_slice(&[1, 1]);
    let date = iso_date(started);
    header[8..8 + date.len()].copy_from_slice(date.as_bytes());
    header[72..80].copy_from_slice(&START_NS.to_le_bytes());
    header[80..88].copy_from_slice(&nanoseconds(duration).to_le_bytes());
    out.write_all(&header)
}

/// Logs the lost-sample count, worded as by Sysprof's own sampler.
fn write_loss(lost: u64, out: &mut dyn Write) -> io::Result<()> {
    const LOG_LEVEL_CRITICAL: u8 = 1 << 3;
    if lost == 0 {
        return Ok(());
    }
    let mut body = vec![LOG_LEVEL_CRITICAL, 0, 0, 0, 0, 0, 0, 0];
    write!(body, "{:\0<32}Lost {lost} samples\0", "Sampler")?;
    write_frame(LOG, GLOBAL, &body, out)
}

/// Writes every function's symbol, and returns the synthetic address of each.
fn write_symbols(selection: &Selection, out: &mut dyn Write) -> io::Result<Vec<u64>> {
    let profile = selection.profile;
    let mut addresses = Vec::new();
    let mut kallsyms = Vec::new();
    for (number, function) in (1..).zip(&profile.functions) {
        if Kind::of(profile, function) == Kind::Kernel {
            let start = KERNEL_BASE + number * KERNEL_SYMBOL_BYTES;
            writeln!(
                kallsyms,
                "{start:x} T {}",
                function.name.replace(' ', "\u{a0}")
            )?;
            addresses.push(start + KERNEL_SYMBOL_BYTES / 2);
        } else {
            write_jitmap(JITMAP_MARK | number, &function.name, out)?;
            addresses.push(JITMAP_MARK | number);
        }
    }
    write_jitmap(truncated_address(&addresses), TRUNCATED, out)?;
    // A kallsyms symbol extends to the next one, so the last needs a terminator.
    let end = KERNEL_BASE + (addresses.len() as u64 + 1) * KERNEL_SYMBOL_BYTES;
    writeln!(kallsyms, "{KERNEL_BASE:x} T _stext\n{end:x} T _etext")?;
    let mut chunks = kallsyms.chunks(CHUNK_BYTES).peekable();
    while let Some(chunk) = chunks.next() {
        let mut body = vec![u8::from(chunks.peek().is_none()), 0];
        body.extend((chunk.len() as u16).to_le_bytes());
        body.extend(
            KALLSYMS
                .bytes()
                .chain(std::iter::repeat(0))
                .take(PATH_BYTES),
        );
        body.extend(chunk);
        write_frame(FILE_CHUNK, GLOBAL, &body, out)?;
    }
    Ok(addresses)
}

fn write_jitmap(address: u64, name: &str, out: &mut dyn Write) -> io::Result<()> {
    let count = 1u32.to_le_bytes();
    let body = [&count[..], &address.to_le_bytes(), name.as_bytes(), &[0]].concat();
    write_frame(JITMAP, GLOBAL, &body, out)
}

/// Returns the synthetic address of `[truncated]`, which follows those of the functions.
fn truncated_address(addresses: &[u64]) -> u64 {
    JITMAP_MARK | (addresses.len() as u64 + 1)
}

fn callchain(selection: &Selection, stack: StackId, addresses: &[u64]) -> Vec<u64> {
    let frames = (selection.profile.walk(stack)).flat_map(|id| selection.frames(id).rev());
    let (mut callchain, mut context) = (Vec::new(), 0);
    for address in frames
        .take(MAX_ADDRESSES)
        .map(|frame| addresses[frame.function.index()])
    {
        let frame_context = if address >= KERNEL_BASE {
            KERNEL_CONTEXT
        } else {
            USER_CONTEXT
        };
        if std::mem::replace(&mut context, frame_context) != frame_context {
            callchain.push(frame_context);
        }
        callchain.push(address);
    }
    if callchain.len() > MAX_ADDRESSES {
        callchain.truncate(MAX_ADDRESSES - 2);
        callchain.extend([USER_CONTEXT, truncated_address(addresses)]);
    }
    callchain
}

fn write_frame(kind: u8, frame: FrameHeader, body: &[u8], out: &mut dyn Write) -> io::Result<()> {
    let padded = body.len().next_multiple_of(8);
    let mut header = [0; FRAME_HEADER_BYTES];
    header[..2].copy_from_slice(&((FRAME_HEADER_BYTES + padded) as u16).to_le_bytes());
    header[2..4].copy_from_slice(&frame.cpu.to_le_bytes());
    header[4..8].copy_from_slice(&frame.pid.to_le_bytes());
    header[8..16].copy_from_slice(&frame.time.to_le_bytes());
    header[16] = kind;
    out.write_all(&header)?;
    out.write_all(body)?;
    out.write_all(&[0; 8][..padded - body.len()])
}
