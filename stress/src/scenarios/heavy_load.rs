//! Tests sampling under fork storms, concurrent renames, excessive sampling rates and idle CPUs.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use sysprof_abi as abi;

use super::stacks::chain;
use crate::session::{self, DEVICE, FAULTS, FILE_READS, MIGRATIONS, SWITCHES};
use crate::session::{Session, Settings, Trace, clock};
use crate::sys::memory::{PAGE, Region};
use crate::sys::process::{self, Child};
use crate::sys::{self, forged_regs};
use crate::{Run, eventually, kernel};

/// Forks, spawns threads, execs and exits under every kind of session, while an inheriting session
/// repeatedly starts and stops.
pub fn storms(run: &Run) -> String {
    let rounds = run.size(15, 100);
    let cgroup = File::open("/sys/fs/cgroup").unwrap();
    let events = [clock(500), SWITCHES, MIGRATIONS, FILE_READS];
    let system = Settings {
        cgroup_fd: std::os::fd::AsRawFd::as_raw_fd(&cgroup),
        ..Settings::system(&events).flags(abi::CONFIG_KERNEL | abi::CONFIG_CGROUP)
    };
    // An unconfigured file is a classic (sysprof 1.x) session, which samples every CPU.
    let _classic = File::open(DEVICE).unwrap();
    let mut system = Session::started(&system.stack(2048));
    let storm = |stream| {
        let mut random = run.random(stream);
        let exec = || panic!("{}", Command::new(run.program("nothing")).exec());
        for _ in 0..rounds {
            let kind = random.u8(..4);
            let child = Child::fork(|| match kind {
                0 => (),
                1 => exec(),
                2 => (0..3).for_each(|_| drop(thread::spawn(thread::yield_now))),
                // A non-leader thread execs, and takes over the leader's ID.
                _ => thread::scope(|scope| drop(scope.spawn(exec))),
            });
            child.join();
        }
    };
    let mut children = [1, 2, 3].map(|stream| Child::fork(move || storm(stream)));
    let pids = children.each_ref().map(|child| child.pid as u32);
    let inheriting = Settings::threads(&pids, &[clock(500), FAULTS, FILE_READS]);
    let mut inheriting = Session::new(&inheriting.flags(abi::CONFIG_INHERIT).stack(2048)).unwrap();
    let (mut delivered, mut stackless) = (0, 0);
    let mut check = |trace: &Trace| {
        let (kernel, user) = trace.addresses.split_at(trace.sample.n_kernel.into());
        assert!(trace.pid > 0 && trace.sample.tid > 0, "{trace:x?}");
        assert!(kernel.iter().all(|ip| ip >> 63 == 1), "{trace:x?}");
        assert!(user.first().is_none_or(|ip| ip >> 63 == 0), "{trace:x?}");
        assert_eq!(user.is_empty(), trace.sample.end == abi::END_NO_USER_STACK);
        stackless += u64::from(user.is_empty());
    };
    while children.iter_mut().any(|child| child.try_wait().is_none()) {
        let status = session::errno(session::start(&inheriting.file));
        assert!(matches!(status, 0 | libc::ESRCH), "START: {status}");
        for _ in 0..5 {
            thread::sleep(Duration::from_millis(40));
            delivered += system.drain(&mut check) + inheriting.drain(&mut check);
        }
        inheriting.stop();
    }
    children.into_iter().for_each(Child::join);
    system.stop();
    delivered += system.drain(&mut check) + inheriting.drain(&mut check);
    let produced = [&system, &inheriting].map(|session| session::count(&session.file, "produced"));
    let lost = system.lost() + inheriting.lost();
    assert_eq!(delivered + lost, produced.iter().sum());
    assert!(stackless > 0 && produced[1] > 0);
    let processes = 3 * rounds;
    format!("{processes} processes, {delivered} traces, {stackless} without a user stack")
}

/// Checks the paths in file-read samples while links and directories are renamed and removed.
pub fn file_reads(run: &Run) -> String {
    let shell = |line: &str| {
        let status = Command::new("sh").args(["-ec", line]).status().unwrap();
        assert!(status.success(), "{line}");
    };
    shell("mkfs.ext2 -qF /dev/vda; mkdir -p /tmp/disk; /run/vm/busybox mount /dev/vda /tmp/disk");
    let mut session = Session::started(&Settings::this_thread(&[FILE_READS]));
    fs::write("/tmp/disk/data", [1; PAGE]).unwrap();
    let renamer = Child::repeat(|| {
        fs::create_dir("/tmp/disk/a").unwrap();
        fs::hard_link("/tmp/disk/data", "/tmp/disk/a/link").unwrap();
        fs::rename("/tmp/disk/a", "/tmp/disk/b").unwrap();
        fs::remove_file("/tmp/disk/b/link").unwrap();
        fs::remove_dir("/tmp/disk/b").unwrap();
    });
    let file = File::open("/tmp/disk/data").unwrap();
    file.sync_all().unwrap();
    let (wanted, mut with_path) = (run.size(50, 300), 0);
    // Paging in this program's own code causes file reads too.
    let own_code = fs::read_to_string("/proc/self/maps").unwrap();
    let own_code: Vec<&str> = (own_code.lines())
        .filter_map(|line| Some(&line[line.find('/')?..]))
        .collect();
    eventually("reads from the disk", || {
        sys::evict(&file);
        file.read_exact_at(&mut [0], 0).unwrap();
        session.drain(|trace| {
            let bytes = trace.payload.iter().flat_map(|word| word.to_le_bytes());
            let name = bytes.take(trace.sample.name_bytes.into()).collect();
            let name = String::from_utf8(name).unwrap();
            if !own_code.contains(&&*name) {
                assert!(["/data", "/a/link", "/b/link"].contains(&&*name), "{name}");
                with_path += 1;
            }
        });
        with_path >= wanted
    });
    renamer.kill();
    drop((file, session));
    shell("/run/vm/busybox umount /tmp/disk");
    format!("{with_path} reads, all with paths")
}

/// Spins on every CPU, under 500 frames that are `stride` words apart, until each session has 100
/// such samples. Returns how long ten forks then take.
fn time_under_load(sessions: &mut [Session], stride: usize) -> Duration {
    let stack = Region::populated((500 * stride * 8).div_ceil(PAGE));
    let spinner = |cpu| {
        Child::fork(|| {
            process::set_affinity([cpu]);
            let registers = chain(&stack.words()[..500 * stride], stride, 1, 0);
            loop {
                forged_regs::run_with(registers, &AtomicU64::new(0), u64::MAX);
            }
        })
    };
    let spinners: Vec<Child> = (0..kernel::n_cpus()).map(spinner).collect();
    for session in &*sessions {
        session::start(&session.file).unwrap();
    }
    for session in &mut *sessions {
        let mut deep = 0;
        eventually("deep traces", || {
            session.drain(|trace| deep += u32::from(trace.addresses.len() > 500));
            deep >= 100
        });
    }
    let began = Instant::now();
    for _ in 0..10 {
        Child::fork(|| thread::sleep(Duration::from_millis(1))).join();
    }
    let took = began.elapsed();
    sessions.iter().for_each(Session::stop);
    spinners.into_iter().for_each(Child::kill);
    assert!(took.as_secs() < 120, "the guest does not respond");
    took
}

/// Checks that the kernel module throttles excessive rates, so that the machine stays responsive.
pub fn overload(_: &Run) -> String {
    let new_session = |rate, stack_bytes| {
        let settings = Settings::system(&[clock(rate)]).flags(abi::CONFIG_KERNEL);
        Session::new(&settings.stack(stack_bytes)).unwrap()
    };
    let rate_per_session = abi::MAX_TOTAL_RATE / abi::MAX_SESSIONS;
    let mut results = Vec::new();
    // In the last case the frames are so far apart that each needs its own read of user memory.
    for (count, rate, stack_bytes, stride) in [
        (2, abi::MAX_RATE, 8192, 2),
        (abi::MAX_SESSIONS, rate_per_session, 0, 2),
        (1, 2000, abi::MAX_STACK_BYTES, 512),
    ] {
        let mut sessions: Vec<Session> =
            (0..count).map(|_| new_session(rate, stack_bytes)).collect();
        let took = time_under_load(&mut sessions, stride).as_millis();
        let throttled = |session: &Session| session::count(&session.file, "throttled");
        let throttled: u64 = sessions.iter().map(throttled).sum();
        assert!(
            throttled > 0 || rate * count <= 2000,
            "no throttling at {count} x {rate} Hz"
        );
        results.push(format!(
            "{count} x {rate} Hz: {throttled} throttled, 10 forks in {took} ms"
        ));
    }
    results.join("; ")
}

/// Checks that idle CPUs are not throttled, although no tick resets perf's interrupt count there.
pub fn idle(_: &Run) -> String {
    let mut session = Session::started(&Settings::system(&[clock(1900)]));
    thread::sleep(Duration::from_secs(4));
    session.stop();
    let mut traces = session.drain(|_| ());
    traces += session.lost();
    let throttled = session::count(&session.file, "throttled");
    assert_eq!(throttled, 0, "idle time counts as throttling");
    format!("{traces} traces, none throttled")
}

/// Checks that a task that runs for 0.7 of a sampling period is sampled.
pub fn short_task(_: &Run) -> String {
    let mut session =
        Session::started(&Settings::this_thread(&[clock(1)]).flags(abi::CONFIG_INHERIT));
    let page = Region::shared(1);
    Child::fork(|| {
        page.words()[0].store(process::tid().into(), Relaxed);
        while process::cpu_time() < Duration::from_millis(700) {}
    })
    .join();
    let (child, mut samples) = (page.words()[0].load(Relaxed) as i32, 0);
    session.drain(|trace| samples += u32::from(trace.pid == child));
    // A slow exit may add a second sample.
    assert!(samples > 0);
    "sampled in 0.7 of a period".into()
}
