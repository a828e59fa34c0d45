//! Tests of the process, thread and wait (off-CPU interval) reports, which need timestamps. In a
//! stack, `k:` marks a kernel function and `c:` a libc function.

use insta::assert_snapshot;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use super::tests::{add_stack, format, render};
use super::*;
use crate::formats::export::{self, Format as Export};
use crate::formats::{ImportOptions, syscap};
use crate::profile::{
    Builder, EventKind, Name, Process, Sample, Thread, ThreadId, Unit, UnwindStatus, Wakeup,
};

pub const CPU: u8 = 0;
pub const OFF_CPU: u8 = 1;
pub const SECOND: u64 = 1_000_000;

pub struct Recording(pub Builder);

impl Recording {
    pub fn new() -> Self {
        let mut builder = Builder::default();
        let info = &mut builder.profile.info;
        info.backend = Name::new("module");
        info.duration = 3 * SECOND;
        info.started = 1_700_000_000;
        info.events = vec![
            EventKind::count("cpu", Unit::Samples, Some(1_000_000)),
            EventKind::interval("off-cpu"),
        ];
        Self(builder)
    }

    pub fn thread(&mut self, tid: u32, name: &str) -> ThreadId {
        self.0.thread(Thread {
            pid: 10,
            tid,
            process: Name::new("server"),
            name: Name::new(name),
            process_id: None,
        })
    }

    pub fn add(
        &mut self,
        thread: ThreadId,
        event: u8,
        time: u64,
        weight: u64,
        frames: &str,
    ) -> &mut Sample {
        let sample = Sample {
            time,
            weight,
            event,
            status: UnwindStatus::Complete,
            ..Sample::new(thread, add_stack(&mut self.0, "/bin/server", frames))
        };
        self.0.profile.samples.push(sample);
        self.0.profile.samples.last_mut().unwrap()
    }

    pub fn wake(&mut self, time: u64, wakee_tid: u32, waker: Option<ThreadId>, frames: &str) {
        let stack = add_stack(&mut self.0, "/bin/server", frames);
        self.0.profile.wakeups.push(Wakeup {
            time,
            wakee_tid,
            waker,
            stack,
        });
    }

    pub fn text(&self, filter: Filter, options: Options) -> String {
        let options = Options {
            style: Style::plain(80),
            ..options
        };
        let text = render(&self.0.profile, &filter, &options);
        let fits = text.lines().all(|it| it.width() <= 80);
        assert!(options.json || fits, "{text}");
        text
    }

    fn export(&self, filter: &Filter, format: Export) -> Vec<u8> {
        let (selection, mut bytes) = (Selection::new(&self.0.profile, filter), Vec::new());
        export::write(&selection.unwrap(), format, &mut bytes).unwrap();
        bytes
    }

    pub fn json(&self, filter: Filter, options: Options) -> Value {
        let options = Options {
            json: true,
            ..options
        };
        serde_json::from_str(&self.text(filter, options)).unwrap()
    }
}

pub const SLEEP: &str = "k:do_syscall_64;k:__x64_sys_futex;k:futex_wait;k:schedule;[sleeping]";
pub const WAKE: &str = "c:pthread_mutex_unlock;k:__x64_sys_futex;k:futex_wake;k:try_to_wake_up";

/// A worker waits 8,001 times for a lock, once for far longer than usual (a stall). The main
/// thread's single sleep is stored as two samples (fragments).
fn server() -> Recording {
    let mut it = Recording::new();
    let main = it.thread(10, "server");
    let worker = it.thread(11, "worker-1");
    let other = it.thread(12, "worker-2");
    let compactor = it.thread(13, "compactor");
    let nap = "main;c:sleep;k:__x64_sys_nanosleep;k:schedule;[sleeping]";
    it.add(main, OFF_CPU, 0, SECOND / 2, nap);
    it.add(main, OFF_CPU, SECOND / 2, 5 * SECOND / 2, nap).count = 0;
    let timer = "k:hrtimer_interrupt;k:hrtimer_wakeup";
    it.wake(3 * SECOND - 5, 10, None, timer);
    let lock = format!("c:start_thread;serve;lookup;c:pthread_mutex_lock;{SLEEP}");
    let unlock = format!("c:start_thread;serve;lookup;{WAKE}");
    for time in (0..8000).map(|number| 100 * number) {
        it.add(worker, OFF_CPU, time, 40, &lock);
        it.wake(time + 35, 11, Some(other), &unlock);
    }
    it.add(worker, OFF_CPU, 1_234_000, 80_000, &lock);
    let slow_unlock = format!("c:start_thread;compact;rebuild;{WAKE}");
    it.wake(1_313_990, 11, Some(compactor), &slow_unlock);
    let preempted = "c:start_thread;serve;k:schedule;[preempted]";
    it.add(worker, OFF_CPU, 1_400_000, 300, preempted);
    let parse = "c:start_thread;serve;parse";
    it.add(worker, CPU, 2 * SECOND, 700, parse).cpu = 1;
    let copy = "c:start_thread;compact;rebuild;c:memcpy";
    it.add(compactor, CPU, 1_250_000, 80, copy);
    it
}

pub fn by(by: GroupBy) -> Options {
    Options {
        by: Some(by),
        ..Options::default()
    }
}

fn during(start: u64, end: u64) -> Filter {
    Filter {
        time: Some(start..end),
        ..Filter::default()
    }
}

pub fn cpu_only() -> Filter {
    Filter {
        event: Some("cpu".into()),
        ..Filter::default()
    }
}

#[test]
fn one_stall_stands_out_with_its_waker() {
    assert_snapshot!(server().text(Filter::default(), format(Format::Waits)));
}

#[test]
fn fragments_merge_and_wake_ups_match_their_waits() {
    let mut server = server();
    let waits = &server.json(Filter::default(), format(Format::Waits))["waits"];
    assert_eq!(waits[0]["longest"]["waker"]["thread"]["name"], "compactor");
    // The idle main thread comes last.
    assert_eq!(waits[2]["count"], 1);
    assert_eq!(waits[2]["total_us"], 3 * SECOND);
    assert_eq!(waits[2]["longest"]["waker"]["stack"][1], "hrtimer_wakeup");
    assert_eq!(waits[2]["longest"]["waker"]["thread"], Value::Null);
    // If the stall's wake-up is lost, the stall must not be attributed to the previous waker.
    server.0.profile.wakeups.pop();
    let waits = &server.json(Filter::default(), format(Format::Waits))["waits"];
    assert_eq!(waits[0]["longest"]["waker"], Value::Null);
    server.0.profile.wakeups.clear();
    let text = server.text(Filter::default(), format(Format::Waits));
    assert!(text.contains("none was recorded") && !text.contains("Woken by"));
}

#[test]
fn waits_are_clipped_to_the_time_range() {
    let server = server();
    let report = server.json(during(1_300_000, 1_350_000), format(Format::Waits));
    assert_eq!(report["weight"], 50_000 + 14_000);
    assert_eq!(report["samples"], 2);
    let stall = &report["waits"][0]["longest"];
    assert_eq!(stall["start_us"], 1_300_000);
    assert_eq!(stall["duration_us"], 14_000);
    let weight = |filter| {
        let report = server.json(filter, Options::default());
        report["weight"].as_u64().unwrap()
    };
    let parts = weight(during(0, 1_250_000)) + weight(during(1_250_000, u64::MAX));
    assert_eq!(parts, weight(Filter::default()));
}

#[test]
fn exports_spread_a_wait_over_its_part_of_the_range() {
    let server = server();
    let filter = Filter {
        threads: vec!["server".into()],
        ..during(SECOND, 2 * SECOND)
    };
    let exported = |format| server.export(&filter, format);
    let firefox: Value = serde_json::from_slice(&exported(Export::Firefox)).unwrap();
    let column = |key: &str| -> Vec<f64> {
        serde_json::from_value(firefox["threads"][0]["samples"][key].clone()).unwrap()
    };
    assert_eq!(column("weight").iter().sum::<f64>(), 1000.0);
    assert_eq!(column("timeDeltas")[..2], [1000.0, 6.0]);

    let file = std::io::Cursor::new(exported(Export::Syscap));
    let imported = syscap::read(file, &ImportOptions::new(Detail::Timeline));
    let samples = imported.unwrap().samples;
    assert_eq!(samples.len(), 1000);
    assert_eq!(samples[999].time - samples[0].time, 999_000);
}

#[test]
fn every_breakdown_adds_up() {
    let server = server();
    for (what, first) in [
        (GroupBy::Process, "server"),
        (GroupBy::Thread, "worker-1"),
        (GroupBy::Library, "/bin/server"),
        (GroupBy::Source, "[no source: server]"),
        (GroupBy::Cpu, "1"),
        (GroupBy::Cgroup, "[unknown]"),
    ] {
        let report = server.json(cpu_only(), by(what));
        let groups = report["groups"].as_array().unwrap();
        let weights = groups.iter().map(|group| group["weight"].as_u64().unwrap());
        assert_eq!(weights.sum::<u64>(), 780, "{what:?}");
        assert_eq!(groups[0]["name"], first);
    }
    let cgroups = server.text(cpu_only(), by(GroupBy::Cgroup));
    assert!(cgroups.contains("holds no cgroups"));
    let overview = server.text(cpu_only(), Options::default());
    assert!(overview.contains("2 threads, for --by thread: worker-1 89.7%, compactor 10.3%"));
}

/// Three compiler processes, of which the first and the last have the same pid.
fn build() -> Recording {
    let mut it = Recording::new();
    for (pid, start, source, weight) in [
        (7, 0, "lex", 300),
        (8, 100, "parser", 2500),
        (7, 900, "main", 20),
    ] {
        let line = format!(
            "/usr/lib/gcc/x86_64-linux-gnu/12/cc1plus -quiet -imultiarch x86_64-linux-gnu \
             -D_GNU_SOURCE src/{source}.cpp -quiet -dumpbase {source}.cpp -O2 -o /tmp/cc{start}.s"
        );
        let process = it.0.process(Process {
            pid,
            parent: 2,
            start: Some(start * 1000),
            end: Some((start + weight) * 1000),
            command_line: Name::new(line),
            cgroup: Name::new("/build"),
            origin: None,
        });
        let thread = it.0.thread(Thread {
            pid,
            tid: pid,
            process: Name::new("cc1plus"),
            name: Name::new("cc1plus"),
            process_id: Some(process),
        });
        it.add(thread, CPU, start * 1000, weight, "main;compile");
    }
    it
}

#[test]
fn a_build_shows_which_compilation_took_the_time_and_when() {
    let build = build();
    assert_snapshot!(build.text(cpu_only(), by(GroupBy::Process)));
    let cgroups = build.json(cpu_only(), by(GroupBy::Cgroup));
    assert_eq!(cgroups["groups"][0]["name"], "/build");

    let bytes = build.export(&cpu_only(), Export::Firefox);
    let firefox: Value = serde_json::from_slice(&bytes).unwrap();
    let mut threads = firefox["threads"].as_array().unwrap().iter();
    let parser = threads.find(|it| it["processName"].as_str().unwrap().contains("parser.cpp"));
    assert_eq!(parser.unwrap()["processShutdownTime"], 2600.0);
}

#[test]
fn a_collapsed_chain_keeps_application_frames() {
    let mut it = Recording::new();
    let thread = it.thread(10, "server");
    let kernel: String = (0..30).map(|depth| format!("k:inner_{depth};")).collect();
    let frames = format!(
        "c:_start;main;ExecModifyTable;heap_update;XactLockTableWait;LockAcquire;WaitLatch;\
         c:epoll_wait;k:do_syscall_64;k:__x64_sys_epoll_wait;{kernel}k:schedule;[sleeping]"
    );
    it.add(thread, OFF_CPU, 0, SECOND, &frames);
    assert_snapshot!(it.text(Filter::default(), Options::default()));
}
