//! A reader of the classic interface: prints the first COUNT traces (default 20).
//!
//!     cargo build --example classic_reader && sudo target/debug/examples/classic_reader

#![allow(unsafe_code, reason = "to view the mapping")]

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use anyhow::{Context, Result};
use memmap2::MmapOptions;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sysprof_abi::{AREA_WORDS, Area, N_TRACES};

fn main() -> Result<()> {
    let mut wanted: u64 = std::env::args()
        .nth(1)
        .map_or(Ok(20), |count| count.parse())?;
    let mut device = File::open("/dev/sysprof-trace")
        .context("cannot open /dev/sysprof-trace; run `make insert-module`, then this as root")?;
    let mapping = MmapOptions::new()
        .len(AREA_WORDS * 8)
        .map_raw_read_only(&device)?;
    // SAFETY: The mapping is aligned, has that many words and outlives the slice.
    let words =
        unsafe { std::slice::from_raw_parts(mapping.as_ptr().cast::<AtomicU64>(), AREA_WORDS) };
    let area = Area::new(words).context("the mapping is too short")?;

    let mut current = 0;
    while wanted > 0 {
        poll(
            &mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)],
            PollTimeout::NONE,
        )?;
        // This copies nothing. It comes first, so that no trace slips between `head` and `poll`.
        let _ = device.read(&mut [0])?;
        let head = area.head().load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        while current != head && wanted > 0 {
            let trace = area.trace(current);
            print!("{}:", trace.pid());
            for address in trace.addresses() {
                print!(" {:#x}", address.load(Ordering::Relaxed));
            }
            println!("{}", if trace.truncated() { " ..." } else { "" });
            current = (current + 1) % N_TRACES as u64;
            wanted -= 1;
        }
    }
    Ok(())
}
