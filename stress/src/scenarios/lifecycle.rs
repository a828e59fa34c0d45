//! Races loading and unloading the kernel module against the operations on a session (one open of
//! its device): open, configure, `mmap` and close.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Instant;

use crate::session::{self, AREA_BYTES, DEVICE, PROC_FILE, Session, Settings, TRACE_BYTES, errno};
use crate::sys::memory::Region;
use crate::sys::{self, process::Child};
use crate::{Run, eventually, kernel, random_sleep};

fn random_session(random: &mut fastrand::Rng) -> io::Result<()> {
    match random.u8(..4) {
        0 => {
            let mut file = File::open(PROC_FILE)?;
            let _watcher = sys::epoll(&file)?;
            sys::poll(file.as_raw_fd(), random.i32(0..5));
            let status = errno(file.read(&mut [0; TRACE_BYTES]));
            assert!(matches!(status, 0 | libc::EAGAIN), "read: {status}");
        }
        1 => {
            let file = File::open(DEVICE)?;
            let (_watcher, area) = (sys::epoll(&file)?, Region::read_only(&file, 0, AREA_BYTES)?);
            drop(file);
            random_sleep(random, 5000);
            assert!(area.words()[0].load(Relaxed) < 256);
        }
        _ => {
            let mut session = Session::new(&Settings::random(random))?;
            session::start(&session.file)?;
            sys::poll(session.file.as_raw_fd(), random.i32(0..5));
            session.drain(|_| ());
            if random.bool() {
                session.stop();
            }
        }
    }
    Ok(())
}

/// Checks that the module cannot be unloaded while anything refers to a session, and can after.
pub fn pinned(_: &Run) -> String {
    let assert_pinned = |by: &str| assert_eq!(errno(kernel::unload()), libc::EWOULDBLOCK, "{by}");
    let reload = || {
        kernel::unload_when_unused();
        kernel::load().unwrap();
    };
    for path in [DEVICE, PROC_FILE] {
        let file = File::open(path).unwrap();
        let watcher = sys::epoll(&file).unwrap();
        assert_pinned(path);
        drop(file);
        reload();
        assert!(!sys::poll(watcher.as_raw_fd(), 0));
    }

    let area = Region::read_only(&File::open(DEVICE).unwrap(), 0, AREA_BYTES).unwrap();
    assert_pinned("a mapping");
    let child = Child::repeat(|| _ = area.words()[0].load(Relaxed));
    drop(area);
    assert_pinned("a child's mapping");
    child.kill();
    reload();

    // A stopped session never becomes readable, so the poll blocks until its timeout.
    let file = File::open(DEVICE).unwrap();
    Settings::system(&[session::FAULTS]).apply(&file).unwrap();
    let fd = file.as_raw_fd();
    let (send, receive) = mpsc::channel();
    let poller = thread::spawn(move || {
        send.send(sys::process::tid()).unwrap();
        sys::poll(fd, 5000)
    });
    let stack = format!("/proc/self/task/{}/stack", receive.recv().unwrap());
    eventually("the poll", || kernel::read(&stack).contains("poll"));
    drop(file);
    assert_pinned("a poll of a closed descriptor");
    assert!(!poller.join().unwrap());
    "open, watched, mapped, inherited and polled".into()
}

/// In each round, two threads try to open a session while a third loads and unloads the module.
pub fn unload(run: &Run) -> String {
    const USERS: usize = 2;
    let rounds = run.size(20, 1000);
    let (round, mut busy) = (Barrier::new(USERS + 1), 0);
    let [attempts, too_late, unloaded] = [0; 3].map(AtomicU64::new);
    kernel::unload().unwrap();
    let user = |stream| {
        let mut random = run.random(stream);
        for number in 0..rounds as u64 {
            round.wait();
            let began = Instant::now();
            // Retry until the module is loaded, or has already been unloaded again.
            while let Err(error) = random_session(&mut random) {
                let is_absent = matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV));
                if !is_absent {
                    eprintln!("a session failed: {error}");
                    std::process::exit(1);
                }
                if unloaded.load(Relaxed) > number {
                    too_late.fetch_add(1, Relaxed);
                    break;
                }
                random_sleep(&mut random, 20_000);
                // Retrying too often would starve the module load in a slow guest.
                thread::sleep(began.elapsed() / 16);
            }
            attempts.fetch_add(1, Relaxed);
        }
    };
    thread::scope(|scope| {
        for stream in 1..=USERS {
            scope.spawn(move || user(stream));
        }
        let mut random = run.random(0);
        for _ in 0..rounds {
            round.wait();
            kernel::load().unwrap();
            random_sleep(&mut random, 50_000);
            eventually("rmmod", || {
                let status = errno(kernel::unload());
                assert!(matches!(status, 0 | libc::EWOULDBLOCK), "rmmod: {status}");
                busy += u64::from(status != 0);
                status == 0
            });
            unloaded.fetch_add(1, Relaxed);
        }
    });
    kernel::load().unwrap();
    let (too_late, attempts) = (too_late.into_inner(), attempts.into_inner());
    let sessions = attempts - too_late;
    assert!(sessions >= rounds as u64 / 10 && busy > 0, "nothing raced");
    format!("{rounds} rounds, {sessions} sessions, {too_late} too late, rmmod failed {busy} times")
}

/// Kills processes at random points in their sessions. Their share of the module's global limits
/// must be released.
pub fn kill(run: &Run) -> String {
    let (rounds, mut random) = (run.size(10, 50), run.random(0));
    for round in 0..rounds {
        let victims = [1, 2].map(|stream| {
            let mut random = run.random(2 * round + stream);
            Child::repeat(|| random_session(&mut random).unwrap())
        });
        for victim in victims {
            random_sleep(&mut random, 400_000);
            victim.kill();
        }
    }
    session::assert_no_quota_leaked();
    format!("{} kills", 2 * rounds)
}

/// Runs random operations on a shared file. Counts successful configurations and mappings of the
/// classic (sysprof 1.x) ring.
fn random_ops(mut file: &File, random: &mut fastrand::Rng, [configured, classic]: &[AtomicU64; 2]) {
    for _ in 0..8 {
        let status = match random.u8(..8) {
            0 | 1 => errno(Settings::random(random).apply(file).inspect(|_| {
                configured.fetch_add(1, Relaxed);
            })),
            2 | 3 => errno(session::start(file)),
            4 => errno(session::stop(file)),
            5 => errno(Region::read_only(file, 0, AREA_BYTES).inspect(|area| {
                assert!(area.words()[0].load(Relaxed) < 256);
                let is_classic = session::fdinfo(file).contains("classic");
                classic.fetch_add(is_classic.into(), Relaxed);
            })),
            6 => errno(file.read(&mut [0])),
            _ => i32::from(sys::poll(file.as_raw_fd(), 2)) * libc::EBUSY,
        };
        let expected = [0, libc::EBUSY, libc::EINVAL, libc::ESRCH];
        assert!(expected.contains(&status), "error {status}");
    }
}

/// Shares one open file between two processes with two threads each.
pub fn shared(run: &Run) -> String {
    let (rounds, mut n_configured) = (run.size(8, 50), 0);
    for round in 0..rounds {
        let (file, page) = (File::open(DEVICE).unwrap(), Region::shared(1));
        let successes = page.words().first_chunk().unwrap();
        let two_threads = |process: usize| {
            thread::scope(|scope| {
                for thread in 0..2 {
                    let (file, stream) = (&file, 4 * round + 2 * process + thread);
                    scope.spawn(move || random_ops(file, &mut run.random(stream), successes));
                }
            });
        };
        let child = Child::fork(|| two_threads(1));
        two_threads(0);
        child.join();
        let [configured, classic] = successes.each_ref().map(|count| count.load(Relaxed));
        assert!(configured + classic.min(1) <= 1, "two kinds of session");
        let is_configured = session::fdinfo(&file).contains("configured");
        assert_eq!(is_configured, configured == 1);
        n_configured += configured;
    }
    session::assert_no_quota_leaked();
    format!("{rounds} files, {n_configured} of them configured, each once")
}
