//! Prints the first COUNT traces (raw samples; default 20) from the kernel module's classic
//! (sysprof 1.x) interface.
//!
//!     cargo build --example classic_reader && sudo target/debug/examples/classic_reader

use std::os::fd::AsFd;
use std::sync::atomic::{Ordering, fence};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sysprof_abi::{AREA_WORDS, Area, N_TRACES};
use sysprof_rs::Device;

fn main() -> Result<()> {
    let mut wanted: u64 = std::env::args()
        .nth(1)
        .map_or(Ok(20), |count| count.parse())?;
    let device = Device::open("/dev/sysprof-trace")
        .context("cannot open /dev/sysprof-trace; run `make insert-module`, then this as root")?;
    let mapping = device.map(0, AREA_WORDS * 8)?;
    let area = Area::new(mapping.words()).context("the mapping is too short")?;

    let mut current = 0;
    while wanted > 0 {
        poll(
            &mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)],
            PollTimeout::NONE,
        )?;
        // Clear poll readiness before loading `head`, or a trace's wake-up could be missed.
        device.mark_seen()?;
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
