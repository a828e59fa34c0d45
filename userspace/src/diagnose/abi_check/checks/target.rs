//! Which tasks and CPUs a configured session samples.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::prelude::*;
use crate::diagnose::abi_check::subject::pause;

pub const CHECKS: &[Check] = &[
    check!(
        system,
        "no threads and no mask mean every task on every CPU"
    ),
    check!(threads, "only the given threads are sampled"),
    check!(
        ended,
        "threads that have ended are passed over; if all have, it is ESRCH"
    ),
    check!(
        inherit,
        "with INHERIT, and only then, what the threads create is sampled too"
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
];

fn system(cx: &Context) -> Result<()> {
    let mut session = cx.started(&timer())?;
    for cpu in cpus()? {
        let subject = Subject::on_cpu(cpu)?;
        let records = cx.records_of(&mut session, &subject, 1);
        equal(
            "the ring",
            records.with_context(|| format!("on CPU {cpu}"))?[0].cpu,
            cpu,
        )?;
    }
    Ok(())
}

fn threads(cx: &Context) -> Result<()> {
    let (first, _other) = (Subject::new(PLAIN)?, Subject::new(PLAIN)?);
    let second = Subject::new(Plan {
        in_thread: true,
        ..PLAIN
    })?;
    let mut setup = timer()
        .thread(first.pid())
        .thread(cx.find("a thread", || second.thread())?);
    setup.threads.sort_unstable();
    let (mut session, mut seen) = (cx.started(&setup)?, Vec::new());
    cx.until("traces of both threads", || {
        seen.extend(session.drain()?.iter().map(|record| record.sample.tid));
        ensure!(
            seen.iter().all(|tid| setup.threads.contains(tid)),
            "another thread was sampled"
        );
        Ok(seen.len() >= 40 && setup.threads.iter().all(|tid| seen.contains(tid)))
    })
}

fn ended(cx: &Context) -> Result<()> {
    let (subject, doomed) = (Subject::new(PLAIN)?, held(|| ())?);
    let alone = timer().thread(doomed.pid());
    let mut both = alone.clone().thread(subject.pid());
    both.threads.sort_unstable();
    let (early_alone, mut early_both) = (cx.configured(&alone)?, cx.configured(&both)?);
    drop(doomed);
    refused(
        "CONFIGURE with no live thread",
        alone.apply(&cx.open()?),
        Errno::ESRCH,
    )?;
    refused(
        "START with no live thread",
        early_alone.device.start(),
        Errno::ESRCH,
    )?;
    early_both.start()?;
    cx.records_of(&mut early_both, &subject, 1)?;
    cx.records_of(&mut cx.started(&both)?, &subject, 1)
        .map(drop)
}

fn inherit(cx: &Context) -> Result<()> {
    for (flags, expected) in [(abi::CONFIG_INHERIT, 20), (0, 0)] {
        let faults = Faults::new(10)?;
        let mut target = held(|| {
            // A grandchild process, then a thread, each with its own copy of the pages.
            let _ = fatal_signal(|| _ = fatal_signal(|| faults.take_all()));
            std::thread::scope(|scope| _ = scope.spawn(|| faults.take_all()));
        })?;
        let setup = Setup::new(&[Faults::EVENT])
            .thread(target.pid())
            .flags(flags);
        let mut session = cx.started(&setup)?;
        resume(&mut target)?;
        let found = faults.among(session.drain()?).len();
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
    let mut target = held(|| {
        faults.take_all();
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

/// The folder of this process's cgroup.
pub fn own_cgroup() -> Result<PathBuf> {
    let text = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let name = text.lines().find_map(|line| line.strip_prefix("0::/"));
    let folder = name.map(|name| Path::new("/sys/fs/cgroup").join(name));
    folder
        .filter(|folder| folder.join("cgroup.controllers").exists())
        .ok_or_else(|| skip("there is no cgroup v2 at /sys/fs/cgroup"))
}

/// Undoes a change to the machine, however the check ends.
struct Undo<F: FnMut()>(F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn cgroup(cx: &Context) -> Result<()> {
    let upper = own_cgroup()?.join(format!("sysprof-abi-check-{}", std::process::id()));
    let lower = upper.join("below");
    let _undo = Undo(|| _ = (fs::remove_dir(&lower), fs::remove_dir(&upper)));
    fs::create_dir_all(&lower).map_err(|_| skip("cannot make a cgroup"))?;
    let (inside, below, _outside) = (
        Subject::new(PLAIN)?,
        Subject::new(PLAIN)?,
        Subject::new(PLAIN)?,
    );
    fs::write(upper.join("cgroup.procs"), inside.pid().to_string())?;
    fs::write(lower.join("cgroup.procs"), below.pid().to_string())?;

    let (folder, mut setup) = (File::open(&upper)?, timer().flags(abi::CONFIG_CGROUP));
    setup.config.cgroup_fd = folder.as_raw_fd();
    let (mut session, mut seen) = (cx.started(&setup)?, Vec::new());
    let members = [inside.pid(), below.pid()];
    cx.until("traces from both cgroups", || {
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
    let on = |cpu| Subject::on_cpu(cpu);
    let (inside, outside) = (on(chosen)?, on(other)?);
    let mut both = timer().thread(inside.pid()).thread(outside.pid());
    both.threads.sort_unstable();
    for setup in [timer(), both] {
        let mut session = cx.started(&setup.cpu(chosen))?;
        let with_rings = session.rings.iter().map(|ring| ring.cpu).collect();
        equal("the list of CPUs with rings", with_rings, vec![chosen])?;
        for record in cx.gather(30, || session.drain())? {
            ensure!(record.trace.pid != outside.pid(), "CPU {other} was sampled");
        }
    }
    Ok(())
}

fn hotplug(cx: &Context) -> Result<()> {
    cx.may_disrupt("takes a CPU offline")?;
    let [_, .., cpu] = cpus()?[..] else {
        return Err(skip("needs two CPUs"));
    };
    let switch = |state| fs::write(format!("/sys/devices/system/cpu/cpu{cpu}/online"), state);
    let _undo = Undo(|| _ = switch("1"));
    let mut older = cx.started(&timer())?;
    switch("0").map_err(|_| skip("cannot take a CPU offline"))?;
    let (mut newer, mut classic) = (cx.started(&timer())?, cx.classic()?);
    switch("1")?;
    // A cpuset takes a moment to get the CPU back.
    let subject = cx.find("the CPU", || Ok(Subject::on_cpu(cpu).ok()))?;
    cx.records_of(&mut older, &subject, 1)
        .context("in a session older than the CPU's absence")?;
    cx.records_of(&mut newer, &subject, 1)
        .context("in a session started in the CPU's absence")?;
    cx.trace_of(&mut classic, &subject)
        .map(drop)
        .context("in a classic session")
}
