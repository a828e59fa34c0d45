//! Stress tests for the kernel module, run in the guest (the QEMU test VM) by `scripts/stress`.
//! `docs/safety.md` lists the scenarios.
//!
//! Each scenario runs in its own process with a deadline and a freshly loaded module, and fails by
//! panicking. Afterwards the module must unload and the kernel must have reported no bug.

mod kernel;
mod scenarios;
mod session;
mod sys;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use sys::process::Child;

/// Far longer than any scenario takes in an emulated guest on a busy host.
const DEADLINE: Duration = Duration::from_secs(3600);
/// Limit of the polling backoff. In a slow guest, polling costs as much as the awaited work.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The settings of this stress run.
struct Run {
    seed: u64,
    is_short: bool,
    programs: PathBuf,
}

impl Run {
    /// Returns an iteration count: `short` for `scripts/stress --short`, and otherwise `full`.
    fn size(&self, short: usize, full: usize) -> usize {
        if self.is_short { short } else { full }
    }

    /// Returns a generator that depends only on the seed and `stream`.
    fn random(&self, stream: usize) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.seed ^ ((stream as u64) << 32))
    }

    fn program(&self, name: &str) -> PathBuf {
        self.programs.join(name)
    }
}

/// Polls until `happened` returns true, and panics after five minutes.
#[track_caller]
fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let began = Instant::now();
    while !happened() {
        assert!(began.elapsed().as_secs() < 300, "gave up waiting: {what}");
        std::thread::sleep(
            Duration::from_millis(1)
                .max(began.elapsed() / 4)
                .min(MAX_POLL_INTERVAL),
        );
    }
}

/// Sleeps for a random time of up to `max`, `max / 10` or `max / 100` microseconds.
fn random_sleep(random: &mut fastrand::Rng, max: u64) {
    let max = max / 10u64.pow(random.u32(..3));
    std::thread::sleep(Duration::from_micros(random.u64(..=max)));
}

fn run_scenario(name: &str, body: impl FnOnce() -> String) -> bool {
    let began = Instant::now();
    let mut child = Child::fork(|| {
        let summary = body();
        println!("{name:<16} {:>4} s  {summary}", began.elapsed().as_secs());
    });
    while began.elapsed() < DEADLINE {
        if let Some(status) = child.try_wait() {
            return status.success();
        }
        std::thread::sleep(Duration::from_millis(250));
    }
    eprintln!("{name} hangs");
    kernel::print_blocked_tasks();
    std::mem::forget(child);
    false
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let ([mode, seed, programs, names @ ..], true) =
        (&arguments[..], Path::new("/run/vm/job").exists())
    else {
        eprintln!("This program can crash the machine that it runs on: use scripts/stress.");
        return ExitCode::from(2);
    };
    let run = Run {
        seed: seed.parse().expect("the seed is a number"),
        is_short: mode == "short",
        programs: programs.into(),
    };
    let known = scenarios::ALL.iter().map(|&(name, ..)| name);
    let known: Vec<&str> = known.chain(scenarios::GROUPS).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("There is no scenario '{name}', only: {}", known.join(" "));
        return ExitCode::from(2);
    }

    kernel::mount_filesystems();
    let kmemleak = kernel::open_kmemleak();
    for &(name, group, scenario) in scenarios::ALL {
        let is_chosen = names.iter().any(|it| it == name || it == group);
        let checked = || {
            kernel::load().expect("loading the module");
            let summary = scenario(&run);
            kernel::unload_when_unused();
            kernel::assert_healthy();
            summary
        };
        if is_chosen && !run_scenario(name, checked) {
            eprintln!("FAILED: scripts/stress --seed {seed} {name}");
            return ExitCode::FAILURE;
        }
    }
    let is_leak_free = run_scenario("kmemleak", || kernel::assert_no_leaks(kmemleak));
    ExitCode::from(u8::from(!is_leak_free))
}
