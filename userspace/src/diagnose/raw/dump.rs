//! Prints the kernel module's traces (raw samples), one per line, for `sysprof-rs dump`. Lines
//! starting with `#` report losses.

use std::fmt::Display;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use sysprof_abi as abi;

use super::tables::Tables;
use super::{ClassicReader, Record, RingReader, Setup, clock, produced};
use crate::sys::device::Device;

/// The poll timeout. A configured session sends a wake-up only every 64 traces.
const POLL_MILLISECONDS: u16 = 100;

pub struct Dump<'a, W> {
    /// The number of traces still to print.
    pub remaining: u64,
    pub interrupted: &'a AtomicBool,
    pub out: W,
}

impl<W: Write> Dump<'_, W> {
    /// Prints the traces of a classic (sysprof 1.x) session.
    pub fn classic(mut self, device: &Device) -> Result<()> {
        let (mut reader, mut accounted) = (ClassicReader::new(device)?, 0);
        while self.wait(device)? {
            // The ring's `head` wraps, so it cannot show an overrun, but the count in fdinfo can.
            // An overrun loses whole laps of 256 traces, so round to the nearest lap.
            let total = produced(device)?;
            let traces = reader.drain()?;
            accounted += traces.len() as u64;
            let lost = (total.saturating_sub(accounted) + 128) / 256 * 256;
            accounted += lost;
            self.print(lost, traces)?;
        }
        Ok(())
    }

    /// Configures a session and prints its traces. With `use_tables`, it uploads unwind tables too.
    pub fn configured(mut self, device: Device, rate: u64, use_tables: bool) -> Result<()> {
        let setup = Setup::new(&[clock(rate)]).flags(abi::CONFIG_KERNEL);
        let mut session = if use_tables {
            let session = RingReader::new(device, &setup.flags(abi::CONFIG_UNWIND))
                .context("cannot enable table unwinding, which module 0.1.0 does not support")?;
            ensure!(
                session.config.flags & abi::CONFIG_UNWIND != 0,
                "the module was built without the table unwinder: leave out --unwind"
            );
            session
        } else {
            RingReader::new(device, &setup)?
        };
        let mut tables = Tables::default();
        session.start()?;
        while self.wait(&session.device)? {
            let lost = session.lost();
            let mut records = session.drain()?;
            records.sort_by_key(|record| record.sample.time);
            // Serve only the newest table miss, so that the next drain is not delayed.
            let is_table_miss = |record: &&Record| record.unwind.end == abi::UNWIND_NO_TABLE;
            if let Some(record) = records.iter().rfind(is_table_miss) {
                tables.upload(&session.device, record.sample.tid, record.unwind.address);
            }
            self.print(session.lost() - lost, records.iter().map(format_record))?;
        }
        Ok(())
    }

    /// Waits for traces or the timeout. Returns whether to continue.
    fn wait(&self, device: &Device) -> Result<bool> {
        if self.remaining == 0 {
            return Ok(false);
        }
        match poll(
            &mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)],
            POLL_MILLISECONDS,
        ) {
            Ok(_) | Err(Errno::EINTR) => device.mark_seen()?,
            Err(error) => return Err(error.into()),
        }
        Ok(!self.interrupted.load(Relaxed))
    }

    fn print(&mut self, lost: u64, lines: impl IntoIterator<Item: Display>) -> Result<()> {
        if lost > 0 {
            writeln!(self.out, "# lost {lost} traces")?;
        }
        for line in lines.into_iter().take(self.remaining.try_into()?) {
            writeln!(self.out, "{line}")?;
            self.remaining -= 1;
        }
        Ok(self.out.flush()?)
    }
}

fn format_record(record: &Record) -> String {
    let (sample, unwind) = (record.sample, record.unwind);
    let end = match sample.end {
        abi::END_OF_CHAIN => "of-chain",
        abi::END_UNREADABLE => "unreadable",
        abi::END_NO_PROGRESS => "no-progress",
        abi::END_FULL => "full",
        abi::END_NO_USER_STACK => "no-user-stack",
        _ => "unknown",
    };
    let tables_end = match unwind.end {
        abi::UNWIND_NONE => None,
        abi::UNWIND_OUTERMOST => Some("outermost"),
        abi::UNWIND_FULL => Some("full"),
        abi::UNWIND_NO_TABLE => Some("no-table"),
        abi::UNWIND_NO_RULE => Some("no-rule"),
        abi::UNWIND_BUSY => Some("busy"),
        abi::UNWIND_BROKEN => Some("broken"),
        _ => Some("unknown"),
    };
    let unwound = tables_end.map(|end| format!(" unwound={} tables={end}", unwind.n_unwound));
    let mut unwound = unwound.unwrap_or_default();
    if unwind.stack_gap != 0 {
        unwound += &format!(" stack-gap={}", unwind.stack_gap);
    }
    let (seconds, nanoseconds) = (sample.time / 1_000_000_000, sample.time % 1_000_000_000);
    format!(
        "{seconds}.{nanoseconds:09} cpu={} n={} tid={} kernel={} end={end}{unwound} {}",
        record.cpu, record.number, sample.tid, sample.n_kernel, record.trace
    )
}
