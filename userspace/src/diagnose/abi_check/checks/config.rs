//! ABI checks of how the kernel module validates the argument of its `CONFIGURE` ioctl.
//!
//! Until `CONFIGURE` succeeds, a session (an open of the device) is classic: it has sysprof 1.x's
//! interface. Sizes and offsets are literals, so that an accidental ABI change fails a check.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::sys::mman::ProtFlags;
use sysprof_abi::SysprofConfig;

use super::prelude::*;

pub const CHECKS: &[Check] = &[
    check!(size, "`size` below 256 is EINVAL, and above 4,096 E2BIG"),
    check!(
        growth,
        "bytes past the module's structure must be zero, else E2BIG"
    ),
    check!(
        older_size,
        "nothing past the caller's `size` is read or written"
    ),
    check!(
        version,
        "another `version` is EPROTO, and the module writes its own"
    ),
    check!(
        flags,
        "a flag that is unknown, or conflicts with the target or other flags, is EINVAL"
    ),
    check!(padding, "`padding` must be zero"),
    check!(stack_bytes, "`stack_bytes` is a multiple of 8 up to 256 kB"),
    check!(
        payload_bytes,
        "`payload_bytes` is a power of two, from twice the largest payload to 64 MB"
    ),
    check!(
        thread_list,
        "there are up to 32,768 thread ids, in ascending order"
    ),
    check!(
        mask_size,
        "the CPU mask has up to 1,024 bytes, and at least one CPU"
    ),
    check!(event_count, "there are one to eight events"),
    check!(unreadable, "an inaccessible structure or array is EFAULT"),
    check!(
        busy,
        "a session that was mapped or configured before is EBUSY"
    ),
    check!(
        cgroup_fd,
        "a `cgroup_fd` that is not a cgroup v2 directory is EBADF"
    ),
    check!(
        failure_changes_nothing,
        "a CONFIGURE that fails leaves the session classic"
    ),
];

pub fn default_config() -> SysprofConfig {
    SysprofConfig {
        size: 256,
        version: 1,
        ..timer().config
    }
}

/// Calls `CONFIGURE` on a new session, with `change` applied to the default configuration. The
/// inner result is the ioctl's; the outer one is the set-up's.
fn attempt(cx: &Context, change: impl FnOnce(&mut SysprofConfig)) -> Result<nix::Result<()>> {
    attempt_in(cx, &Memory::low(2 * page_size())?, change)
}

/// Like [`attempt`], but stores the configuration at the start of `argument`.
fn attempt_in(
    cx: &Context,
    argument: &Memory,
    change: impl FnOnce(&mut SysprofConfig),
) -> Result<nix::Result<()>> {
    let mut config = default_config();
    change(&mut config);
    argument.store_config(0, config);
    Ok(argument.ioctl(cx.open()?, abi::IOCTL_CONFIGURE, 0))
}

pub fn valid(cx: &Context, what: &str, setup: &Setup) -> Result<()> {
    setup
        .apply(&cx.open()?)
        .map(drop)
        .with_context(|| format!("{what} was rejected"))
}

pub fn invalid(cx: &Context, what: &str, setup: &Setup) -> Result<()> {
    fails_with(what, setup.apply(&cx.open()?), Errno::EINVAL)
}

fn size(cx: &Context) -> Result<()> {
    use Errno::{E2BIG, EINVAL};
    for (size, errno) in [(0, EINVAL), (255, EINVAL), (4097, E2BIG), (u32::MAX, E2BIG)] {
        fails_with(
            &format!("size {size}"),
            attempt(cx, |config| config.size = size)?,
            errno,
        )?;
    }
    for size in [256, 257, 4096] {
        attempt(cx, |config| config.size = size)?.with_context(|| format!("size {size}"))?;
    }
    Ok(())
}

fn growth(cx: &Context) -> Result<()> {
    let argument = Memory::low(2 * page_size())?;
    let configure = |size| attempt_in(cx, &argument, |config| config.size = size);
    argument.store(4088, 1 << 56);
    fails_with("a last byte of 1", configure(4096)?, Errno::E2BIG)?;
    configure(4095)?.context("a byte past `size` was read")?;
    equal(
        "the word that straddles `size`",
        argument.load(4088),
        1 << 56,
    )
}

fn older_size(cx: &Context) -> Result<()> {
    let argument = Memory::low(page_size())?;
    // The base structure has 256 bytes. A size of 260 adds only the next field, `payload_bytes`.
    for (size, next_word) in [(256, u64::MAX), (260, u64::MAX << 32)] {
        argument.store(256, next_word);
        let outcome = attempt_in(cx, &argument, |config| config.size = size)?;
        outcome.with_context(|| format!("size {size}"))?;
        equal("`ring_bytes`", argument.load(240), 0x110000)?;
        equal("the word at 256", argument.load(256), next_word)?;
    }
    Ok(())
}

fn payload_bytes(cx: &Context) -> Result<()> {
    let base = timer().cpu(cpus()?[0]).stack_bytes(8192);
    let with = |payload_bytes| Setup {
        payload_bytes,
        ..base.clone()
    };
    for bytes in [8192, 3 * 8192, 128 << 20] {
        invalid(cx, &format!("{bytes} payload bytes"), &with(bytes))?;
    }
    let minimum = page_size().max(16_384) as u32;
    let ring_bytes = with(minimum).apply(&cx.open()?)?.ring_bytes;
    equal("`ring_bytes`", ring_bytes, 0x110000 + u64::from(minimum))
}

fn version(cx: &Context) -> Result<()> {
    let argument = Memory::low(page_size())?;
    for version in [0, 1000, u32::MAX] {
        let result = attempt_in(cx, &argument, |config| config.version = version)?;
        fails_with(&format!("version {version}"), result, Errno::EPROTO)?;
        equal("`version` afterwards", argument.load(0) >> 32, 1)?;
    }
    Ok(())
}

fn flags(cx: &Context) -> Result<()> {
    let on_thread = timer().main_thread();
    let rejects = |what: &str, setup: &Setup, flag| invalid(cx, what, &setup.clone().flags(flag));
    for bit in 12..32 {
        rejects(&format!("flag 1 << {bit}"), &on_thread, 1 << bit)?;
    }
    for (name, flag) in [
        ("INHERIT", abi::CONFIG_INHERIT),
        ("ON_EXEC", abi::CONFIG_ON_EXEC),
        ("CPU_CLOCKS", abi::CONFIG_CPU_CLOCKS),
    ] {
        rejects(&format!("{name} without threads"), &timer(), flag)?;
        valid(cx, name, &on_thread.clone().flags(flag))?;
    }
    rejects(
        "INTERRUPTS with threads",
        &on_thread,
        abi::CONFIG_INTERRUPTS,
    )?;
    rejects("COMPARE without UNWIND", &timer(), abi::CONFIG_COMPARE)
}

fn padding(cx: &Context) -> Result<()> {
    fails_with(
        "padding of 1",
        attempt(cx, |config| config.padding = 1)?,
        Errno::EINVAL,
    )
}

fn stack_bytes(cx: &Context) -> Result<()> {
    let with = |bytes| anyhow::Ok(timer().cpu(cpus()?[0]).stack_bytes(bytes));
    for bytes in [4, 4100, (256 << 10) + 8, u32::MAX - 7] {
        invalid(cx, &format!("{bytes} stack bytes"), &with(bytes)?)?;
    }
    valid(cx, "8 stack bytes", &with(8)?)?;
    valid(cx, "256 kB of stack", &with(256 << 10)?)
}

fn thread_list(cx: &Context) -> Result<()> {
    let pid = std::process::id();
    let with = |threads: Vec<u32>| Setup { threads, ..timer() };
    invalid(cx, "descending ids", &with(vec![pid + 1, pid]))?;
    invalid(cx, "an id twice", &with(vec![pid, pid]))?;
    valid(cx, "32,768 ids", &with((pid..pid + 32_768).collect()))?;
    invalid(cx, "32,769 ids", &with((pid..pid + 32_769).collect()))
}

fn mask_size(cx: &Context) -> Result<()> {
    let with = |cpu_mask| Setup {
        cpu_mask,
        ..timer()
    };
    valid(cx, "a mask of 1,024 bytes", &with(vec![0xff; 1024]))?;
    invalid(cx, "a mask of 1,025 bytes", &with(vec![0xff; 1025]))?;
    invalid(cx, "a mask of zeros", &with(vec![0; 8]))?;
    let n_cpus = timer().apply(&cx.open()?)?.n_cpus;
    invalid(
        cx,
        "a mask of a CPU that cannot exist",
        &timer().cpu(n_cpus as usize),
    )
}

fn event_count(cx: &Context) -> Result<()> {
    let mut setup = Setup::new(&[clock(RATE); 8]);
    valid(cx, "8 events", &setup)?;
    for count in [0, 9, u32::MAX] {
        setup.config.n_events = count;
        invalid(cx, &format!("{count} events"), &setup)?;
    }
    Ok(())
}

fn unreadable(cx: &Context) -> Result<()> {
    let memory = Memory::low(2 * page_size())?;
    let fails_at = |what, offset| {
        fails_with(
            what,
            memory.ioctl(cx.open()?, abi::IOCTL_CONFIGURE, offset),
            Errno::EFAULT,
        )
    };
    memory.store_config(0, default_config());
    memory.store_config(page_size() - 256 + 8, default_config());
    memory.protect(1, ProtFlags::PROT_NONE)?;
    fails_at("an unreadable structure", page_size())?;
    fails_at("a structure with an unreadable end", page_size() - 256 + 8)?;
    memory.protect(0, ProtFlags::PROT_READ)?;
    fails_at("a read-only structure", 0)?;

    let address = memory.address() + page_size() as u64;
    let threads = attempt(cx, |config| {
        (config.threads, config.n_threads) = (address, 1)
    })?;
    fails_with("unreadable threads", threads, Errno::EFAULT)?;
    let mask = attempt(cx, |config| {
        (config.cpu_mask, config.cpu_mask_bytes) = (address, 1)
    })?;
    fails_with("an unreadable mask", mask, Errno::EFAULT)
}

fn busy(cx: &Context) -> Result<()> {
    let (mapped, configured) = (cx.open()?, cx.open()?);
    drop(mapped.map(0, page_size())?);
    let expect_busy = |what, device| fails_with(what, timer().apply(device), Errno::EBUSY);
    expect_busy("CONFIGURE after a mapping", &mapped)?;
    timer().apply(&configured)?;
    expect_busy("a second CONFIGURE", &configured)
}

fn cgroup_fd(cx: &Context) -> Result<()> {
    super::target::own_cgroup()?;
    let dir = File::open("/proc")?;
    for (what, fd) in [
        ("a closed descriptor", -1),
        ("another directory", dir.as_raw_fd()),
    ] {
        let change = |config: &mut SysprofConfig| {
            (config.flags, config.cgroup_fd) = (abi::CONFIG_CGROUP, fd);
        };
        fails_with(what, attempt(cx, change)?, Errno::EBADF)?;
    }
    Ok(())
}

fn failure_changes_nothing(cx: &Context) -> Result<()> {
    let (device, argument) = (cx.open()?, Memory::low(page_size())?);
    // A read-only argument fails at the last step, when the module copies the result back.
    argument.store_config(0, default_config());
    argument.protect(0, ProtFlags::PROT_READ)?;
    ensure!(
        argument.ioctl(&device, abi::IOCTL_CONFIGURE, 0).is_err(),
        "CONFIGURE succeeded"
    );
    ensure!(
        timer().stack_bytes(1).apply(&device).is_err(),
        "CONFIGURE succeeded"
    );
    cx.trace_of(
        &mut ClassicReader::new(&device)?,
        &Workload::new(BUSY_LOOP)?,
    )
    .map(drop)
}
