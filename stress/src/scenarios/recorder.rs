//! Runs `sysprof-rs record` as root against hostile processes, CPU hotplug and the emulated PMU of
//! `scripts/vm --pmu`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{self, Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::sys::memory::{PAGE, Region};
use crate::sys::process::{Child, set_affinity, signal};
use crate::{Run, eventually, kernel};

const BACKENDS: [&str; 2] = ["module", "perf"];
const MAX_FILES: usize = 1024;

/// A system-wide recording from `start` to `finish`, saved in the current directory.
struct Recorder(process::Child);

impl Recorder {
    fn start(backend: &str) -> Self {
        let record = "sysprof-rs record -q -a -F 100 -o capture -b $0 -- sh -c 'echo; exec cat'";
        let script = format!("ulimit -n {MAX_FILES}; exec {record}");
        let mut child = Command::new("sh")
            .args(["-c", &script, backend])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let greeting = child.stdout.as_mut().unwrap().read_exact(&mut [0]);
        greeting.expect("the recorder starts");
        Self(child)
    }

    /// Runs `work` while the recorder is under `SIGSTOP`, so that it sees the events only later.
    fn while_stopped<T>(&self, work: impl FnOnce() -> T) -> T {
        let pid = self.0.id();
        signal(pid as i32, libc::SIGSTOP);
        let is_stopped = || kernel::read(&format!("/proc/{pid}/stat")).contains(") T ");
        eventually("the stop", is_stopped);
        let result = work();
        signal(pid as i32, libc::SIGCONT);
        thread::sleep(Duration::from_secs(1));
        result
    }

    /// Returns the recorder's open file count and anonymous RSS in kB.
    fn usage(&self) -> (usize, u64) {
        let dir = format!("/proc/{}", self.0.id());
        let status = kernel::read(&format!("{dir}/status"));
        let files = fs::read_dir(format!("{dir}/fd")).unwrap().count();
        (files, kernel::parse_field(&status, "RssAnon:"))
    }

    fn finish(mut self) -> FoldedStacks {
        drop(self.0.stdin.take());
        eventually("the recorder's end", || {
            self.0.try_wait().unwrap().is_some()
        });
        assert!(self.0.wait().unwrap().success());
        FoldedStacks(shell("sysprof-rs report capture --format folded"))
    }
}

struct FoldedStacks(String);

impl FoldedStacks {
    /// Returns the folded stacks of the process with this comm. Panics if there are none.
    #[track_caller]
    fn of_comm(&self, process: &str) -> String {
        let matches_comm = |line: &&str| line.split(';').next() == Some(process);
        let lines: Vec<&str> = self.0.lines().filter(matches_comm).collect();
        assert!(!lines.is_empty(), "no samples of {process}");
        lines.join("\n")
    }

    #[track_caller]
    fn assert_has_frame(&self, process: &str, function: &str) {
        let lines = self.of_comm(process);
        assert!(lines.contains(function), "no {function} in\n{lines}");
    }
}

#[track_caller]
fn shell(line: &str) -> String {
    let output = Command::new("sh").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Changes to a fresh directory with the programs `honest` and `decoy`. Each spins in a function
/// that has the name of the program.
fn enter_dir(run: &Run) {
    let [honest, decoy] = ["honest", "decoy"].map(|name| run.program(name));
    shell("rm -rf /run/stress; mkdir /run/stress");
    std::env::set_current_dir("/run/stress").unwrap();
    fs::copy(honest, "honest").unwrap();
    fs::copy(decoy, "decoy").unwrap();
}

/// Runs a build of `victim.c`. `prepare` receives its PID before it starts to spin.
fn run_victim(path: &str, arguments: &[&str], prepare: impl FnOnce(u32)) {
    let mut command = Command::new(path);
    let mut child = command
        .args(arguments)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    prepare(child.id());
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(child.wait().unwrap().success());
}

fn copy_honest(name: &str) -> String {
    fs::copy("honest", name).unwrap();
    format!("./{name}")
}

/// Checks that a program started on a newly onlined CPU is symbolized.
pub fn side_band(run: &Run) -> String {
    let (rounds, last) = (run.size(1, 2), kernel::n_cpus() - 1);
    for backend in BACKENDS {
        enter_dir(run);
        kernel::set_online(last, false);
        let recorder = Recorder::start(backend);
        for round in 0..=rounds {
            kernel::set_online(last, false);
            kernel::set_online(last, true);
            // The recorder polls for new CPUs a few times per second.
            thread::sleep(Duration::from_secs(2));
            let program = copy_honest(&format!("round{round}"));
            Child::fork(|| {
                set_affinity([last]);
                run_victim(&program, &[], |_| ());
            })
            .join();
        }
        let stacks = recorder.finish();
        for round in 0..=rounds {
            stacks.assert_has_frame(&format!("round{round}"), "main;honest");
        }
    }
    format!("{} hotplugs with each backend", rounds + 1)
}

/// Named shell commands that put something other than a regular file at the path `$P`. `$DECOY` is
/// a file with false symbols.
const HOSTILE_FILES: [(&str, &str); 6] = [
    ("fifo", "mkfifo $P"),
    ("zero", "mknod $P c 1 5"),
    ("link", "ln -s $DECOY $P"),
    ("fifolink", "ln -s /run/stress/bait $P"),
    ("kmsg", "ln -s /proc/kmsg $P"),
    ("dir", "mkdir $P"),
];

/// Checks that the recorder neither follows nor blocks on what replaces a program or a perf map.
pub fn hostile_files(run: &Run) -> String {
    let backends = &BACKENDS[..run.size(1, 2)];
    for backend in backends {
        enter_dir(run);
        shell("mkfifo bait; echo '10000000 1000 decoy' >map");
        // This child exits only if something opens the FIFO for reading.
        let mut fifo_writer = Child::fork(|| drop(File::create("bait")));
        let recorder = Recorder::start(backend);
        let jit = |name: &str, line: &str| {
            let line = |pid| format!("P=/tmp/perf-{pid}.map DECOY=$PWD/map; {line}");
            run_victim(&copy_honest(name), &["jit"], |pid| drop(shell(&line(pid))));
        };
        for (name, trap) in HOSTILE_FILES {
            jit(&format!("jit-{name}"), trap);
            recorder.while_stopped(|| {
                run_victim(&copy_honest(name), &[], |_| ());
                shell(&format!("P={name} DECOY=decoy; rm $P; {trap}"));
            });
        }
        jit("jit-hard", "cp $DECOY $P; ln $P $P.also");
        jit("jit-other", "cp $DECOY $P; chown 12345 $P");
        jit("jit-plain", "echo '10000000 1000 generated' >$P");
        jit(
            "jit-huge",
            "(printf '10000000 1000 '; head -c 3000000 /dev/zero | tr '\\0' x) >$P",
        );

        // A file truncated while mapped, then a path that is too long for the kernel to report.
        shell("cp honest code");
        run_victim(&copy_honest("truncated"), &["/run/stress/code"], |_| ());
        Child::fork(|| {
            for _ in 0..20 {
                fs::create_dir("n".repeat(255)).unwrap();
                std::env::set_current_dir("n".repeat(255)).unwrap();
            }
            fs::copy("/run/stress/honest", "deep").unwrap();
            run_victim("./deep", &[], |_| ());
        })
        .join();

        let stacks = recorder.finish();
        assert!(!stacks.0.contains("decoy"), "misled:\n{}", stacks.0);
        assert!(fifo_writer.try_wait().is_none(), "a FIFO was opened");
        for (name, _) in HOSTILE_FILES {
            stacks.of_comm(&format!("jit-{name}"));
            stacks.assert_has_frame(name, &format!("{name}+0x"));
        }
        for name in ["jit-hard", "jit-other", "deep"] {
            stacks.of_comm(name);
        }
        stacks.assert_has_frame("jit-plain", "generated_[j]");
        stacks.assert_has_frame("jit-huge", "xxx…_[j]");
        stacks.assert_has_frame("truncated", "code+0x");
        assert!(stacks.0.lines().all(|line| line.len() < 8192));
    }
    let n_traps = 2 * HOSTILE_FILES.len() + 5;
    format!("{n_traps} traps with {}", backends.join(" and "))
}

/// Checks that one process cannot spoof another's symbols. It maps the other's program, then makes
/// that path resolve to a different file with the same inode number.
pub fn impostor(run: &Run) -> String {
    enter_dir(run);
    let mount = "/run/vm/busybox mount";
    shell(&format!(
        "mkdir a b; {mount} -t tmpfs a a; {mount} -t tmpfs b b"
    ));
    shell("cp honest a/app; cp decoy b/app; test $(stat -c %i a/app) = $(stat -c %i b/app)");
    let recorder = Recorder::start("module");
    recorder.while_stopped(|| {
        let file = File::open("a/app").unwrap();
        // perf does not report `munmap`, so the recorder keeps its descriptor for this path.
        drop(Region::code(&file, 99 * PAGE));
        shell(&format!("{mount} --bind b a"));
    });
    thread::sleep(Duration::from_secs(2));
    shell("/run/vm/busybox umount -l a");
    run_victim("a/app", &[], |_| ());
    recorder.finish().assert_has_frame("app", "main;honest");
    shell("/run/vm/busybox umount -l a b");
    "symbols were not spoofed".into()
}

pub fn processes(run: &Run) -> String {
    spawn_many(run, run.size(200, 2000))
}

pub fn marathon(run: &Run) -> String {
    spawn_many(run, 100_000)
}

/// Runs `count` processes that map JIT memory. Every hundredth is a new binary, deleted at once.
fn spawn_many(run: &Run, count: usize) -> String {
    enter_dir(run);
    let recorder = Recorder::start("module");
    let spawner = |stream| {
        Child::fork(move || {
            for number in 0..count / 2 {
                let copy = (number % 100 == 0).then(|| copy_honest(&format!("new{stream}")));
                let mut command = Command::new(copy.as_deref().unwrap_or("./honest"));
                assert!(command.arg("short").env_clear().status().unwrap().success());
                copy.inspect(|path| fs::remove_file(path).unwrap());
            }
        })
    };
    let (mut spawners, mut usage) = ([0, 1].map(spawner), Vec::new());
    while spawners.iter_mut().any(|child| child.try_wait().is_none()) {
        thread::sleep(Duration::from_millis(500));
        usage.push(recorder.usage());
    }
    spawners.into_iter().for_each(Child::join);
    run_victim(&copy_honest("last"), &[], |_| ());
    recorder.finish().assert_has_frame("last", "main;honest");
    let files = usage.iter().map(|&(files, _)| files).max().unwrap();
    let memory = usage.iter().map(|&(_, memory)| memory).max().unwrap() / 1024;
    assert!(
        files < MAX_FILES - 24,
        "the recorder ran out of descriptors"
    );
    assert!(memory < 64, "the recorder took {memory} MB");
    format!("{count} processes; at most {files} files and {memory} MB")
}

/// Checks the multiplexing note. The emulated PMU has two counters, too few for three events.
pub fn multiplexing(run: &Run) -> String {
    enter_dir(run);
    let is_noted = |backend: &str, events: &str| {
        let record = format!("sysprof-rs record -q -b {backend} -e {events} -o capture -- ls /");
        let report = "sysprof-rs report capture --format json";
        shell(&format!("{record}; {report}")).contains(" was multiplexed: it had a counter for ")
    };
    for backend in BACKENDS {
        let three_events = "cycles:u,instructions:u,branches:u";
        assert!(is_noted(backend, three_events), "{backend}");
    }
    assert!(!is_noted("module", "cycles:u"));
    "noted by both backends".into()
}

/// Checks `[guest]` frames. The test device's `write` spins in a delay loop with `PF_VCPU` set.
pub fn vcpu(run: &Run) -> String {
    enter_dir(run);
    let guest = "dd if=/dev/zero of=/dev/sysprof-test bs=1 count=100";
    shell(&format!(
        "sysprof-rs record -q -b module -o capture -- {guest}"
    ));
    let stacks = FoldedStacks(shell("sysprof-rs report capture --format folded"));
    stacks.assert_has_frame("dd", "write;[guest] ");
    let lines = stacks.of_comm("dd");
    assert!(!lines.contains("delay"), "{lines}");
    "[guest] under its thread's frames".into()
}
