//! ABI checks of access control: who may open the kernel module's files, and which tasks they can
//! sample. A trace is one raw sample.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{major, minor};

use super::prelude::*;
use crate::record::host::procfs;
use crate::sys::abi_check::fork::set_effective_caps;

pub const CHECKS: &[Check] = &[
    check!(mode, "the misc device and the file in /proc have mode 0600"),
    check!(
        capability,
        "opening either needs CAP_PERFMON or CAP_SYS_ADMIN, else EPERM"
    ),
    check!(
        user_namespace,
        "only capabilities in the initial user namespace count"
    ),
    check!(
        pid_namespace,
        "ids are those of the opener's namespace; other tasks are skipped"
    ),
    check!(idle, "idle time is skipped"),
    check!(
        kernel_forbidden,
        "KERNEL is cleared for a caller who may not profile the kernel"
    ),
    check!(
        lockdown,
        "with CAP_PERFMON, KERNEL is cleared only under lockdown=confidentiality"
    ),
    check!(
        handed_over,
        "any process that holds the open file can configure it"
    ),
];

/// CAP_DAC_OVERRIDE. It bypasses the file mode, so that only the module's own check applies.
pub const DAC_OVERRIDE: u64 = 1 << 1;
const SYS_ADMIN: u64 = 1 << 21;
pub const PERFMON: u64 = 1 << 38;

fn mode(cx: &Context) -> Result<()> {
    let number = fs::metadata(&cx.device)?.rdev();
    equal("the device's major number", major(number), 10)?;
    // udev may have changed the node's mode, so read the mode that the module registered.
    let uevent = fs::read_to_string(format!("/sys/dev/char/10:{}/uevent", minor(number)))?;
    let mode = uevent
        .lines()
        .find_map(|line| line.strip_prefix("DEVMODE="));
    equal("the device's mode", mode.unwrap_or("0600"), "0600")?;
    let mode = fs::metadata(&cx.proc_file)?.mode() & 0o7777;
    equal(
        "the /proc file's mode",
        format!("{mode:04o}").as_str(),
        "0600",
    )
}

fn capability(cx: &Context) -> Result<()> {
    for path in [&cx.device, &cx.proc_file] {
        for (name, capability) in [("CAP_PERFMON", PERFMON), ("CAP_SYS_ADMIN", SYS_ADMIN)] {
            set_effective_caps(DAC_OVERRIDE | capability).map_err(|_| skip("needs root"))?;
            File::open(path).with_context(|| format!("{} with {name}", path.display()))?;
        }
        set_effective_caps(DAC_OVERRIDE)?;
        fails_with(
            &format!("opening {}", path.display()),
            File::open(path),
            Errno::EPERM,
        )?;
    }
    Ok(())
}

fn user_namespace(cx: &Context) -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), skip("needs root"));
    unshare(CloneFlags::CLONE_NEWUSER).map_err(|_| skip("cannot make a user namespace"))?;
    let expect_denied = |what, path| fails_with(what, File::open(path), Errno::EPERM);
    expect_denied("opening the device", &cx.device)?;
    expect_denied("opening the /proc file", &cx.proc_file)
}

fn pid_namespace(cx: &Context) -> Result<()> {
    let outsider = Workload::new(BUSY_LOOP)?;
    unshare(CloneFlags::CLONE_NEWPID).map_err(|_| skip("cannot make a pid namespace"))?;
    cx.in_child(|| {
        let insider = Workload::new(BUSY_LOOP)?;
        let mut reader = cx.classic()?;
        let mut session = cx.started(&timer())?;
        let mut traces = cx.collect(40, || reader.drain())?;
        for record in cx.collect(40, || session.drain())? {
            equal(
                "a main thread's id",
                record.sample.tid as i32,
                record.trace.pid,
            )?;
            traces.push(record.trace);
        }
        for trace in traces {
            ensure!(
                !outsider.matches(&trace),
                "a task outside the namespace was sampled"
            );
            ensure!(
                [1, insider.pid()].contains(&trace.pid),
                "a trace has pid {}",
                trace.pid
            );
        }
        Ok(())
    })
}

fn idle(cx: &Context) -> Result<()> {
    let (mut reader, mut session) = (cx.classic()?, cx.started(&timer())?);
    std::thread::sleep(Duration::from_millis(200));
    let configured = session.drain()?.into_iter().map(|record| record.trace);
    for trace in reader.drain()?.into_iter().chain(configured) {
        ensure!(trace.pid > 0, "a trace has pid {}", trace.pid);
    }
    Ok(())
}

/// Requests kernel frames with these capabilities, and returns whether they were granted.
fn sees_kernel(cx: &Context, capabilities: u64) -> Result<bool> {
    let workload = Workload::new(BUSY_LOOP.kind(Loop::Kernel))?;
    let device = cx.open()?;
    set_effective_caps(capabilities)?;
    let setup = timer().flags(abi::CONFIG_KERNEL);
    let mut session = RingReader::new(device, &setup)?;
    set_effective_caps(PERFMON)?;
    session.start()?;
    let is_granted = session.config.flags & abi::CONFIG_KERNEL != 0;
    for record in cx.records_of(&mut session, &workload, 10)? {
        let has_kernel = record.trace.addresses.iter().any(|it| it >> 63 != 0);
        ensure!(
            is_granted || !has_kernel,
            "KERNEL was cleared, yet a trace has a kernel address"
        );
    }
    Ok(is_granted)
}

fn kernel_forbidden(cx: &Context) -> Result<()> {
    ensure!(
        procfs::sysctl("perf_event_paranoid") > Some(1),
        skip("perf_event_paranoid lets everybody profile the kernel")
    );
    equal("KERNEL, without capabilities,", sees_kernel(cx, 0)?, false)
}

fn lockdown(cx: &Context) -> Result<()> {
    let state = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
    equal(
        "KERNEL",
        sees_kernel(cx, PERFMON)?,
        !state.contains("[confidentiality]"),
    )
}

fn handed_over(cx: &Context) -> Result<()> {
    let device = cx.open()?;
    cx.in_child(|| {
        set_effective_caps(0)?;
        timer().apply(&device).map(drop).context("CONFIGURE failed")
    })?;
    equal(
        "the opener's session",
        fdinfo(&device, "session")?.as_str(),
        "configured",
    )
}
