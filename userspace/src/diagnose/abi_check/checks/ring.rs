//! ABI checks of the kernel module's per-CPU rings: offsets, layout and counters.
//!
//! A ring has 256 slots for traces (raw samples), then a byte ring for their payloads, such as
//! stack copies.

use nix::sys::signal::Signal;

use super::mmap::{self, map};
use super::prelude::*;

pub const CHECKS: &[Check] = &[
    check!(
        places,
        "CPU n's ring is at n * `ring_bytes`; a mapping outside a ring is EINVAL"
    ),
    check!(read_only, "rings cannot be mapped for writing or execution"),
    check!(
        layout,
        "the counts are at 0x102000, then a sample for each slot"
    ),
    check!(
        payload_size,
        "the payload ring starts at 0x110000, and its size is 0 or a power of two"
    ),
    check!(
        produced_and_head,
        "trace n is in slot n % 256, and `head` is `produced` % 256"
    ),
    check!(
        kernel_frames,
        "a trace's first `n_kernel` addresses, at most 128, are kernel frames"
    ),
    check!(
        no_marker,
        "without KERNEL, a trace taken in the kernel has user frames and no 0x1"
    ),
    check!(
        nested,
        "a sample that interrupts another is in `nested`, and not in `produced`"
    ),
];

fn places(cx: &Context) -> Result<()> {
    let session = cx.configured(&timer())?;
    for cpu in cpus()? {
        ensure!(
            session.rings.iter().any(|ring| ring.cpu == cpu),
            "CPU {cpu} has no ring"
        );
    }
    let (device, bytes) = (&session.device, session.config.ring_bytes);
    let end = bytes * u64::from(session.config.n_cpus);
    map(device, 0x10_0000, page_size()).context("a mapping from inside a ring")?;
    fails_with(
        "a mapping after the last ring",
        map(device, end, page_size()),
        Errno::EINVAL,
    )?;
    let longer = map(device, 0, end as usize + page_size())?;
    let signal = fatal_signal(|| _ = longer.load(end as usize))?;
    equal(
        "the signal after the last ring",
        signal,
        Some(Signal::SIGBUS),
    )
}

fn read_only(cx: &Context) -> Result<()> {
    let session = cx.configured(&timer())?;
    mmap::rejects_writable(&session.device)?;
    mmap::rejects_executable(&session.device)?;
    mmap::rejects_mprotect(&session.device)
}

/// Uses the C header's raw offsets, whereas the other checks use the Rust crate's accessors.
fn layout(cx: &Context) -> Result<()> {
    // A low rate, so that the ring does not wrap if this process is delayed.
    const SLOW_HZ: u64 = 10;
    let cpu = cpus()?[0];
    let workload = Workload::new(BUSY_LOOP.cpu(cpu))?;
    let setup = Setup::new(&[Faults::EVENT, clock(SLOW_HZ)])
        .thread(workload.pid())
        .cpu(cpu);
    let mut session = cx.started(&setup.stack_bytes(64))?;
    let record = cx.records_of(&mut session, &workload, 3)?.swap_remove(2);
    session.stop()?;
    ensure!(
        session.produced() <= 256,
        skip("the check was delayed for too long")
    );
    let word = |offset: usize| session.rings[0].mapping.words()[offset / 8].get();
    equal("`produced`", word(0x102000), produced(&session.device)?)?;
    equal("`payload_reserved`", word(0x102008), 64 * word(0x102000))?;
    let start = 0x102000 + 128 + 128 * record.number as usize;
    let found: Vec<_> = (0..16).map(|index| word(start + 8 * index)).collect();
    let registers = workload.registers;
    let (number, tid) = (record.number, workload.pid() as u64);
    let mut expected = vec![number + 1, record.sample.time];
    expected.extend([1 << 32 | tid, 64, 64 * number, 1_000_000_000 / SLOW_HZ]);
    expected.extend([registers.sp, registers.bp, registers.bx]);
    expected.resize(16, 0);
    same_words("the sample's words", &found, &expected)?;
    let first = word(
        0x110000 + record.sample.payload as usize % (session.config.ring_bytes as usize - 0x110000),
    );
    equal(
        "the payload's first word",
        first,
        workload.stack_up_to(page_size())[0],
    )
}

fn payload_size(cx: &Context) -> Result<()> {
    let plain = timer().cpu(cpus()?[0]);
    equal(
        "`ring_bytes` without payloads",
        plain.apply(&cx.open()?)?.ring_bytes,
        0x110000,
    )?;
    for stack_bytes in [8, 5000, 256 << 10] {
        let config = plain.clone().stack_bytes(stack_bytes).apply(&cx.open()?)?;
        let bytes = config.ring_bytes.saturating_sub(0x110000);
        let is_valid = bytes.is_power_of_two() && bytes >= stack_bytes.into();
        ensure!(
            is_valid,
            "there are {bytes} payload bytes for stacks of {stack_bytes}"
        );
    }
    Ok(())
}

fn produced_and_head(cx: &Context) -> Result<()> {
    let session = cx.configured(&Faults::self_setup()?)?;
    for _ in 0..4 {
        let faults = Faults::new(150)?;
        session.start()?;
        faults.touch_all();
        session.stop()?;
        let (ring, count) = (session.rings[0].view(), session.produced());
        equal("`head`", ring.head().get() as u32, (count % 256) as u32)?;
        for number in count.saturating_sub(256)..count {
            equal(
                "a slot's `sequence`",
                ring.sequence(number).get(),
                number + 1,
            )?;
        }
    }
    ensure!(
        session.produced() >= 600,
        "`produced` is {} after 600 faults",
        session.produced()
    );
    Ok(())
}

fn kernel_frames(cx: &Context) -> Result<()> {
    let mut session = cx.started(&timer().flags(abi::CONFIG_KERNEL))?;
    ensure!(
        session.config.flags & abi::CONFIG_KERNEL != 0,
        skip("KERNEL was not granted")
    );
    for (kind, counts) in [(Loop::User, 0..=0), (Loop::Kernel, 1..=128)] {
        let workload = Workload::new(BUSY_LOOP.kind(kind))?;
        let records = cx.records_of(&mut session, &workload, 10)?;
        for record in &records {
            let count = record.sample.n_kernel.into();
            ensure!(
                counts.contains(&count),
                "`n_kernel` is {count}; expected {counts:?}"
            );
            let parts = record.trace.addresses.split_at_checked(count);
            let (kernel, user) = parts.context("`n_kernel` is above `n_addresses`")?;
            ensure!(
                kernel.iter().all(|address| address >> 63 != 0),
                "kernel frames: {kernel:#x?}"
            );
            same_words("the user frames", user, &workload.addresses)?;
        }
        let is_walked = records.iter().any(|record| record.sample.n_kernel > 1);
        equal(
            "whether kernel frames have callers",
            is_walked,
            kind == Loop::Kernel,
        )?;
    }
    Ok(())
}

/// The marker is the address 0x1, which sysprof 1.x's interface puts in place of kernel frames.
fn no_marker(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP.kind(Loop::Kernel))?;
    let record = cx.record_of(&workload, 0)?;
    equal("`n_kernel`", record.sample.n_kernel, 0)?;
    same_words("addresses", &record.trace.addresses, &workload.addresses)
}

fn nested(cx: &Context) -> Result<()> {
    let mut setup = Faults::self_setup()?.stack_bytes(1024);
    (setup.config.events[1], setup.config.n_events) = (clock(2000), 2);
    let mut session = cx.configured(&setup)?;
    // Clock samples interrupt some page-fault samples, which must stay intact.
    for _ in 0..30 {
        let (faults, lost) = (Faults::new(30)?, session.lost());
        let found = data_addresses(&faults.sample(&mut session)?);
        if session.lost() == lost {
            same_words("the faults' addresses", &found, &faults.addresses())?;
        }
    }
    equal(
        "the traces read or lost",
        session.rings[0].cursor.current,
        session.produced(),
    )
}
