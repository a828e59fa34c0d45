//! Tests the kernel module under injected allocation failures, and when memory is low.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use sysprof_abi as abi;
use sysprof_abi::table::{Row, Rule};

use crate::session::{self, AREA_BYTES, DEVICE, FAULTS, FILE_READS, PROC_FILE, TRACE_BYTES};
use crate::session::{Session, Settings, clock, errno};
use crate::sys::memory::{PAGE, Region};
use crate::sys::{self, process::Child};
use crate::{Run, eventually, kernel};

/// Fails this thread's allocations and user copies one at a time, through `fail-nth`.
struct Injector {
    control: File,
    /// Increment of `fail_nth` between attempts. It is above 1 in a short run.
    step: usize,
    fail_nth: usize,
    has_fired: bool,
    injected: usize,
    failed_calls: usize,
}

impl Injector {
    fn new(step: usize) -> Self {
        let set = |name: &str, value| kernel::write(&format!("/sys/kernel/debug/{name}"), value);
        let control = kernel::open_read_write("/proc/thread-self/fail-nth");
        let control = control.expect("fault injection, which only the debug kernel has");
        for kind in ["failslab", "fail_page_alloc", "fail_usercopy"] {
            set(&format!("{kind}/verbose"), "0");
        }
        set("failslab/ignore-gfp-wait", "N");
        set("fail_page_alloc/ignore-gfp-wait", "N");
        set("fail_page_alloc/min-order", "0");
        Self {
            control,
            step,
            fail_nth: 0,
            has_fired: false,
            injected: 0,
            failed_calls: 0,
        }
    }

    /// Runs `call`, and makes its `self.fail_nth`th allocation or user copy fail.
    fn inject<T>(&mut self, call: impl FnOnce() -> io::Result<T>) -> Option<T> {
        let (countdown, mut left) = (self.fail_nth.to_string(), [0; 2]);
        self.control.write_all_at(countdown.as_bytes(), 0).unwrap();
        let result = call();
        // If the countdown has not expired, the fault may hit either of these calls.
        let _ = self.control.read_at(&mut left, 0);
        let _ = self.control.write_at(b"0", 0);
        self.has_fired = left == *b"0\n";
        assert!(self.has_fired || result.is_ok(), "{:?}", result.err());
        self.injected += usize::from(self.has_fired);
        self.failed_calls += usize::from(result.is_err());
        result.ok()
    }

    /// Repeats `attempt`, which calls `inject` once, until each allocation in that call has failed.
    fn for_each_allocation(&mut self, mut attempt: impl FnMut(&mut Self)) {
        (self.fail_nth, self.has_fired) = (1, true);
        while self.has_fired {
            attempt(self);
            self.fail_nth += self.step;
        }
    }
}

/// Checks that adding or dropping an unwind table is all-or-nothing, whichever allocation fails.
fn table_failures(injector: &mut Injector) {
    let settings = Settings::this_thread(&[FAULTS]).flags(abi::CONFIG_UNWIND);
    let program = super::tables::own_program();
    let device = Session::started(&settings).file;
    let add = || sys::add_table(&device, &program, 0, &[Row::new(0, Rule::Outermost)]);
    let assert_none_is_left = || {
        sys::drop_tables(&device, &[add().unwrap()]).unwrap();
        assert_eq!(session::count(&device, "tables"), 0);
        assert_eq!(session::count(&device, "table-bytes"), 0);
    };
    injector.for_each_allocation(|injector| {
        injector.inject(add);
        assert_none_is_left();
    });
    injector.for_each_allocation(|injector| {
        let table = add().unwrap();
        let dropped = injector.inject(|| sys::drop_tables(&device, &[table]));
        let n_tables = session::count(&device, "tables");
        assert_eq!(n_tables, u64::from(dropped.is_none()));
        assert_none_is_left();
    });
}

pub fn allocations(run: &Run) -> String {
    if !fs::exists("/proc/self/fail-nth").unwrap() {
        return "NOT CHECKED: needs the debug kernel".into();
    }
    let mut injector = Injector::new(run.size(7, 1));
    for path in [DEVICE, PROC_FILE] {
        injector.for_each_allocation(|injector| drop(injector.inject(|| File::open(path))));
    }
    let mut proc_file = File::open(PROC_FILE).unwrap();
    let mut trace = [1; TRACE_BYTES];
    injector.for_each_allocation(|injector| {
        eventually("a trace", || sys::poll(proc_file.as_raw_fd(), 0));
        injector.inject(|| proc_file.read(&mut trace));
    });
    drop(proc_file);
    injector.for_each_allocation(|injector| {
        let file = File::open(DEVICE).unwrap();
        let first_word = |ring: Region| ring.words()[0].load(Relaxed);
        injector.inject(|| Region::read_only(&file, 0, AREA_BYTES).map(first_word));
    });

    let events = [clock(100), FAULTS, FILE_READS];
    for settings in [
        Settings::system(&events).flags(abi::CONFIG_KERNEL),
        Settings::this_thread(&events).flags(abi::CONFIG_INHERIT),
        Settings::this_thread(&events)
            .flags(abi::CONFIG_CPU_CLOCKS | abi::CONFIG_LATE_RINGS | abi::CONFIG_UNWIND),
    ] {
        let mut file = File::open(DEVICE).unwrap();
        injector.for_each_allocation(|injector| match injector.inject(|| settings.apply(&file)) {
            Some(_) => file = File::open(DEVICE).unwrap(),
            // A failed ioctl must leave the session in its initial, classic (sysprof 1.x) mode.
            None => assert!(session::fdinfo(&file).contains("classic")),
        });
        drop(file);

        let mut session = Session::new(&settings).unwrap();
        injector.for_each_allocation(|injector| {
            let started = injector.inject(|| session::start(&session.file));
            let is_running = session::count(&session.file, "running") == 1;
            assert_eq!(is_running, started.is_some());
            let traces = session.fault_with(Default::default()).len();
            assert_eq!(
                traces,
                usize::from(is_running),
                "the session partly started"
            );
            session.stop();
        });
        injector.for_each_allocation(|injector| {
            session::start(&session.file).unwrap();
            injector.inject(|| session::stop(&session.file)).unwrap();
        });
        session::start(&session.file).unwrap();
        injector.for_each_allocation(|injector| drop(injector.inject(|| Child::try_fork(|| ()))));
        let file = File::open(run.program("nothing")).unwrap();
        injector.for_each_allocation(|injector| {
            sys::evict(&file);
            injector.inject(|| file.read_at(&mut [0], 0));
        });
    }
    table_failures(&mut injector);
    session::assert_no_quota_leaked();

    // A failed load must not leave any process with an open file of the removed module.
    kernel::unload_when_unused();
    let opener = Child::repeat(|| {
        if let Ok(file) = File::open(PROC_FILE) {
            assert!(fs::exists("/sys/class/misc/sysprof-trace").unwrap());
            drop(file);
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    });
    let module = kernel::module_file();
    injector.for_each_allocation(|injector| {
        if injector.inject(|| sys::load_module(&module)).is_some() {
            eventually("rmmod", || kernel::unload().is_ok());
        }
        assert!(!fs::exists(PROC_FILE).unwrap());
    });
    opener.kill();
    kernel::load().unwrap();
    let (injected, failed_calls) = (injector.injected, injector.failed_calls);
    assert!(failed_calls > 0);
    format!("{injected} failures injected, {failed_calls} calls failed")
}

/// Checks that allocating rings fails with `ENOMEM`, rather than waking the OOM killer.
pub fn low_memory(_: &Run) -> String {
    let kilobytes = |name| kernel::parse_field(&kernel::read("/proc/meminfo"), name) as usize;
    // Leave an eighth of RAM free, which is half of the module's own memory limit.
    let free_kb = kilobytes("MemTotal:") / 8;
    let _hog = Region::populated((kilobytes("MemAvailable:") - free_kb) * 1024 / PAGE);
    let mut sessions = Vec::new();
    let settings = Settings::system(&[FAULTS]).stack(64 << 10);
    let status = loop {
        match Session::new(&settings) {
            Ok(session) => sessions.push(session),
            error => break errno(error),
        }
    };
    assert_eq!(status, libc::ENOMEM);
    assert!(!sessions.is_empty());
    let (count, free_mb) = (sessions.len(), free_kb / 1024);
    format!("{count} sessions in {free_mb} MB, then ENOMEM")
}
