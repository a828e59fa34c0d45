//! ABI checks of which tasks and CPUs the kernel module samples. A trace is one raw sample.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::time::{ClockId, clock_gettime};

use super::prelude::*;
use crate::diagnose::abi_check::fixture::new_memfd;
use crate::diagnose::abi_check::workload::{pause, pin};

pub const CHECKS: &[Check] = &[
    check!(
        system,
        "no threads and no mask mean every task on every CPU"
    ),
    check!(threads, "only the given threads are sampled"),
    check!(
        ended,
        "threads that have exited are skipped; if all have, it is ESRCH"
    ),
    check!(
        inherit,
        "with INHERIT, and only then, new threads and children are sampled too"
    ),
    check!(
        on_exec,
        "with ON_EXEC, sampling waits for the target's next exec"
    ),
    check!(
        cgroup,
        "with CGROUP, only tasks in or below the cgroup are kept"
    ),
    check!(cpu_mask, "only the mask's CPUs get a ring and are sampled"),
    check!(
        hotplug,
        "the whole system includes CPUs that come online later"
    ),
    check!(
        late_rings,
        "with LATE_RINGS, an offline CPU's ring is ENODEV until it is online, then counted"
    ),
    check!(
        cpu_clocks,
        "with CPU_CLOCKS, just the targets and their descendants are kept, orphans too"
    ),
    check!(cpu_clocks_on_exec, "with CPU_CLOCKS, ON_EXEC still works"),
    check!(
        short_threads,
        "with CPU_CLOCKS, threads far shorter than a period are sampled"
    ),
    check!(
        interrupts,
        "with INTERRUPTS, IRQs on an idle CPU are sampled as pid 0, and idle time is skipped"
    ),
];

fn system(cx: &Context) -> Result<()> {
    let mut session = cx.started(&timer())?;
    for cpu in cpus()? {
        let workload = Workload::new(BUSY_LOOP.cpu(cpu))?;
        let records = cx.records_of(&mut session, &workload, 1);
        equal(
            "the ring",
            records.with_context(|| format!("on CPU {cpu}"))?[0].cpu,
            cpu,
        )?;
    }
    Ok(())
}

fn threads(cx: &Context) -> Result<()> {
    let (first, _other) = (Workload::new(BUSY_LOOP)?, Workload::new(BUSY_LOOP)?);
    let second = Workload::new(BUSY_LOOP.in_thread())?;
    let setup = timer()
        .thread(first.pid())
        .thread(cx.wait_for("a thread", || second.thread())?);
    let (mut session, mut seen) = (cx.started(&setup)?, Vec::new());
    cx.wait_until("traces of both threads", || {
        seen.extend(session.drain()?.iter().map(|record| record.sample.tid));
        ensure!(
            seen.iter().all(|tid| setup.threads.contains(tid)),
            "another thread was sampled"
        );
        Ok(seen.len() >= 40 && setup.threads.iter().all(|tid| seen.contains(tid)))
    })
}

fn ended(cx: &Context) -> Result<()> {
    let (workload, exiting) = (Workload::new(BUSY_LOOP)?, fork_stopped(|| ())?);
    let alone = timer().thread(exiting.pid());
    let both = alone.clone().thread(workload.pid());
    let (early_alone, mut early_both) = (cx.configured(&alone)?, cx.configured(&both)?);
    drop(exiting);
    let (configure, start) = (alone.apply(&cx.open()?), early_alone.device.start());
    fails_with("CONFIGURE with no live thread", configure, Errno::ESRCH)?;
    fails_with("START with no live thread", start, Errno::ESRCH)?;
    early_both.start()?;
    cx.records_of(&mut early_both, &workload, 1)?;
    cx.records_of(&mut cx.started(&both)?, &workload, 1)
        .map(drop)
}

fn inherit(cx: &Context) -> Result<()> {
    for (flags, expected) in [(abi::CONFIG_INHERIT, 20), (0, 0)] {
        let faults = Faults::new(10)?;
        let mut target = fork_stopped(|| {
            // Fault in a grandchild process, then in a thread. Each has its own copy of the pages.
            let _ = fatal_signal(|| _ = fatal_signal(|| faults.touch_all()));
            std::thread::scope(|scope| _ = scope.spawn(|| faults.touch_all()));
        })?;
        let setup = Setup::new(&[Faults::EVENT])
            .thread(target.pid())
            .flags(flags);
        let mut session = cx.started(&setup)?;
        resume(&mut target)?;
        let found = faults.filter(session.drain()?).len();
        ensure!(
            session.lost() == 0,
            skip("the descendants' other faults filled a ring")
        );
        equal(
            &format!("the number of descendants' faults with flags {flags}"),
            found,
            expected,
        )?;
    }
    Ok(())
}

fn on_exec(cx: &Context) -> Result<()> {
    let faults = Faults::new(10)?;
    let mut target = fork_stopped(|| {
        faults.touch_all();
        pause();
        let _ = Command::new("/proc/self/exe")
            .arg("--version")
            .stdout(Stdio::null())
            .exec();
    })?;
    let setup = Setup::new(&[Faults::EVENT])
        .thread(target.pid())
        .flags(abi::CONFIG_ON_EXEC);
    let session = cx.started(&setup)?;
    resume(&mut target)?;
    equal("`produced` before the exec", session.produced(), 0)?;
    resume(&mut target)?;
    ensure!(session.produced() > 0, "nothing was sampled after the exec");
    Ok(())
}

pub fn own_cgroup() -> Result<PathBuf> {
    let text = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let name = text.lines().find_map(|line| line.strip_prefix("0::/"));
    let dir = name.map(|name| Path::new("/sys/fs/cgroup").join(name));
    dir.filter(|dir| dir.join("cgroup.controllers").exists())
        .ok_or_else(|| skip("there is no cgroup v2 at /sys/fs/cgroup"))
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn cgroup(cx: &Context) -> Result<()> {
    let parent = own_cgroup()?.join(format!("sysprof-abi-check-{}", std::process::id()));
    let child = parent.join("below");
    let _undo = OnDrop(|| _ = (fs::remove_dir(&child), fs::remove_dir(&parent)));
    fs::create_dir_all(&child).map_err(|_| skip("cannot make a cgroup"))?;
    let (inside, below) = (Workload::new(BUSY_LOOP)?, Workload::new(BUSY_LOOP)?);
    let _outside = Workload::new(BUSY_LOOP)?;
    fs::write(parent.join("cgroup.procs"), inside.pid().to_string())?;
    fs::write(child.join("cgroup.procs"), below.pid().to_string())?;

    let (dir, mut setup) = (File::open(&parent)?, timer().flags(abi::CONFIG_CGROUP));
    setup.config.cgroup_fd = dir.as_raw_fd();
    let (mut session, mut seen) = (cx.started(&setup)?, Vec::new());
    let members = [inside.pid(), below.pid()];
    cx.wait_until("traces from both cgroups", || {
        seen.extend(session.drain()?.iter().map(|record| record.trace.pid));
        ensure!(
            seen.iter().all(|pid| members.contains(pid)),
            "a task outside was sampled"
        );
        Ok(seen.len() >= 40 && members.iter().all(|pid| seen.contains(pid)))
    })
}

fn cpu_mask(cx: &Context) -> Result<()> {
    let [other, .., chosen] = cpus()?[..] else {
        return Err(skip("needs two CPUs"));
    };
    let on = |cpu| Workload::new(BUSY_LOOP.cpu(cpu));
    let (inside, outside) = (on(chosen)?, on(other)?);
    let both = timer().thread(inside.pid()).thread(outside.pid());
    for setup in [timer(), both] {
        let mut session = cx.started(&setup.cpu(chosen))?;
        let with_rings = session.rings.iter().map(|ring| ring.cpu).collect();
        equal("the list of CPUs with rings", with_rings, vec![chosen])?;
        for record in cx.collect(30, || session.drain())? {
            ensure!(record.trace.pid != outside.pid(), "CPU {other} was sampled");
        }
    }
    Ok(())
}

fn set_online(cpu: usize, state: &str) -> std::io::Result<()> {
    fs::write(format!("/sys/devices/system/cpu/cpu{cpu}/online"), state)
}

/// Picks a CPU to take offline. The guard brings it back online.
fn hotplug_cpu(cx: &Context) -> Result<(usize, OnDrop<impl FnMut()>)> {
    cx.require_disruptive("takes a CPU offline")?;
    let [_, .., cpu] = cpus()?[..] else {
        return Err(skip("needs two CPUs"));
    };
    Ok((cpu, OnDrop(move || _ = set_online(cpu, "1"))))
}

/// Brings a CPU online and starts a workload on it.
fn start_on_offline_cpu(cx: &Context, cpu: usize) -> Result<Workload> {
    set_online(cpu, "1")?;
    // A cpuset takes a moment to get the CPU back.
    cx.wait_for("the CPU", || Ok(Workload::new(BUSY_LOOP.cpu(cpu)).ok()))
}

fn hotplug(cx: &Context) -> Result<()> {
    let (cpu, _undo) = hotplug_cpu(cx)?;
    let mut older = cx.started(&timer())?;
    set_online(cpu, "0").map_err(|_| skip("cannot take a CPU offline"))?;
    let (mut newer, mut classic) = (cx.started(&timer())?, cx.classic()?);
    let workload = start_on_offline_cpu(cx, cpu)?;
    cx.records_of(&mut older, &workload, 1)
        .context("in a session started before the CPU went offline")?;
    cx.records_of(&mut newer, &workload, 1)
        .context("in a session started while the CPU was offline")?;
    cx.trace_of(&mut classic, &workload)
        .map(drop)
        .context("in a classic session")
}

fn late_rings(cx: &Context) -> Result<()> {
    let (cpu, _undo) = hotplug_cpu(cx)?;
    set_online(cpu, "0").map_err(|_| skip("cannot take a CPU offline"))?;
    let mut session = cx.started(&timer().flags(abi::CONFIG_LATE_RINGS))?;
    let offset = cpu as u64 * session.config.ring_bytes;
    let mapping = session.device.map(offset, page_size());
    fails_with("mapping an offline CPU's ring", mapping, Errno::ENODEV)?;
    let before = session.rings.len();
    expect_fdinfo(&session.device, "rings", &before.to_string())?;
    let workload = start_on_offline_cpu(cx, cpu)?;
    cx.records_of(&mut session, &workload, 1)?;
    for ring in &session.rings {
        let count = ring.mapping.words()[0x102020 / 8].get();
        equal("the count of rings", count, before as u64 + 1)?;
    }
    Ok(())
}

fn cpu_clocks(cx: &Context) -> Result<()> {
    const BOTH: u32 = abi::CONFIG_CPU_CLOCKS | abi::CONFIG_INHERIT;
    let outsider = Workload::new(BUSY_LOOP)?;
    // The shell leaves a busy orphan, which exits when this process closes the pipe.
    let mut shell = Command::new("sh")
        .args(["-c", "read -r go; (while echo; do i=0; while [ $((i += 1)) -lt 2000 ]; do :; done; done) & echo $!"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let target = shell.id() as i32;
    let mut inheriting = cx.started(&timer().thread(target).flags(BOTH))?;
    let mut alone = cx.started(&timer().thread(target).flags(abi::CONFIG_CPU_CLOCKS))?;
    let mut output = BufReader::new(shell.stdout.take().context("no pipe")?).lines();
    shell.wait()?;
    let orphan = output.find_map(|line| line.ok()?.parse().ok());
    let orphan: i32 = orphan.context("the shell started nothing")?;
    cx.wait_for_samples(&outsider)?;
    let mut seen = 0;
    cx.wait_until("traces of the orphan", || {
        for record in inheriting.drain()? {
            let pid = record.trace.pid;
            ensure!(pid == target || pid == orphan, "process {pid} was sampled");
            seen += usize::from(pid == orphan);
        }
        Ok(seen >= 40)
    })?;
    let records = alone.drain()?;
    let others = records.iter().filter(|it| it.trace.pid != target).count();
    equal("the number of others' traces without INHERIT", others, 0)
}

fn cpu_clocks_on_exec(cx: &Context) -> Result<()> {
    let mut target = fork_stopped(|| {
        work_for(Duration::from_millis(50));
        pause();
        let _ = Command::new("sh")
            .args(["-c", "while :; do :; done"])
            .exec();
    })?;
    let flags = abi::CONFIG_CPU_CLOCKS | abi::CONFIG_ON_EXEC;
    let session = cx.started(&timer().thread(target.pid()).flags(flags))?;
    resume(&mut target)?;
    equal("`produced` before the exec", session.produced(), 0)?;
    target.signal(nix::sys::signal::Signal::SIGCONT)?;
    cx.wait_until("a trace after the exec", || Ok(session.produced() > 0))
}

/// Spins for this much thread CPU time.
fn work_for(time: Duration) {
    let used =
        || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::MAX, Duration::from);
    let end = used().saturating_add(time);
    while used() < end {}
}

fn short_threads(cx: &Context) -> Result<()> {
    // At this rate, a per-thread clock would first fire after 54 ms.
    const SLOW_HZ: u64 = 10;
    let pid = std::process::id();
    let flags = abi::CONFIG_CPU_CLOCKS | abi::CONFIG_INHERIT;
    let mut session = cx.started(&Setup::new(&[clock(SLOW_HZ)]).main_thread().flags(flags))?;
    let thread_records = || {
        for _ in 0..10 {
            std::thread::scope(|scope| _ = scope.spawn(|| work_for(Duration::from_millis(4))));
        }
        let records = session.drain()?.into_iter();
        Ok(records.filter(|record| record.sample.tid != pid).collect())
    };
    cx.collect(5, thread_records).map(drop)
}

fn interrupts(cx: &Context) -> Result<()> {
    const FAST_HZ: u64 = 2000;
    let cpu = cpus()?[0];
    pin(0, cpu)?;
    let flags = abi::CONFIG_INTERRUPTS | abi::CONFIG_KERNEL;
    let mut session = cx.started(&Setup::new(&[clock(FAST_HZ)]).cpu(cpu).flags(flags))?;
    ensure!(
        session.config.flags & flags == flags,
        skip("INTERRUPTS or KERNEL was not granted")
    );
    let mut idle_records = |sleep| {
        std::thread::sleep(Duration::from_millis(sleep));
        let records = session.drain()?.into_iter();
        anyhow::Ok(records.filter(|it| it.trace.pid == 0).collect::<Vec<_>>())
    };
    // Sleep past the point where perf throttles a counter that fires without a scheduler tick.
    let mut idle_traces = 0;
    for _ in 0..4 {
        idle_traces += idle_records(100)?.len();
    }
    ensure!(
        idle_traces < 200,
        "{idle_traces} of 800 idle ticks gave a trace"
    );
    // A softirq frees these inodes after an RCU grace period, while this process sleeps.
    let records = cx.collect(1, || {
        (0..300).try_for_each(|_| new_memfd().map(drop))?;
        idle_records(50)
    })?;
    let Record { sample, trace, .. } = &records[0];
    equal(
        "`tid` and `end`",
        (sample.tid, sample.end),
        (0, abi::END_NO_USER_STACK),
    )?;
    ensure!(sample.n_kernel > 0, "there are no kernel frames");
    equal(
        "`n_addresses`",
        trace.addresses.len(),
        sample.n_kernel.into(),
    )
}
